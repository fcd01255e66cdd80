"""Measuring a float graph's tensors on calibration images."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edgeexit.engines.base import Buffers
from edgeexit.engines.onnxruntime import OnnxRuntimeEngine
from edgeexit.graph.editable import Array, EditableGraph

GATE_SUFFIX = "/gate"
"""The gate of a split hard swish is named after its product, with this suffix."""


class ChannelStatistics(NamedTuple):
    """Each is of shape (images, channels)."""

    minimum: Array
    maximum: Array
    mean: Array


def compute_tensors(
    graph: EditableGraph, names: Iterable[str], calibration_inputs: Sequence[Buffers]
) -> Iterator[Buffers]:
    """Yield the tensors `names` for each of `calibration_inputs`."""
    computed = [name for name in dict.fromkeys(names) if name not in graph.inputs]
    engine = OnnxRuntimeEngine(graph.serialize(computed or graph.outputs), threads=1)
    for inputs in calibration_inputs:
        yield {**inputs, **engine.compute_outputs(inputs)}


def measure_channels(
    graph: EditableGraph, names: Iterable[str], calibration_inputs: Sequence[Buffers]
) -> dict[str, ChannelStatistics]:
    """Return the statistics of the tensors `names`. Channels are axis 1 in 4-D, else the last."""
    rows: dict[str, list[Array]] = {name: [] for name in names}
    for tensors in compute_tensors(graph, rows, calibration_inputs):
        for name, measured in rows.items():
            values = np.atleast_1d(tensors[name])
            channels = np.moveaxis(values, 1 if values.ndim == 4 else -1, 0)
            flat = channels.reshape(len(channels), -1)
            measured.append(np.stack([flat.min(1), flat.max(1), flat.mean(1)]))
    return {name: ChannelStatistics(*np.stack(values, axis=1)) for name, values in rows.items()}


def get_effective_minimum(graph: EditableGraph, name: str, statistics: ChannelStatistics) -> Array:
    """Return the minima of tensor `name`, clipped to where a following hard swish is constant."""
    if len(graph.consumers[name]) == 2 and name not in graph.outputs:
        layer, product = graph.consumers[name]
        if f"{product.output[0]}{GATE_SUFFIX}" in product.input:
            slopes, offsets = (graph.constants[key].ravel() for key in layer.input[1:])
            return np.maximum(statistics.minimum, -offsets / slopes)
    return statistics.minimum
