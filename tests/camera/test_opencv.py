import logging
import time

import cv2
import numpy as np
import pytest

from edgeexit.camera import open_source
from edgeexit.config.camera import CameraSettings
from tests.camera.fakes import ORANGE_BGR, FakeStream, read_next_frame, read_until
from tests.waiting import wait_until


def get_color(frame):
    return frame.picture[100, 100].astype(int)


def test_stream_connection_lost_fails_and_reconnects(clock):
    with FakeStream() as stream, open_source(CameraSettings(source=stream.url), clock) as source:
        assert np.abs(get_color(read_next_frame(source)) - ORANGE_BGR).max() <= 2
        assert not source.is_powered
        stream.fault = "down"
        read_until(source, lambda _: source.state == "failed")
        assert "has stopped" in source.error
        stream.fault, stream.image = None, np.zeros((120, 160, 3), np.uint8)
        clock.now += 1
        assert read_next_frame(source).picture.shape == (120, 160, 3)


@pytest.mark.parametrize("suffix", ["", ".jpg", ".cgi?channel=1"])
def test_stream_snapshot_url_is_polled(suffix, caplog):
    with FakeStream(snapshot=True, password="secret") as stream:
        settings = CameraSettings(source=stream.url + suffix, fps=20)
        with open_source(settings) as source:
            assert np.abs(get_color(read_next_frame(source)) - ORANGE_BGR).max() <= 2
            stream.image = np.zeros((240, 320, 3), np.uint8)
            read_until(source, lambda frame: frame and not get_color(frame).any())
            read_until(source, lambda _: source.frame_count >= 5)
            assert not caplog.messages
            stream.fault = "down"
            read_until(source, lambda _: source.state == "failed")


def test_stream_snapshot_url_is_polled_no_faster_than_fps():
    started_at = time.monotonic()
    with FakeStream(snapshot=True) as stream:
        with open_source(CameraSettings(source=stream.url, fps=5)) as source:
            read_until(source, lambda _: source.frame_count >= 4)
        assert stream.request_count <= 1 + 5 * (time.monotonic() - started_at)


def test_stream_frame_interval_above_timeout_does_not_fail(caplog):
    with FakeStream(fps=1 / 1.4) as stream:
        settings = CameraSettings(source=stream.url, timeout_seconds=1)
        with open_source(settings) as source:
            read_until(source, lambda _: source.frame_count >= 4 or source.error)
    assert not caplog.messages


def test_stream_hung_server_times_out(clock):
    with FakeStream() as stream:
        stream.fault = "hung"
        with open_source(CameraSettings(source=stream.url, timeout_seconds=0.1), clock) as source:
            read_until(source, lambda _: source.state == "failed")
            assert "did not open" in source.error


def test_stream_oversized_jpeg_header_counts_as_corrupt(clock, monkeypatch):
    jpeg = cv2.imencode(".jpg", np.zeros((240, 320, 3), np.uint8))[1].tobytes()
    huge = jpeg.replace(b"\x08\x00\xf0\x01\x40", b"\x08\xf0\x00\xf0\x00")
    with FakeStream() as stream, open_source(CameraSettings(source=stream.url), clock) as source:
        read_next_frame(source)
        monkeypatch.setattr(cv2, "imencode", lambda *_: (True, np.frombuffer(huge, np.uint8)))
        read_until(source, lambda _: source.state == "failed")
        assert "damaged frames" in source.error


def test_stream_unread_jpeg_frames_are_not_decoded(clock, monkeypatch):
    decoded, imdecode = [], cv2.imdecode
    monkeypatch.setattr(
        cv2, "imdecode", lambda *arguments: decoded.append(1) or imdecode(*arguments)
    )
    with FakeStream() as stream, open_source(CameraSettings(source=stream.url), clock) as source:
        read_next_frame(source)
        expected_count = stream.sent_frame_count + 5
        wait_until(lambda: stream.sent_frame_count >= expected_count)
        read_next_frame(source)
    assert len(decoded) == 2


@pytest.mark.parametrize(
    ("login", "query", "is_authorized"),
    [("me:s3cret%2F%40@", "", True), ("me:s3cret@", "", False), ("", "?password=s3cret", False)],
)
def test_stream_password_is_never_shown(
    clock, capfd, caplog, monkeypatch, login, query, is_authorized
):
    monkeypatch.setenv("OPENCV_FFMPEG_LOGLEVEL", "48")
    with FakeStream(password="s3cret/@") as stream, caplog.at_level(logging.DEBUG):
        address = f"http://{login}{stream.url.partition('@')[2]}{query}"
        settings = CameraSettings(source=address)
        with open_source(settings, clock) as source:
            frame = read_until(source, lambda frame: frame or source.state == "failed")
            assert (frame is not None) == is_authorized
            stream.fault = "down"
            read_until(source, lambda _: source.state == "failed")
    outputs = [*capfd.readouterr(), caplog.text, source.name, source.error, repr(settings)]
    assert "s3cret" not in "".join(outputs)


@pytest.fixture
def webcam(tmp_path, monkeypatch):
    """A fake `cv2.VideoCapture` for a USB camera whose device node is under `tmp_path`."""

    class Webcam:
        node = tmp_path / "dev/v4l/by-id/usb-Acme_Cam-video-index0"
        is_busy = False

        def __init__(self, path, backend):
            assert (path, backend) == (str(self.node), cv2.CAP_V4L2)
            self.properties = {}
            self.set = self.properties.__setitem__

        def isOpened(self):  # noqa: N802
            return not self.is_busy

        def grab(self):
            time.sleep(0.005)
            return self.node.exists()

        def retrieve(self):
            size = [
                self.properties[p] for p in (cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH)
            ]
            return True, np.full((*size, 3), ORANGE_BGR, np.uint8)

        def release(self):
            pass

    Webcam.node.parent.mkdir(parents=True)
    (tmp_path / "dev/video10").touch()  # One of the Pi's hardware codecs.
    monkeypatch.setattr(cv2, "VideoCapture", Webcam)
    return Webcam


def test_auto_source_usb_camera_absent_busy_or_unplugged_is_reported(
    csi_camera, webcam, clock, tmp_path
):
    csi_camera.configure(fault="missing")
    with open_source(CameraSettings(settle_seconds=0), clock, root=tmp_path) as source:
        read_until(source, lambda _: source.error)
        assert "No camera was found" in source.error
        webcam.node.touch()
        webcam.is_busy = True
        clock.now += 1
        read_until(source, lambda _: "busy or is not a camera" in source.error)
        webcam.is_busy = False
        clock.now += 2
        assert read_next_frame(source).picture.shape == (480, 640, 3)
        webcam.node.unlink()
        read_until(source, lambda _: source.error)
        assert "unplugged" in source.error


@pytest.mark.parametrize(("source", "message"), [(3, "no camera at"), (10, "not a camera")])
def test_usb_source_missing_or_invalid_device_is_reported(clock, tmp_path, source, message):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/video10").touch()
    with open_source(CameraSettings(source=source), clock, root=tmp_path) as camera:
        read_until(camera, lambda _: camera.error)
        assert message in camera.error
