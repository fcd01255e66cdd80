"""Finding the class scores among a network's outputs, and reading from the graph what they mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper
from scipy.special import expit, softmax

from edgeexit.bundle.manifest import MAX_CLASSES
from edgeexit.errors import EdgeExitError
from edgeexit.graph.edit import get_scalar
from edgeexit.graph.partition import find_upstream_nodes

_SHAPING_OPS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "ZipMap"}
_ROUNDING_OPS = {"QuantizeLinear", "DequantizeLinear", "Round", "Floor", "Clip"}
_ACTIVATION_OPS = {"Softmax", "LogSoftmax", "Sigmoid"}
_COARSEST_STEP = 1 / 100
"""Of rounded probabilities: whole percentages."""


@dataclass(frozen=True)
class ScoreOutput:
    """An output with a value for each class or, for two classes, optionally for the second only."""

    name: str
    tensor: str
    """What the exit reads: the input of the final softmax or sigmoid, if the graph has one."""
    activation: str | None = None
    """The type of that final operator."""
    scale: float = 1
    zero_point: float = 0
    """The output's real values are `(stored - zero_point) * scale`."""
    is_rounded: bool = False
    width: int = 0
    are_probabilities: bool = False
    """Of the output's real values. Otherwise they are logits."""

    def to_real(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        return ((stored.astype(np.float32) - self.zero_point) * self.scale).astype(np.float32)


def to_probabilities(values: NDArray[Any], are_probabilities: bool) -> NDArray[Any]:
    """Return a probability for each class from real scores, whose last axis is the classes."""
    if values.shape[-1] == 1:
        second = values if are_probabilities else expit(values)
        return np.concatenate([1 - second, second], axis=-1)
    return values if are_probabilities else np.asarray(softmax(values, axis=-1))


def is_distribution(values: NDArray[Any], is_rounded: bool) -> bool:
    """Return whether every row of `values` could be class probabilities."""
    width = values.shape[-1]
    tolerance = 5e-3 + is_rounded * width * _COARSEST_STEP / 2
    sums_to_one = width == 1 or np.abs(values.sum(axis=-1) - 1).max() < tolerance
    return bool(values.min() >= 0 and values.max() < 1.005 and sums_to_one)


def get_zipmap_keys(graph: onnx.GraphProto) -> dict[str, list[str | int]]:
    """Return, for each output that is a map from class to score, its keys in the classes' order."""
    return {
        node.output[0]: [
            key.decode() if isinstance(key, bytes) else key
            for attribute in node.attribute
            for key in helper.get_attribute_value(attribute)
        ]
        for node in graph.node
        if node.op_type == "ZipMap"
    }


def find_score_outputs(
    graph: onnx.GraphProto, outputs: dict[str, Any], batch: int, branch_at: Sequence[str]
) -> tuple[ScoreOutput, ...]:
    """Return the network's built-in exits, by depth, given the `outputs` of one run."""
    producers = {tensor: node for node in graph.node for tensor in node.output}
    candidates = {
        name: scores
        for name, values in outputs.items()
        if name not in branch_at
        and isinstance(values, np.ndarray)
        and (scores := _trace_output(graph, producers, name, values.dtype))
    }
    nodes = {name: find_upstream_nodes(graph, [name]) for name in candidates}
    upstream_tensors = {
        name: {t for node in nodes[name] for t in node.output} for name in candidates
    }
    # Features and logits may be outputs too, upstream of the final scores.
    ends = [
        a
        for a in candidates
        if not any(a != b and _precedes(a, upstream_tensors[b], producers) for b in candidates)
    ]
    ends = sorted(ends or list(candidates)[-1:], key=lambda name: len(nodes[name]))
    if not ends:
        raise EdgeExitError("The network gives no class scores. Export its logits as an output.")
    for name in ends:
        if outputs[name].size // batch not in (1, *outputs[name].shape):
            raise create_not_classifier_error(
                f"its output '{name}' has shape {outputs[name].shape}"
            )
    rows = {name: candidates[name].to_real(outputs[name].reshape(batch, -1)[0]) for name in ends}
    if len({len(row) for row in rows.values()}) > 1:
        shapes = ", ".join(f"'{name}' {outputs[name].shape}" for name in ends)
        raise create_not_classifier_error(f"its outputs differ in size: {shapes}")
    if len(rows[ends[-1]]) > MAX_CLASSES:
        raise EdgeExitError(f"The network has over {MAX_CLASSES} classes. Use a smaller one.")
    return tuple(_complete_scores(candidates[name], row) for name, row in rows.items())


def _precedes(name: str, tensors: set[str], producers: Mapping[str, onnx.NodeProto]) -> bool:
    """Return whether the output `name` is one of `tensors`, or a copy of one."""
    node = producers.get(name)
    is_copy = node is not None and node.op_type in ("Identity", "ZipMap")
    return name in tensors or (is_copy and node is not None and node.input[0] in tensors)


def _trace_output(
    graph: onnx.GraphProto, producers: Mapping[str, onnx.NodeProto], name: str, dtype: np.dtype[Any]
) -> ScoreOutput | None:
    """Follow an output back through the operators that only encode it. None for a non-score."""
    tensor = name
    while (node := producers.get(tensor)) and node.op_type in _SHAPING_OPS:
        tensor = node.input[0]
    scores = ScoreOutput(name, tensor, is_rounded=dtype.kind != "f")
    is_real = dtype.kind == "f"
    if node and node.op_type == "QuantizeLinear":
        scale, zero_point = (get_scalar(graph, input_name) for input_name in (*node.input, "")[1:3])
        scores = replace(scores, scale=scale or 1, zero_point=zero_point or 0)
        is_real = scale is not None
    factor = 1.0
    while node := producers.get(tensor):
        tensor = node.input[0]
        if node.op_type in _ACTIVATION_OPS:
            scale = scores.scale / factor
            return replace(scores, tensor=tensor, activation=node.op_type, scale=scale)
        if node.op_type in ("Mul", "Div"):
            # Such as percentages, or bytes from 0 to 255.
            if not (constant := get_scalar(graph, node.input[1])) or constant < 0:
                break
            factor *= constant if node.op_type == "Mul" else 1 / constant
        elif node.op_type in _ROUNDING_OPS:
            scores = replace(scores, is_rounded=True)
        elif node.op_type not in {*_SHAPING_OPS, "Cast"}:
            break
    return scores if is_real else None


def _complete_scores(scores: ScoreOutput, row: NDArray[Any]) -> ScoreOutput:
    if scores.activation == "Sigmoid" and len(row) > 1:
        raise EdgeExitError(
            "The network ends in a sigmoid, so an image may have several labels, and edgeexit "
            "gives one. If the classes exclude each other, export it without the sigmoid."
        )
    if scores.activation:
        are_probabilities = scores.activation != "LogSoftmax"
    else:  # a softmax may be written out as other operators, or be averaged with another
        are_probabilities = len(row) > 1 and is_distribution(row, scores.is_rounded)
    return replace(scores, width=len(row), are_probabilities=are_probabilities)


def create_not_classifier_error(cause: str) -> EdgeExitError:
    return EdgeExitError(
        f"The network looks like a detector or a segmenter: {cause}. "
        "Give a classifier, with one score for each class of the whole image."
    )
