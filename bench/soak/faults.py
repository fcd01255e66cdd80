"""The faults that each round injects, which vary with `round_index`.

An outage is a generator: it starts, yields while other faults are injected, and then ends.
Each step waits until the service has detected the fault.
"""

import json
import random
import shutil
import signal
from collections.abc import Callable, Iterator
from functools import partial

import psutil

from bench.soak.environment import VIDEO_SOURCE, SoakEnvironment
from edgeexit.files import atomic_write
from tests import models
from tests.service import live_service

VARIANT_COUNT = 3
"""After this many rounds, every variant of every fault has occurred."""


def _interrupt_broker(environment: SoakEnvironment, round_index: int) -> Iterator[None]:
    if round_index % 2:
        environment.broker.send_signal(signal.SIGSTOP)
        yield
        environment.broker.send_signal(signal.SIGCONT)
    else:
        environment.broker.shut_down()
        _wait_for_problem(environment, "mqtt")
        yield
        environment.start_broker()


def _interrupt_disk(environment: SoakEnvironment, round_index: int) -> Iterator[None]:
    """Make every write to a file fail, as it does on a full disk."""
    rlimits = environment.process.rlimit(psutil.RLIMIT_FSIZE)
    environment.process.rlimit(psutil.RLIMIT_FSIZE, (0, rlimits[1]))
    _wait_for_problem(environment, "log")
    yield
    environment.process.rlimit(psutil.RLIMIT_FSIZE, rlimits)


def _interrupt_sensors(environment: SoakEnvironment, round_index: int) -> Iterator[None]:
    if round_index % VARIANT_COUNT == 0:
        shutil.rmtree(environment.sysfs.root / "class")
        _wait_for_problem(environment, "power")
    elif round_index % VARIANT_COUNT == 1:
        environment.sysfs.set_battery("nonsense")
        _wait_for_problem(environment, "power")
    else:
        environment.sysfs.set_temperature(85)
        environment.sysfs.set_battery(12)
    yield
    environment.sysfs.set_temperature(45)
    environment.sysfs.set_battery(90)


def _inject_camera_fault(environment: SoakEnvironment, round_index: int) -> None:
    """Replace the video with a live camera, which fails and recovers."""
    fault = ("partial", "hung", "down")[round_index % VARIANT_COUNT]
    source = environment.stream.url if fault == "down" else "csi"
    environment.edit_config("camera", {"source": source, "width": 128, "timeout_seconds": 1})
    first_frame_count = environment.scrape_frame_counts()["frames"]
    environment.wait_until(
        "live frame", lambda _: environment.scrape_frame_counts()["frames"] > first_frame_count
    )
    environment.stream.fault = fault
    environment.csi_camera.configure(fault=fault)
    _wait_for_problem(environment, "camera")
    environment.stream.fault = None
    environment.csi_camera.configure(fault=None)
    environment.wait_until("camera recovery", lambda status: "camera" not in status.problems)
    environment.live_frame_count += environment.scrape_frame_counts()["frames"] - first_frame_count
    environment.edit_config("camera", VIDEO_SOURCE)


def _inject_webhook_fault(environment: SoakEnvironment, round_index: int) -> None:
    environment.webhook.status_codes.append(503)


def _corrupt_config(environment: SoakEnvironment, round_index: int) -> None:
    text = environment.config.read_text()
    environment.config.write_text(f"{text}[half a ta")
    _wait_for_problem(environment, "config")
    environment.config.write_text(text)
    environment.wait_until("config recovery", lambda status: "config" not in status.problems)


def _replace_model(environment: SoakEnvironment, round_index: int) -> None:
    """Corrupt the model file, and then replace it with a model that has other labels."""
    with atomic_write(environment.model) as file:
        file.write(b"no model")
    _wait_for_problem(environment, "model")
    labels = [f"{colour} {round_index % VARIANT_COUNT}" for colour in models.COLOURS]
    live_service.write_relabelled_model(environment.model, labels)
    environment.wait_until("new model", lambda status: "model" not in status.problems)


def _get_config_changes(round_index: int, webhook_port: int) -> dict[str, object]:
    """Return a change to each table whose reload starts threads or opens files."""
    is_odd = round_index % 2
    return {
        "mqtt.status_seconds": 1 + is_odd,
        "power.hot_celsius": 71 + is_odd,
        "regions.door.area": [0, 0, 0.25, 0.9 + is_odd / 20],
        "on_event": [
            {"command": "cat", "timeout": f"{61 + is_odd}s"},
            {"webhook": f"http://127.0.0.1:{webhook_port}/{is_odd}"},
        ],
    }


def _simulate_user(environment: SoakEnvironment, round_index: int) -> None:
    """Use the API and edit the config. This writes to the disk, so it must follow the outages."""
    environment.send_request("DELETE", "/api/capture")
    environment.send_request(
        "POST", "/api/capture", b'{"label": "visitor", "region": "door", "count": 3}'
    )
    switch_mode(environment, "eco")
    environment.edit_config("threads", 2)
    environment.wait_until("second thread", lambda status: status.threads == 2)
    environment.edit_config("threads", 1)
    environment.wait_until("single thread", lambda status: status.threads == 1)
    switch_mode(environment, "auto")
    if round_index % VARIANT_COUNT == 0:
        environment.send_request("PUT", "/api/model", environment.model.read_bytes())
        environment.edit_config("model", environment.model.name)


def switch_mode(environment: SoakEnvironment, mode: str) -> None:
    previous_count = environment.reload_count
    environment.send_request("PUT", "/api/mode", json.dumps({"mode": mode}).encode())
    environment.wait_until(
        mode, lambda status: status.mode == mode and environment.reload_count > previous_count
    )


def inject_faults(environment: SoakEnvironment, round_index: int, rng: random.Random) -> None:
    """Inject each fault once, in random order."""
    outages = [
        outage(environment, round_index)
        for outage in (_interrupt_broker, _interrupt_disk, _interrupt_sensors)
    ]
    faults = [_inject_camera_fault, _inject_webhook_fault, _corrupt_config, _replace_model]
    settings = _get_config_changes(round_index, environment.webhook.server_port)
    # Each outage is two steps: its start and its end.
    steps: list[Callable[[], None]] = [partial(next, outage, None) for outage in 2 * outages]
    steps += [partial(fault, environment, round_index) for fault in faults]
    steps += [partial(environment.edit_config, key, value) for key, value in settings.items()]
    rng.shuffle(steps)
    for step in steps:
        step()
        environment.scrape_frame_counts()
    _simulate_user(environment, round_index)


def _wait_for_problem(environment: SoakEnvironment, component: str) -> None:
    environment.wait_until(f"{component} problem", lambda status: component in status.problems)
