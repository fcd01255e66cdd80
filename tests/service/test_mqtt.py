"""MQTT, against a real mosquitto."""

import gc
import json
import re
import signal
import sqlite3
import subprocess
import time
import tracemalloc
import weakref
from contextlib import closing

import cv2
import jinja2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import Client

from edgeexit.config.loader import load_config
from edgeexit.service.mqtt.messages import make_slug
from tests.models import COLOURS, create_colour_image
from tests.service.harness import ServiceProcess, write_config
from tests.service.live_service import require_program, write_relabelled_model
from tests.storage.logs import write_log
from tests.waiting import TIMEOUT_S, wait_until

pytestmark = pytest.mark.usefixtures("two_operating_points")
BASE_TOPIC = "edgeexit/back_porch"
DISCOVERY_TOPIC = "homeassistant/{}/edgeexit_back_porch/{}/config"


def format_mqtt_table(broker, extra_lines=""):
    return f'host = "127.0.0.1"\nport = {broker.port}\nname = "Back porch"\n{extra_lines}'


def get_entity_states(subscriber):
    """Return each discovered entity's state, evaluated as Home Assistant would."""
    latest, states = dict(subscriber.latest), {}
    for topic, payload in latest.items():
        if topic.endswith("/config") and payload:
            entity = json.loads(payload)
            assert latest[entity["availability_topic"]] == b"online"
            value = latest.get(entity.get("state_topic") or entity["image_topic"])
            if template := entity.get("value_template"):
                template = jinja2.Template(template, undefined=jinja2.StrictUndefined)
                value = template.render(value_json=json.loads(value)).encode()
            states[entity["name"]] = value
    return states


def start_mqtt_service(harness, broker):
    harness.start(
        f"[events]\nconfirm_seconds = 0.01\nsnapshots = false\n[mqtt]\n{format_mqtt_table(broker)}"
    )


def alternate_scenes(harness, count):
    for index in range(count):
        harness.run_for(0.2, ("red", "blue")[index % 2])


def get_received_ids(subscriber):
    return [json.loads(payload)["id"] for payload in subscriber.get_payloads(f"{BASE_TOPIC}/event")]


def measure_mqtt_bytes():
    """Return the size of the traced allocations of paho and of the service's MQTT modules."""
    filters = [tracemalloc.Filter(True, pattern) for pattern in ("*/mqtt/*", "*/paho/*")]
    gc.collect()
    time.sleep(0.02)  # The collection has blocked paho's thread.
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(filters).traces)


@pytest.fixture
def paho_clients(monkeypatch):
    """A list of weak references to the paho clients that the service creates."""
    references = []

    def create_client(*args, **kwargs):
        client = Client(*args, **kwargs)
        references.append(weakref.ref(client))
        return client

    monkeypatch.setattr("edgeexit.service.mqtt.client.Client", create_client)
    return references


def test_publisher_connected_handles_discovery_states_events_and_commands(live_service, broker):
    subscriber = broker.start().create_subscriber()
    subscriber.publish_retained(f"{BASE_TOPIC}/mode/set", "pause")
    live_service.sysfs.set_battery(80)
    live_service.start(mqtt=format_mqtt_table(broker, 'labels = ["Red", "cool"]\nsnapshots = true'))
    # After a slow start, the first sample has no frame.
    wait_until(
        lambda: subscriber.wait_for_message(f"{BASE_TOPIC}/status", battery_percent=80)["fps"]
    )
    subscriber.wait_for_message(f"{BASE_TOPIC}/availability", b"online")
    live_service.show_scene("red")
    subscriber.wait_for_message(f"{BASE_TOPIC}/regions/frame/red", b"ON")
    subscriber.wait_for_message(f"{BASE_TOPIC}/regions/frame/cool", b"OFF")
    subscriber.wait_for_message(f"{BASE_TOPIC}/event", label="red")

    def is_snapshot_red():
        jpeg = np.frombuffer(subscriber.latest.get(f"{BASE_TOPIC}/snapshot", b"0"), np.uint8)
        image = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
        return image is not None and np.abs(image[0, 0] - np.array(COLOURS["red"])).max() < 4

    wait_until(is_snapshot_red)
    states = get_entity_states(subscriber)
    expected = {
        "State": b"red",
        "Red": b"ON",
        "cool": b"OFF",
        "Confidence": b"100.0",
        "Mode": b"auto",
    }
    assert states.items() >= (expected | {"Temperature": b"None", "Problem": b"OFF"}).items()
    assert min(float(states[name]) for name in ("Frame rate", "Power", "Battery")) > 0
    assert states["Last snapshot"].startswith(b"\xff\xd8")

    selector = subscriber.wait_for_message(DISCOVERY_TOPIC.format("select", "mode"))
    assert selector["options"] == load_config(live_service.path).get_mode_names()
    subscriber.publish(selector["command_topic"], "survival", retain=True)
    subscriber.publish(selector["command_topic"], b"\xffnonsense")
    subscriber.publish(selector["command_topic"], "Eco\n")
    subscriber.wait_for_message(f"{BASE_TOPIC}/status", mode="eco", active_mode="eco")
    assert load_config(live_service.path).mode == "eco"
    assert {
        json.loads(payload)["mode"] for payload in subscriber.get_payloads(f"{BASE_TOPIC}/status")
    } == {
        "auto",
        "eco",
    }
    subscriber.publish(selector["command_topic"], "pause")
    subscriber.wait_for_message(f"{BASE_TOPIC}/regions/frame/red", b"None")

    subscriber.latest.clear()
    subscriber.publish("homeassistant/status", "online")
    subscriber.wait_for_message(f"{BASE_TOPIC}/availability", b"online")
    assert get_entity_states(subscriber).keys() == states.keys()
    live_service.stop()
    subscriber.wait_for_message(f"{BASE_TOPIC}/availability", b"offline")


def test_publisher_broker_restart_resends_state_queued_events_and_will(tmp_path, broker):
    for name in ("green", "red", "blue"):
        cv2.imwrite(str(tmp_path / f"{name}.png"), create_colour_image(name))

    def set_camera_image(name):
        camera = f'[camera]\nsource = "{name}.png"\nloop = true\nfps = 20'
        return write_config(
            tmp_path, f"{camera}\n[log]\ninterval_seconds=0.2\n[mqtt]\n{format_mqtt_table(broker)}"
        )

    subscriber = broker.start().create_subscriber()
    with ServiceProcess(set_camera_image("green")) as service:
        subscriber.wait_for_message(f"{BASE_TOPIC}/regions/frame", state="green")
        subscriber.wait_for_message(f"{BASE_TOPIC}/availability", b"online")
        entity_names = get_entity_states(subscriber).keys()
        broker.stop()
        for name in ("red", "blue"):
            set_camera_image(name)
            service.wait_for_status(
                lambda status, name=name: status["regions"]["frame"]["label"] == name
            )
        service.wait_for_status(lambda status: "mqtt" in status["problems"])
        service.process.send_signal(signal.SIGSTOP)  # Until the new subscriber is connected.
        subscriber = broker.start().create_subscriber()
        service.process.send_signal(signal.SIGCONT)
        subscriber.wait_for_message(f"{BASE_TOPIC}/availability", b"online")
        subscriber.wait_for_message(f"{BASE_TOPIC}/event", label="blue")
        assert [
            json.loads(payload)["label"]
            for payload in subscriber.get_payloads(f"{BASE_TOPIC}/event")
        ][-2:] == [
            "red",
            "blue",
        ]
        assert get_entity_states(subscriber).keys() == entity_names
        assert {
            json.loads(payload)["state"]
            for payload in subscriber.get_payloads(f"{BASE_TOPIC}/regions/frame")
        } == {"blue"}
        subscriber.publish(f"{BASE_TOPIC}/mode/set", "full")
        subscriber.wait_for_message(f"{BASE_TOPIC}/status", mode="full", problems=[])
    subscriber.wait_for_message(f"{BASE_TOPIC}/availability", b"offline")
    broker.create_subscriber().wait_for_message(f"{BASE_TOPIC}/availability", b"offline")


@pytest.mark.parametrize("fault", ["down", "hung"])
def test_publisher_outage_keeps_classifying_in_bounded_memory(harness, broker, fault):
    def generate_events(count):
        """Return the last event's id, and release the harness's records."""
        alternate_scenes(harness, count)
        del harness.results[:], harness.states[:]
        events, harness.announced_events = harness.announced_events, []
        assert len(events) == count
        return events[-1].id

    if fault == "hung":
        subscriber = broker.start().create_subscriber()
    start_mqtt_service(harness, broker)
    if fault == "hung":
        harness.run_until(lambda: subscriber.latest.get(f"{BASE_TOPIC}/availability"))
        broker.send_signal(signal.SIGSTOP)
    tracemalloc.start()
    try:
        # paho's thread holds several kB while it writes a state message, so one sample can be
        # too high. That memory is soon freed, whereas a leak of 100 events would hold 20 kB.
        generate_events(50)
        baseline_bytes = min(measure_mqtt_bytes() for _ in range(5))
        last_event_id = generate_events(100)
        wait_until(lambda: measure_mqtt_bytes() < baseline_bytes + 8000)
    finally:
        tracemalloc.stop()
    if fault == "hung":
        assert baseline_bytes > 2000  # The filters match the events in flight.
        broker.send_signal(signal.SIGCONT)
        harness.run_until(
            lambda: last_event_id.encode() in subscriber.latest.get(f"{BASE_TOPIC}/event", b"")
        )
        assert len(subscriber.get_payloads(f"{BASE_TOPIC}/event")) == 150


def test_publisher_changed_settings_keeps_events_and_frees_old_client(
    harness, broker, paho_clients
):
    def format_config(seconds):
        return f"[mqtt]\n{format_mqtt_table(broker)}\nstatus_seconds = {seconds}"

    subscriber = broker.start().create_subscriber()
    harness.start(format_config(1)).run_until(
        lambda: subscriber.latest.get(f"{BASE_TOPIC}/availability")
    )
    [get_old_client] = paho_clients  # A client has open sockets until it is freed.
    broker.send_signal(signal.SIGSTOP)
    harness.run_for(2, "red")
    gc.disable()
    try:
        harness.edit_config(format_config(2))
        broker.stop()
        wait_until(lambda: get_old_client() is None)
    finally:
        gc.enable()
    subscriber = broker.start().create_subscriber()
    harness.run_until(
        lambda: (
            harness.announced_events[0].id.encode()
            in subscriber.latest.get(f"{BASE_TOPIC}/event", b"")
        )
    )


def test_publisher_changed_settings_clears_stale_entities(live_service, broker):
    subscriber = broker.start().create_subscriber()
    stale_topics = [
        DISCOVERY_TOPIC.format("sensor", "gate__state"),
        f"{BASE_TOPIC}/regions/gate",
        f"{BASE_TOPIC}/snapshot",
    ]
    other_device_topic = "homeassistant/sensor/edgeexit_other/mode/config"
    for topic in (*stale_topics, other_device_topic):
        subscriber.publish_retained(topic, "{}")
    live_service.start("regions = {'a/+#' = {}}", mqtt=format_mqtt_table(broker, 'labels = "rde"'))
    for topic in stale_topics:
        subscriber.wait_for_message(topic, b"")
    region_topic = f"{BASE_TOPIC}/regions/{make_slug('a/+#')}"
    subscriber.wait_for_message(region_topic, state="green")
    assert "The nearest are: red" in wait_until(lambda: live_service.status.problems.get("mqtt"))
    live_service.write_config(mqtt=format_mqtt_table(broker, 'labels = "rde"'))
    subscriber.wait_for_message(region_topic, b"")
    live_service.write_config(mqtt=format_mqtt_table(broker).replace("Back porch", "Shed"))
    subscriber.wait_for_message("edgeexit/shed/regions/frame", state="green")
    subscriber.wait_for_message(DISCOVERY_TOPIC.format("select", "mode"), b"")
    assert subscriber.latest[other_device_topic] == b"{}"


def test_client_tls_and_password_errors_are_reported_until_fixed(
    live_service, broker, paho_clients, tmp_path
):
    key, certificate, users = (tmp_path / name for name in ("key.pem", "ca.pem", "users"))
    arguments = (
        "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    for command in (
        [require_program("openssl"), *arguments.split(), "-keyout", key, "-out", certificate],
        [require_program("mosquitto_passwd"), "-c", "-b", users, "me", " pass word "],
    ):
        subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT_S)
    broker.start(f"certfile {certificate}\nkeyfile {key}\npassword_file {users}")

    def wait_for_error(text):
        wait_until(lambda: text in live_service.status.problems.get("mqtt", ""))

    credentials = 'username = "me"\npassword = " pass word "\n'
    live_service.start(mqtt=format_mqtt_table(broker, credentials + "tls = true"))
    wait_for_error("self-signed certificate")
    live_service.write_config(
        mqtt=format_mqtt_table(broker, credentials + 'ca_file = "missing.pem"')
    )
    wait_for_error("cannot use")
    live_service.write_config(
        mqtt=format_mqtt_table(broker, credentials.replace(" pass", "no") + 'ca_file = "ca.pem"')
    )
    wait_for_error("Not authorized")
    live_service.write_config(mqtt=format_mqtt_table(broker, credentials + 'ca_file = "ca.pem"'))
    wait_until(lambda: (client := paho_clients[-1]()) and client.is_connected())


def test_outbox_restart_during_outage_sends_each_event_once_in_order(harness, broker, monkeypatch):
    # An event whose acknowledgement misses this timeout is sent again.
    monkeypatch.setattr("edgeexit.service.mqtt.publisher.STOP_TIMEOUT_S", TIMEOUT_S)
    start_mqtt_service(harness, broker)
    alternate_scenes(harness, 50)
    harness.stop()
    subscriber = broker.start().create_subscriber()
    harness.image = create_colour_image("green")
    start_mqtt_service(harness, broker)
    harness.run_until(lambda: len(get_received_ids(subscriber)) >= 51)
    harness.stop()
    start_mqtt_service(harness, broker)
    alternate_scenes(harness, 2)
    harness.run_until(lambda: harness.announced_events[-1].id in get_received_ids(subscriber))
    assert get_received_ids(subscriber) == [event.id for event in harness.events]
    assert harness.status.dropped == {}


def test_outbox_long_outage_sends_all_events(harness, broker):
    with closing(sqlite3.connect(write_log(harness.state_dir, event_count=1566))) as log, log:
        log.execute("INSERT INTO outbox SELECT id FROM events ORDER BY time")
    subscriber = broker.start().create_subscriber()
    start_mqtt_service(harness, broker)
    harness.run_until(lambda: len(subscriber.get_payloads(f"{BASE_TOPIC}/event")) >= 1566)
    assert get_received_ids(subscriber) == [event.id for event in harness.events]


def test_outbox_events_from_before_mqtt_was_configured_are_not_sent(harness, broker):
    harness.start().run_for(2, "green")
    harness.stop()
    subscriber = broker.start().create_subscriber()
    start_mqtt_service(harness, broker)
    harness.run_for(1, "red")
    harness.run_until(lambda: get_received_ids(subscriber))
    assert get_received_ids(subscriber) == [harness.events[1].id]


def test_outbox_unwritable_log_still_sends_events(harness, broker):
    harness.state_dir.touch()
    subscriber = broker.start().create_subscriber()
    start_mqtt_service(harness, broker)
    alternate_scenes(harness, 4)
    harness.run_until(lambda: len(get_received_ids(subscriber)) == 4)
    assert get_received_ids(subscriber) == [event.id for event in harness.announced_events]


def test_outbox_event_rejected_by_access_control_is_counted(harness, broker, tmp_path):
    (tmp_path / "acl").write_text("topic read #\n")
    broker.start(f"allow_anonymous true\nacl_file {tmp_path / 'acl'}")
    start_mqtt_service(harness, broker)
    alternate_scenes(harness, 2)
    harness.run_until(lambda: harness.status.dropped == {"mqtt_events": 2})
    harness.run_until(
        lambda: "rejects events: Not authorized" in harness.status.problems.get("mqtt", "")
    )


@pytest.mark.parametrize(
    ("label", "scene", "expected"),
    [
        ("red", "ood", b"unrecognized"),
        ("unknown", "red", b"unknown (label)"),
        ("unavailable", "red", b"unavailable (label)"),
        ("None", "red", b"None (label)"),
    ],
)
def test_discovery_state_reserved_by_home_assistant_is_renamed(
    harness, broker, label, scene, expected
):
    write_relabelled_model(harness.directory / "colours.edgeexit", ["blue", "green", label])
    subscriber, topic = broker.start().create_subscriber(), f"{BASE_TOPIC}/regions/frame"
    start_mqtt_service(harness, broker)
    harness.run_for(2, scene)
    harness.run_until(lambda: subscriber.latest.get(f"{BASE_TOPIC}/availability"))
    # `state` is ambiguous: the first scene is out of distribution, so it is "unknown" too.
    fields = {"outcome": "unknown"} if scene == "ood" else {"label": label}
    subscriber.wait_for_message(topic, **fields)
    assert get_entity_states(subscriber)["State"] == expected


@given(st.text(), st.text())
def test_make_slug_any_name_gives_one_topic_level(first, second):
    assert re.fullmatch(r"[a-z0-9_-]{0,47}", make_slug(first))
    assert make_slug(f"{first}/") != make_slug(f"{first}+") != make_slug(f"{first}#{second}")
