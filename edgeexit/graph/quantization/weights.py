"""Rounding a layer's weights to int8."""

from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from edgeexit.graph.editable import Array, EditableGraph
from edgeexit.graph.quantization.folding import broadcast_over_inputs, get_layer_parameters
from edgeexit.graph.quantization.statistics import ChannelStatistics

_MAX_STEPS = 127


class QuantizedLayer(NamedTuple):
    steps: Array
    """The weights as whole multiples of `scales`, which has one value per filter."""
    scales: Array
    bias: Array


def quantize_layer(
    graph: EditableGraph, layer: NodeProto, inputs: ChannelStatistics
) -> QuantizedLayer:
    """Return `layer` with int8 weights, and their mean rounding error subtracted from its bias.

    Inputs are mostly positive, so the errors of a filter's weights do not cancel by themselves.
    """
    weights, bias = get_layer_parameters(graph, layer)
    filter_axes = tuple(range(1, weights.ndim))
    scales = np.abs(weights).max(filter_axes, keepdims=True).clip(1e-12) / _MAX_STEPS
    steps = np.rint(weights / scales)
    means = broadcast_over_inputs(layer, weights, inputs.mean.mean(axis=0))
    mean_error = ((steps * scales - weights) * means).sum(filter_axes)
    return QuantizedLayer(steps, scales.ravel(), bias - mean_error)
