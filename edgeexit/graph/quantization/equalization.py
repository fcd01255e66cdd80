"""Equalizing the ranges of a tensor's channels, which all share one step size in int8.

A channel can be scaled freely between the layers that write it and the layers that read it, if
every operator in between commutes with a positive factor. No result changes.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from edgeexit.graph.editable import Array, EditableGraph, get_attribute, get_clamp_range
from edgeexit.graph.quantization.folding import (
    broadcast_over_inputs,
    create_unit_clamp,
    get_layer_parameters,
    is_layer,
    set_layer_parameters,
)
from edgeexit.graph.quantization.statistics import (
    GATE_SUFFIX,
    ChannelStatistics,
    get_effective_minimum,
)

_COMMUTING = ("Add", "AveragePool", "GlobalAveragePool", "Identity", "MaxPool", "Relu")
_MIN_RELATIVE_RANGE = 1 / 256
"""A channel that is barely active on the calibration images needs headroom for other images."""
_DEPTHWISE_STRENGTH, _DENSE_STRENGTH = 0.9, 0.7
"""The exponents of the correction. A dense consumer's weights get as uneven as its inputs were."""
_GATE_HEADROOM, _MIN_GATE_RANGE = 1.5, 1 / 16
_NEGATIVE_FRACTIONS = np.array([[0.001, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]]).T
"""The candidates for the fraction of a tensor's steps that lie below zero."""


@dataclass
class _ChannelGroup:
    tensors: list[str]
    producers: list[NodeProto] = field(default_factory=list)
    consumers: list[NodeProto] = field(default_factory=list)


def split_hard_swishes(graph: EditableGraph, body: Collection[str]) -> None:
    """Write each 4-D hard swish in `body` as its input times a gate, in place.

    A hard swish commutes with no factor, but that product does, as the gate's own 1x1 depthwise
    convolution is one more consumer. It takes 7% more time, but MobileNetV3's accuracy needs it.
    XNNPACK has no int8 hard swish either, and LiteRT and onnxruntime round it differently.
    """
    nodes = []
    for node in graph.nodes:
        output = node.output[0]
        shape = graph.shapes[output] if node.op_type == "HardSwish" and output in body else ()
        if len(shape) == 4:
            source, linear, gate = node.input[0], f"{output}/linear", f"{output}{GATE_SUFFIX}"
            weights = np.full((shape[1], 1, 1, 1), 1 / 6, np.float32)
            inputs = (source, weights, np.full(shape[1], 0.5, np.float32))
            nodes.append(graph.create_node("Conv", inputs, linear, group=shape[1]))
            nodes.append(create_unit_clamp(graph, linear, gate))
            node.CopyFrom(graph.create_node("Mul", (source, gate), output))
            for name in (linear, gate):
                graph.shapes[name], graph.dtypes[name] = shape, weights.dtype
        nodes.append(node)
    graph.nodes = nodes
    graph.reindex()


def equalize_gates(graph: EditableGraph, statistics: Mapping[str, ChannelStatistics]) -> None:
    """Scale up each channel of a measured gate whose maximum is far below 1, in place."""
    for layer in graph.nodes:
        clamp = graph.get_sole_consumer(layer.output[0], "Clip") if is_layer(graph, layer) else None
        product = clamp and graph.get_sole_consumer(clamp.output[0], "Mul")
        if not (clamp and product and _is_gate(graph, clamp.output[0])):
            continue
        group = _find_group(graph, product.output[0], boundary=product)
        if group and not group.producers and clamp.output[0] in statistics:
            peaks = statistics[clamp.output[0]].maximum.max(axis=0)
            group.producers.append(layer)
            _divide_channels(graph, group, (_GATE_HEADROOM * peaks).clip(_MIN_GATE_RANGE, 1))


def equalize_channels(graph: EditableGraph, statistics: Mapping[str, ChannelStatistics]) -> None:
    """Rescale the channels of every measured tensor that allows it, in place."""
    visited = set[str]()
    for name in (node.output[0] for node in graph.nodes if is_layer(graph, node)):
        group = None if name in visited else _find_group(graph, name)
        if not group or not (measured := [n for n in group.tensors if n in statistics]):
            continue
        visited.update(group.tensors)
        # Later tensors are gated or pooled, so they matter less, unless they are sums.
        maps = [measured[0], *(n for n in measured[1:] if graph.producers[n].op_type == "Add")]
        ranges = np.max([_measure_relative_ranges(graph, n, statistics[n]) for n in maps], axis=0)
        is_depthwise = all(get_attribute(layer, "group", 1) > 1 for layer in group.consumers)
        strength = _DEPTHWISE_STRENGTH if is_depthwise else _DENSE_STRENGTH
        _divide_channels(graph, group, ranges.clip(_MIN_RELATIVE_RANGE) ** strength)


def _divide_channels(graph: EditableGraph, group: _ChannelGroup, divisors: Array) -> None:
    for layer in group.producers:
        weights, bias = get_layer_parameters(graph, layer)
        set_layer_parameters(graph, layer, (weights.T / divisors).T, bias / divisors)
    for layer in group.consumers:
        weights, bias = get_layer_parameters(graph, layer)
        set_layer_parameters(
            graph, layer, weights * broadcast_over_inputs(layer, weights, divisors), bias
        )


def _measure_relative_ranges(
    graph: EditableGraph, name: str, statistics: ChannelStatistics
) -> Array:
    """Return each channel's extent, relative to the widest, under the best shared zero point."""
    below = -get_effective_minimum(graph, name, statistics).min(axis=0).clip(max=0)
    above = statistics.maximum.max(axis=0).clip(min=0)
    extents = np.maximum(below / _NEGATIVE_FRACTIONS, above / (1 - _NEGATIVE_FRACTIONS)) + 1e-30
    best = extents[np.log(extents).sum(axis=1).argmin()]
    return np.asarray(best / best.max())


def _find_group(
    graph: EditableGraph, name: str, boundary: NodeProto | None = None
) -> _ChannelGroup | None:
    """Return the tensors and layers that share the channels of `name`; None if unscalable."""
    group, channel_count = _ChannelGroup([name]), graph.shapes.get(name, ())[1:2]
    for tensor in group.tensors:
        producer = graph.producers.get(tensor)
        if not producer or tensor in graph.outputs:
            return None
        if graph.shapes.get(tensor, ())[1:2] != channel_count:
            return None
        for node in (producer, *graph.consumers[tensor]):
            if node is boundary:
                continue
            if is_layer(graph, node):
                (group.producers if node is producer else group.consumers).append(node)
                continue
            operands = [operand for operand in node.input if not _is_gate(graph, operand)]
            is_gated = node.op_type == "Mul" and len(operands) == 1
            if not is_gated and node.op_type not in _COMMUTING:
                return None
            joined = (*(operands if is_gated else node.input), node.output[0])
            group.tensors += [
                other for other in dict.fromkeys(joined) if other not in group.tensors
            ]
    return group


def _is_gate(graph: EditableGraph, name: str) -> bool:
    producer = graph.producers.get(name)
    return producer is not None and (
        producer.op_type in ("HardSigmoid", "Sigmoid") or get_clamp_range(graph, producer) == (0, 1)
    )
