"""Branch points: the tensors of a stage that an exit could read."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import onnx

from edgeexit.cascade.stages import Stage
from edgeexit.errors import EdgeExitError
from edgeexit.graph.edit import add_node, to_int64
from edgeexit.graph.partition import (
    WEIGHTED_OPS,
    count_macs,
    find_downstream_tensors,
    find_upstream_nodes,
    get_shapes,
)
from edgeexit.graph.qdq import find_fused_tensors

_MAX_DEPTH_ERROR = 0.1
"""The distance allowed from a requested depth, as a fraction of the stage's MACs."""
_MAX_SUMMARY_SIDE, _MAX_SUMMARY_VALUES = 10, 8_192
"""Each branch point's summaries of all the images are held in memory."""
_MAX_EMBEDDING_WIDTH = 4_096


@dataclass(frozen=True, eq=False)
class BranchPoint:
    stage: Stage
    tensor: str
    shape: tuple[int, ...]
    depth: float
    """The fraction of the stage's MACs that it needs."""
    is_pooled: bool
    """Whether its summary is one value a channel."""
    logits: str | None
    """The output of the network's built-in classifier for this tensor, if there is one."""
    context: tuple["BranchPoint", ...] = ()
    """Earlier NCHW maps, whose channel means join its summary with their colours and textures."""

    def __str__(self) -> str:
        return self.stage.title + (f", {self.depth:.0%} deep" if self.depth < 1 else "")


def find_branch_points(stage: Stage, depths: Sequence[float]) -> list[BranchPoint]:
    """Return a branch point at each built-in exit, and at each layer that the user named.

    Without either, there is one near each of the `depths`. The stage's output comes last.
    """
    analysis = _GraphAnalysis(stage.model.graph)
    total_macs = analysis.count_upstream_macs(stage.logits[-1]) or 1

    def create_point(tensor: str, logits: str | None = None) -> BranchPoint:
        depth = analysis.count_upstream_macs(logits or tensor) / total_macs
        return BranchPoint(
            stage, tensor, analysis.shapes[tensor], depth, logits is not None, logits
        )

    *heads, end = (create_point(analysis.find_embedding(logits), logits) for logits in stage.logits)
    for layer in stage.layers:
        if not analysis.is_readable(layer):
            raise EdgeExitError(
                f"The {layer.partition('/')[2]} gives no feature map or vector. Name another."
            )
    inner = stage.layers or (
        () if heads else dict.fromkeys(analysis.find_cut_tensors(depths, end.tensor))
    )
    return [*sorted([*heads, *map(create_point, inner)], key=lambda point: point.depth), end]


def add_summary_nodes(graph: onnx.GraphProto, point: BranchPoint, name: str) -> str:
    """Add the nodes that pool a branch point to (1, channels, rows, columns), and return `name`."""
    if point.context:
        parts = (replace(part, is_pooled=True, context=()) for part in (point, *point.context))
        means = [
            add_summary_nodes(graph, part, f"{name}/part {index}")
            for index, part in enumerate(parts)
        ]
        return add_node(graph, "Concat", means, name, axis=1)
    x, shape = point.tensor, point.shape
    if len(shape) == 3:
        # A transformer's tokens: the first, which may be the class token, and the mean of all.
        x = add_node(graph, "Reshape", [x, to_int64(1, -1, shape[-1])], f"{name}/tokens")
        first = add_node(graph, "Gather", [x, to_int64(0)], f"{name}/first", axis=1)
        mean = add_node(graph, "ReduceMean", [x, to_int64(1)], f"{name}/mean")
        x = add_node(graph, "Concat", [first, mean], f"{name}/both", axis=2)
    if len(shape) != 4:
        return add_node(graph, "Reshape", [x, to_int64(1, -1, 1, 1)], name)
    image_input = point.stage.input
    # The spatial axes are the pair that has the image's aspect ratio.
    aspect_errors = [
        abs(math.log(shape[i] / shape[i + 1] * image_input.width / image_input.height))
        for i in (1, 2)
    ]
    if aspect_errors[0] < aspect_errors[1] and shape[2:] != (1, 1):
        x = add_node(graph, "Transpose", [x], f"{name}/planes", perm=[0, 3, 1, 2])
        shape = (1, shape[3], *shape[1:3])
    max_side = (
        1
        if point.is_pooled
        else min(max(1, math.isqrt(_MAX_SUMMARY_VALUES // shape[1])), _MAX_SUMMARY_SIDE)
    )
    strides = [math.ceil(side / max_side) for side in shape[2:]]
    windows = [stride + side % stride for side, stride in zip(shape[2:], strides, strict=True)]
    return add_node(graph, "AveragePool", [x], name, kernel_shape=windows, strides=strides)


class _GraphAnalysis:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self.shapes = graph, get_shapes(graph)
        self._dependent = find_downstream_tensors(graph, [graph.input[0].name])
        self._cacheable = {
            value.name
            for value in (*graph.value_info, *graph.output)
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            and min(self.shapes[value.name], default=0) > 0
        } - find_fused_tensors(graph)
        self._readers = defaultdict(set)
        for node in graph.node:
            for name in node.input:
                self._readers[name].add(node.output[0])

    def count_upstream_macs(self, tensor: str) -> int:
        return sum(
            count_macs(node, self.shapes) for node in find_upstream_nodes(self._graph, [tensor])
        )

    def is_readable(self, tensor: str) -> bool:
        shape = self.shapes.get(tensor, ())
        is_single_image = shape[:1] == (1,) or (len(shape) == 3 and shape[1] == 1)
        return (
            tensor in self._dependent
            and tensor in self._cacheable
            and is_single_image
            and len(shape) < 5
        )

    def find_embedding(self, logits: str) -> str:
        """Return what the last layer classifies or, if that is a flattened map, the map."""
        nodes = find_upstream_nodes(self._graph, [logits])
        last = next((node for node in nodes if node.op_type in WEIGHTED_OPS), None)
        for node in find_upstream_nodes(self._graph, last.input[:1]) if last else ():
            name = node.output[0]
            shape = self.shapes.get(name, ())
            if self.is_readable(name) and (len(shape) > 2 or shape[-1] <= _MAX_EMBEDDING_WIDTH):
                return str(name)
        return logits

    def find_cut_tensors(self, depths: Sequence[float], end: str) -> Iterator[str]:
        """Yield the tensor near each depth at which the fewest tensors cross a segment boundary."""
        nodes = find_upstream_nodes(self._graph, [end])[::-1]
        cumulative_macs = list(accumulate(count_macs(node, self.shapes) for node in nodes))
        for depth in depths:
            options = []
            for index, node in enumerate(nodes[:-1]):
                name = node.output[0]
                distance = abs(cumulative_macs[index] / (cumulative_macs[-1] or 1) - depth)
                is_near = (
                    distance <= _MAX_DEPTH_ERROR
                    and cumulative_macs[index]
                    and self.is_readable(name)
                )
                if is_near and (crossing := self._find_crossing_tensors(name)) <= self._cacheable:
                    values = sum(math.prod(self.shapes[tensor]) for tensor in crossing)
                    # Ties go to the last, so that a convolution keeps its activation.
                    options.append((len(crossing), values, distance, -index, name))
            if options:
                yield min(options)[-1]

    def _find_crossing_tensors(self, tensor: str) -> set[str]:
        computed = {
            name for node in find_upstream_nodes(self._graph, [tensor]) for name in node.output
        }
        return {name for name in computed & self._dependent if self._readers[name] - computed}
