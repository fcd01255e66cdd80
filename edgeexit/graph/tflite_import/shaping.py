"""Converters for the TFLite operators that move, select or retype elements."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgeexit.graph.tensors import drop_axes, is_row_major, permute_shape
from edgeexit.graph.tflite_import.builder import (
    CHANNELS_FIRST,
    Converter,
    OnnxGraphBuilder,
    Operand,
    as_int64,
)
from edgeexit.graph.tflite_import.layers import read_operands, write_activated

_END = np.iinfo(np.int64).max
_CONVOLUTIONS = (schema.Conv2DOptionsT, schema.DepthwiseConv2DOptionsT)


def _is_read_only_by(builder: OnnxGraphBuilder, index: int, option_types: tuple[type, ...]) -> bool:
    """Return whether a tensor is only the first input of operators with these `option_types`."""
    return all(
        consumer is not None
        and isinstance(consumer.builtinOptions, option_types)
        and index not in consumer.inputs[1:]
        for consumer in builder.get_consumers(index)
    )


def _convert_retyping(builder: OnnxGraphBuilder, operator: Any) -> None:
    value = builder.values[operator.inputs[0]]
    builder.alias_tensor(operator.outputs[0], value, value.axes)


def _convert_cast(builder: OnnxGraphBuilder, operator: Any) -> None:
    is_quantized = builder.get_quantization(operator.inputs[0]) is not None
    if is_quantized or builder.get_dtype(operator.outputs[0]).kind != "f":
        raise NotImplementedError("an integer result or a quantized input")
    _convert_retyping(builder, operator)


def _convert_transpose(builder: OnnxGraphBuilder, operator: Any) -> None:
    value = builder.values[operator.inputs[0]]
    perm = (builder.get_constant(operator.inputs[1]) % len(value.axes)).tolist()
    builder.alias_tensor(operator.outputs[0], value, tuple(map(perm.index, value.axes)))


def _convert_reshape(builder: OnnxGraphBuilder, operator: Any) -> None:
    value, output = builder.values[operator.inputs[0]], operator.outputs[0]
    shape = builder.get_shape(output)
    if shape == value.shape:
        builder.alias_tensor(output, value, value.axes)
        return
    is_flatten = shape == (value.shape[0], math.prod(value.shape[1:]))
    if is_flatten and _is_read_only_by(builder, output, (schema.FullyConnectedOptionsT,)):
        builder.values[output] = value  # FULLY_CONNECTED flattens its input.
        return
    source_axes = value.axes if value.is_row_major else tuple(range(len(value.shape)))
    is_feature_map = len(shape) == 4 and is_row_major(shape, CHANNELS_FIRST)
    axes = CHANNELS_FIRST if is_feature_map else tuple(range(len(shape)))
    source = builder.read_tensor(operator.inputs[0], source_axes)
    name = builder.add_node("Reshape", [source, as_int64(permute_shape(shape, axes))])
    builder.write_tensor(output, name, axes)


def _convert_pad(builder: OnnxGraphBuilder, operator: Any) -> None:
    value, output = builder.values[operator.inputs[0]], operator.outputs[0]
    pads, mode = builder.get_constant(operator.inputs[1]), "constant"
    fill = builder.get_real_constant(operator.inputs[2]).item() if len(operator.inputs) > 2 else 0
    if isinstance(operator.builtinOptions, schema.MirrorPadOptionsT):
        if operator.builtinOptions.mode != schema.MirrorPadMode.REFLECT:
            raise NotImplementedError("the mode SYMMETRIC")
        mode = "reflect"
    elif not fill and _is_read_only_by(builder, output, _CONVOLUTIONS) and not pads[[0, 3]].any():
        builder.alias_tensor(output, value, value.axes)
        builder.deferred_pads[output] = pads[1:3].T.ravel().tolist()
        return
    operands: list[Operand] = [value.name, as_int64(pads[list(value.axes)].T.ravel())]
    operands += [np.array(fill, np.float32)] if fill else []
    builder.write_tensor(output, builder.add_node("Pad", operands, mode=mode), value.axes)


def _convert_concatenation(builder: OnnxGraphBuilder, operator: Any) -> None:
    operands, axes = read_operands(builder, operator)
    axis = axes.index(operator.builtinOptions.axis % len(axes))
    write_activated(builder, operator, builder.add_node("Concat", operands, axis=axis), axes)


def _write_slice(
    builder: OnnxGraphBuilder, source: int, output: int, keys: Sequence[slice | int]
) -> None:
    """Write `source[keys]`. Unsliced axes are omitted, so their length stays dynamic."""
    value, bounds = builder.values[source], []
    dropped = {axis for axis, key in enumerate(keys) if isinstance(key, int)}
    for axis, key in enumerate(keys):
        length = value.shape[axis]
        selected = range(length)[slice(key, key + 1 or None) if isinstance(key, int) else key]
        if selected != range(length):
            stop = selected.stop if selected.stop >= 0 else -_END
            bounds.append((selected.start, stop, value.axes.index(axis), selected.step))
    name = value.name
    if bounds:
        name = builder.add_node("Slice", [name, *map(as_int64, zip(*bounds, strict=True))])
    if dropped:
        name = builder.add_node("Squeeze", [name, as_int64(sorted(map(value.axes.index, dropped)))])
    builder.write_tensor(output, name, drop_axes(value.axes, dropped))


def _convert_slice(builder: OnnxGraphBuilder, operator: Any) -> None:
    starts, shape = builder.get_constant(operator.inputs[1]), builder.get_shape(operator.outputs[0])
    keys = [slice(start, start + length) for start, length in zip(starts, shape, strict=True)]
    _write_slice(builder, operator.inputs[0], operator.outputs[0], keys)


def _convert_strided_slice(builder: OnnxGraphBuilder, operator: Any) -> None:
    options, keys = operator.builtinOptions, list[slice | int]()
    if options.ellipsisMask or options.newAxisMask or options.offset:
        raise NotImplementedError("an ellipsis, a new axis or offsets")
    columns = (builder.get_constant(index).tolist() for index in operator.inputs[1:])
    for axis, (start, stop, step) in enumerate(zip(*columns, strict=True)):
        start = None if options.beginMask >> axis & 1 else start
        stop = None if options.endMask >> axis & 1 else stop
        keys.append(
            (start or 0) if options.shrinkAxisMask >> axis & 1 else slice(start, stop, step)
        )
    _write_slice(builder, operator.inputs[0], operator.outputs[0], keys)


def _convert_split(
    data_input: int, axis_input: int, builder: OnnxGraphBuilder, operator: Any
) -> None:
    source, start = operator.inputs[data_input], 0
    axis = builder.get_constant(operator.inputs[axis_input]).item() % len(builder.get_shape(source))
    for output in operator.outputs:
        stop = start + builder.get_shape(output)[axis]
        _write_slice(builder, source, output, [*[slice(None)] * axis, slice(start, stop)])
        start = stop


def _convert_unpack(builder: OnnxGraphBuilder, operator: Any) -> None:
    axis = operator.builtinOptions.axis % len(builder.get_shape(operator.inputs[0]))
    for index, output in enumerate(operator.outputs):
        _write_slice(builder, operator.inputs[0], output, [*[slice(None)] * axis, index])


def _convert_gather(builder: OnnxGraphBuilder, operator: Any) -> None:
    indices = builder.get_constant(operator.inputs[1])
    value, options = builder.values[operator.inputs[0]], operator.builtinOptions
    if options.batchDims:
        raise NotImplementedError("batch dimensions")
    rank = len(builder.get_shape(operator.outputs[0]))
    source_axes = value.axes if indices.ndim == 1 else tuple(range(len(value.axes)))
    operands = [builder.read_tensor(operator.inputs[0], source_axes), as_int64(indices)]
    axis = source_axes.index(options.axis % len(source_axes))
    axes = source_axes if indices.ndim == 1 else tuple(range(rank))
    builder.write_tensor(operator.outputs[0], builder.add_node("Gather", operands, axis=axis), axes)


def _convert_reverse(builder: OnnxGraphBuilder, operator: Any) -> None:
    rank = len(builder.get_shape(operator.inputs[0]))
    reversed_axes = builder.get_constant(operator.inputs[1]) % rank
    keys = [slice(None, None, -1 if axis in reversed_axes else 1) for axis in range(rank)]
    _write_slice(builder, operator.inputs[0], operator.outputs[0], keys)


def _convert_resize(mode: str, builder: OnnxGraphBuilder, operator: Any) -> None:
    options, shape = operator.builtinOptions, builder.get_shape(operator.outputs[0])
    is_centred = options.halfPixelCenters or options.alignCorners
    transformation = "half_pixel" if options.halfPixelCenters else "asymmetric"
    source = builder.read_tensor(operator.inputs[0], CHANNELS_FIRST)
    name = builder.add_node(
        "Resize",
        [source, "", "", as_int64(permute_shape(shape, CHANNELS_FIRST))],
        mode=mode,
        coordinate_transformation_mode="align_corners" if options.alignCorners else transformation,
        nearest_mode="round_prefer_ceil" if is_centred else "floor",
    )
    builder.write_tensor(operator.outputs[0], name, CHANNELS_FIRST)


SHAPING_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE"), _convert_retyping),
    **dict.fromkeys(("EXPAND_DIMS", "RESHAPE", "SQUEEZE"), _convert_reshape),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _convert_pad),
    "CAST": _convert_cast,
    "CONCATENATION": _convert_concatenation,
    "GATHER": _convert_gather,
    "RESIZE_BILINEAR": partial(_convert_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_convert_resize, "nearest"),
    "REVERSE_V2": _convert_reverse,
    "SLICE": _convert_slice,
    "SPLIT": partial(_convert_split, 1, 0),
    "SPLIT_V": partial(_convert_split, 0, 2),
    "STRIDED_SLICE": _convert_strided_slice,
    "TRANSPOSE": _convert_transpose,
    "UNPACK": _convert_unpack,
}
