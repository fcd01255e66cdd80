"""Calibrating with labels: on few, misfiled or shifted images, and the backups that it keeps."""

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import edgeexit
from edgeexit.cli import main
from edgeexit.runtime.calibration import calibrate_bundle, calibrate_on_directory
from tests.models import (
    COLOURS,
    TIMINGS,
    create_ood_image,
    generate_labelled_images,
    get_colour_bundle,
    write_colour_directory,
    write_colour_model,
)


def generate_ood_images(count, seed):
    """Return dark images that the model predicts as red, with varying OOD scores."""
    offsets = np.random.default_rng(seed).integers(0, 40, count)
    return [create_ood_image((32, 32)) + int(offset) for offset in offsets]


def measure_unknown_fraction(bundle, images, mode):
    model = edgeexit.Model(bundle)
    return np.mean([model.predict(image, mode).outcome == "unknown" for image in images])


def run_calibrate(*arguments):
    result = CliRunner().invoke(main, ["calibrate", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result


def test_calibrate_bundle_too_few_images_disables_early_exits_with_caution():
    trace = get_colour_bundle().trace.take(np.arange(40))
    modes = calibrate_bundle(get_colour_bundle(), trace, TIMINGS).manifest.modes
    assert modes["balanced"].expected.exit_fractions == (0, 0, 1)
    assert "40 validation images" in modes["balanced"].caution
    assert "at least 199" in modes["balanced"].caution
    assert modes["survival"].caution is None
    assert modes["survival"].expected.exit_fractions[0] > 0.5


def test_calibrate_directory_lacks_a_class_keeps_its_old_trace(tmp_path, log_messages):
    directory = write_colour_directory(tmp_path, 300, class_fractions=(0.99, 0.01, 0))
    once = calibrate_on_directory(get_colour_bundle(), directory, None)
    twice = calibrate_on_directory(once, directory, None)
    assert "under 10 images of green, red" in " ".join(log_messages)
    assert np.bincount(once.trace.targets).min() > 250
    assert len(twice.trace) == len(once.trace)
    model = edgeexit.Model(once)
    is_correct = [
        model.predict(image).top[0][0] == model.labels[target]
        for image, target in generate_labelled_images(600, seed=9)
    ]
    assert np.mean(is_correct) > 0.98


@pytest.mark.parametrize(
    ("misfiled_count", "labels"),
    [(4, ["red"]), (12, ["red"]), (12, ["blue"]), (12, list(COLOURS)), (100, ["red"])],
)
def test_calibrate_misfiled_images_keep_the_unknown_check(
    tmp_path, misfiled_count, labels, log_messages
):
    directory = write_colour_directory(tmp_path, 225)
    for index, image in enumerate(generate_ood_images(misfiled_count, seed=0)):
        cv2.imwrite(str(directory / labels[index % len(labels)] / f"stray{index}.png"), image)
    (directory / "blue" / "0-empty.png").touch()

    bundle = calibrate_on_directory(get_colour_bundle(), directory, None)

    known_images = [image for image, _ in generate_labelled_images(400, seed=5)]
    for mode in ("full", "balanced", "survival"):
        assert measure_unknown_fraction(bundle, generate_ood_images(60, seed=1), mode) == 1
        assert measure_unknown_fraction(bundle, known_images, mode) < 0.06
    [message] = [message for message in log_messages if "left out" in message]
    assert message.count("/stray") == 3


def test_calibrate_images_from_another_camera_become_known(tmp_path, log_messages):
    def generate_brighter_images(seed):
        labelled_images = generate_labelled_images(300, seed)
        return [(cv2.add(image, (15,) * 3), target) for image, target in labelled_images]

    for index, (image, target) in enumerate(generate_brighter_images(seed=1)):
        (directory := tmp_path / list(COLOURS)[target]).mkdir(exist_ok=True)
        cv2.imwrite(str(directory / f"{index}.png"), image)
    new_images = [image for image, _ in generate_brighter_images(seed=2)]

    bundle = calibrate_on_directory(get_colour_bundle(), tmp_path, None)

    assert measure_unknown_fraction(get_colour_bundle(), new_images, "full") > 0.9
    assert measure_unknown_fraction(bundle, new_images, "full") < 0.06
    assert "loosened" in log_messages[0]


def test_calibrate_in_place_twice_keeps_both_earlier_models(tmp_path):
    path, contents = write_colour_model(tmp_path / "m.edgeexit"), []
    for seed in (1, 2):
        contents.append(path.read_bytes())
        directory = write_colour_directory(tmp_path / f"{seed}", 30, seed)
        result = run_calibrate(path, "--data", directory)
    backups = [tmp_path / "m-previous.edgeexit", tmp_path / "m-previous-2.edgeexit"]
    assert [backup.read_bytes() for backup in backups] == contents
    assert str(backups[1]) in result.stderr


def test_calibrate_output_names_the_model_keeps_it_and_the_earlier_backup(tmp_path, monkeypatch):
    path = write_colour_model(tmp_path / "m.edgeexit")
    original, earlier_backup = path.read_bytes(), tmp_path / "m-labelled.edgeexit"
    earlier_backup.write_bytes(b"another model")
    directory = write_colour_directory(tmp_path / "images", 30)
    monkeypatch.chdir(tmp_path)

    run_calibrate(path, "--data", directory, "--unlabelled", "-o", "images/../m.edgeexit")

    assert earlier_backup.read_bytes() == b"another model"
    assert (tmp_path / "m-labelled-2.edgeexit").read_bytes() == original


def test_calibrate_output_is_another_model_keeps_that_model(tmp_path):
    path, other = write_colour_model(tmp_path / "m.edgeexit"), tmp_path / "other.edgeexit"
    other.write_bytes(b"another model")
    run_calibrate(path, "--data", write_colour_directory(tmp_path / "images", 30), "-o", other)
    assert (tmp_path / "other-previous.edgeexit").read_bytes() == b"another model"
