"""Choosing each activation's step size and zero point.

Engines agree exactly on a layer's requantization. For sums, products and means they use different
arithmetic, whose results agree only away from ties. So a sum keeps its operands' step size and
needs no rounding, and the others rescale by a fraction with an odd denominator, which has no tie.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto

from edgeexit.graph.editable import EditableGraph, get_clamp_range
from edgeexit.graph.quantization.statistics import ChannelStatistics, get_effective_minimum
from edgeexit.graph.tensors import Uint8Quantization

DATA_MOVEMENT_OPERATORS = ("Concat", "Flatten", "Identity", "MaxPool", "Reshape", "Transpose")
"""They copy their inputs' integers, so their outputs have the same parameters."""
_LEVELS = 255
_MIN_DENOMINATOR = 63


def select_parameters(
    graph: EditableGraph,
    names: Sequence[str],
    statistics: Mapping[str, ChannelStatistics],
    quantile: float,
) -> dict[str, Uint8Quantization]:
    """Return the parameters of the tensors `names`, which are in execution order.

    Each range covers all values of that `quantile` of the calibration images.
    """
    ranges = {name: _measure_range(graph, name, statistics[name], quantile) for name in names}
    nodes = {name: _find_operator(graph, name) for name in names}
    for group in _find_groups(nodes, DATA_MOVEMENT_OPERATORS):
        lows, highs = zip(*map(ranges.__getitem__, group), strict=True)
        ranges |= dict.fromkeys(group, (min(lows), max(highs)))
    groups = {
        n: group for group in _find_groups(nodes, ("Add", *DATA_MOVEMENT_OPERATORS)) for n in group
    }
    scales: dict[str, float] = {}
    for name, node in nodes.items():
        if name in scales:
            continue
        width = max(high - low for low, high in map(ranges.__getitem__, groups[name]))
        scale = float(np.float32(max(width, 1e-6) / _LEVELS))
        operands = [scales[n] for n in node.input if n in scales] if node else []
        op_type = node.op_type if node and len(operands) == len(node.input) else None
        if op_type == "Sigmoid":
            scale = 1 / (_LEVELS + 1)  # TFLite's specification fixes it.
        elif op_type == "Mul":
            scale = _select_tie_free_scale(scale, unit=math.prod(operands))
        elif node and op_type == "GlobalAveragePool":
            scale = _select_tie_free_scale(
                scale, operands[0] / math.prod(graph.shapes[node.input[0]][2:])
            )
        scales |= dict.fromkeys(groups[name], scale)
    return {
        name: Uint8Quantization(scales[name], min(math.ceil(-low / scales[name]), _LEVELS))
        for name, (low, _) in ranges.items()
    }


def _select_tie_free_scale(scale: float, unit: float) -> float:
    """Return a step size just above `scale`, of which `unit` is a fraction with an odd divisor."""
    numerator = math.ceil(_MIN_DENOMINATOR * unit / scale)
    return unit * (math.ceil(numerator * scale / unit) | 1) / numerator


def _measure_range(
    graph: EditableGraph, name: str, statistics: ChannelStatistics, quantile: float
) -> tuple[float, float]:
    producer = graph.producers.get(name)
    if producer and get_clamp_range(graph, producer) == (0, 1):
        return 0.0, 1.0
    lows = get_effective_minimum(graph, name, statistics).min(axis=1)
    highs = statistics.maximum.max(axis=1)
    return min(-float(np.quantile(-lows, quantile)), 0), max(float(np.quantile(highs, quantile)), 0)


def _find_operator(graph: EditableGraph, name: str) -> NodeProto | None:
    """Return the node that computes tensor `name`, apart from a clamp after it."""
    node = graph.producers.get(name)
    return graph.producers.get(node.input[0]) if node and get_clamp_range(graph, node) else node


def _find_groups(nodes: Mapping[str, NodeProto | None], op_types: Sequence[str]) -> list[set[str]]:
    """Return the sets of tensors that operators of `op_types` connect."""
    groups = {name: {name} for name in nodes}
    for name, node in nodes.items():
        if node and node.op_type in op_types:
            merged = groups[name].union(*(groups[n] for n in node.input if n in groups))
            groups |= dict.fromkeys(merged, merged)
    return list({id(group): group for group in groups.values()}.values())
