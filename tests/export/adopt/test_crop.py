"""Networks that were trained on a centre crop."""

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageOps

import edgeexit
from edgeexit import EdgeExitError
from edgeexit.cli import main
from edgeexit.export.adopt import Preprocessing, adopt
from edgeexit.export.adopt.dataset import load_images
from tests.export.adopt.networks import LABELS, SIZE, colour_network, compute_original_output, save
from tests.export.adopt.test_networks import SIGNED, load_classifier
from tests.models import COLOURS, generate_labelled_images

ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "imgsz": "[32, 32]"}


def add_margins(image, label):
    """Return a wide image with `image` at its centre, and twice as much of another colour."""
    image = cv2.resize(image, (96, 96), interpolation=cv2.INTER_NEAREST)
    return cv2.copyMakeBorder(image, 0, 0, 96, 96, cv2.BORDER_CONSTANT, value=COLOURS[label])


@pytest.fixture(scope="module")
def wide_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wide")
    for index, (image, target) in enumerate(generate_labelled_images(120)):
        (directory / LABELS[target]).mkdir(exist_ok=True)
        cv2.imwrite(str(directory / LABELS[target] / f"{index}.png"), add_margins(image, "green"))
    return directory


def test_adopt_teachable_machine_crops_every_pass_as_its_sample_code_does(tmp_path, wide_directory):
    network = colour_network(ending="Softmax")
    options = {"passes": [16], "keep_all": True, "precision": "fp32"}
    source = save(network, tmp_path / "m.onnx")
    adopt(source, tmp_path / "m", wide_directory, preprocessing="teachable-machine", **options)
    model = edgeexit.load(tmp_path / "m")
    assert [item.keep_aspect for item in model.manifest.inputs] == [True, True]
    for image, _ in generate_labelled_images(20, seed=9):
        wide = add_margins(image, "red")
        fitted = ImageOps.fit(Image.fromarray(wide), (SIZE, SIZE), Image.Resampling.LANCZOS)
        top = dict(model.predict(wide, "full").top)
        expected = compute_original_output(network, np.asarray(fitted))
        np.testing.assert_allclose([top[label] for label in LABELS], expected, atol=0.06)
    blue_centre = add_margins(np.full((8, 8, 3), COLOURS["blue"], np.uint8), "red")
    assert {prediction.top[0][0] for prediction in model.refine(blue_centre)} == {"blue"}


def test_export_command_crop_options_reach_the_bundle(tmp_path, network_file, wide_directory):
    arguments = [network_file, "-o", tmp_path / "m", "--data", wide_directory, "--keep-aspect"]
    arguments += ["--crop", "0.875", "--preprocess", "minus-one-to-one", "--precision", "fp32"]
    result = CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    inputs = edgeexit.load(tmp_path / "m").manifest.inputs
    assert {(item.crop, item.keep_aspect) for item in inputs} == {(0.875, True)}


def test_load_images_keep_aspect_scales_both_sides_equally(wide_directory):
    assert load_images([wide_directory], LABELS, 48, True).images[0].shape == (48, 144, 3)


@pytest.mark.parametrize("crop", [0, 87.5, float("nan")])
def test_classifier_crop_out_of_range_is_refused(network_file, crop):
    with pytest.raises(EdgeExitError, match="Give the fraction of each side"):
        load_classifier(network_file, Preprocessing(crop=crop).with_defaults(SIGNED))


@pytest.mark.parametrize(
    ("image_size", "stated", "size", "keep_aspect"),
    [
        ("[32, 32]", Preprocessing(), (32, 32), True),
        ("[32, 32]", Preprocessing.from_preset("zero-to-one"), (32, 32), True),
        ("[32, 32]", Preprocessing(keep_aspect=False), (32, 32), False),
        ("[32, 48]", Preprocessing(), (48, 32), False),
    ],
)
def test_classifier_ultralytics_metadata_gives_preprocessing_and_size(
    tmp_path, image_size, stated, size, keep_aspect
):
    metadata = ULTRALYTICS | {"imgsz": image_size}
    classifier = load_classifier(
        save(colour_network(side="any"), tmp_path / "m.onnx", **metadata), stated
    )
    expected = Preprocessing(keep_aspect=keep_aspect).with_defaults(
        Preprocessing.from_preset("zero-to-one")
    )
    assert (classifier.size, classifier.preprocessing) == (size, expected)


def test_classifier_ultralytics_detector_is_refused(tmp_path):
    path = save(colour_network(), tmp_path / "m.onnx", **ULTRALYTICS | {"task": "detect"})
    with pytest.raises(EdgeExitError, match="the task 'detect'"):
        load_classifier(path)
