"""Calibrating without labels."""

import shutil

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import edgeexit
from edgeexit.bundle.archive import read_bundle
from edgeexit.cli import main
from edgeexit.data.inputs import has_class_directories, read_unlabelled_images
from edgeexit.runtime.calibration import calibrate_on_directory, calibrate_on_unlabelled
from edgeexit.runtime.executor import SegmentExecutor
from tests.models import (
    COLOURS,
    TIMINGS,
    create_colour_image,
    create_ood_image,
    generate_labelled_images,
    get_colour_bundle,
    write_colour_directory,
    write_colour_model,
)

WITHOUT_BLUE = (0, 0.5, 0.5)


@pytest.fixture(autouse=True)
def fixed_timings(monkeypatch):
    monkeypatch.setattr(SegmentExecutor, "time_segments", lambda _: TIMINGS)


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 10, (32, 32))
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def generate_background_frames(count, seed=0):
    """Yield noisy blue frames, as from a camera on an empty scene."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield (COLOURS["blue"] + rng.normal(0, 8, (32, 32, 3))).clip(0, 255).astype(np.uint8)


def generate_images(count, seed, class_fractions=None):
    return [image for image, _ in generate_labelled_images(count, seed, class_fractions)]


def measure_eco_disagreement(model, images):
    eco, full = (model.predict_many(images, mode) for mode in ("eco", "full"))
    return np.mean([a.top[0][0] != b.top[0][0] for a, b in zip(eco, full, strict=True)])


def test_calibrate_on_video_modes_agree_with_last_exit(tmp_path):
    path = write_colour_model(tmp_path / "m.edgeexit")
    video = write_video(tmp_path / "day.avi", generate_images(400, seed=3))
    result = CliRunner().invoke(main, ["calibrate", str(path), "--data", str(video)])
    assert result.exit_code == 0, result.output
    assert "agreement" in result.stdout
    model, images = edgeexit.load(path), generate_images(500, seed=4)
    assert 380 < len(read_bundle(path).trace) <= 400
    assert model.plan("full").expected.accuracy == 1
    assert measure_eco_disagreement(model, images) < 0.05
    assert np.mean([answer.exit for answer in model.predict_many(images, "eco")]) < 2.5


@pytest.mark.parametrize("subject_count", [0, 30])
def test_calibrate_repeatedly_on_background_does_not_loosen_thresholds(
    tmp_path, subject_count, log_messages
):
    bundle, images = get_colour_bundle(), generate_images(600, 8, WITHOUT_BLUE)
    loss_before = measure_eco_disagreement(edgeexit.Model(bundle), images)
    for seed in range(2):
        subjects = generate_images(subject_count, seed, WITHOUT_BLUE)
        frames = [*generate_background_frames(1500, seed), *subjects]
        bundle = calibrate_on_unlabelled(bundle, [write_video(tmp_path / "a.avi", frames)], None)
    assert any("show 'blue'" in message for message in log_messages)
    assert np.bincount(bundle.trace.targets)[0] < 0.36 * len(bundle.trace)
    loss = measure_eco_disagreement(edgeexit.Model(bundle), images)
    assert loss <= loss_before + 3 / len(images)


def test_calibrate_on_ood_video_keeps_its_frames_unknown(tmp_path, log_messages):
    rng = np.random.default_rng(0)
    ood_frames = [
        create_ood_image((32, 32)) + rng.integers(0, 30, (32, 32, 3), "u1") for _ in range(99)
    ]
    for frames in (ood_frames, ood_frames + generate_images(300, seed=3)):
        video = write_video(tmp_path / "night.avi", frames)
        bundle = calibrate_on_unlabelled(get_colour_bundle(), [video], None)
        assert edgeexit.Model(bundle).predict(ood_frames[0], "full").outcome == "unknown"
    assert any("99 of the 99 images are unknown" in message for message in log_messages)


def test_calibrate_with_labels_restores_accuracy_only_if_old_trace_is_replaced(tmp_path):
    complete = write_colour_directory(tmp_path / "complete", 240)
    partial = write_colour_directory(tmp_path / "partial", 60, 2, class_fractions=(0.5, 0.5, 0))
    unlabelled = calibrate_on_unlabelled(get_colour_bundle(), [complete], None)
    assert calibrate_on_directory(unlabelled, partial, None).manifest.measure == "agreement"
    assert calibrate_on_directory(unlabelled, complete, None).manifest.measure == "accuracy"


def test_read_unlabelled_images_samples_evenly_and_drops_repeated_frames(tmp_path, log_messages):
    ramp = [np.full((32, 32, 3), level, np.uint8) for level in range(0, 250, 2)]
    write_video(tmp_path / "1.avi", ramp)
    write_video(tmp_path / "2.AVI", [create_colour_image("red", (32, 32))] * 125)
    (tmp_path / "3.mp4").write_bytes(b"truncated")
    levels = [int(image[0, 0, 0]) for image in read_unlabelled_images([tmp_path], 10, 32)]
    assert levels == [0, 50, 100, 150, 200, 60]
    assert "3.mp4" in log_messages[0]


def test_has_class_directories_true_only_for_names_near_labels(tmp_path):
    write_colour_directory(tmp_path / "all", 9)
    for name, expected in (("Red", True), ("gren", True), ("2027-01-02", False)):
        shutil.copytree(tmp_path / "all" / "red", tmp_path / name / name)
        assert has_class_directories([tmp_path / name], tuple(COLOURS)) == expected
    assert not has_class_directories([tmp_path / "all" / "red"], tuple(COLOURS))
