import cv2
import numpy as np
import pytest

from bench.support.clips import NoisySensor, compute_iou
from edgeexit.camera import Box, SubjectFinder
from edgeexit.config.camera import MotionSettings
from tests.camera.scenes import add_cloud_shadow, add_subject, create_background

SIZE = (1280, 720)
BACKGROUND = create_background(SIZE)
SUBJECT_BOX = Box(500, 300, 160, 120)
WITH_SUBJECT = add_subject(BACKGROUND, SUBJECT_BOX)
SENSOR = NoisySensor(SIZE)


@pytest.fixture
def run_finder(convert):
    def find_boxes(images, step=1.0, region=(0, 0, 1, 1), **motion):
        """Return each frame's boxes, under noise and drifting light."""
        finder = SubjectFinder(MotionSettings(**motion), region)
        frames = (convert(SENSOR.expose(image, n * step)) for n, image in enumerate(images))
        return [finder.find(frame, n * step) for n, frame in enumerate(frames)]

    return find_boxes


@pytest.fixture
def count_boxes(run_finder):
    return lambda images, **options: [len(boxes) for boxes in run_finder(images, **options)]


@pytest.mark.parametrize("corner", [(0, 0), (503, 301), (1120, 600)])
def test_finder_any_position_gives_a_tight_box(run_finder, corner):
    expected = Box(*corner, 160, 120)
    [box] = run_finder([BACKGROUND, add_subject(BACKGROUND, expected)])[1]
    assert compute_iou(box, expected) > 0.85


def test_finder_stationary_subject_keeps_its_box_and_leaves_no_ghost(run_finder):
    results = run_finder([BACKGROUND, *[WITH_SUBJECT] * 80, BACKGROUND, BACKGROUND], step=7)
    assert len(results[1]) == 1
    assert results[1:] == [results[1]] * 80 + [[], []]


def test_finder_cloud_shadow_keeps_only_the_subject(run_finder):
    clouds = [add_cloud_shadow(WITH_SUBJECT, edge) for edge in np.linspace(-0.5, 1.5, 12)]
    results = run_finder(
        [BACKGROUND, WITH_SUBJECT, *clouds, add_cloud_shadow(BACKGROUND, 1.5)], step=0.5
    )
    assert results[1:] == [results[1]] * 13 + [[]]


def test_finder_subject_with_shadow_on_texture_is_not_a_ghost(count_boxes):
    ground = cv2.resize(np.random.default_rng(0).integers(70, 190, (90, 160, 3), np.uint8), SIZE)
    gain = cv2.circle(np.ones(SIZE[::-1], np.float32), (580, 360), 130, 0.6, cv2.FILLED)
    shaded = (ground * cv2.blur(gain, (41, 41))[..., None]).astype(np.uint8)
    assert count_boxes([ground, *[add_subject(shaded, SUBJECT_BOX)] * 3, ground]) == [0, 1, 1, 1, 0]


def test_finder_subject_in_first_frame_leaves_no_ghost_and_is_found_on_return(count_boxes):
    assert count_boxes([WITH_SUBJECT, WITH_SUBJECT, BACKGROUND, BACKGROUND, WITH_SUBJECT]) == [
        0,
        0,
        0,
        0,
        1,
    ]


def test_finder_subject_after_absorb_seconds_becomes_background(count_boxes):
    results = count_boxes(
        [BACKGROUND, *[WITH_SUBJECT] * 4, BACKGROUND, BACKGROUND], step=100, absorb_seconds=200
    )
    assert results == [0, 1, 1, 0, 0, 0, 0]


def test_finder_moving_subject_leaves_no_trail(run_finder):
    path = [SUBJECT_BOX._replace(left=left) for left in range(100, 900, 70)]
    results = run_finder([BACKGROUND, *(add_subject(BACKGROUND, box) for box in path)], step=0.2)[
        1:
    ]
    assert all(
        compute_iou(box, expected) > 0.8 for [box], expected in zip(results, path, strict=True)
    )


def test_finder_camera_shake_gives_no_box(count_boxes):
    wide = create_background((1290, 730))
    assert count_boxes([wide[n : n + 720, n : n + 1280] for n in (5, 8, 1, 10)]) == [0] * 4


def test_finder_moved_camera_relearns_the_background(run_finder):
    new_scene = create_background(SIZE, seed=5)
    results = run_finder(
        [BACKGROUND, *[new_scene] * 6, add_subject(new_scene, SUBJECT_BOX)], step=3
    )
    assert results[-2] == []
    assert [compute_iou(box, SUBJECT_BOX) > 0.8 for box in results[-1]] == [True]


def test_finder_min_size_masks_region_and_max_crops_filter_subjects(run_finder):
    large, tiny = Box(900, 100, 260, 260), Box(100, 600, 14, 14)
    with_three_subjects = add_subject(add_subject(WITH_SUBJECT, large, seed=2), tiny)

    def match_subjects(**options):
        boxes = run_finder([BACKGROUND, with_three_subjects], **options)[1]
        return [
            max((large, SUBJECT_BOX, tiny), key=lambda expected: compute_iou(b, expected))
            for b in boxes
        ]

    assert match_subjects() == [large, SUBJECT_BOX]
    assert match_subjects(max_crops=1) == [large]
    assert match_subjects(min_size=0.2) == [large]
    assert match_subjects(masks=((0.65, 0, 0.35, 0.6),)) == [SUBJECT_BOX]
    assert match_subjects(region=(0.6, 0, 0.4, 1)) == [large]


def test_finder_color_only_subject_is_found(run_finder):
    grey = np.full_like(BACKGROUND, 110)
    tinted = grey.copy()
    SUBJECT_BOX.cut(tinted)[:] = (110, 88, 153)  # The same luma as `grey`.
    [box] = run_finder([grey, tinted], step=0.1)[1]
    assert compute_iou(box, SUBJECT_BOX) > 0.85


def test_finder_sudden_lighting_change_keeps_only_the_subject(run_finder):
    changes = [
        cv2.convertScaleAbs(WITH_SUBJECT, alpha=0.7),
        add_cloud_shadow(WITH_SUBJECT, 0.3),
        WITH_SUBJECT,
    ]
    results = run_finder([BACKGROUND, WITH_SUBJECT, *changes], step=1 / 15)
    assert len(results[1]) == 1
    assert results[1:] == [results[1]] * 4
