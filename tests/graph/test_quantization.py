import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from bench.support.networks import create_random_network
from edgeexit.graph.lowering import lower_graph
from edgeexit.graph.quantization import quantize_graph
from tests.export.adopt.networks import Builder
from tests.graph.running import (
    flatten_outputs,
    is_fully_delegated,
    run_both_engines,
    run_onnxruntime,
)

SHAPE = (1, 8, 8, 3)
SAMPLES = [
    {"input": image}
    for image in np.random.default_rng(0).integers(0, (256, 60, 160), (16, *SHAPE), np.uint8)
]


def create_weights(*shape):
    return np.random.default_rng(shape).normal(0, np.prod(shape[1:]) ** -0.5, shape)


def build_graph(add_layers, mean=(110.0, 115, 120)):
    op = Builder()
    planes = op("Cast", op("Transpose", "input", perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    normalized = op("Div", op("Sub", planes, np.reshape(mean, (3, 1, 1))), 60.0)
    output = op("Identity", add_layers(op, normalized), name="features")
    model = onnx.shape_inference.infer_shapes(op.model(SHAPE, [output], dtype=TensorProto.UINT8))
    return model.SerializeToString()


def measure_error(graph, samples=SAMPLES):
    """Return int8's mean error, relative to the mean magnitude."""
    quantized = quantize_graph(graph, "features", samples)
    assert b"QuantizeLinear" in quantized
    expected, actual = (flatten_outputs(run_onnxruntime(g, samples)) for g in (graph, quantized))
    return np.abs(actual - expected).mean() / np.abs(expected).mean()


def list_layer_types(graph):
    operators = lower_graph(quantize_graph(graph, "features", SAMPLES)).operators
    return [operator.output.dtype.name for operator in operators if "CONV" in operator.code]


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_quantize_graph_uneven_channels_keep_their_precision(activation):
    gains = np.geomspace(0.1, 20, 24).reshape(-1, 1, 1, 1)

    def add_layers(op, x):
        wide = op(activation, op("Conv", x, gains * create_weights(24, 3, 1, 1)))
        even = op("Conv", wide, create_weights(24, 1, 3, 3) / gains, group=24, pads=[1] * 4)
        return op("Conv", op("Relu", even), create_weights(8, 24, 1, 1))

    assert measure_error(build_graph(add_layers)) < 0.03


def test_quantize_graph_nearly_closed_gate_keeps_its_precision():
    def add_layers(op, x):
        wide = op("Relu", op("Conv", x, create_weights(24, 3, 1, 1)))
        pooled = op("GlobalAveragePool", wide)
        gate = op(
            "HardSigmoid", op("Conv", pooled, create_weights(24, 24, 1, 1) / 50, [-2.44] * 24)
        )
        return op("Conv", op("Mul", wide, gate), create_weights(8, 24, 1, 1))

    assert measure_error(build_graph(add_layers)) < 0.03


def test_quantize_graph_narrow_stem_stays_float():
    def add_layers(op, x):
        stem = op("Relu", op("Conv", x, create_weights(8, 3, 3, 3)))
        stem = op("Relu", op("Conv", stem, create_weights(8, 1, 3, 3), group=8))
        return op("Conv", stem, create_weights(24, 8, 1, 1))

    assert list_layer_types(build_graph(add_layers)) == ["float32", "float32", "int8"]


def test_quantize_graph_linear_bottleneck_merges_into_one_layer():
    graph = build_graph(
        lambda op, x: op(
            "Conv", op("Conv", x, create_weights(20, 3, 1, 1)), create_weights(24, 20, 1, 1)
        )
    )
    assert list_layer_types(graph) == ["int8"]
    assert measure_error(graph) < 0.02


@pytest.mark.parametrize(("mean", "is_folded"), [((110.0, 115, 120), True), ((0.0, 9, 250), False)])
def test_quantize_graph_normalization_folds_only_if_one_grey_can_pad(mean, is_folded):
    graph = build_graph(lambda op, x: op("Conv", x, create_weights(4, 3, 3, 3), pads=[1] * 4), mean)
    codes = [
        operator.code
        for operator in lower_graph(quantize_graph(graph, "features", SAMPLES)).operators
    ]
    assert ("DIV" not in codes) == is_folded
    assert measure_error(graph) < 0.03


def test_quantize_graph_extreme_image_is_not_clipped():
    graph = build_graph(lambda op, x: op("Conv", x, create_weights(4, 3, 1, 1)), (0.0, 0, 0))
    samples = [{"input": np.full(SHAPE, grey, np.uint8)} for grey in (0, 9, 20, 30, 255)]
    assert measure_error(graph, samples) < 0.03


@pytest.mark.parametrize("group_count", [1, 3])
def test_quantize_graph_rounded_weights_keep_each_channel_mean(group_count):
    """One large weight makes a filter's others round down, on inputs that are all positive."""
    weights = np.full((6, 3 // group_count, 3, 3), 0.45 / 127)
    weights[:, 0, 0, 0] = 1
    graph = build_graph(lambda op, x: op("Conv", x, weights, group=group_count), (0.0, 0, 0))
    expected, actual = (
        np.concatenate([outputs["features"] for outputs in run_onnxruntime(onnx_file, SAMPLES)])
        for onnx_file in (graph, quantize_graph(graph, "features", SAMPLES))
    )
    np.testing.assert_allclose(actual.mean((0, 2, 3)), expected.mean((0, 2, 3)), atol=0.004)


def test_quantize_graph_without_layers_is_unchanged():
    graph = build_graph(lambda op, x: op("Relu", x))
    assert quantize_graph(graph, "features", SAMPLES) == graph


@settings(max_examples=20)
@given(st.integers(0, 2**16))
def test_quantize_graph_random_network_gives_both_engines_the_same_integers(seed):
    images = np.random.default_rng(seed).integers(0, 256, (6, 1, 24, 24, 3), np.uint8)
    samples = [{"picture": image} for image in images]
    graph = create_random_network(seed, 24, 5e5).SerializeToString()
    quantized = quantize_graph(graph, "features_1", samples)
    on_onnxruntime, on_litert = run_both_engines(quantized, samples)
    # A float stem may put one value on the other side of a rounding, in one image.
    assert (np.abs(on_onnxruntime - on_litert).reshape(6, -1).max(axis=1) < 1e-5).sum() >= 5
    assert np.abs(flatten_outputs(run_onnxruntime(graph, samples)) - on_litert).mean() < 0.01
    assert is_fully_delegated(lower_graph(quantized).serialize(), ["QUANTIZE"])
