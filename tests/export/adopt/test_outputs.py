"""What an output means, however the graph encodes it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.special import expit, softmax

import edgeexit
from edgeexit import EdgeExitError
from edgeexit.export.adopt import adopt
from tests.export.adopt.networks import SIZE, Builder, colour_network, compute_original_output, save
from tests.export.adopt.test_networks import IMAGES, load_classifier, run_branch_points

STEP, ZERO = 1 / 256, np.uint8(0)


def add_quantize(op, x, scale=STEP, zero_point=ZERO):
    return op("QuantizeLinear", x, scale, zero_point)


def round_trip(op, x, scale=STEP, zero_point=ZERO):
    return op("DequantizeLinear", add_quantize(op, x, scale, zero_point), scale, zero_point)


def write_out_softmax(op, x):
    return op("Div", exponentials := op("Exp", x), op("ReduceSum", exponentials, [1]))


ENCODINGS = {
    "dequantised softmax": lambda op, x: round_trip(op, op("Softmax", x)),
    "uint8 softmax": lambda op, x: add_quantize(op, op("Softmax", x)),
    "int8 softmax": lambda op, x: op(
        "Flatten", add_quantize(op, op("Softmax", x), STEP, np.int8(-128))
    ),
    "requantised softmax": lambda op, x: add_quantize(
        op, round_trip(op, op("Softmax", x), STEP, np.int8(-128))
    ),
    "percentages": lambda op, x: op("Mul", op("Softmax", x), 100.0),
    "bytes": lambda op, x: op(
        "Cast", op("Round", op("Mul", op("Softmax", x), 255.0)), to=TensorProto.UINT8
    ),
    "uint8 logits": lambda op, x: add_quantize(op, x, 0.03, np.uint8(128)),
    "dequantised logits": lambda op, x: round_trip(op, x, 0.03, np.uint8(128)),
    "written-out softmax": write_out_softmax,
}


def build_network(encode, class_count):
    """Return a network whose logits are linear in the mean colour, and those of `IMAGES`."""
    op, weights = Builder(), np.random.default_rng(0).normal(0, 0.5, (3, class_count))
    weights[:, 0] = (3, -2, -2)
    logits = op("MatMul", op("Flatten", op("GlobalAveragePool", "input")), weights)
    model = op.model([1, 3, SIZE, SIZE], [encode(op, logits)])
    model.graph.output[0].ClearField("type")
    means = np.array([image[..., ::-1].mean((0, 1)) / 127.5 - 1 for image in IMAGES])
    return model, means @ weights


def compute_exit_probabilities(classifier):
    return run_branch_points(classifier, (SIZE, SIZE), IMAGES)[-1].logits.softmax(1)


@pytest.mark.parametrize("class_count", [3, 1000])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_find_score_outputs_encoded_output_gives_the_original_probabilities(
    tmp_path, encoding, class_count
):
    model, logits = build_network(ENCODINGS[encoding], class_count)
    classifier, expected = (
        load_classifier(save(model, tmp_path / "m.onnx")),
        softmax(logits, axis=1),
    )
    np.testing.assert_allclose(compute_exit_probabilities(classifier), expected, rtol=0.03)
    original = [classifier.compute_probabilities(image) for image in IMAGES]
    np.testing.assert_allclose(original, expected, rtol=0.03, atol=STEP)


def test_find_score_outputs_quantised_sigmoid_is_two_classes_or_refused(tmp_path):
    model, logits = build_network(lambda op, x: round_trip(op, op("Sigmoid", x)), 1)
    probabilities = compute_exit_probabilities(load_classifier(save(model, tmp_path / "m.onnx")))
    np.testing.assert_allclose(probabilities[:, 1:], expit(logits), atol=1e-5)
    model, _ = build_network(lambda op, x: round_trip(op, op("Sigmoid", x)), 3)
    with pytest.raises(EdgeExitError, match="several labels"):
        load_classifier(save(model, tmp_path / "m.onnx"))


def test_adopt_zipmap_output_gives_scores_and_labels_in_class_order(tmp_path, labelled):
    model, names = colour_network(ending="Softmax"), ["sky", "grass", "brick"]
    expected, scores = compute_original_output(model, IMAGES[0]), model.graph.output.pop().name
    model.graph.node.extend(
        [
            helper.make_node("ArgMax", [scores], ["index"], axis=1),
            helper.make_node(
                "ZipMap", [scores], ["map"], domain="ai.onnx.ml", classlabels_strings=names
            ),
        ]
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("index", "map"))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    options = {"preprocessing": "minus-one-to-one", "precision": "fp32", "passes": ()}
    bundle = adopt(
        save(model, tmp_path / "m.onnx"), tmp_path / "m", labelled, unlabelled=True, **options
    )
    top = dict(edgeexit.Model(bundle).predict(IMAGES[0], "full").top)
    np.testing.assert_allclose([top[name] for name in names], expected, atol=1e-4)


def test_adopt_float16_network_is_quantised_like_any_other(tmp_path, labelled):
    model = colour_network()
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            half = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(half, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    options = {"preprocessing": "minus-one-to-one", "precision": "int8", "passes": ()}
    bundle = adopt(save(model, tmp_path / "m.onnx"), tmp_path / "m", labelled, **options)
    assert {segment.precision for segment in bundle.manifest.segments} == {"int8"}
    assert (bundle.trace.probabilities[-1].argmax(axis=1) == bundle.trace.targets).mean() > 0.85
