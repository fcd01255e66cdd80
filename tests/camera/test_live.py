"""`LiveSource`, on a backend whose frames the test supplies one by one."""

import logging
import math
import queue
import threading
import time

import numpy as np
import pytest

from edgeexit.camera import Box
from edgeexit.camera.backend import CaptureBackend
from edgeexit.camera.live import LiveSource
from edgeexit.config.camera import CameraSettings
from edgeexit.errors import EdgeExitError
from tests.camera.fakes import read_until
from tests.camera.scenes import add_subject, create_background
from tests.waiting import TIMEOUT_S


def create_numbered_image(number):
    image = np.full((8, 8, 3), number, np.uint8)
    image[4:] = 255 - number
    return image


class ScriptedBackend(CaptureBackend):
    def __init__(self, clock, decodes_lazily=True, **settings):
        self.decodes_lazily = decodes_lazily
        self.open_error = None
        self.opened_fps, self.decoded = [], []
        self.is_idle = threading.Event()
        self.source = LiveSource(
            self.open_backend, CameraSettings(settle_seconds=0, **settings), clock
        )

    def open_backend(self, fps):
        self.thread = threading.current_thread()
        self.opened_fps.append(fps)
        if self.open_error:
            raise self.open_error
        self._incoming = queue.Queue()
        return self

    def grab_frame(self):
        self.is_idle.set()
        self._current = self._incoming.get()
        if isinstance(self._current, Exception):
            raise self._current

    def retrieve_frame(self):
        image = self._current
        if self.decodes_lazily:
            return lambda: self._decode_image(image)
        self._decode_image(image)
        return lambda: image

    def _decode_image(self, image):
        self.decoded.append(None if image is None else image[0, 0, 0])
        return image

    def interrupt(self):
        self.is_idle.clear()
        self._incoming.put(EdgeExitError("Unplugged."))

    def close(self):
        pass

    def start_capture(self):
        read_until(self.source, lambda _: self.is_idle.is_set())
        self.source.read(0)

    def send_frames(self, *images):
        for image in images:
            self.is_idle.clear()
            self._incoming.put(image)
            assert self.is_idle.wait(TIMEOUT_S)

    def send_and_read(self, image):
        self.start_capture()
        self.send_frames(image)
        return self.source.read(0)


def test_read_several_pending_frames_decodes_only_the_latest(clock):
    backend = ScriptedBackend(clock)
    with backend.source as source:
        backend.start_capture()
        backend.send_frames(*map(create_numbered_image, range(5)))
        assert source.read(0).picture[0, 0, 0] == 4
        assert source.read(0) is None
        assert (backend.decoded, source.frame_count) == ([4], 5)


def test_read_eager_backend_decodes_only_for_a_reader(clock):
    backend = ScriptedBackend(clock, decodes_lazily=False)
    with backend.source as source:
        backend.send_and_read(create_numbered_image(0))
        backend.send_frames(create_numbered_image(1))
        assert source.read(0).picture[0, 0, 0] == 1  # A reader that missed no frame need not wait.
        backend.send_frames(*map(create_numbered_image, range(2, 10)))
        assert backend.send_and_read(create_numbered_image(10)).picture[0, 0, 0] == 10
        backend.send_frames(*map(create_numbered_image, range(11, 20)))
        assert backend.send_and_read(create_numbered_image(20)).picture[0, 0, 0] == 20
    assert backend.decoded == [0, 1, 2, 10, 20]


def test_read_stale_frame_is_dropped(clock):
    backend = ScriptedBackend(clock)
    with backend.source as source:
        backend.start_capture()
        backend.send_frames(create_numbered_image(1))
        clock.now += 60
        assert read_until(source, lambda frame: frame or source.state == "failed") is None


def test_read_repeated_failure_backs_off_and_logs_once(clock, caplog):
    backend = ScriptedBackend(clock)
    backend.open_error = EdgeExitError("Busy.")
    with backend.source as source, caplog.at_level(logging.INFO):
        for attempt, delay in enumerate([1, 2, 4, 8, 15, 30, 30], 1):
            read_until(source, lambda _, n=attempt: len(backend.opened_fps) == n)
            backend.thread.join(TIMEOUT_S)
            assert not backend.thread.is_alive()
            source.read(0)  # Handles the failure before the clock advances.
            clock.now += delay - 0.5
            source.read(0.02)
            assert (len(backend.opened_fps), source.state) == (attempt, "failed")
            clock.now += 0.5
        backend.open_error = None
        assert backend.send_and_read(create_numbered_image(1))
    assert caplog.messages == ["Busy. Trying again.", "The camera (auto) works again."]


def test_read_unexpected_exception_reports_only_its_type(clock):
    backend = ScriptedBackend(clock)
    backend.open_error = ValueError("rtsp://me:secret@camera")
    with backend.source as source:
        read_until(source, lambda _: source.state == "failed")
        assert source.error == "Reading the camera failed with ValueError."


def test_read_blocked_open_fails_without_a_second_attempt(clock):
    release, attempts = threading.Event(), []

    def open_backend(fps):
        attempts.append(fps)
        release.wait(TIMEOUT_S)
        raise EdgeExitError("Too late.")

    source = LiveSource(open_backend, CameraSettings(), clock)
    for _ in range(8):
        assert source.read(0.01) is None
        clock.now += 20
    read_until(source, lambda _: attempts)
    assert (len(attempts), source.state) == (1, "failed")
    assert "stuck" in source.error
    release.set()
    source.close()


def test_read_no_frame_waits_for_the_timeout(clock):
    backend = ScriptedBackend(clock)
    backend.open_error = EdgeExitError("Busy.")
    started = time.monotonic()
    assert backend.source.read(0.1) is None
    assert time.monotonic() - started >= 0.1


def test_read_frozen_camera_fails_until_the_image_changes(clock):
    backend = ScriptedBackend(clock, frozen_seconds=3)
    with backend.source as source:
        assert backend.send_and_read(create_numbered_image(1))
        clock.now += 3
        assert backend.send_and_read(create_numbered_image(1)) is None
        assert "frozen" in source.error
        clock.now += 1
        assert backend.send_and_read(create_numbered_image(1)) is None
        clock.now += 2
        assert backend.send_and_read(create_numbered_image(2))


@pytest.mark.parametrize(
    ("image", "seconds"), [(create_numbered_image(1) * 0, 3), (create_numbered_image(1), 0)]
)
def test_read_black_image_or_disabled_check_is_not_frozen(clock, image, seconds):
    backend = ScriptedBackend(clock, frozen_seconds=seconds)
    with backend.source:
        for _ in range(4):
            assert backend.send_and_read(image)
            clock.now += 3


def test_read_corrupt_frames_are_skipped_and_then_fail(clock):
    backend = ScriptedBackend(clock)
    with backend.source as source:
        assert backend.send_and_read(None) is None
        assert backend.send_and_read(create_numbered_image(1))
        for _ in range(10):
            backend.send_and_read(None)
        assert "damaged" in source.error


def test_set_fps_increase_is_immediate_and_decrease_is_delayed(clock):
    backend = ScriptedBackend(clock, timeout_seconds=600)
    with backend.source as source:
        source.set_fps(2)
        backend.start_capture()
        source.set_fps(12)
        backend.start_capture()
        source.set_fps(14)
        source.read(0)
        source.set_fps(1)
        source.read(0)
        clock.now += 59
        backend.start_capture()
        assert backend.opened_fps == [5, 15]
        clock.now += 1
        backend.start_capture()
        assert backend.opened_fps == [5, 15, 5]


@pytest.mark.parametrize(
    ("max_fps", "requested_fps", "expected_fps"),
    [
        (None, None, 15),
        (8, None, 8),
        (8, 20, 8),
        (60, 40, 60),
        (0.2, None, 5),
        (1, 2, 5),
        (None, 0.1, 15),
        (1, 0.1, 15),
    ],
)
def test_set_fps_is_capped_by_the_fps_setting(clock, max_fps, requested_fps, expected_fps):
    backend = ScriptedBackend(clock, fps=max_fps)
    with backend.source as source:
        source.set_fps(requested_fps)
        backend.start_capture()
    assert backend.opened_fps == [expected_fps]


@pytest.mark.parametrize(("seconds", "start_count"), [(2, 1), (10, 2), (math.inf, 2)])
def test_set_idle_period_only_a_long_one_stops_the_camera(clock, seconds, start_count):
    backend = ScriptedBackend(clock)
    with backend.source as source:
        backend.send_and_read(create_numbered_image(1))
        source.set_idle_period(seconds)
        assert backend.send_and_read(create_numbered_image(2))
        assert (len(backend.opened_fps), source.frame_count) == (start_count, 2)


def test_read_fps_below_the_minimum_sensor_rate_drops_surplus_frames(clock):
    backend, frame_count = ScriptedBackend(clock, fps=1), 0
    with backend.source:
        for number in range(50):
            frame_count += backend.send_and_read(create_numbered_image(number)) is not None
            clock.now += 0.2
    assert frame_count in (10, 11)


def test_read_after_a_single_frame_session_starts_at_a_high_fps(clock):
    backend = ScriptedBackend(clock)
    with backend.source as source:
        source.set_fps(0.5)
        backend.send_and_read(create_numbered_image(1))
        source.set_idle_period(math.inf)
        backend.send_and_read(create_numbered_image(2))
    assert backend.opened_fps == [5, 15]


def test_set_idle_period_failed_camera_clears_the_error(clock):
    backend = ScriptedBackend(clock)
    backend.open_error = EdgeExitError("Busy.")
    with backend.source as source:
        read_until(source, lambda _: source.state == "failed")
        source.set_idle_period(math.inf)
        assert (source.state, source.error) == ("off", None)
        backend.open_error = None
        assert (source.read(0), source.state) == (None, "starting")
        assert backend.send_and_read(create_numbered_image(1))


@pytest.mark.parametrize(("interval", "min_silence", "max_silence"), [(7, 20, 22), (0.1, 5, 6)])
def test_read_stream_timeout_adapts_to_the_frame_interval(
    clock, interval, min_silence, max_silence
):
    backend = ScriptedBackend(clock, source="rtsp://camera.invalid/live")
    backend.is_local = False
    with backend.source as source:
        for number in range(12):
            assert backend.send_and_read(create_numbered_image(10 * number))
            clock.now += interval
            assert (source.read(0), source.state) == (None, "running")
        clock.now += min_silence - interval
        assert (source.read(0), source.state) == (None, "running")
        clock.now += max_silence - min_silence
        assert (source.read(0), source.state) == (None, "failed")


@pytest.mark.parametrize(("changed_fraction", "is_frozen"), [(0.15, True), (0.9, False)])
def test_read_stream_codec_jitter_is_frozen_and_sensor_noise_is_not(
    clock, changed_fraction, is_frozen
):
    backend = ScriptedBackend(clock, source="rtsp://camera.invalid/live", frozen_seconds=10)
    backend.is_local = False
    scene, rng = create_background((160, 120)), np.random.default_rng(0)
    with backend.source as source:
        for _ in range(16):
            jitter = rng.integers(1, 3, (120, 160, 1), np.uint8)
            backend.send_and_read(
                scene + jitter * (rng.random(jitter.shape) < changed_fraction / 2)
            )
            clock.now += 1
        assert ("frozen" in (source.error or "")) == is_frozen
        # There is no backoff, so a subject in a merely static scene is read immediately.
        assert backend.send_and_read(add_subject(scene, Box(50, 50, 10, 10)))
