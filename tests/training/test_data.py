import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit import EdgeExitError
from edgeexit.cascade.split import create_thumbnail, select_validation
from edgeexit.training.augment import Augmentation, augment_into
from edgeexit.training.batches import BalancedSampler
from edgeexit.training.dataset import load_training_set
from edgeexit.training.recipe import Schedule
from tests.models import write_colour_directory


def create_scene(rng):
    return cv2.resize(rng.integers(0, 255, (5, 5, 3), np.uint8), (72, 72)).astype(float)


def capture_thumbnail(scene_image, rng, shake=0):
    x, y = rng.integers(0, shake + 1, 2)
    noisy = scene_image[y : y + 64, x : x + 64] + rng.normal(rng.uniform(-6, 6), 3, (64, 64, 3))
    return create_thumbnail(noisy.clip(0, 255).astype(np.uint8))


def add_subject(background, rng):
    scene_image, (x, y) = background.copy(), rng.integers(5, 45, 2)
    scene_image[y : y + 14, x : x + 14] = rng.integers(0, 255, 3)
    return scene_image


@pytest.mark.parametrize("kind", ["hand-held", "shuffled names", "fixed camera"])
@pytest.mark.parametrize("seed", range(3))
def test_select_validation_burst_stays_on_one_side(kind, seed):
    rng = np.random.default_rng(seed)
    background, bursts = create_scene(rng), np.arange(30).repeat(rng.integers(1, 12, 30))
    scene_images = [
        add_subject(background, rng) if "fixed" in kind else create_scene(rng) for _ in range(30)
    ]
    if kind == "shuffled names":
        rng.shuffle(bursts)
    thumbnails = np.array(
        [capture_thumbnail(scene_images[b], rng, 4 * (kind == "hand-held")) for b in bursts]
    )
    held_out = select_validation(thumbnails, np.zeros(len(bursts), int), seed)
    assert not set(bursts[held_out]) & set(bursts[~held_out])
    assert 0.14 < held_out.mean() < 0.26


@pytest.mark.parametrize("kind", ["alike", "identical", "drifting"])
def test_select_validation_similar_images_keeps_the_fraction(kind):
    rng = np.random.default_rng(0)
    start, end = create_scene(rng), create_scene(rng)
    frames = {
        "alike": lambda _: capture_thumbnail(add_subject(start, rng), rng),
        "identical": lambda _: np.zeros(300, np.uint8),
        "drifting": lambda i: capture_thumbnail(start + (end - start) * i / 400, rng),
    }
    targets = np.arange(400) // 200
    held_out = select_validation(np.array([frames[kind](i) for i in range(400)]), targets, 0)
    assert all(0.1 <= held_out[targets == target].mean() <= 0.3 for target in (0, 1))


def test_select_validation_two_bursts_holds_out_one():
    rng = np.random.default_rng(0)
    thumbnails = np.array(
        [
            capture_thumbnail(scene_image, rng)
            for scene_image in (create_scene(rng), create_scene(rng))
            for _ in range(10)
        ]
    )
    held_out = select_validation(thumbnails, np.zeros(20, int), 0)
    assert held_out[:10].all() != held_out[10:].all()
    assert held_out.sum() == 10


@given(st.lists(st.integers(3, 60), min_size=2, max_size=4), st.integers(0, 99))
def test_select_validation_any_counts_has_each_class_on_both_sides(counts, seed):
    targets = np.arange(len(counts)).repeat(counts)
    rng = np.random.default_rng(seed)
    thumbnails = rng.integers(0, 255, (3, 300), np.uint8)[rng.integers(0, 3, len(targets))]
    held_out = select_validation(thumbnails, targets, seed)
    assert set(targets[held_out]) == set(targets[~held_out]) == set(targets)


def test_load_training_set_corrupt_and_stray_files_are_skipped_and_logged(tmp_path, log_messages):
    write_colour_directory(tmp_path, 60)
    for name in ("red/broken.JPG", "red/._0.png", "red/.DS_Store", "loose.png"):
        (tmp_path / name).write_bytes(b"junk")
    (tmp_path / "pink").mkdir()
    (tmp_path / "pink" / "1.DNG").touch()
    data = load_training_set(tmp_path, 16, 0, None)
    assert data.labels == ("blue", "green", "red")
    assert len(data.training) + len(data.validation) == 60
    assert len(log_messages) == 3
    assert all(
        any(name in message for message in log_messages)
        for name in ("broken.JPG", "pink", "loose.png")
    )
    is_correct = [image.mean(axis=(0, 1)).argmax() == target for image, target in data.training]
    assert np.mean(is_correct) > 0.9


def test_load_training_set_existing_splits_are_kept_without_test(tmp_path):
    write_colour_directory(tmp_path / "Train", 60)
    write_colour_directory(tmp_path / "test", 30)
    write_colour_directory(tmp_path / "val", 12, class_fractions=(0.5, 0.5, 0))
    (tmp_path / "val" / "blue").rename(tmp_path / "val" / "Blue ")
    data = load_training_set(tmp_path, 16, 0, None)
    assert len(data.training) + len(data.validation) == 72
    assert (data.validation.targets < 2).sum() == 12
    assert (data.validation.targets == 2).any()


def test_load_training_set_too_few_classes_or_images_is_refused(tmp_path):
    write_colour_directory(tmp_path, 9, class_fractions=(1, 0, 0))
    with pytest.raises(EdgeExitError, match=r"1 class \(blue\)"):
        load_training_set(tmp_path, 16, 0, None)
    with pytest.raises(EdgeExitError, match="no directories of images"):
        load_training_set(tmp_path / "blue", 16, 0, None)
    write_colour_directory(tmp_path, 2, class_fractions=(0, 0, 1))
    with pytest.raises(EdgeExitError, match="'red' has only 2"):
        load_training_set(tmp_path, 16, 0, None)


def test_balanced_sampler_rare_class_is_oversampled():
    targets = np.array([0] * 400 + [1] * 20)
    sampler = BalancedSampler(targets, Schedule(), (0,))
    assert 0.2 < np.mean([targets[sampler.get_batch_indices(step)] for step in range(40)]) < 0.4


@pytest.mark.parametrize("mirror", [True, False])
def test_augment_into_covers_dusk_and_infrared_and_mirrors_only_if_enabled(mirror):
    image = np.full((40, 40, 3), (40, 120, 250), np.uint8)
    image[:, 20:] //= 3
    scene_images = np.empty((300, 16, 16, 3), np.uint8)
    for seed, scene_image in enumerate(scene_images):
        augment_into(image, scene_image, Augmentation(mirror=mirror), np.random.default_rng(seed))
    grey = np.ptp(scene_images.mean(axis=(1, 2)), axis=1) < 1
    dark = scene_images[:, :, [1, 14]].mean(axis=1).max(axis=(1, 2)) < 100
    mirrored = scene_images[:, :, 8:].mean(axis=(1, 2, 3)) > scene_images[:, :, :8].mean(
        axis=(1, 2, 3)
    )
    assert 0.05 < grey.mean() < 0.2
    assert 0.02 < dark.mean() < 0.2
    assert mirrored.mean() == pytest.approx(0.5 * mirror, abs=0.1 * mirror)


@pytest.mark.parametrize("day_count", [10, 1])
def test_load_training_set_dated_names_hold_out_the_last_days(tmp_path, day_count):
    for directory in write_colour_directory(tmp_path, 120).iterdir():
        for index, path in enumerate(sorted(directory.iterdir())):
            path.rename(directory / f"{index} 2024-05-{10 + index % day_count}.png")
    data = load_training_set(tmp_path, 16, 0, None)
    days = [key[-2:] for key in data.source_keys]
    training_days, validation_days = days[: len(data.training)], days[len(data.training) :]
    assert 0.1 < len(validation_days) / len(days) < 0.3
    assert (max(training_days) < min(validation_days)) == (day_count > 1)
