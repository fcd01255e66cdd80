import base64
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.runtime.inference import Answer
from edgeexit.service.web.preview import explain_exit
from tests.models import COLOURS, create_colour_image, get_colour_bundle
from tests.service.harness import ROOT, run_cli
from tests.service.live_service import require_program, write_relabelled_model
from tests.waiting import TIMEOUT_S, wait_until

pytestmark = pytest.mark.usefixtures("two_operating_points")


def decode_jpeg(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)


def test_preview_contains_image_and_predictions(live_service):
    live_service.image = np.hstack(
        [create_colour_image(name, (1080, 960)) for name in ("red", "blue")]
    )
    live_service.start("regions = {a = {area = [0, 0, 0.5, 1]}, b = {area = [0.5, 0, 0.5, 1]}}")
    frame = live_service.send_request("/api/view").json
    image = decode_jpeg(base64.b64decode(frame["jpeg"]))
    assert image.shape == (540, 960, 3)
    assert np.abs(image[200, 200].astype(int) - COLOURS["red"]).max() < 4
    predictions = [
        (item["region"], item["box"], item["label"], item["exit"]) for item in frame["answers"]
    ]
    assert predictions == [
        ("a", [0, 0, 960, 1080], "red", 1),
        ("b", [960, 0, 960, 1080], "blue", 1),
    ]
    assert (
        live_service.send_request(f"/api/view?after={frame['number']}").json["number"]
        > frame["number"]
    )


def test_preview_encodes_each_frame_once_and_only_on_request(live_service, monkeypatch):
    def wait_for_frames():
        metrics = live_service.send_request("/metrics").body
        wait_until(
            lambda: (
                parse_frame_count(live_service.send_request("/metrics").body)
                > parse_frame_count(metrics) + 10
            )
        )

    def parse_frame_count(text):
        return float(text.partition(b"\nedgeexit_frames_total ")[2].split()[0])

    encoded, encode = [], cv2.imencode
    monkeypatch.setattr(cv2, "imencode", lambda *args: encoded.append(1) or encode(*args))
    live_service.image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    live_service.start(events="snapshots = false")
    wait_for_frames()
    assert not encoded
    with ThreadPoolExecutor(8) as clients:
        numbers = set(
            clients.map(lambda _: live_service.send_request("/api/view").json["number"], range(16))
        )
    wait_for_frames()
    assert len(encoded) == len(numbers)

    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.settimeout(TIMEOUT_S)
        stalled.connect(("127.0.0.1", live_service.port))
        stalled.sendall(b"GET /api/view HTTP/1.1\r\nHost: localhost\r\n\r\n" * 200)
        wait_for_frames()
        assert live_service.send_request("/api/view").json["number"] > max(numbers)


def test_api_returns_history_events_and_snapshots(live_service):
    live_service.sysfs.set_temperature(51)
    live_service.start().show_scene("green")
    live_service.show_scene("red")
    # After a slow start, the first interval has no frame.
    recent_intervals = live_service.service.telemetry.counters.recent_intervals
    wait_until(lambda: any(interval.frames for interval in recent_intervals.copy()))
    unwritten = live_service.send_request("/api/history?seconds=60").json
    live_service.service.telemetry.request_flush()
    written = live_service.send_request("/api/history?seconds=86400").json
    for points in (unwritten, written):
        assert {point["temperature_c"] for point in points} == {51}
        assert max(point["fps"] for point in points) > 0
        assert min(point["watts"] for point in points) > 0
    assert sum(point["seconds"] for point in written) <= live_service.status.uptime_s + 0.1

    # The status shows a state before its event is logged.
    wait_until(lambda: len(live_service.send_request("/api/events").json) >= 2)
    red, green = live_service.send_request("/api/events").json
    assert live_service.send_request(f"/api/events?before={red['time']}").json == [green]
    snapshot = decode_jpeg(live_service.send_request(f"/api/snapshots/{red['snapshot']}").body)
    assert np.abs(snapshot[9, 9].astype(int) - COLOURS["red"]).max() < 4
    for escaping_path in ("../../edgeexit.toml", "..%2Flog.sqlite", "%2Fetc%2Fhostname", "red/%00"):
        assert live_service.send_request(f"/api/snapshots/{escaping_path}").status == 404


def test_api_invalid_request_returns_error_and_changes_nothing(live_service):
    before = live_service.start().path.read_bytes()
    for path, method, body, status, cause in [
        ("/api/mode", "PUT", {"mode": "ecco"}, 400, "Did you mean 'eco'"),
        ("/api/mode", "PUT", {"mode": 'eco"\nmodel = "x'}, 400, "no mode"),
        ("/api/mode", "PUT", "eco", 400, "JSON"),
        ("/api/mode", "PUT", b'{"mode": "\xff"}', 400, "JSON"),
        ("/api/mode", "PUT", "[" * 20_000, 413, "Too Large"),
        ("/api/mode", "GET", None, 405, "Not Allowed"),
        ("/api/teaching", "PUT", {"keep_unsure": 10**6}, 400, "2000"),
        ("/api/capture", "POST", {"label": "../up"}, 400, "cannot name a directory"),
        ("/api/capture", "POST", {"label": "a", "count": 0}, 400, "1 to 10,000"),
        ("/api/capture", "POST", {"label": "a", "seconds": -1}, 400, "31 days"),
        ("/api/capture", "POST", {"label": "a", "region": "door"}, 400, "no region"),
        ("/api/history?seconds=nan", "GET", None, 400, "seconds"),
        ("/api/pictures?label=..", "GET", None, 400, "cannot name a directory"),
        ("/api/pictures/..%2F..%2Flog", "DELETE", None, 404, "no longer exists"),
        ("/api/pictures.zip", "GET", None, 404, "No image"),
        ("/api/model/rollback", "POST", None, 400, "no earlier model"),
    ]:
        response = live_service.send_request(path, method, body)
        assert (response.status, cause in response.json["error"]) == (status, True), (
            path,
            response.body,
        )
    assert live_service.path.read_bytes() == before


def test_api_saved_setting_preserves_config_comments_and_permissions(live_service):
    live_service.start("# my camera").path.chmod(0o600)
    assert live_service.send_request("/api/mode", "PUT", {"mode": " Full"}).json == {"mode": "full"}
    assert live_service.send_request("/api/teaching", "PUT", {"keep_unsure": 7}).status == 204
    wait_until(lambda: live_service.send_request("/api/teaching").json["keep_unsure"] == 7)
    wait_until(lambda: live_service.status.active_mode == "full")
    assert "# my camera" in live_service.path.read_text()
    assert live_service.path.stat().st_mode & 0o777 == 0o600


def test_metrics_escape_labels_and_pass_promtool(live_service):
    label = 'a "b"\\n} 1'
    write_relabelled_model(live_service.directory / "colours.edgeexit", ["blue", label, "red"])
    live_service.sysfs.set_temperature(51)
    live_service.sysfs.set_battery(80)
    live_service.start(**{"power.battery": "capacity_wh = 10"}).show_scene("green", label)
    wait_until(lambda: live_service.service.telemetry.counters.event_counts)
    wait_until(lambda: live_service.status.hours_left and live_service.status.battery_percent)
    text = live_service.send_request("/metrics").body
    families = text_string_to_metric_families(text.decode())
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["edgeexit_region_state"].labels["label"] == label
    assert samples["edgeexit_events_total"].value == 1
    assert samples["edgeexit_battery_ratio"].value == 0.8
    assert samples["edgeexit_temperature_celsius"].value == 51
    assert samples["edgeexit_inference_duration_seconds_count"].value >= 1
    check = subprocess.run(
        [require_program("promtool"), "check", "metrics"],
        input=text,
        capture_output=True,
        timeout=TIMEOUT_S,
    )
    assert (check.returncode, check.stderr) == (0, b"")


def test_health_camera_failure_returns_503(live_service):
    assert live_service.start().send_request("/health").json == {"ok": True, "problems": []}
    live_service.image = None
    wait_until(lambda: live_service.send_request("/health").status == 503)
    assert live_service.send_request("/health").json == {"ok": False, "problems": ["camera"]}
    assert live_service.send_request("/api/view.jpg").status == 503


def test_preview_after_camera_failure_serves_no_stale_frame(live_service):
    assert live_service.start().send_request("/api/view?wait=25").status == 200
    live_service.image = None
    wait_until(lambda: live_service.send_request("/api/view?wait=0").status == 204)
    live_service.show_scene("red")
    assert live_service.send_request("/api/view").json["answers"][0]["label"] == "red"


def test_listener_port_in_use_keeps_classifying_and_retries(harness):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        port = other_server.getsockname()[1]
        harness.start(f"[web]\nport = {port}")
        assert harness.run_for(2, "red")
        assert f"port {port}: Address already in use" in harness.status.problems["web"]
        assert harness.status.regions["frame"].label == "red"
    harness.run_until(lambda: not harness.status.problems)
    assert f"http://localhost:{port}/" in run_cli(harness.path, "status").stdout


def test_daemon_import_loads_no_server_library():
    script = "import sys, edgeexit.service.daemon; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"aiohttp", "asyncio", "paho", "prometheus_client", "tomlkit", "PIL"} & {*imported}


def test_server_import_loads_no_config_editor():
    script = "import sys, edgeexit.service.web.server; sys.exit('tomlkit' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("measure", ["accuracy", "agreement"])
def test_status_names_calibration_measure(harness, measure):
    bundle = get_colour_bundle()
    manifest = replace(bundle.manifest, measure=measure)
    write_bundle(
        Bundle(manifest, bundle.graphs, bundle.trace), harness.directory / "colours.edgeexit"
    )
    other = "agreement" if measure == "accuracy" else "accuracy"
    output = run_cli(harness.start().path, "status").stdout.replace(str(harness.directory), "")
    assert f"% {measure}" in output
    assert other not in output
    assert getattr(harness.status, f"expected_{measure}") > 0.5
    assert getattr(harness.status, f"expected_{other}") is None


def test_each_way_of_leaving_has_its_get_reason(harness):
    operating_state = harness.start('mode = "balanced"').service.operating_state
    threshold = operating_state.plan.thresholds.confidence[0]

    def get_reason(exit_number, confidence=1.0, outcome="classified", **changes):
        return explain_exit(
            Answer(None, outcome, [], confidence, exit_number, 1.0),
            operating_state._replace(**changes),
        )

    assert f"100% confident and needs {threshold:.0%}" in get_reason(1)
    assert "deadline of 5 ms" in get_reason(1, threshold - 0.01, deadline_ms=5)
    assert "No earlier exit" in get_reason(3)
    assert "only the last" in get_reason(
        3, plan=harness.service.active_config.loaded_model.plans["full"]
    )
    assert "unlike" in get_reason(1, outcome="unknown")
    assert "`only`" in get_reason(2, outcome="ignored")


def test_api_body_with_byte_order_mark_is_parsed(live_service):
    body = '{"mode": "eco"}\r\n'.encode("utf-8-sig")
    assert live_service.start().send_request("/api/mode", "PUT", body).json == {"mode": "eco"}
