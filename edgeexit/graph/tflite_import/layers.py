"""Converters for the TFLite operators that compute: layers, arithmetic and activations."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from edgeexit.graph.tensors import Axes, drop_axes, permute_shape
from edgeexit.graph.tflite_import.builder import (
    CHANNELS_FIRST,
    Converter,
    OnnxGraphBuilder,
    Operand,
    as_int64,
)

_CLIP_RANGES = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_0_TO_1": (0, 1),
    "RELU_N1_TO_1": (-1, 1),
}
_FUSED_ACTIVATIONS = {
    code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper()
}


def _as_float32(value: float) -> NDArray[np.float32]:
    return np.array(value, np.float32)


def _add_clip(builder: OnnxGraphBuilder, name: str, low: float, high: float) -> str:
    if high == math.inf:
        return builder.add_node("Relu", [name])
    return builder.add_node("Clip", [name, _as_float32(low), _as_float32(high)])


def write_activated(builder: OnnxGraphBuilder, operator: Any, name: str, axes: Axes) -> None:
    """Write `name` as the operator's output, after its fused activation."""
    activation = _FUSED_ACTIVATIONS[getattr(operator.builtinOptions, "fusedActivationFunction", 0)]
    if activation != "NONE":
        if activation not in _CLIP_RANGES:
            raise NotImplementedError(f"the fused activation {activation}")
        low, high = _CLIP_RANGES[activation]
        quantization = builder.get_quantization(operator.outputs[0])
        is_implied = quantization is not None and (
            quantization.value_range[0] > low - quantization.scale / 2
            and quantization.value_range[1] < high + quantization.scale / 2
        )
        if not is_implied:
            name = _add_clip(builder, name, low, high)
    builder.write_tensor(operator.outputs[0], name, axes)


def _compute_pads(builder: OnnxGraphBuilder, operator: Any, window: Sequence[int]) -> list[int]:
    """Return (top, left, bottom, right). SAME puts an odd row or column at the end."""
    options = operator.builtinOptions
    if options.padding == schema.Padding.VALID:
        return [0] * 4
    sides, strides = builder.get_shape(operator.inputs[0])[1:3], (options.strideH, options.strideW)
    totals = [
        max(0, (math.ceil(side / stride) - 1) * stride + length - side)
        for side, stride, length in zip(sides, strides, window, strict=True)
    ]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _convert_convolution(weight_axes: Axes, builder: OnnxGraphBuilder, operator: Any) -> None:
    options, data = operator.builtinOptions, operator.inputs[0]
    weight_shape = permute_shape(builder.get_shape(operator.inputs[1]), weight_axes)
    dilations = (options.dilationHFactor, options.dilationWFactor)
    window = [(side - 1) * step + 1 for side, step in zip(weight_shape[2:], dilations, strict=True)]
    pads = np.add(_compute_pads(builder, operator, window), builder.deferred_pads.get(data, 0))
    features = builder.read_tensor(data, CHANNELS_FIRST)
    parameters = builder.read_parameters(operator, lambda weights: weights.transpose(weight_axes))
    name = builder.add_node(
        "Conv",
        [features, *parameters],
        kernel_shape=weight_shape[2:],
        strides=(options.strideH, options.strideW),
        dilations=dilations,
        pads=pads.tolist(),
        group=builder.get_shape(data)[3] // weight_shape[1],
    )
    write_activated(builder, operator, name, CHANNELS_FIRST)


def _convert_fully_connected(builder: OnnxGraphBuilder, operator: Any) -> None:
    if operator.builtinOptions and operator.builtinOptions.weightsFormat:
        raise NotImplementedError("shuffled weights")
    value, depth = builder.values[operator.inputs[0]], builder.get_shape(operator.inputs[1])[1]
    columns = np.arange(depth)
    if value.axes[0] == 0 and math.prod(value.shape[1:]) == depth:
        # Permuting the weights' columns replaces a transpose of the feature map.
        columns = columns.reshape(1, *value.shape[1:]).transpose(value.axes).ravel()
        rows = value.name
        if len(value.shape) != 2:
            rows = builder.add_quantization(builder.add_node("Flatten", [rows]), value.quantization)
    else:
        features = builder.read_tensor(operator.inputs[0], tuple(range(len(value.shape))))
        rows = builder.add_node("Reshape", [features, as_int64([-1, depth])])
        rows = builder.add_quantization(rows, value.quantization)
    parameters = builder.read_parameters(operator, lambda weights: weights[:, columns])
    name = builder.add_node("Gemm", [rows, *parameters], transB=1)
    shape = builder.get_shape(operator.outputs[0])
    if len(shape) != 2:
        name = builder.add_quantization(name, builder.get_quantization(operator.outputs[0]))
        name = builder.add_node("Reshape", [name, as_int64(shape)])
    write_activated(builder, operator, name, tuple(range(len(shape))))


def _convert_batch_matmul(builder: OnnxGraphBuilder, operator: Any) -> None:
    options, operands = operator.builtinOptions, []
    for index, is_adjoint in zip(operator.inputs, (options.adjX, options.adjY), strict=True):
        *leading, rows, columns = range(len(builder.get_shape(index)))
        axes = (*leading, columns, rows) if is_adjoint else (*leading, rows, columns)
        operands.append(builder.read_tensor(index, axes))
    rank = len(builder.get_shape(operator.outputs[0]))
    write_activated(builder, operator, builder.add_node("MatMul", operands), tuple(range(rank)))


def _convert_pooling(op_type: str, builder: OnnxGraphBuilder, operator: Any) -> None:
    options = operator.builtinOptions
    window = (options.filterHeight, options.filterWidth)
    name = builder.add_node(
        op_type,
        [builder.read_tensor(operator.inputs[0], CHANNELS_FIRST)],
        kernel_shape=window,
        strides=(options.strideH, options.strideW),
        pads=_compute_pads(builder, operator, window),
    )
    write_activated(builder, operator, name, CHANNELS_FIRST)


def _convert_reduction(op_type: str, builder: OnnxGraphBuilder, operator: Any) -> None:
    value, output = builder.values[operator.inputs[0]], operator.outputs[0]
    reduced = {
        int(axis) % len(value.shape) for axis in builder.get_constant(operator.inputs[1]).flat
    }
    onnx_axes = sorted(map(value.axes.index, reduced))
    keeps_rank = len(builder.get_shape(output)) == len(value.shape)
    if len(value.shape) == 4 and onnx_axes == [2, 3]:
        pooling = "GlobalMaxPool" if op_type == "ReduceMax" else "GlobalAveragePool"
        name = builder.add_node(pooling, [value.name])
        if op_type == "ReduceSum":
            # Converted from torch, a mean is a sum and a constant factor. This form of the sum
            # leaves it a mean at other input sizes.
            count = math.prod(value.shape[axis] for axis in reduced)
            name = builder.add_node("Mul", [name, _as_float32(count)])
        if not keeps_rank:
            name = builder.add_quantization(name, builder.get_quantization(output))
            name = builder.add_node("Flatten", [name])
    else:
        name = builder.add_node(op_type, [value.name, as_int64(onnx_axes)], keepdims=keeps_rank)
    builder.write_tensor(output, name, value.axes if keeps_rank else drop_axes(value.axes, reduced))


def read_operands(builder: OnnxGraphBuilder, operator: Any) -> tuple[list[Operand], Axes]:
    """Return all inputs in one layout: that of the largest, unless one is broadcast in rank."""
    rank = len(builder.get_shape(operator.outputs[0]))
    values = [builder.values[index] for index in operator.inputs if index in builder.values]
    if all(len(value.shape) == rank for value in values):
        axes = max(values, key=lambda value: math.prod(value.shape)).axes
        return [builder.read_tensor(index, axes) for index in operator.inputs], axes
    operands = [
        builder.read_tensor(index, tuple(range(len(builder.get_shape(index)))))
        for index in operator.inputs
    ]
    return operands, tuple(range(rank))


def _convert_elementwise(op_type: str, builder: OnnxGraphBuilder, operator: Any) -> None:
    operands, axes = read_operands(builder, operator)
    write_activated(builder, operator, builder.add_node(op_type, operands), axes)


def _convert_composed(compose: Any, builder: OnnxGraphBuilder, operator: Any) -> None:
    """Convert an elementwise operator whose nodes `compose(builder, options, *operands)` adds."""
    operands, axes = read_operands(builder, operator)
    write_activated(builder, operator, compose(builder, operator.builtinOptions, *operands), axes)


def _compose_clip(kind: str, builder: OnnxGraphBuilder, _options: Any, x: str) -> str:
    return _add_clip(builder, x, *_CLIP_RANGES[kind])


def _compose_leaky_relu(builder: OnnxGraphBuilder, options: Any, x: str) -> str:
    return builder.add_node("LeakyRelu", [x], alpha=float(options.alpha))


def _compose_square(
    builder: OnnxGraphBuilder, _options: Any, x: Operand, y: Operand | None = None
) -> str:
    base = x if y is None else builder.add_node("Sub", [x, y])
    return builder.add_node("Mul", [base, base])


def _compose_rsqrt(builder: OnnxGraphBuilder, _options: Any, x: str) -> str:
    return builder.add_node("Reciprocal", [builder.add_node("Sqrt", [x])])


def _compose_gelu(builder: OnnxGraphBuilder, options: Any, x: str) -> str:
    add_node = builder.add_node
    if options and options.approximate:
        cubic = add_node("Mul", [add_node("Pow", [x, _as_float32(3)]), _as_float32(0.044715)])
        inner = add_node("Mul", [add_node("Add", [x, cubic]), _as_float32(math.sqrt(2 / math.pi))])
        gate = add_node("Tanh", [inner])
    else:
        gate = add_node("Erf", [add_node("Div", [x, _as_float32(math.sqrt(2))])])
    gated = add_node("Mul", [x, add_node("Add", [gate, _as_float32(1)])])
    return add_node("Mul", [gated, _as_float32(0.5)])


def _convert_normalization(op_type: str, builder: OnnxGraphBuilder, operator: Any) -> None:
    """Convert an operator that normalizes along the last TFLite axis."""
    value = builder.values[operator.inputs[0]]
    name, beta = value.name, getattr(operator.builtinOptions, "beta", 1)
    if beta != 1:
        name = builder.add_node("Mul", [name, _as_float32(beta)])
    name = builder.add_node(op_type, [name], axis=value.axes.index(len(value.axes) - 1))
    write_activated(builder, operator, name, value.axes)


_ELEMENTWISE = {
    "ABS": "Abs",
    "ADD": "Add",
    "DIV": "Div",
    "ELU": "Elu",
    "EXP": "Exp",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "SQRT": "Sqrt",
    "SUB": "Sub",
    "TANH": "Tanh",
}
_COMPOSED = {
    **{kind: partial(_compose_clip, kind) for kind in _CLIP_RANGES},
    "GELU": _compose_gelu,
    "LEAKY_RELU": _compose_leaky_relu,
    "RSQRT": _compose_rsqrt,
    "SQUARE": _compose_square,
    "SQUARED_DIFFERENCE": _compose_square,
}
LAYER_CONVERTERS: dict[str, Converter] = {
    **{name: partial(_convert_elementwise, op_type) for name, op_type in _ELEMENTWISE.items()},
    **{name: partial(_convert_composed, compose) for name, compose in _COMPOSED.items()},
    "AVERAGE_POOL_2D": partial(_convert_pooling, "AveragePool"),
    "BATCH_MATMUL": _convert_batch_matmul,
    "CONV_2D": partial(_convert_convolution, (0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": partial(_convert_convolution, (3, 0, 1, 2)),
    "FULLY_CONNECTED": _convert_fully_connected,
    "L2_NORMALIZATION": partial(_convert_normalization, "LpNormalization"),
    "LOG_SOFTMAX": partial(_convert_normalization, "LogSoftmax"),
    "MAX_POOL_2D": partial(_convert_pooling, "MaxPool"),
    "MEAN": partial(_convert_reduction, "ReduceMean"),
    "REDUCE_MAX": partial(_convert_reduction, "ReduceMax"),
    "SOFTMAX": partial(_convert_normalization, "Softmax"),
    "SUM": partial(_convert_reduction, "ReduceSum"),
}
