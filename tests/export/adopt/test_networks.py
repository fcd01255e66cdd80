"""Loading ONNX files of every style, and partitioning them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from scipy.special import softmax

from edgeexit import EdgeExitError
from edgeexit.cascade.activations import record_activations
from edgeexit.cascade.branches import find_branch_points
from edgeexit.cascade.networks.classifier import ReferenceClassifier
from edgeexit.cascade.networks.sources import load_network
from edgeexit.cascade.stages import create_stage, list_smaller_sizes
from edgeexit.export.adopt import Preprocessing
from tests.export.adopt.networks import SIZE, Builder, colour_network, compute_original_output, save
from tests.models import create_colour_image, generate_labelled_images

IMAGES = [image for image, _ in generate_labelled_images(6)]
SIGNED = Preprocessing.from_preset("minus-one-to-one")


def load_classifier(path, stated=SIGNED, size=None):
    return ReferenceClassifier(load_network(path, size), stated, size)


def run_branch_points(classifier, size, images):
    points = find_branch_points(create_stage(classifier, size, "stage", "stage"), (0.3, 0.55, 0.8))
    return record_activations(points, images, np.arange(len(images)))


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"nhwc": True, "batch": "n", "ending": "Softmax", "opset": 13},
        {"batch": 4, "ending": "LogSoftmax"},
        {"batch": "n", "side": "any", "opset": 21},
        {"opset": 7, "ending": "Softmax"},
        {"nhwc": True, "uint8": True},
        {"binary": True, "ending": "Sigmoid"},
        {"binary": True},
    ],
    ids=str,
)
def test_create_stage_any_file_style_keeps_the_probabilities(tmp_path, style):
    model = colour_network(**style)
    stated = Preprocessing.from_preset("raw") if style.get("uint8") else SIGNED
    classifier = load_classifier(save(model, tmp_path / "m.onnx"), stated, (SIZE, SIZE))
    expected = np.array([compute_original_output(model, image) for image in IMAGES])
    if style.get("binary"):
        expected = np.hstack([1 - expected if "ending" in style else 0 * expected, expected])
    if style.get("ending") in (None, "LogSoftmax"):
        expected = softmax(expected, axis=1)
    activations = run_branch_points(classifier, (SIZE, SIZE), IMAGES)
    assert len(activations) == 4
    np.testing.assert_allclose(activations[-1].logits.softmax(1), expected, atol=1e-5)
    np.testing.assert_allclose(
        [classifier.compute_probabilities(p) for p in IMAGES], expected, atol=1e-5
    )
    small = run_branch_points(
        classifier, (16, 16), [create_colour_image("blue"), create_colour_image("red")]
    )
    assert small[-1].get_predicted_classes().tolist() == [0, classifier.class_count - 1]


def test_load_network_external_weights_are_read_or_reported_missing(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(colour_network(), path, save_as_external_data=True, location="m.data")
    assert load_classifier(path).compute_probabilities(create_colour_image("green")).argmax() == 1
    (tmp_path / "m.data").unlink()
    with pytest.raises(EdgeExitError, match="Put that file beside it"):
        load_classifier(path)


def test_create_stage_flattened_map_refuses_another_size(tmp_path):
    classifier = load_classifier(save(colour_network(flatten=True), tmp_path / "m.onnx"))
    with pytest.raises(EdgeExitError, match="cannot run on one image of 16x16"):
        create_stage(classifier, (16, 16), "stage", "stage")


def test_create_stage_fixed_reshape_into_dense_layer_refuses_another_size(tmp_path):
    op = Builder()
    x = op("Reshape", op("Relu", "input"), [1, 3 * SIZE**2])
    model = op.model([1, 3, SIZE, SIZE], [op("MatMul", x, np.ones((3 * SIZE**2, 2)))])
    classifier = load_classifier(save(model, tmp_path / "m.onnx"))
    with pytest.raises(EdgeExitError, match="cannot run on one image of 16x16"):
        create_stage(classifier, (16, 16), "stage", "stage")


def test_create_stage_attention_with_fixed_reshapes_equals_the_smaller_network(tmp_path):
    def build_classifier(side):
        op, rng = Builder(), np.random.default_rng(0)
        x = op("Conv", "input", rng.normal(0, 0.2, (6, 3, 4, 4)), strides=[4, 4])
        tokens = op("Reshape", x, [1, 2, 3, (side // 4) ** 2])
        weights = op("Softmax", op("MatMul", op("Transpose", tokens, perm=[0, 1, 3, 2]), tokens))
        x = op("Add", x, op("Reshape", op("MatMul", tokens, weights), [1, 6, side // 4, side // 4]))
        logits = op("MatMul", op("Flatten", op("GlobalAveragePool", x)), rng.normal(0, 1, (6, 3)))
        return load_classifier(save(op.model([1, 3, side, side], [logits]), tmp_path / "m.onnx"))

    expected = [build_classifier(16).compute_probabilities(image) for image in IMAGES]
    actual = run_branch_points(build_classifier(SIZE), (16, 16), IMAGES)[-1].logits.softmax(1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_create_stage_grey_input_without_channel_axis_reads_brightness(tmp_path):
    op = Builder()
    x = op("Flatten", op("GlobalAveragePool", op("Unsqueeze", "input", [1])))
    model = op.model(["n", 12, 20], [op("MatMul", x, [[-9.0, 9.0]])])
    classifier = load_classifier(save(model, tmp_path / "m.onnx"))
    assert (classifier.channels, classifier.size) == (1, (20, 12))
    images = [np.full((9, 9, 3), level, np.uint8) for level in (100, 150)]
    assert run_branch_points(classifier, (20, 12), images)[-1].get_predicted_classes().tolist() == [
        0,
        1,
    ]


def test_list_smaller_sizes_keeps_aspect_ratio_and_strides():
    assert list_smaller_sizes((224, 224)) == [(64, 64), (96, 96), (128, 128), (160, 160)]
    assert list_smaller_sizes((320, 240)) == [(96, 64), (128, 96), (192, 128), (224, 160)]
    assert list_smaller_sizes((16, 16)) == []


def build_detector(op):
    x = op("Reshape", "input", [1, 768, 4])
    return [op("Relu", x), op("ReduceMax", x, [2], keepdims=0)], {}


def build_boxes_beside_scores(op):
    x = op("Flatten", "input")
    return [op("MatMul", x, np.ones((3 * SIZE**2, n))) for n in (4, 9)], {}


def build_segmenter(op):
    return [op("Relu", "input")], {}


def build_quantised(op):
    steps = (0.1, np.uint8(128))
    x, weights = op("QuantizeLinear", "input", *steps), np.ones((2, 3, SIZE, SIZE), np.uint8)
    x = op("QLinearConv", x, *steps, weights, *steps, *steps)
    return [op("DequantizeLinear", x, *steps)], {}


def build_multi_label(op):
    return [op("Flatten", op("Sigmoid", op("GlobalAveragePool", "input")))], {}


def build_tabular(op):
    return [op("Relu", "input")], {"shape": [1, 20]}


def build_any_size(op):
    return [op("GlobalAveragePool", "input")], {"shape": [1, 3, "h", "w"]}


def build_integer_pixels(op):
    x = op("Cast", "input", to=TensorProto.FLOAT)
    return [op("GlobalAveragePool", x)], {"dtype": TensorProto.UINT8}


def build_yolo(op):
    return [op("Reshape", "input", [1, 6, 512])], {}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (build_yolo, "looks like a detector"),
        (build_detector, "looks like a detector"),
        (build_boxes_beside_scores, "looks like a detector"),
        (build_segmenter, "or a segmenter"),
        (build_quantised, "already quantised"),
        (build_multi_label, "several labels"),
        (build_tabular, "not a batch of images"),
        (build_any_size, "Add --size"),
        (build_integer_pixels, "--preprocess raw"),
    ],
)
def test_classifier_unsupported_network_is_refused(tmp_path, build, message):
    op = Builder()
    outputs, changes = build(op)
    model = op.model(**{"shape": [1, 3, SIZE, SIZE], "outputs": outputs, **changes})
    with pytest.raises(EdgeExitError, match=message):
        load_classifier(save(model, tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m.onnx", "damaged, or is no ONNX file"),
        ("m.TFLITE", "damaged, or is no TFLite file"),
        ("m.keras", "TFLiteConverter.from_keras_model"),
        ("m.h5", "TFLiteConverter.from_keras_model"),
        ("converted_tflite.zip", "Unpack it"),
        ("m.pth", "pass the module"),
    ],
)
def test_load_network_other_format_names_the_conversion(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"not a graph")
    with pytest.raises(EdgeExitError, match=message):
        load_classifier(tmp_path / name)


def test_load_network_mistyped_name_fails_offline():
    with pytest.raises(EdgeExitError, match="There is no file"):
        load_classifier("missing.onnx")
    with pytest.raises(EdgeExitError, match=r"nearest are: .*resnet18"):
        load_classifier("resnett18")


@pytest.mark.parametrize(
    ("metadata", "stated"),
    [
        ({"mean": "[0.5, 0.5, 0.5]", "STD": "0.5", "channel_order": "RGB"}, Preprocessing()),
        (
            {"Image.BitmapPixelFormat": "Rgb8", "Image.NominalPixelRange": "Normalized_1_1"},
            Preprocessing(),
        ),
        (
            {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_1_1"},
            Preprocessing(channel_order="rgb"),
        ),
    ],
)
def test_classifier_preprocessing_defaults_to_metadata(tmp_path, metadata, stated):
    model = colour_network()
    classifier = load_classifier(save(model, tmp_path / "m.onnx", **metadata), stated)
    expected = softmax(compute_original_output(model, IMAGES[0]))
    np.testing.assert_allclose(classifier.compute_probabilities(IMAGES[0]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (Preprocessing(), "Add --preprocess .* --mean and --std and --channel-order"),
        (Preprocessing(mean=(0.5,), std=(0.5,)), "or add --channel-order"),
        (Preprocessing(mean=(123.7,), std=(58.4,)).with_defaults(SIGNED), "divide by 255"),
        (Preprocessing(std=(0,)).with_defaults(SIGNED), "above 0"),
        (Preprocessing(mean=(float("nan"),)).with_defaults(SIGNED), "The mean is nan"),
        (Preprocessing(mean=(0.5, 0.5)).with_defaults(SIGNED), "has 2 values"),
    ],
)
def test_classifier_incomplete_preprocessing_is_refused(network_file, stated, message):
    with pytest.raises(EdgeExitError, match=message):
        load_classifier(network_file, stated)
