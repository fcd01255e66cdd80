"""Cameras whose exposure or focus converges after a start, on a clock that their frames advance."""

import threading

import cv2
import numpy as np
import pytest

from bench.support.clips import NoisySensor
from edgeexit.camera import Box
from edgeexit.camera.backend import CaptureBackend
from edgeexit.camera.live import LiveSource
from edgeexit.config.camera import CameraSettings
from edgeexit.errors import EdgeExitError
from tests.camera.fakes import read_until
from tests.camera.scenes import add_subject, create_background

SIZE = (320, 240)
SCENE = create_background(SIZE)
SENSOR = NoisySensor(SIZE, noise=2, drift=0)


class ConvergingBackend(CaptureBackend):
    """Runs at `fps`, regardless of the request, and fails after its first published frame."""

    decodes_lazily = True

    def __init__(self, clock, fps, render_scene):
        self.clock, self.fps, self.render_scene = clock, fps, render_scene
        self.frame_count, self.is_published = 0, False

    def grab_frame(self):
        if self.is_published:
            raise EdgeExitError("Ended.")
        self.frame_count += 1
        self.clock.now += 1 / self.fps

    def retrieve_frame(self):
        seconds, self.is_published = (self.frame_count - 1) / self.fps, True

        def decode_frame():
            # Settling decodes each frame at once, but the reader decodes a published frame.
            self.is_published = threading.current_thread() is threading.main_thread()
            return self.render_scene(seconds)

        return decode_frame

    def close(self):
        pass


@pytest.fixture
def measure_settling(clock, convert):
    def measure_seconds(fps, render_scene):
        """Return the seconds from the camera's first frame to the first one that is read."""
        backend = ConvergingBackend(
            clock, fps, lambda time: convert(SENSOR.expose(render_scene(time), 0))
        )
        with LiveSource(lambda _: backend, CameraSettings(timeout_seconds=60), clock) as source:
            source.set_fps(5)
            read_until(source, lambda frame: frame)
        return (backend.frame_count - 1) / fps

    return measure_seconds


@pytest.mark.parametrize("gain", [8, 30, 1.3, 0.2, 0.01])
@pytest.mark.parametrize(
    ("fps", "ramp_start", "ramp_end"), [(5, 1.2, 3.6), (15, 0.4, 1.2), (30, 0.2, 1.5)]
)
def test_settling_exposure_ramp_delays_the_first_frame(
    measure_settling, gain, fps, ramp_start, ramp_end
):
    def render_scene(time):
        return cv2.convertScaleAbs(
            SCENE, alpha=gain ** np.clip((ramp_end - time) / (ramp_end - ramp_start), 0, 1)
        )

    if gain == 1.3 and fps == 5:
        ramp_end = 2.4  # A small error is corrected sooner.
    assert ramp_end <= measure_settling(fps, render_scene) <= ramp_end + 1.8


def test_settling_autofocus_delays_the_first_frame(measure_settling):
    texture = cv2.resize(np.random.default_rng(0).integers(0, 60, (120, 160, 3), np.uint8), SIZE)

    def render_scene(time):
        return cv2.GaussianBlur(cv2.add(SCENE, texture), None, max(0.1, 1.6 - time))

    assert 1.3 <= measure_settling(15, render_scene) <= 2.2


def test_settling_moving_subject_adds_no_delay(measure_settling):
    def render_scene(time):
        return add_subject(SCENE, Box(round(40 * time), 80, 80, 80))

    assert measure_settling(15, render_scene) < 0.8


@pytest.mark.parametrize("level", [0, 255])
def test_settling_black_or_white_scene_ends_before_the_timeout(measure_settling, level):
    assert measure_settling(15, lambda _: np.full_like(SCENE, level)) < 2.5


def test_settling_flickering_scene_ends_at_the_timeout(measure_settling):
    def render_scene(time):
        return cv2.convertScaleAbs(SCENE, alpha=1 + 0.2 * np.sin(20 * time))

    assert 5 <= measure_settling(15, render_scene) < 5.3
