"""Lowering the operators that move values without changing them."""

from itertools import accumulate

import numpy as np
from onnx import NodeProto

from edgeexit.graph.editable import get_attribute
from edgeexit.graph.lowering.builder import FLOAT32, LoweredValue, TfliteBuilder, create_indices
from edgeexit.graph.lowering.operators import select_layout
from edgeexit.graph.lowering.program import UnsupportedGraphError
from edgeexit.graph.tensors import permute_shape


def lower_identity(builder: TfliteBuilder, node: NodeProto) -> None:
    builder.values[node.output[0]] = builder.get_value(node.input[0])


def lower_transpose(builder: TfliteBuilder, node: NodeProto) -> None:
    """Record the new layout, without adding an operator."""
    source = builder.get_value(node.input[0])
    permutation = get_attribute(node, "perm", list(reversed(range(len(source.axes)))))
    builder.values[node.output[0]] = LoweredValue(
        source.tensor, tuple(map(permutation.index, source.axes))
    )


def lower_reshape(builder: TfliteBuilder, node: NodeProto) -> None:
    shape = builder.get_shape(node.output[0])
    tensor = builder.reshape_tensor(builder.apply_layout(builder.get_value(node.input[0])), shape)
    builder.values[node.output[0]] = LoweredValue(tensor, tuple(range(len(shape))))


def lower_concatenation(builder: TfliteBuilder, node: NodeProto) -> None:
    operands, shape = list(map(builder.get_value, node.input)), builder.get_shape(node.output[0])
    if len(operands) == 1:
        return lower_identity(builder, node)
    axes, first = select_layout(operands, len(shape)), operands[0].tensor
    tensors = [builder.apply_layout(value, axes) for value in operands]
    if not all(
        t.dtype == first.dtype and t.quantization and t.quantization.equals(first.quantization)
        for t in tensors
    ):
        tensors = [builder.convert_type(tensor, FLOAT32) for tensor in tensors]
    axis = axes.index(get_attribute(node, "axis") % len(shape))
    output = builder.add_operator("CONCATENATION", tensors, permute_shape(shape, axes), axis=axis)
    builder.values[node.output[0]] = LoweredValue(output, axes)
    return None


def lower_pad(builder: TfliteBuilder, node: NodeProto) -> None:
    source, widths = builder.get_value(node.input[0]), builder.require_constant(node, 1)
    is_zero = not any(node.input[2:3]) or not builder.require_constant(node, 2).any()
    is_constant = get_attribute(node, "mode", b"constant") == b"constant"
    if not (is_zero and is_constant) or widths.min() < 0 or any(node.input[3:]):
        raise UnsupportedGraphError("a Pad with other values than zeros")
    shape = permute_shape(builder.get_shape(node.output[0]), source.axes)
    indices = create_indices(widths.reshape(2, -1).T[list(source.axes)])
    output = builder.add_operator("PAD", [source.tensor, indices], shape)
    builder.values[node.output[0]] = LoweredValue(output, source.axes)


def lower_slice(builder: TfliteBuilder, node: NodeProto) -> None:
    shape, starts = builder.get_value(node.input[0]).shape, builder.require_constant(node, 1)
    axes = builder.require_constant(node, 3) if any(node.input[3:4]) else np.arange(len(starts))
    if any(node.input[4:]) and (builder.require_constant(node, 4) != 1).any():
        raise UnsupportedGraphError("a Slice with steps")
    offsets = {
        int(axis) % len(shape): slice(start, None).indices(shape[axis])[0]
        for axis, start in zip(axes, starts, strict=True)
    }
    _append_slice(builder, node.input[0], node.output[0], offsets)


def lower_split(builder: TfliteBuilder, node: NodeProto) -> None:
    axis = get_attribute(node, "axis", 0) % len(builder.get_value(node.input[0]).axes)
    starts = accumulate((builder.get_shape(name)[axis] for name in node.output), initial=0)
    for name, start in zip(node.output, starts, strict=False):
        _append_slice(builder, node.input[0], name, {axis: start})


def lower_gather(builder: TfliteBuilder, node: NodeProto) -> None:
    source, shape = builder.get_value(node.input[0]), builder.get_shape(node.output[0])
    axis = get_attribute(node, "axis", 0) % len(source.axes)
    indices = create_indices(builder.require_constant(node, 1).ravel() % source.shape[axis])
    gathered = (*source.shape[:axis], indices.size, *source.shape[axis + 1 :])
    output = builder.add_operator(
        "GATHER", [builder.apply_layout(source), indices], gathered, axis=axis
    )
    builder.values[node.output[0]] = LoweredValue(
        builder.reshape_tensor(output, shape), tuple(range(len(shape)))
    )


def _append_slice(
    builder: TfliteBuilder, source_name: str, name: str, offsets: dict[int, int]
) -> None:
    source = builder.get_value(source_name)
    shape = permute_shape(builder.get_shape(name), source.axes)
    begin = create_indices([offsets.get(axis, 0) for axis in source.axes])
    output = builder.add_operator("SLICE", [source.tensor, begin, create_indices(shape)], shape)
    builder.values[name] = LoweredValue(output, source.axes)
