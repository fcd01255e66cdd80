"""Exporting a TFLite file."""

import json
import subprocess
import sys

import numpy as np
import pytest

import edgeexit
from edgeexit import EdgeExitError
from edgeexit.export.adopt import Preprocessing, adopt
from tests.export.adopt.networks import LABELS
from tests.export.adopt.test_crop import ULTRALYTICS
from tests.export.adopt.test_networks import SIGNED, load_classifier
from tests.graph.tflite_models import (
    build_color_classifier,
    predict_with_litert,
    quantize_tflite_model,
)
from tests.models import generate_labelled_images

IMAGES = [image for image, _ in generate_labelled_images(30, seed=7)]
INPUTS = (np.array(IMAGES)[:, None, ..., ::-1] / 127.5 - 1).astype(np.float32)
FLOAT_MODEL = build_color_classifier()


def write_model(directory, content, name="model.tflite"):
    (directory / name).write_bytes(content)
    return directory / name


@pytest.mark.parametrize(
    ("convert", "tolerance", "precision"),
    [
        (lambda model: model, 1e-4, "fp32"),
        (lambda model: quantize_tflite_model(model, INPUTS, interface=np.uint8), 0.04, "int8"),
        (lambda model: quantize_tflite_model(model, INPUTS, np.uint8), 0.04, "int8"),
    ],
    ids=["float", "int8", "uint8"],
)
def test_adopt_tflite_file_gets_exits_and_answers_as_litert(
    tmp_path, labelled, convert, tolerance, precision
):
    content = convert(FLOAT_MODEL).to_bytes()
    options = {"preprocessing": SIGNED, "passes": [16], "keep_all": True, "precision": "fp32"}
    bundle = adopt(write_model(tmp_path, content), tmp_path / "m", labelled, **options)
    assert {segment.precision for segment in bundle.manifest.segments} == {precision}
    assert all(name in bundle.manifest.source["exits"] for name in ("16 px;", "32 px, "))
    model = edgeexit.load(tmp_path / "m")
    for image, values in zip(IMAGES, INPUTS, strict=True):
        top, expected = dict(model.predict(image, "full").top), predict_with_litert(content, values)
        np.testing.assert_allclose([top[label] for label in LABELS], expected[0], atol=tolerance)


def test_export_command_tflite_with_metadata_needs_no_options_and_prints_no_library_logs(
    tmp_path, labelled
):
    model = quantize_tflite_model(FLOAT_MODEL, INPUTS, interface=np.uint8)
    model.add_metadata([127.5], [127.5], "labels.txt")
    source = write_model(tmp_path, model.to_bytes({"labels.txt": "sky\r\ngrass\r\nbrick\r\n"}))
    command = [sys.executable, "-m", "edgeexit", "export", source, "-o", tmp_path / "m"]
    result = subprocess.run(
        [*command, "--data", labelled, "--unlabelled"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert not [word for word in ("leaked", "INFO:", "WARNING:") if word in result.stderr]
    red = np.full((8, 8, 3), (60, 60, 200), np.uint8)
    assert edgeexit.load(tmp_path / "m").predict(red, "full").top[0][0] == "brick"


@pytest.mark.parametrize(
    ("name", "encode"), [("metadata.json", json.dumps), ("temp_meta.txt", str)]
)
def test_classifier_ultralytics_tflite_gives_preprocessing_and_labels(tmp_path, name, encode):
    table = ULTRALYTICS | {"imgsz": [32, 32], "names": {0: "sky", 1: "grass", 2: "brick"}}
    path = write_model(tmp_path, FLOAT_MODEL.to_bytes({name: encode(table)}), "model.bin")
    classifier = load_classifier(path, Preprocessing())
    assert classifier.preprocessing == Preprocessing.from_preset("ultralytics")
    assert classifier.source.labels == ("sky", "grass", "brick")


def test_classifier_raw_preprocessing_of_quantised_input_means_its_integers(tmp_path):
    content = quantize_tflite_model(FLOAT_MODEL, INPUTS, interface=np.uint8).to_bytes()
    classifier = load_classifier(write_model(tmp_path, content), Preprocessing.from_preset("raw"))
    expected = [predict_with_litert(content, values)[0] for values in INPUTS]
    np.testing.assert_allclose(
        [classifier.compute_probabilities(i) for i in IMAGES], expected, atol=0.06
    )


@pytest.mark.parametrize(
    ("samples", "preset"),
    [
        (INPUTS, "caffe"),
        (INPUTS / 2 + 0.5, "minus-one-to-one"),
        (127.5 * INPUTS + 127.5, "zero-to-one"),
    ],
    ids=["-1 to 1", "0 to 1", "0 to 255"],
)
def test_classifier_preprocessing_outside_quantised_range_is_refused(tmp_path, samples, preset):
    path = write_model(tmp_path, quantize_tflite_model(FLOAT_MODEL, samples).to_bytes())
    with pytest.raises(EdgeExitError, match="is quantised for values from"):
        load_classifier(path, Preprocessing.from_preset(preset))


def truncate_file(model):
    return model.to_bytes()[:2000]


def break_tensor_index(model):
    model.subgraph.operators[1].inputs[1] = 9999
    return model.to_bytes()


def enlarge_tensor(model):
    model.subgraph.tensors[0].shape = [1, 2**20, 2**20, 3]
    return model.to_bytes()


def shrink_weights(model):
    model.model.buffers[-2].data = np.zeros(1, np.uint8)
    return model.to_bytes()


def break_scale(model):
    """LiteRT's ADD kernel aborts the process on such a scale."""
    model.subgraph.tensors[model.list_operators("ADD")[0].outputs[0]].quantization.scale = [1e-30]
    return model.to_bytes()


@pytest.mark.parametrize(
    "damage", [truncate_file, break_tensor_index, enlarge_tensor, shrink_weights, break_scale]
)
def test_classifier_damaged_tflite_file_gets_one_message(tmp_path, capfd, damage):
    path = write_model(tmp_path, damage(quantize_tflite_model(FLOAT_MODEL, INPUTS[:2])))
    capfd.readouterr()
    with pytest.raises(EdgeExitError, match=r"model\.tflite is damaged.*Copy or export it again"):
        load_classifier(path)
    assert capfd.readouterr().err == ""
