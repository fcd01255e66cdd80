import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from bench.support.networks import create_random_network
from edgeexit.bundle.archive import Bundle, read_bundle
from edgeexit.embedded import list_embedded_models
from edgeexit.graph.compaction import compact_bundle
from edgeexit.graph.lowering import UnsupportedGraphError, lower_graph
from tests.export.adopt.networks import Builder
from tests.graph.running import is_fully_delegated, run_both_engines

SHAPE = (1, 4, 9, 8)
RNG = np.random.default_rng(0)


def create_weights(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape)


def build_graph(add_layers, shape=SHAPE, dtype=TensorProto.FLOAT):
    """The first convolution outputs NHWC, so that each operator is tested on that layout."""
    op = Builder()
    source = op("Conv", "input", create_weights(4, 4, 1, 1)) if shape == SHAPE else "input"
    outputs = add_layers(op, source)
    outputs = [outputs] if isinstance(outputs, str) else outputs
    return op.model(shape, outputs, dtype=dtype).SerializeToString()


def assert_engines_match(graph, shape=SHAPE, tolerance=1e-4):
    expected, actual = run_both_engines(graph, [{"input": RNG.normal(size=shape).astype("f4")}])
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def split_channels(op, x):
    op.nodes.append(helper.make_node("Split", [x], ["left", "right"], axis=1, num_outputs=2))
    return op("Sub", "left", "right")


OPERATORS = {
    **{
        name: lambda op, x, name=name: op(name, x)
        for name in ("Abs", "Exp", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Neg")
    },
    "log and root": lambda op, x: op("Log", op("Sqrt", op("Sigmoid", op("Tanh", x)))),
    "clip": lambda op, x: op("Clip", x, -0.2, 0.3),
    "relu6 alone": lambda op, x: [x, op("Clip", op("Neg", x), 0.0, 6.0)],
    "constant first": lambda op, x: op("Div", create_weights(4, 1, 1), op("Exp", x)),
    "row constant": lambda op, x: op("Max", op("Min", x, create_weights(8)), -0.1),
    "mixed layouts": lambda op, x: op("Relu", op("Sum", x, "input")),
    "softmax over channels": lambda op, x: op("Softmax", x, axis=1),
    "log softmax over rows": lambda op, x: op("LogSoftmax", x, axis=2),
    "mean dropping an axis": lambda op, x: op("ReduceMean", x, [2], keepdims=0),
    "sum of all": lambda op, x: op("ReduceSum", x),
    "maximum over channels": lambda op, x: op("ReduceMax", x, [-3]),
    "global maximum": lambda op, x: op("GlobalMaxPool", x),
    "flatten and dense": lambda op, x: op("Gemm", op("Flatten", x), create_weights(288, 5)),
    "scaled product": lambda op, x: op(
        "Gemm",
        op("Flatten", x),
        create_weights(3, 288),
        [1.0, 2, 3],
        alpha=-2.0,
        beta=0.5,
        transB=1,
    ),
    "product of maps": lambda op, x: op("MatMul", x, op("Transpose", x, perm=[0, 1, 3, 2])),
    "dense over rows": lambda op, x: op("MatMul", x, create_weights(8, 3)),
    "concatenation": lambda op, x: op("Concat", x, "input", x, axis=1),
    "slice": lambda op, x: op("Slice", x, [1, -4], [3, 99], [1, 3]),
    "split": split_channels,
    "gather": lambda op, x: op("Gather", x, [[2, -1]], axis=2),
    "pad": lambda op, x: op("Pad", x, [0, 1, 2, 0, 0, 0, 1, 3]),
    "norm": lambda op, x: op("BatchNormalization", x, *create_weights(3, 4), [1.0, 2, 3, 4]),
    "padded maximum": lambda op, x: op(
        "MaxPool", op("Relu", x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    ),
    "rounded-up maximum": lambda op, x: op(
        "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1
    ),
    "average without padding": lambda op, x: op(
        "AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4
    ),
    "average with padding": lambda op, x: op(
        "AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1
    ),
    "same lower": lambda op, x: op("Conv", x, create_weights(2, 4, 2, 2), auto_pad="SAME_LOWER"),
    "input as output": lambda op, x: [x, op("Identity", "input"), op("Identity", x)],
}


@pytest.mark.parametrize("name", OPERATORS)
def test_lower_graph_each_operator_matches_onnxruntime(name):
    assert_engines_match(build_graph(OPERATORS[name]))


@given(
    window=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    strides=st.lists(st.integers(1, 3), min_size=2, max_size=2),
    dilation=st.integers(1, 2),
    pads=st.lists(st.integers(0, 2), min_size=4, max_size=4),
    group_count=st.sampled_from([1, 2, 4]),
    filter_count=st.sampled_from([4, 8]),
)
def test_lower_graph_any_convolution_geometry_matches_onnxruntime(
    window, strides, dilation, pads, group_count, filter_count
):
    weights = create_weights(filter_count, 4 // group_count, *window)
    options = {"strides": strides, "dilations": [dilation] * 2, "pads": pads, "group": group_count}
    bias = create_weights(filter_count)
    assert_engines_match(build_graph(lambda op, x: op("Conv", x, weights, bias, **options)))


@settings(max_examples=15)
@given(st.integers(0, 2**16))
def test_lower_graph_random_network_matches_and_runs_on_xnnpack(seed):
    graph = create_random_network(seed, 24, 5e5).SerializeToString()
    samples = [{"picture": RNG.integers(0, 256, (1, 24, 24, 3), np.uint8)}]
    np.testing.assert_allclose(*run_both_engines(graph, samples), atol=1e-4)
    assert is_fully_delegated(lower_graph(graph).serialize())


def test_is_fully_delegated_unsupported_operator_is_detected_unless_ignored():
    tflite_file = lower_graph(build_graph(OPERATORS["gather"])).serialize()
    assert not is_fully_delegated(tflite_file)
    assert not is_fully_delegated(tflite_file, ["CONV_2D"])
    assert is_fully_delegated(tflite_file, ["GATHER"])


def test_lower_graph_channel_swap_moves_into_weights():
    def add_layers(op, x):
        planes = op("Gather", op("Transpose", x, perm=[0, 3, 1, 2]), [1, 2, 0], axis=1)
        scaled = op("Mul", op("Cast", planes, to=TensorProto.FLOAT), create_weights(3, 1, 1))
        return op("Conv", scaled, create_weights(2, 3, 3, 3), pads=[1] * 4)

    graph = build_graph(add_layers, (1, 5, 5, 3), TensorProto.UINT8)
    samples = [{"input": RNG.integers(0, 256, (1, 5, 5, 3), np.uint8)}]
    np.testing.assert_allclose(*run_both_engines(graph, samples), atol=1e-3)
    assert "GATHER" not in [operator.code for operator in lower_graph(graph).operators]


@pytest.mark.parametrize(
    ("activation_type", "weights", "weight_zero_point"),
    [("u1", "i1", 0), ("i1", "i1", 0), ("u1", "u1", 128), ("u1", "u1", 101)],
)
def test_lower_graph_quantized_layer_runs_on_integers(activation_type, weights, weight_zero_point):
    def round_tensor(op, x, scale):
        parameters = scale, np.array(7, activation_type)
        return op("DequantizeLinear", op("QuantizeLinear", x, *parameters), *parameters)

    def add_layers(op, x):
        steps = (RNG.integers(-60, 60, (6, 4, 3, 3)) + weight_zero_point).astype(weights)
        kernel = op("DequantizeLinear", steps, 0.0107, np.array(weight_zero_point, weights))
        layer = op("Conv", round_tensor(op, x, 0.0213), kernel, pads=[1] * 4)
        return round_tensor(op, op("Relu", layer), 0.0331)

    graph = build_graph(add_layers)
    assert_engines_match(graph, tolerance=0.034)
    layers = [operator for operator in lower_graph(graph).operators if operator.code == "CONV_2D"]
    assert layers[-1].output.dtype == ("u1" if weight_zero_point == 101 else "i1")


def test_lower_graph_compact_weights_stay_small():
    graph = build_graph(lambda op, x: op("MatMul", op("Flatten", x), create_weights(288, 100)))
    (small,) = compact_bundle(Bundle(None, (graph,))).graphs
    assert_engines_match(small)
    assert len(lower_graph(small).serialize()) < 0.3 * len(lower_graph(graph).serialize())


@pytest.mark.parametrize(
    ("add_layers", "cause"),
    [
        (lambda op, x: op("Erf", x), "the operator Erf"),
        (lambda op, x: op("Pad", x, [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect"), "other values"),
        (lambda op, x: op("Slice", x, [0], [8], [3], [2]), "steps"),
        (lambda op, x: op("Conv", x, op("Abs", "input")), "computed weights"),
        (lambda op, x: op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), "pad"),
    ],
)
def test_lower_graph_unsupported_node_names_cause(add_layers, cause):
    with pytest.raises(UnsupportedGraphError, match=cause):
        lower_graph(build_graph(add_layers))


@pytest.mark.parametrize("name", list_embedded_models())
def test_embedded_model_runs_in_int8_on_xnnpack(name):
    bundle = read_bundle(list_embedded_models()[name])
    assert {segment.precision for segment in bundle.manifest.segments} == {"int8"}
    for tflite_file in bundle.lowered_graphs:
        # Both are cheap: one runs on 1000 logits, and the other flips one bit per pixel.
        assert is_fully_delegated(tflite_file, ["LOG_SOFTMAX", "QUANTIZE"])
