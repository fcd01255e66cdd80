"""Lowering convolutions, matrix products and pooling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import Padding
from onnx import NodeProto

from edgeexit.graph.editable import Array, get_attribute
from edgeexit.graph.lowering.builder import (
    FLOAT32,
    INT8,
    NHWC,
    UINT8,
    FusedOutput,
    LoweredValue,
    TfliteBuilder,
    create_constant,
    create_indices,
    dequantize_constant,
)
from edgeexit.graph.lowering.program import TfliteQuantization, TfliteTensor, UnsupportedGraphError
from edgeexit.graph.tensors import permute_shape


class _Operands(NamedTuple):
    source: LoweredValue
    weights: TfliteTensor
    bias: TfliteTensor
    fused: FusedOutput


def lower_convolution(builder: TfliteBuilder, node: NodeProto) -> None:
    shape, weights = builder.get_shape(node.output[0]), builder.get_value(node.input[1]).tensor
    if len(shape) != 4:
        raise UnsupportedGraphError("a convolution in other than two dimensions")
    group_count = get_attribute(node, "group", 1)
    is_depthwise = group_count > 1 and weights.shape[1] == 1
    source, kernel, bias, fused = _prepare_operands(
        builder, node, _transpose_weights(weights, (1, 2, 3, 0) if is_depthwise else NHWC),
        output_axis=3 if is_depthwise else 0,
    )  # fmt: skip
    dilations = get_attribute(node, "dilations", (1, 1))
    extents = [d * (side - 1) + 1 for d, side in zip(dilations, weights.shape[2:], strict=True)]
    padded, options = _apply_padding(builder, node, source, extents, can_pad=True)
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    if is_depthwise:
        options["depthMultiplier"] = shape[1] // group_count
    output = builder.add_operator(
        "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
        [padded, kernel, bias],
        permute_shape(shape, NHWC),
        fusedActivationFunction=fused.activation,
        **options,
    )
    builder.store_output(fused, output, NHWC)


def lower_matrix_product(builder: TfliteBuilder, node: NodeProto) -> None:
    shape = builder.get_shape(node.output[0])
    left, right = map(builder.get_value, node.input[:2])
    axes, is_transposed = tuple(range(len(shape))), get_attribute(node, "transB", 0)
    alpha, beta = (get_attribute(node, name, 1.0) for name in ("alpha", "beta"))
    addends = list(map(builder.get_value, filter(None, node.input[2:])))
    is_plain = (alpha, beta, get_attribute(node, "transA", 0)) == (1, 1, 0)
    has_bias = all(a.tensor.data is not None and a.tensor.size == shape[-1] for a in addends)
    if is_plain and has_bias and right.tensor.data is not None and len(right.axes) == 2:
        permutation = right.axes if is_transposed else right.axes[::-1]
        source, weights, bias, fused = _prepare_operands(
            builder, node, _transpose_weights(right.tensor, permutation), output_axis=0
        )
        output = builder.add_operator(
            "FULLY_CONNECTED",
            [builder.apply_layout(source), weights, bias],
            shape,
            fusedActivationFunction=fused.activation,
            keepNumDims=len(shape) != 2,
        )
        builder.store_output(fused, output, axes)
        return
    if min(len(left.axes), len(right.axes)) < 2:
        raise UnsupportedGraphError("a product with a one-dimensional tensor")
    if get_attribute(node, "transA", 0):
        left = LoweredValue(left.tensor, left.axes[::-1])
    factors = [
        builder.convert_type(builder.apply_layout(value), FLOAT32) for value in (left, right)
    ]
    output = builder.add_operator("BATCH_MATMUL", factors, shape, adjY=bool(is_transposed))
    output = _scale_tensor(builder, output, alpha)
    for addend in addends:
        term = _scale_tensor(
            builder, builder.convert_type(builder.apply_layout(addend), FLOAT32), beta
        )
        output = builder.add_operator("ADD", [output, term])
    builder.values[node.output[0]] = LoweredValue(output, axes)


def lower_pooling(builder: TfliteBuilder, node: NodeProto) -> None:
    source, shape = builder.get_value(node.input[0]), builder.get_shape(node.output[0])
    window, is_maximum = get_attribute(node, "kernel_shape"), node.op_type == "MaxPool"
    if len(window) != 2 or max(get_attribute(node, "dilations", [1])) > 1 or node.output[1:]:
        raise UnsupportedGraphError(f"this form of {node.op_type}")
    if tuple(window) == (1, 1) and shape == source.shape:
        builder.values[node.output[0]] = source
        return
    if is_maximum:
        can_pad = _is_non_negative(builder, node.input[0])
    else:  # XNNPACK averages floats only.
        source = LoweredValue(builder.convert_type(source.tensor, FLOAT32), source.axes)
        can_pad = bool(get_attribute(node, "count_include_pad", 0))
    padded, options = _apply_padding(
        builder, node, source, window, can_pad, must_pad=can_pad and not is_maximum
    )
    output = builder.add_operator(
        "MAX_POOL_2D" if is_maximum else "AVERAGE_POOL_2D",
        [padded],
        permute_shape(shape, NHWC),
        filterHeight=window[0],
        filterWidth=window[1],
        **options,
    )
    builder.values[node.output[0]] = LoweredValue(output, NHWC)


def _prepare_operands(
    builder: TfliteBuilder, node: NodeProto, weights: TfliteTensor, output_axis: int
) -> _Operands:
    """Return a layer's tensors as integers if a kernel supports that, and otherwise as floats."""
    source, channel_count = builder.get_value(node.input[0]), weights.shape[output_axis]
    bias = np.zeros(channel_count, np.float32)
    bias_tensor = builder.get_value(node.input[2]).tensor if any(node.input[2:]) else None
    if bias_tensor:
        bias = dequantize_constant(bias_tensor).ravel()
    integers = _convert_to_kernel_type(weights, output_axis)
    fused = builder.plan_fusion(node, source.is_quantized and bool(integers), can_clamp=True)
    if not (fused.quantizer and integers and integers.quantization):
        # Weights that stay int8 in the file are expanded once, as XNNPACK loads them.
        is_stored_as_int8 = integers and integers.dtype == INT8
        weights = integers if integers and is_stored_as_int8 else _create_float_constant(weights)
        source = LoweredValue(builder.convert_type(source.tensor, FLOAT32), source.axes)
        weights = builder.convert_type(weights, FLOAT32)
        return _Operands(source, weights, create_constant(bias), fused)
    tensor = builder.convert_type(source.tensor, integers.dtype)
    assert tensor.quantization
    scale = tensor.quantization.scale * integers.quantization.scale
    steps = np.rint(bias.astype(np.float64) / scale)
    # A round trip through float32 would change a bias above 2**24.
    if bias_tensor and bias_tensor.quantization and bias_tensor.data is not None:
        steps = np.rint(bias_tensor.data.ravel() * (bias_tensor.quantization.scale / scale))
    type_info = np.iinfo(np.int32)
    bias_tensor = create_constant(
        steps.clip(type_info.min, type_info.max).astype(np.int32),
        TfliteQuantization(scale, np.zeros(scale.shape, int)),
    )
    return _Operands(LoweredValue(tensor, source.axes), integers, bias_tensor, fused)


def _create_float_constant(weights: TfliteTensor) -> TfliteTensor:
    return create_constant(dequantize_constant(weights))


def _convert_to_kernel_type(weights: TfliteTensor, output_axis: int) -> TfliteTensor | None:
    """Return `weights` as symmetric int8 or as uint8 with one scale, if that is lossless."""
    if weights.quantization is None or weights.data is None or weights.dtype.itemsize > 1:
        return None
    scale, zero_point, axis = weights.quantization
    if scale.size > 1 and axis != output_axis:
        return None
    offset = 128 if weights.dtype == UINT8 else 0
    if (zero_point == offset).all():
        scale = np.broadcast_to(scale, weights.shape[output_axis])
        return create_constant(
            (weights.data.astype(int) - offset).astype(np.int8),
            TfliteQuantization(scale, np.zeros(scale.shape, int), output_axis),
        )
    if scale.size > 1:
        return None
    values = (weights.data.astype(int) + 128 - offset).astype(np.uint8)
    return create_constant(values, TfliteQuantization(scale, zero_point + 128 - offset))


def _transpose_weights(weights: TfliteTensor, permutation: Sequence[int]) -> TfliteTensor:
    if weights.data is None:
        raise UnsupportedGraphError("a layer with computed weights")
    quantization = weights.quantization
    if quantization:
        quantization = quantization._replace(
            axis=permutation.index(quantization.axis % len(permutation))
        )
    return create_constant(weights.data.transpose(permutation), quantization)


def _apply_padding(
    builder: TfliteBuilder,
    node: NodeProto,
    source: LoweredValue,
    window: Sequence[int],
    can_pad: bool,
    must_pad: bool = False,
) -> tuple[TfliteTensor, dict[str, Any]]:
    """Return the NHWC input and the options with which TFLite places the windows as `node` does.

    `can_pad` means that zero padding gives the correct result, and `must_pad` that TFLite's
    SAME padding does not. XNNPACK merges an explicit PAD into a convolution.
    """
    strides, tensor = get_attribute(node, "strides", (1, 1)), builder.apply_layout(source, NHWC)
    sides, output_sides = np.array(source.shape[2:]), builder.get_shape(node.output[0])[2:]
    total = ((np.array(output_sides) - 1) * strides + window - sides).clip(0)
    before: Array = {b"SAME_UPPER": total // 2, b"SAME_LOWER": total - total // 2}.get(
        get_attribute(node, "auto_pad"), np.array(get_attribute(node, "pads", (0, 0))[:2])
    )
    after = (total - before).clip(0)
    options = {"strideH": strides[0], "strideW": strides[1], "padding": Padding.VALID}
    if not (before.any() or after.any()):
        return tensor, options
    is_same = np.array_equal(output_sides, -(-sides // strides)) and (before == total // 2).all()
    if is_same and not must_pad:
        return tensor, options | {"padding": Padding.SAME}
    if not can_pad or (must_pad and get_attribute(node, "ceil_mode", 0)):
        raise UnsupportedGraphError(f"a {node.op_type} with this padding")
    widths = [(0, 0), *zip(before, after, strict=True), (0, 0)]
    shape = (tensor.shape[0], *map(int, sides + before + after), tensor.shape[3])
    return builder.add_operator("PAD", [tensor, create_indices(widths)], shape), options


def _is_non_negative(builder: TfliteBuilder, name: str) -> bool:
    tensor = builder.get_value(name).tensor
    if tensor.quantization and tensor.quantization.zero_point[0] == np.iinfo(tensor.dtype).min:
        return True
    producer = builder.graph.producers.get(name)
    return producer is not None and producer.op_type == "Relu"


def _scale_tensor(builder: TfliteBuilder, tensor: TfliteTensor, factor: float) -> TfliteTensor:
    if factor == 1:
        return tensor
    return builder.add_operator("MUL", [tensor, create_constant(np.array([factor], np.float32))])
