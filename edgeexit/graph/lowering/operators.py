"""Lowering arithmetic, activations, reductions and changes of type."""

from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType
from onnx import NodeProto, TensorProto

from edgeexit.graph.editable import get_attribute, get_clamp_range
from edgeexit.graph.lowering.builder import (
    FLOAT32,
    INT8,
    UINT8,
    LoweredValue,
    TfliteBuilder,
    create_constant,
    create_indices,
    shift_zero_point,
)
from edgeexit.graph.lowering.program import TfliteQuantization, TfliteTensor, UnsupportedGraphError
from edgeexit.graph.tensors import Axes, drop_axes, permute_shape

UNARY_CODES = {
    "Abs": "ABS",
    "Exp": "EXP",
    "HardSwish": "HARD_SWISH",
    "LeakyRelu": "LEAKY_RELU",
    "Log": "LOG",
    "Neg": "NEG",
    "Sigmoid": "LOGISTIC",
    "Sqrt": "SQRT",
    "Tanh": "TANH",
}
BINARY_CODES = {
    "Add": "ADD",
    "Div": "DIV",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Mul": "MUL",
    "Sub": "SUB",
    "Sum": "ADD",
}
REDUCTION_CODES = {
    "GlobalAveragePool": "MEAN",
    "GlobalMaxPool": "REDUCE_MAX",
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceSum": "SUM",
}
_INTEGER_CODES = {"ADD", "HARD_SWISH", "LOGISTIC", "MEAN", "MUL", "SUB"}
_CLAMPING_CODES = {"ADD", "DIV", "MUL", "SUB"}


def lower_unary(builder: TfliteBuilder, node: NodeProto) -> None:
    source, code = builder.get_value(node.input[0]), UNARY_CODES[node.op_type]
    fused = builder.plan_fusion(node, source.is_quantized and code in _INTEGER_CODES)
    tensor = builder.convert_type(source.tensor, INT8 if fused.quantizer else FLOAT32)
    options = {"alpha": get_attribute(node, "alpha", 0.01)} if code == "LEAKY_RELU" else {}
    builder.store_output(fused, builder.add_operator(code, [tensor], **options), source.axes)


def lower_binary(builder: TfliteBuilder, node: NodeProto) -> None:
    operands, code = list(map(builder.get_value, node.input)), BINARY_CODES[node.op_type]
    if len(operands) == 1:
        builder.values[node.output[0]] = operands[0]
        return
    if len(operands) > 2:
        raise UnsupportedGraphError(f"a {node.op_type} of over two tensors")
    is_integer = all(value.is_quantized and value.tensor.data is None for value in operands)
    fused = builder.plan_fusion(
        node, is_integer and code in _INTEGER_CODES, can_clamp=code in _CLAMPING_CODES
    )
    shape = builder.get_shape(node.output[0])
    axes = select_layout(operands, len(shape))
    dtype = operands[0].tensor.dtype if fused.quantizer else FLOAT32
    tensors = [builder.convert_type(builder.apply_layout(value, axes), dtype) for value in operands]
    options = {"fusedActivationFunction": fused.activation} if code in _CLAMPING_CODES else {}
    output = builder.add_operator(code, tensors, permute_shape(shape, axes), **options)
    builder.store_output(fused, output, axes)


def lower_clamp(builder: TfliteBuilder, node: NodeProto) -> None:
    if (bounds := get_clamp_range(builder.graph, node)) is None:
        raise UnsupportedGraphError("a Clip with computed bounds")
    source = builder.get_value(node.input[0])
    tensor = builder.convert_type(source.tensor, FLOAT32)
    if bounds in ((0, np.inf), (0, 6)):
        tensor = builder.add_operator("RELU6" if bounds[1] == 6 else "RELU", [tensor])
    else:
        for code, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
            tensor = _apply_scalar(builder, code, tensor, bound) if np.isfinite(bound) else tensor
    builder.values[node.output[0]] = LoweredValue(tensor, source.axes)


def lower_hard_sigmoid(builder: TfliteBuilder, node: NodeProto) -> None:
    source = builder.get_value(node.input[0])
    alpha, beta = get_attribute(node, "alpha", 0.2), get_attribute(node, "beta", 0.5)
    tensor = _apply_scalar(builder, "MUL", builder.convert_type(source.tensor, FLOAT32), 6 * alpha)
    relu6 = ActivationFunctionType.RELU6
    tensor = _apply_scalar(builder, "ADD", tensor, 6 * beta, fusedActivationFunction=relu6)
    tensor = _apply_scalar(builder, "MUL", tensor, 1 / 6)
    builder.values[node.output[0]] = LoweredValue(tensor, source.axes)


def lower_batch_normalization(builder: TfliteBuilder, node: NodeProto) -> None:
    source = builder.get_value(node.input[0])
    gain, offset, mean, variance = (builder.require_constant(node, i) for i in range(1, 5))
    scale = gain / np.sqrt(variance + get_attribute(node, "epsilon", 1e-5))
    shape = [-1 if axis == 1 else 1 for axis in source.axes]
    tensor = builder.convert_type(source.tensor, FLOAT32)
    for code, values in (("MUL", scale), ("ADD", offset - mean * scale)):
        tensor = builder.add_operator(
            code, [tensor, create_constant(values.astype("f4").reshape(shape))]
        )
    builder.values[node.output[0]] = LoweredValue(tensor, source.axes)


def lower_softmax(builder: TfliteBuilder, node: NodeProto) -> None:
    source = builder.get_value(node.input[0])
    last_axis = get_attribute(node, "axis", -1) % len(source.axes)
    axes = (*(axis for axis in source.axes if axis != last_axis), last_axis)
    tensor = builder.convert_type(builder.apply_layout(source, axes), FLOAT32)
    if node.op_type == "Softmax":
        tensor = builder.add_operator("SOFTMAX", [tensor], beta=1.0)
    else:
        tensor = builder.add_operator("LOG_SOFTMAX", [tensor])
    builder.values[node.output[0]] = LoweredValue(tensor, axes)


def lower_reduction(builder: TfliteBuilder, node: NodeProto) -> None:
    source, code = builder.get_value(node.input[0]), REDUCTION_CODES[node.op_type]
    rank = len(source.axes)
    default_axes: Any = range(2, rank) if node.op_type.startswith("Global") else range(rank)
    default_axes = builder.require_constant(node, 1) if any(node.input[1:]) else default_axes
    reduced = {int(axis) % rank for axis in get_attribute(node, "axes", default_axes)}
    if not reduced or (get_attribute(node, "noop_with_empty_axes") and not any(node.input[1:])):
        raise UnsupportedGraphError(f"a {node.op_type} over no axis")
    fused = builder.plan_fusion(node, source.is_quantized and code in _INTEGER_CODES)
    tensor = source.tensor if fused.quantizer else builder.convert_type(source.tensor, FLOAT32)
    keeps_axes = bool(get_attribute(node, "keepdims", 1))
    dropped = set() if keeps_axes else reduced
    shape = tuple(1 if a in reduced else source.shape[a] for a in source.axes if a not in dropped)
    indices = create_indices(sorted(map(source.axes.index, reduced)))
    output = builder.add_operator(code, [tensor, indices], shape, keepDims=keeps_axes)
    builder.store_output(fused, output, drop_axes(source.axes, dropped))


def lower_cast(builder: TfliteBuilder, node: NodeProto) -> None:
    """A uint8 image is stored with a scale of 1, so it already represents its float values."""
    source, target = builder.get_value(node.input[0]), get_attribute(node, "to")
    is_unchanged = builder.graph.dtypes.get(node.input[0]) == builder.graph.dtypes[node.output[0]]
    if target != TensorProto.FLOAT and not is_unchanged:
        raise UnsupportedGraphError(f"a Cast to {TensorProto.DataType.Name(target)}")
    builder.values[node.output[0]] = source


def lower_quantize(builder: TfliteBuilder, node: NodeProto) -> None:
    source = builder.get_value(node.input[0])
    dtype, quantization = builder.read_quantization(node)
    if quantization.scale.size > 1 or source.tensor.data is not None:
        raise UnsupportedGraphError("a QuantizeLinear of a constant, or for each channel")
    tensor = source.tensor
    stored_type = tensor.dtype if source.is_quantized else INT8
    quantization = shift_zero_point(quantization, dtype, stored_type)
    if not quantization.equals(tensor.quantization):
        tensor = builder.add_operator("QUANTIZE", [tensor])
        tensor.dtype, tensor.quantization = stored_type, quantization
    builder.values[node.output[0]] = LoweredValue(tensor, source.axes)


def lower_dequantize(builder: TfliteBuilder, node: NodeProto) -> None:
    source = builder.get_value(node.input[0])
    dtype, quantization = builder.read_quantization(node)
    tensor = source.tensor
    if tensor.data is not None:
        tensor = create_constant(tensor.data, quantization)
    elif not shift_zero_point(quantization, dtype, tensor.dtype).equals(tensor.quantization):
        _set_input_quantization(builder, tensor, quantization)
    builder.values[node.output[0]] = LoweredValue(tensor, source.axes)


def select_layout(operands: list[LoweredValue], rank: int) -> Axes:
    """Return the storage order of the largest computed operand, which then needs no transpose."""
    candidates = [v for v in operands if len(v.axes) == rank and v.tensor.data is None]
    largest = max(candidates, key=lambda value: value.tensor.size, default=None)
    return largest.axes if largest else tuple(range(rank))


def _set_input_quantization(
    builder: TfliteBuilder, tensor: TfliteTensor, quantization: TfliteQuantization
) -> None:
    """Assign `quantization`, from its first consumer, to the uint8 graph input `tensor`."""
    is_used = any(tensor in operator.inputs for operator in builder.operators)
    if not tensor.name or tensor.dtype != UINT8 or is_used or quantization.scale.size > 1:
        raise UnsupportedGraphError("a DequantizeLinear whose parameters differ from its input's")
    tensor.quantization = quantization


def _apply_scalar(
    builder: TfliteBuilder, code: str, tensor: TfliteTensor, operand: float, **options: Any
) -> TfliteTensor:
    return builder.add_operator(
        code, [tensor, create_constant(np.array([operand], "f4"))], **options
    )
