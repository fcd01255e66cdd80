"""Converted graphs against LiteRT running the same file."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeexit import EdgeExitError
from edgeexit.graph.tflite_import.conversion import CONVERTERS, import_tflite_model
from edgeexit.graph.tflite_import.metadata import read_tflite_metadata
from tests.graph.tflite_models import (
    RELU,
    RELU6,
    SAME,
    VALID,
    TfliteModel,
    build_color_classifier,
    convert_weights_to_float16,
    create_options,
    predict_with_litert,
    quantize_tflite_model,
    quantize_weights_only,
)

SHAPE = (1, 9, 12, 3)
INPUTS = np.random.default_rng(1).uniform(-1, 1, (8, *SHAPE)).astype(np.float32)


def run_converted(imported, values):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(imported.model.SerializeToString(), options)
    return session.run(None, {"image": values.transpose(imported.input_axes)})[0]


def assert_equals_litert(model, values=INPUTS[0], tolerance=1e-4):
    """`tolerance` is a fraction of the largest output. Return the types of the converted nodes."""
    content = model.to_bytes()
    imported, expected = (
        import_tflite_model(content, is_trusted=True),
        predict_with_litert(content, values),
    )
    onnx.checker.check_model(imported.model)
    actual = run_converted(imported, values)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    return [node.op_type for node in imported.model.graph.node]


def build_mobilenet_v1(model):
    x = model.add_convolution(0, (8, 3, 3, 3), stride=2, activation=RELU6)
    x = model.add_convolution(x, (1, 3, 3, 8), activation=RELU6, depthwise=True)
    x = model.add_convolution(model.add_pooling("AVERAGE_POOL_2D", x, (5, 6), 1), (4, 1, 1, 8))
    model.add_softmax(
        model.add_operator("SQUEEZE", x, options=create_options("Squeeze", squeezeDims=[1, 2]))
    )


def build_mobilenet_v3(model):
    x = model.add_operator("ADD", model.add_operator("MUL", 0, 2.0), [0.1, -0.2, 0.3])
    x = model.add_operator("HARD_SWISH", model.add_convolution(x, (8, 3, 3, 3)))
    y = model.add_operator("PAD", x, [[0, 0], [2, 2], [1, 3], [0, 0]])
    y = model.add_convolution(y, (1, 5, 5, 8), padding=VALID, activation=RELU, depthwise=True)
    gate = model.add_operator("RESHAPE", model.add_mean(y), [1, 1, 1, 8])
    gate = model.add_operator("LOGISTIC", model.add_convolution(gate, (8, 1, 1, 8)))
    x = model.add_operator("ADD", x, model.add_operator("MUL", gate, y))
    model.add_dense(model.add_mean(x, keep_rank=True), (4, 8), has_bias=False)


def build_digit_classifier(model):
    x = model.add_pooling("MAX_POOL_2D", model.add_convolution(0, (4, 3, 3, 3)), (2, 2), 2)
    x = model.add_operator("RESHAPE", x, [-1, 96])
    model.add_softmax(model.add_dense(model.add_dense(x, (16, 96), RELU), (10, 16)))


ARCHITECTURES = [build_mobilenet_v1, build_mobilenet_v3, build_digit_classifier]
PRECISIONS = {
    "float32": (lambda model: model, 1e-4),
    "float16": (convert_weights_to_float16, 1e-4),
    "dynamic range": (quantize_weights_only, 0.02),
    "int8": (lambda model: quantize_tflite_model(model, INPUTS), 0.04),
    "int8, float interface": (
        lambda m: quantize_tflite_model(m, INPUTS, interface=np.float32),
        0.04,
    ),
    "int8, uint8 interface": (lambda m: quantize_tflite_model(m, INPUTS, interface=np.uint8), 0.04),
    "uint8": (lambda model: quantize_tflite_model(model, INPUTS, np.uint8), 0.04),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("add_layers", ARCHITECTURES)
def test_import_tflite_model_classifier_equals_litert_without_transposes(add_layers, precision):
    add_layers(model := TfliteModel(SHAPE))
    convert, tolerance = PRECISIONS[precision]
    op_types = assert_equals_litert(convert(model), tolerance=tolerance)
    assert not {"Transpose", "Pad"} & set(op_types)
    assert ("QuantizeLinear" in op_types) == ("int8" in precision)


def test_import_tflite_model_quantized_layers_keep_their_integers_and_fuse(tmp_path):
    build_mobilenet_v3(model := TfliteModel(SHAPE))
    quantized = quantize_tflite_model(model, INPUTS, interface=np.uint8)
    converted = import_tflite_model(quantized.to_bytes(), is_trusted=True).model
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in converted.graph.initializer]
    first_kernel = quantized.constants[quantized.list_operators("CONV_2D")[0].inputs[1]]
    assert any(np.array_equal(array, first_kernel.transpose(0, 3, 1, 2)) for array in weights)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(converted.SerializeToString(), options)
    op_types = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert (op_types.count("QLinearConv"), op_types.count("QGemm")) == (3, 1)


def test_import_tflite_model_fused_activation_inside_quantized_range_is_kept():
    model = TfliteModel(SHAPE)
    output = model.add_convolution(0, (4, 3, 3, 3), activation=RELU)
    quantized = quantize_tflite_model(model, INPUTS)
    quantized.set_quantization(output, np.int8, 0.02, 0)
    assert "Relu" in assert_equals_litert(quantized, tolerance=0.02)


def test_import_tflite_model_channels_first_input_drops_its_transposes():
    model = TfliteModel((1, 3, 9, 12))
    x = model.add_convolution(model.add_operator("TRANSPOSE", 0, [0, 2, 3, 1]), (8, 3, 3, 3))
    x = model.add_operator("TRANSPOSE", x, [0, 3, 1, 2])
    x = model.add_operator("SUM", x, [2, 3], options=create_options("Reducer"))
    model.add_dense(model.add_operator("MUL", x, 1 / 108), (4, 8))
    op_types = assert_equals_litert(model, INPUTS[0].transpose(0, 3, 1, 2).copy())
    assert "Transpose" not in op_types
    assert "GlobalAveragePool" in op_types


def test_import_tflite_model_computed_reshape_and_free_size_use_the_given_size():
    model = TfliteModel((1, 1, 1, 3))
    model.subgraph.tensors[0].shapeSignature = [-1, -1, -1, 3]
    x = model.add_mean(model.add_convolution(0, (4, 3, 3, 3), stride=2), keep_rank=True)
    shape_options = create_options("Shape", outType=schema.TensorType.INT32)
    shape = model.add_operator("SHAPE", x, options=shape_options, dtype=np.int32)
    slice_options = create_options("StridedSlice", shrinkAxisMask=1)
    batch = model.add_operator(
        "STRIDED_SLICE", shape, [0], [1], [1], options=slice_options, dtype=np.int32
    )
    pack_options = create_options("Pack", valuesCount=2)
    target = model.add_operator("PACK", batch, np.int32(4), options=pack_options, dtype=np.int32)
    model.add_operator("RESHAPE", x, target)
    content = model.to_bytes()
    with pytest.raises(EdgeExitError, match="Add --size"):
        import_tflite_model(content)
    actual = run_converted(import_tflite_model(content, (12, 9)), INPUTS[0])
    np.testing.assert_allclose(actual, predict_with_litert(content, INPUTS[0]), atol=1e-5)


CHANNELS = np.linspace(0.5, 2, 4)
UNARY = ["ABS", "ELU", "EXP", "HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX", "NEG", "RELU", "RELU6"]
UNARY += ["RELU_0_TO_1", "RELU_N1_TO_1", "SQUARE", "TANH"]
BINARY = ["ADD", "DIV", "MAXIMUM", "MINIMUM", "MUL", "SQUARED_DIFFERENCE", "SUB"]
PADS = [[0, 0], [1, 2], [3, 0], [0, 1]]
# Each is an operator's name, its inputs, and its options. "x" is a (1, 9, 12, 4) feature map, and
# "positive" and "vector" are computed from it.
OPERATOR_CASES = [
    *((name, ["x"], None) for name in UNARY),
    *((name, ["positive"], None) for name in ("LOG", "RSQRT", "SQRT")),
    *((name, [CHANNELS, "positive"], None) for name in BINARY),
    ("ADD", ["x", "vector"], create_options("Add", fusedActivationFunction=2)),
    ("MUL", ["x", np.arange(12.0)[:, None]], None),
    ("POW", ["positive", 1.5], None),
    ("PRELU", ["x", CHANNELS.reshape(1, 1, 4)], None),
    ("LEAKY_RELU", ["x"], create_options("LeakyRelu", alpha=0.3)),
    *(("GELU", ["x"], create_options("Gelu", approximate=flag)) for flag in (False, True)),
    ("SOFTMAX", ["x"], create_options("Softmax", beta=0.5)),
    ("L2_NORMALIZATION", ["x"], create_options("L2Norm")),
    ("MEAN", ["x", [-1]], create_options("Reducer")),
    ("SUM", ["x", [1, 3]], create_options("Reducer", keepDims=True)),
    ("REDUCE_MAX", ["x", [1, 2]], create_options("Reducer")),
    ("REDUCE_MAX", ["x", [2]], create_options("Reducer")),
    ("BATCH_MATMUL", ["x", "positive"], create_options("BatchMatMul", adjX=True)),
    ("BATCH_MATMUL", ["x", np.eye(5, 4)], create_options("BatchMatMul", adjY=True)),
    (
        "FULLY_CONNECTED",
        ["x", np.eye(5, 4), -1],
        create_options("FullyConnected", keepNumDims=True),
    ),
    ("RESHAPE", ["x", [1, 4, 108]], None),
    ("RESHAPE", ["x", [1, 432]], None),
    ("EXPAND_DIMS", ["vector", np.int32(1)], None),
    ("TRANSPOSE", ["x", [0, 2, 3, 1]], None),
    ("PAD", ["x", PADS], None),
    ("PADV2", ["x", PADS, -1.5], None),
    ("MIRROR_PAD", ["x", PADS], create_options("MirrorPad")),
    ("CONCATENATION", ["x", "positive"], create_options("Concatenation", axis=-1)),
    ("CONCATENATION", ["x", np.ones((1, 2, 12, 4))], create_options("Concatenation", axis=1)),
    ("SLICE", ["x", [0, 1, 2, 1], [1, 3, -1, 2]], None),
    (
        "STRIDED_SLICE",
        ["x", [0, -1, 1, 0], [0, 0, -2, 0], [1, 1, 2, -1]],
        create_options("StridedSlice", beginMask=9, endMask=9, shrinkAxisMask=2),
    ),
    ("SPLIT", [np.int32(3), "x"], create_options("Split", numSplits=2)),
    ("SPLIT_V", ["x", [2, -1], np.int32(-2)], create_options("SplitV", numSplits=2)),
    ("UNPACK", ["x"], create_options("Unpack", num=4, axis=-1)),
    ("GATHER", ["x", [2, 1, 0]], create_options("Gather", axis=3)),
    ("GATHER", ["x", np.int32(1)], create_options("Gather", axis=2)),
    ("REVERSE_V2", ["x", [3]], None),
    *(
        (name, ["x", [13, 7]], create_options(options, **fields))
        for name, options in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for fields in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
]


@pytest.mark.parametrize(
    ("name", "inputs", "options"), OPERATOR_CASES, ids=[case[0] for case in OPERATOR_CASES]
)
def test_import_tflite_model_operator_equals_litert(name, inputs, options):
    model = TfliteModel(SHAPE)
    x = model.add_convolution(0, model.rng.normal(0, 3, (4, 1, 1, 3)))
    positive = model.add_operator("ADD", model.add_operator("ABS", x), 0.5)
    tensors = {"x": x, "positive": positive, "vector": model.add_mean(x)}
    operands = [tensors[operand] if isinstance(operand, str) else operand for operand in inputs]
    output_count = getattr(options, "numSplits", getattr(options, "num", 1))
    model.add_operator(name, *operands, options=options, output_count=output_count)
    del model.subgraph.outputs[:-1]
    assert_equals_litert(model)


def test_import_tflite_model_raw_bytes_input_is_cast():
    model = TfliteModel(SHAPE, np.uint8)
    model.add_convolution(model.add_operator("CAST", 0), (4, 3, 3, 3))
    assert_equals_litert(model, (127 * INPUTS[0] + 128).astype(np.uint8))


def test_converters_each_have_a_case():
    tested_in_networks = {"AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"}
    tested_in_networks |= {"CAST", "DEQUANTIZE", "QUANTIZE", "SQUEEZE"}
    assert set(CONVERTERS) == {case[0] for case in OPERATOR_CASES} | tested_in_networks


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(["dense", "grouped", "depthwise", "MAX_POOL_2D", "AVERAGE_POOL_2D"]),
    window=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    padding=st.sampled_from([SAME, VALID]),
)
def test_import_tflite_model_any_window_is_padded_as_in_litert(
    kind, window, stride, dilation, padding
):
    model = TfliteModel(SHAPE)
    shapes = {"dense": (4, *window, 3), "grouped": (6, *window, 1), "depthwise": (1, *window, 6)}
    if kind in shapes:
        model.add_convolution(0, shapes[kind], stride, padding, 0, dilation, kind == "depthwise")
    else:
        model.add_pooling(kind, 0, window, stride, padding)
    assert_equals_litert(model)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CUMSUM", "not supported: CUMSUM"),
        ("FlexErf", "not supported: FlexErf"),
        ("edgetpu-custom-op", "compiled for an Edge TPU"),
        ("TFLite_Detection_PostProcess", "object detector"),
    ],
)
def test_import_tflite_model_unsupported_operator_is_named(name, message):
    model = TfliteModel(SHAPE)
    model.add_operator(name, 0)
    with pytest.raises(EdgeExitError, match=message):
        import_tflite_model(model.to_bytes())


def test_import_tflite_model_unsupported_option_is_named():
    model = TfliteModel(SHAPE)
    model.add_operator("MIRROR_PAD", 0, PADS, options=create_options("MirrorPad", mode=1))
    with pytest.raises(EdgeExitError, match="MIRROR_PAD is not supported with the mode SYMMETRIC"):
        import_tflite_model(model.to_bytes(), is_trusted=True)


def test_import_tflite_model_class_index_output_is_ignored():
    build_digit_classifier(model := TfliteModel(SHAPE))
    scores = model.subgraph.outputs[0]
    options = create_options("ArgMax", outputType=schema.TensorType.INT32)
    model.add_operator("ARG_MAX", scores, np.int32(1), options=options, dtype=np.int32)
    model.subgraph.outputs.insert(0, scores)
    assert_equals_litert(model)


def test_read_tflite_metadata_gives_normalization_and_label_file():
    model = build_color_classifier()
    assert read_tflite_metadata(model.to_bytes()).mean is None
    model.add_metadata([1, 2, 3], [127.5], "names.txt")
    metadata = read_tflite_metadata(model.to_bytes({"README": "text", "names.txt": "a\nb"}))
    assert (metadata.mean, metadata.std) == ((1, 2, 3), (127.5,))
    assert metadata.files[metadata.labels_name] == b"a\nb"
