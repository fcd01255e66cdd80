"""A bundle passes only if it answers as the unmodified network does."""

from dataclasses import replace

import numpy as np
import pytest

from edgeexit import EdgeExitError
from edgeexit.bundle.manifest import Manifest
from edgeexit.cascade.build import partition_bundle
from edgeexit.cascade.stages import create_stage
from edgeexit.data.datasets import Examples
from edgeexit.export.adopt import Preprocessing, adopt
from edgeexit.export.adopt.verification import verify_bundle
from edgeexit.graph.edit import add_node, set_outputs
from tests.export.adopt.networks import SIZE, Builder, save
from tests.export.adopt.test_networks import SIGNED, load_classifier
from tests.export.adopt.test_outputs import ENCODINGS, build_network
from tests.graph.tflite_models import build_color_classifier, quantize_tflite_model
from tests.models import generate_labelled_images

IMAGES = [image for image, _ in generate_labelled_images(200, seed=3)]


def verify_conversion(original, converted, images=IMAGES):
    """Verify a bundle of the classifier `converted` against `original`."""
    stage = create_stage(converted, converted.size, "full", "full")
    graph = stage.model.graph
    set_outputs(graph, [add_node(graph, "Softmax", stage.logits[-1:], "probabilities_1")])
    bundle = partition_bundle(stage.model, Manifest(labels=(), inputs=(stage.input,), segments=()))
    verify_bundle(original, bundle, Examples(images, np.zeros(len(images), int)))


@pytest.fixture(scope="module")
def int8_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "model.tflite"
    samples = np.array(IMAGES[:30])[:, None, ..., ::-1] / 127.5 - 1
    path.write_bytes(quantize_tflite_model(build_color_classifier(), samples).to_bytes())
    return path


def test_verify_bundle_output_misread_by_the_conversion_is_refused(tmp_path, log_messages):
    model, _ = build_network(ENCODINGS["dequantised softmax"], 1000)
    classifier = load_classifier(save(model, tmp_path / "m.onnx"))
    verify_conversion(classifier, classifier)
    assert "of 200 images" in log_messages[0]
    model, _ = build_network(ENCODINGS["dequantised softmax"], 3)
    classifier = load_classifier(save(model, tmp_path / "m.onnx"))
    [scores] = classifier.scores
    classifier.scores = (
        replace(scores, tensor=scores.name, activation=None, are_probabilities=False),
    )
    with pytest.raises(EdgeExitError, match="differs from the original"):
        verify_conversion(classifier, classifier)


@pytest.mark.parametrize("is_quantised", [False, True])
def test_verify_bundle_one_wrong_image_in_200_is_refused(
    network_file, int8_file, is_quantised, log_messages
):
    path = int8_file if is_quantised else network_file
    original = load_classifier(path)
    cropping = load_classifier(path, Preprocessing(keep_aspect=True).with_defaults(SIGNED))
    verify_conversion(original, cropping)
    assert "matches the original" in log_messages[0]
    # The crop changes nothing but this image, which is red at its sides.
    wide = np.full((SIZE, 5 * SIZE, 3), (60, 60, 200), np.uint8)
    wide[:, 2 * SIZE : 3 * SIZE] = (200, 60, 60)
    with pytest.raises(EdgeExitError, match="differs from the original"):
        verify_conversion(original, cropping, [*IMAGES[:150], wide, *IMAGES[151:]])


def test_verify_bundle_small_error_on_every_image_is_refused(int8_file, log_messages):
    original = load_classifier(int8_file)
    verify_conversion(original, original)
    assert "matches the original" in log_messages[0]
    tinted = load_classifier(int8_file, Preprocessing(mean=(0.48, 0.5, 0.5)).with_defaults(SIGNED))
    with pytest.raises(EdgeExitError, match="differs from the original"):
        verify_conversion(original, tinted)


def test_adopt_full_range_int8_weights_do_not_saturate(tmp_path, unlabelled, log_messages):
    """Fused uint8-by-int8 kernels add pairs of products in 16 bits on x86 without VNNI."""
    op, rng, low = Builder(), np.random.default_rng(0), np.int8(-128)
    x = op("Transpose", op("QuantizeLinear", "input", 1.0, low), perm=[0, 3, 1, 2])
    weights = rng.integers(100, 128, (16, 3, 3, 3)).astype(np.int8)
    x = op(
        "Conv",
        op("DequantizeLinear", x, 1.0, low),
        op("DequantizeLinear", weights, 1e-5, np.int8(0)),
    )
    x = op("DequantizeLinear", op("QuantizeLinear", x, 0.04, low), 0.04, low)
    logits = op("MatMul", op("Flatten", op("GlobalAveragePool", x)), rng.normal(0, 0.1, (16, 3)))
    source = save(op.model([1, SIZE, SIZE, 3], [logits]), tmp_path / "m.onnx")
    adopt(source, tmp_path / "m", unlabelled, preprocessing="raw", passes=())
    assert any("the same class on 300 of 300 images" in message for message in log_messages)
