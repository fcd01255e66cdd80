import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.support.clips import NoisySensor, convert_to_yuv
from edgeexit.camera import Box, MotionGate, SubjectFinder
from edgeexit.config.camera import MotionSettings
from tests.camera.scenes import add_cloud_shadow, add_subject, create_background

SCENE = create_background()
SENSOR = NoisySensor((640, 480), drift=0)


@pytest.fixture
def run_gate(convert):
    def find_passed_frames(images, region=(0, 0, 1, 1), sensor=SENSOR, **motion):
        """Return the indices of the frames that pass the gate, at 15 fps."""
        gate = MotionGate(MotionSettings(**motion), region)
        frames = (convert(sensor.expose(image, n / 15)) for n, image in enumerate(images))
        return [n for n, frame in enumerate(frames) if gate.check(frame, n / 15)]

    return find_passed_frames


@pytest.mark.parametrize("noise", [4, 15])
def test_gate_noise_and_lighting_drift_are_not_motion(run_gate, noise):
    assert run_gate([SCENE] * 100, sensor=NoisySensor((640, 480), noise, drift=0.4)) == [0]


def test_gate_cloud_shadow_is_not_motion(run_gate):
    assert run_gate(add_cloud_shadow(SCENE, edge) for edge in np.linspace(-0.5, 1.5, 30)) == [0]


@pytest.mark.parametrize(("gain", "offset"), [(0.6, 0), (1.4, 0), (1, 20)])
def test_gate_exposure_jump_is_not_motion(run_gate, gain, offset):
    assert run_gate([SCENE, cv2.convertScaleAbs(SCENE, alpha=gain, beta=offset)]) == [0]


@pytest.mark.parametrize("corner", [(0, 0), (301, 217), (628, 468)])
def test_gate_small_subject_passes_on_entry_and_exit(run_gate, corner):
    with_subject = add_subject(SCENE, Box(*corner, 12, 12))
    assert run_gate([SCENE, SCENE, with_subject, with_subject, SCENE, SCENE]) == [0, 2, 4]


def test_gate_low_contrast_subject_after_dimming_passes(run_gate):
    dimmed = [cv2.convertScaleAbs(SCENE, alpha=alpha) for alpha in np.linspace(1, 0.65, 10)]
    with_subject = dimmed[-1].copy()
    with_subject[200:230, 300:330] += 30
    assert run_gate([*dimmed, with_subject]) == [0, 10]


def test_gate_slow_change_accumulates_and_passes(run_gate):
    changed = add_subject(SCENE, Box(100, 100, 60, 60))
    steps = np.linspace(0, 0.3, 60)
    assert 2 <= len(run_gate(cv2.addWeighted(SCENE, 1 - s, changed, s, 0) for s in steps)) <= 5


@pytest.mark.parametrize(
    ("before", "after", "columns"),
    [
        ((0, 0, 200), (0, 102, 0), 640),  # Another colour with the same luma.
        ((120, 120, 120), (20, 20, 20), 640),  # A lamp is switched off.
        ((120, 120, 120), (80, 80, 80), 250),  # A plain door opens.
        ((120, 120, 120), (170, 170, 170), 420),
    ],
)
def test_gate_untextured_change_passes(run_gate, before, after, columns):
    first = np.full((480, 640, 3), before, np.uint8)
    second = first.copy()
    second[:, :columns] = after
    assert run_gate([first, second]) == [0, 1]


def test_gate_color_only_change_during_motion_passes(run_gate):
    grey = np.full((480, 640, 3), 110, np.uint8)
    moving = [add_subject(grey, Box(left, 100, 60, 60)) for left in (100, 140)]
    tinted = moving[-1].copy()
    tinted[300:324, 400:424] = (110, 95, 139)  # The same luma as `grey`.
    assert run_gate([grey, *moving, tinted, tinted]) == [0, 1, 2, 3]


@pytest.mark.parametrize("gain", [0.45, 0.7, 1.6, 2.2])
def test_gate_exposure_jump_during_motion_is_not_motion(run_gate, gain):
    with_subject = add_subject(SCENE, Box(100, 100, 60, 60))
    assert run_gate([SCENE, with_subject, cv2.convertScaleAbs(with_subject, alpha=gain)]) == [0, 1]


def test_gate_reused_array_is_compared_with_its_earlier_content():
    gate, buffer = MotionGate(MotionSettings()), SCENE.copy()
    gate.check(buffer, 0)
    buffer[:] = add_subject(SCENE, Box(100, 100, 60, 60))
    assert gate.check(buffer, 0.1)


def test_gate_masks_and_region_are_fractions_of_the_whole_frame(run_gate):
    images = [SCENE]
    for left in (100, 400, 560):
        images.append(add_subject(images[-1], Box(left, 200, 40, 40)))
    mask = (400 / 640, 200 / 480, 40 / 640, 40 / 480)
    assert run_gate(images, masks=(mask,)) == [0, 1, 3]
    assert run_gate(images, region=(0.5, 0, 0.5, 1), masks=(mask,)) == [0, 3]


def test_gate_refresh_passes_without_motion():
    gate = MotionGate(MotionSettings(refresh_seconds=10))
    results = [(gate.check(SCENE, time), gate.has_motion) for time in (0, 9, 10, 19)]
    assert results == [(True, True), (False, False), (True, False), (False, False)]
    gate.reset()
    assert gate.check(SCENE, 19.5)
    assert gate.check(SCENE[:240], 19.6)


def test_gate_disabled_passes_every_frame_and_reports_motion():
    gate = MotionGate(MotionSettings(gate=False))
    gate.check(SCENE, 0)
    assert (gate.check(SCENE, 1), gate.has_motion) == (True, False)


@st.composite
def draw_area(draw):
    left, top = draw(st.floats(0, 0.99)), draw(st.floats(0, 0.99))
    return left, top, draw(st.floats(0.001, 1 - left)), draw(st.floats(0.001, 1 - top))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(1, 400),
    st.integers(1, 400),
    draw_area(),
    st.lists(draw_area(), max_size=2),
    st.booleans(),
)
def test_gate_and_finder_any_size_region_and_masks_stay_in_bounds(
    width, height, region, masks, is_yuv
):
    motion = MotionSettings(masks=tuple(masks))
    gate, finder = MotionGate(motion, region), SubjectFinder(motion, region)
    first = SCENE[:height, :width]
    second = add_subject(first, Box.from_area((0.2, 0.2, 0.6, 0.6), first))
    if is_yuv:
        padding = ((0, height % 2), (0, width % 2), (0, 0))
        first, second = (
            convert_to_yuv(np.pad(i, padding))[:height, :width] for i in (first, second)
        )
    assert [gate.check(first, time) for time in (0, 1)] == [True, False]
    assert finder.find(first, 0) == []
    gate.check(second, 2)
    region_box = Box.from_area(region, first)
    for box in finder.find(second, 2):
        assert region_box.left <= box.left < box.right <= region_box.right
        assert region_box.top <= box.top < box.bottom <= region_box.bottom
