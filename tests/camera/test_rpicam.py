import subprocess
import time

import numpy as np
import psutil
import pytest

from edgeexit.camera import open_source
from edgeexit.config.camera import CameraSettings
from tests.camera.fakes import ORANGE_BGR, read_next_frame, read_until


def open_csi_source(clock, **settings):
    defaults = {"source": "csi", "fps": 60, "settle_seconds": 0}
    return open_source(CameraSettings(**defaults | settings), clock)


def get_option(call, name):
    return call[call.index(name) + 1]


def get_camera_process():
    return max(psutil.Process().children(), key=psutil.Process.create_time)


def is_orange(image):
    return np.abs(image[2:].astype(int) - ORANGE_BGR).max() <= 1


def test_csi_frame_matches_the_scene(csi_camera, clock):
    scene = np.zeros((480, 640, 3), np.uint8)
    scene[:240, 320:], scene[240:, :320], scene[240:, 320:] = np.eye(3) * 200
    csi_camera.set_image(scene)
    with open_csi_source(clock, source="auto") as source:
        frame = read_next_frame(source)
        assert frame.time == clock()
        assert np.abs(frame.picture.astype(int) - scene).mean() < 1
        assert source.is_powered


@pytest.mark.parametrize(
    ("sensor", "settings", "mode", "shape"),
    [
        ("3280x2464", {}, "1640:1232", (480, 640)),
        ("4608x2592", {}, "2304:1296", (360, 640)),
        ("2592x1944", {"width": 1400}, "2592:1944", (1056, 1408)),
        ("1456x1088", {}, "1456:1088", (478, 640)),
        ("3280x2464", {"width": 1800}, "3280:2464", (1442, 1920)),
        ("3280x2464", {"width": 320, "height": 240}, "1640:1232", (288, 384)),
        ("3280x2464", {"options": "--mode 640:480"}, "640:480", (480, 640)),
    ],
)
def test_csi_any_sensor_uses_an_uncropped_mode_without_padding(
    csi_camera, clock, sensor, settings, mode, shape
):
    csi_camera.configure(sensor=sensor, align=128)
    with open_csi_source(clock, **settings) as source:
        image = read_next_frame(source).picture
    assert image.shape[:2] == shape
    assert is_orange(image)
    assert csi_camera.starts[0].count("--mode") == 1
    assert get_option(csi_camera.starts[0], "--mode") == mode


def test_csi_cropped_half_size_mode_is_skipped(csi_camera, clock):
    modes = [("1920x1080", "(960, 540)/1920x1080"), ("3840x2160", "(0, 0)/3840x2160")]
    csi_camera.configure(sensor="3840x2160", modes=modes)
    with open_csi_source(clock) as source:
        read_next_frame(source)
    assert get_option(csi_camera.starts[0], "--mode") == "3840:2160"


def test_csi_fps_far_below_one_yields_a_frame_despite_withheld_frames(csi_camera):
    with open_csi_source(time.monotonic, fps=0.2) as source:
        # At 0.2 fps, the 7 withheld frames would take 35 s.
        assert read_until(source, lambda frame: frame or source.error, timeout=30)


def test_fake_rpicam_unaligned_width_pads_rows(csi_camera):
    command = ["rpicam-vid", "--width", "100", "--height", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(128)[99:101] == bytes([135, 0])


def test_csi_options_are_passed_to_rpicam(csi_camera, clock):
    with open_csi_source(clock, source="csi:1", options="--ev -0.5 --lens-position 2") as source:
        read_next_frame(source)
    assert csi_camera.starts[0][-4:] == ["--ev", "-0.5", "--lens-position", "2"]
    assert get_option(csi_camera.starts[0], "--camera") == "1"


def test_csi_unknown_option_is_named_in_the_error(csi_camera, clock):
    with open_csi_source(clock, options="--focsu 2") as source:
        read_until(source, lambda _: source.state == "failed")
        assert "unrecognised option '--focsu'" in source.error


def test_csi_rising_exposure_drops_frames_until_settled(csi_camera):
    csi_camera.configure(dark_frames=20)
    with open_csi_source(time.monotonic, settle_seconds=30) as source:
        assert is_orange(read_next_frame(source).picture)


def test_csi_black_scene_yields_frames(csi_camera):
    csi_camera.configure(yuv=(0, 128, 128))
    with open_csi_source(time.monotonic, settle_seconds=0.2) as source:
        assert read_next_frame(source).picture[2:].max() == 0


def test_csi_verbose_stderr_does_not_block_frames(csi_camera, clock):
    csi_camera.configure(stderr_text="x" * 300_000)
    with open_csi_source(clock) as source:
        read_next_frame(source)
        read_until(source, lambda _: source.frame_count > 8)
        assert source.state == "running"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "No CSI camera"),
        ("busy", "is busy"),
        ("busy-v4l2", "is busy"),
        ("bad-format", "Unable to set format: Invalid argument"),
        ("cable", "Check its cable and the power supply"),
        ("partial", "rpicam-vid stopped"),
    ],
)
def test_csi_each_fault_is_reported_and_recovers(csi_camera, clock, fault, message):
    csi_camera.configure(fault=fault)
    with open_csi_source(clock) as source:
        assert read_until(source, lambda frame: frame or source.state == "failed") is None
        assert message in source.error
        csi_camera.configure(fault=None)
        clock.now += 1
        assert is_orange(read_next_frame(source).picture)
        assert (source.state, source.error) == ("running", None)


def test_csi_hung_process_is_killed_and_reaped(csi_camera, clock):
    with open_csi_source(clock) as source:
        read_next_frame(source)
        pid = get_camera_process().pid
        csi_camera.configure(fault="hung")

        def has_failed(_):
            clock.now += 1
            return source.state == "failed"

        read_until(source, has_failed)
        assert "sent no frame" in source.error
        read_until(source, lambda _: not psutil.pid_exists(pid))


def test_csi_idle_period_stops_the_process_and_caches_the_sensor_list(csi_camera, clock):
    with open_csi_source(clock) as source:
        read_next_frame(source)
        process = get_camera_process()
        source.set_idle_period(10)
        assert (source.state, source.is_powered) == ("off", False)
        read_next_frame(source)
        assert not process.is_running()
    assert (len(csi_camera.calls), len(csi_camera.starts)) == (3, 2)


def test_csi_missing_program_names_the_package(clock, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with open_csi_source(clock) as source:
        read_until(source, lambda _: source.state == "failed")
        assert "apt install rpicam-apps-lite" in source.error


@pytest.mark.parametrize("sensor", ["3280x0", "0x0", "3280x10", "10x99999", "9" * 30 + "x2464"])
def test_csi_implausible_sensor_size_is_ignored(csi_camera, clock, sensor):
    csi_camera.configure(sensor=sensor)
    with open_csi_source(clock) as source:
        assert read_next_frame(source).picture.shape == (480, 640, 3)


def test_csi_unexpected_frame_size_fails(csi_camera, clock):
    csi_camera.configure(stderr_text=" configuring streams: (0) 1280x720-YUV420")
    with open_csi_source(clock) as source:
        read_until(source, lambda _: source.state == "failed")
        assert "sends 1280x720 frames, but 640x480 was requested" in source.error
