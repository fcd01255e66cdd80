"""`edgeexit serve` as a process, on real files, sockets and signals."""

import os
import random
import resource
import signal
import time

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from edgeexit.cli import main
from edgeexit.errors import EdgeExitError
from edgeexit.service.loop import Service
from edgeexit.storage.queries import read_events
from tests.camera.fakes import FakeCsiCamera, FakeStream, write_video
from tests.models import COLOURS, create_colour_image
from tests.service.harness import ServiceProcess, run_cli, run_cli_json, write_config
from tests.waiting import wait_until


def write_clip(directory):
    """Write a video with each colour for one second, and return its `[camera]` table."""
    images = [create_colour_image(name) for name in COLOURS for _ in range(10)]
    return f'[camera]\nsource = "{write_video(directory / "clip.mp4", images).name}"\n'


def has_label(label):
    return lambda status: status["regions"]["frame"]["label"] == label


def wait_for_events(state_directory):
    """Return the logged events. The status shows a state before its event is logged."""
    return wait_until(lambda: list(read_events(state_directory)))


def test_serve_on_file_source_exits_zero_and_logs_metrics(tmp_path):
    config = write_config(tmp_path, write_clip(tmp_path))
    with ServiceProcess(config) as service:
        assert service.process.wait(60) == 0
    status, report = run_cli_json(config, "status"), run_cli_json(config, "report")
    assert status["mode"] == "auto"
    assert min(status["fps"], status["joules_per_frame"], report["modes"]["auto"]["watts"]) > 0
    assert (report["frames"], report["events"]) == (30, dict.fromkeys(COLOURS, 1))
    assert "frame: green (100%) at 1.5 s" in run_cli(config, "report", "--events").stdout
    assert "of 30 frames classified" in service.journal


def test_serve_on_real_video_reads_every_frame(tmp_path, shared_data):
    video = shared_data / "video" / "car-detection.mp4"
    config = write_config(tmp_path, f'[camera]\nsource = "{video}"')
    with ServiceProcess(config) as service:
        assert service.process.wait(120) == 0
    report = run_cli_json(config, "report")
    assert 0 < report["classified"] < report["frames"] == 377


def test_serve_on_stream_switches_mode_and_hides_password(tmp_path):
    with FakeStream(create_colour_image("green"), password="hunter2") as stream:
        config = write_config(tmp_path, f'[camera]\nsource = "{stream.url}"')
        with ServiceProcess(config) as service:
            service.wait_for_status(has_label("green"))
            wait_until(lambda: run_cli_json(config, "report").get("frames"))
            with pytest.raises(EdgeExitError, match="Another `edgeexit serve`"):
                Service(config)
            run_cli(config, "mode", "eco")
            service.wait_for_status(lambda status: status["active_mode"] == "eco")
            stream.fault = "down"
            service.wait_for_status(lambda status: "camera" in status["problems"])
            service.wait_for_status(has_label(None))
            status_text = run_cli(config, "status").stdout
            service.process.send_signal(signal.SIGTERM)
            assert service.process.wait(60) == 0
    assert "unavailable" in status_text
    assert "hunter2" not in status_text + service.journal
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.glob("state/*.*"))
    assert list(run_cli_json(config, "report")["modes"]) == ["auto", "eco"]


def test_serve_on_csi_camera_keeps_colours_and_reloads_on_sighup(tmp_path):
    camera = FakeCsiCamera(tmp_path / "bin")
    camera.set_image(create_colour_image("red"))
    config = write_config(tmp_path, '[camera]\nsource = "auto"')
    with ServiceProcess(config, env=os.environ | {"PATH": camera.path}) as service:
        service.wait_for_status(has_label("red"))
        (event,) = wait_for_events(tmp_path / "state")
        snapshot = cv2.imread(str(tmp_path / "state" / "snapshots" / event.snapshot))
        assert np.abs(snapshot.mean(axis=(0, 1)) - COLOURS["red"]).max() < 4

        # The config is not saved again, so only the signal can trigger the reload.
        write_config(tmp_path, 'state_dir = "state"\n[camera]\nsource = "blue.png"\nloop = true')
        service.wait_for_status(lambda status: "config" in status["problems"])
        cv2.imwrite(str(tmp_path / "blue.png"), create_colour_image("blue"))
        service.process.send_signal(signal.SIGHUP)
        service.wait_for_status(has_label("blue"))

        config.write_text(config.read_text().replace('"state"', '"elsewhere"'))
        service.wait_for_status(has_label("blue"))
        wait_for_events(tmp_path / "elsewhere")
    assert [event.label for event in read_events(tmp_path / "elsewhere")] == ["blue"]


def test_serve_after_sigkill_loses_no_event(tmp_path):
    config = write_config(tmp_path, write_clip(tmp_path) + "loop = true\nrealtime = false")
    announced_count = 0
    for kill_count, delay in enumerate(random.Random(0).sample(range(100), 3), 1):
        with ServiceProcess(config) as service:
            wait_until(lambda service=service: "Event" in service.journal)
            time.sleep(delay / 500)
        announced_count += service.journal.count("Event")
        # An event is logged before it is announced, so a kill may fall between the two.
        assert (
            announced_count
            <= len(list(read_events(tmp_path / "state")))
            <= announced_count + kill_count
        )


def test_serve_with_full_disk_keeps_classifying(tmp_path):
    config = write_config(tmp_path, write_clip(tmp_path) + "loop = true")
    with ServiceProcess(config) as service:
        service.wait_for_status(lambda status: status["frames"])
        default_limits = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (0, default_limits[1]))
        service.wait_for_status(lambda status: "log" in status["problems"])
        logged_count = len(list(read_events(tmp_path / "state")))
        for label in ("blue", "red"):
            service.wait_for_status(has_label(label))
        recovery_time = time.time()
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, default_limits)

        def count_events_before_recovery():
            run_cli(config, "report")  # Requests a flush, but waits for it only briefly.
            return sum(event.time <= recovery_time for event in read_events(tmp_path / "state"))

        wait_until(lambda: count_events_before_recovery() >= logged_count + 2)
        service.wait_for_status(lambda status: not status["problems"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model = "gone.edgeexit"', "There is no model"),
        ('only = "gren"', "green"),
        ('[camera]\nsource = "gone.mp4"', "does not exist"),
    ],
)
def test_serve_check_with_invalid_config_names_the_cause(tmp_path, text, cause):
    assert run_cli(write_config(tmp_path), "serve", "--check").exit_code == 0
    result = run_cli(write_config(tmp_path, text), "serve", "--check")
    assert result.exit_code == 1
    assert cause in result.stderr


def test_mode_when_service_rejects_config_fails(tmp_path):
    with FakeStream(create_colour_image("green")) as stream:
        config = write_config(tmp_path, f'[camera]\nsource = "{stream.url}"')
        with ServiceProcess(config) as service:
            service.wait_for_status(has_label("green"))
            config.write_text('only = "gren"\n' + config.read_text())
            # A reload during the write reports a different error, for the empty file.
            service.wait_for_status(lambda status: "gren" in status["problems"].get("config", ""))
            result = CliRunner().invoke(main, ["mode", "eco", "--config", str(config)])
    assert result.exit_code == 1
    assert "Did you mean 'green'" in result.stderr
