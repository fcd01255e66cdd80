"""Partitioning one ONNX graph into a segment per exit.

The graph names its exits: `probabilities_1`, `probabilities_2` and so on, each optionally with an
out-of-distribution score, `unfamiliarity_N`. A segment computes what its exit needs and no earlier
segment has computed. Every tensor that crosses a boundary (an activation, a skip connection or a
histogram) is cached.
"""

import math
from collections.abc import Iterable
from itertools import count, takewhile

import onnx
from onnx.utils import Extractor

from edgeexit.bundle.manifest import Segment, Tensor

WEIGHTED_OPS = {"Conv", "Gemm", "MatMul"}
Shapes = dict[str, tuple[int, ...]]


def partition_model(model: onnx.ModelProto) -> list[tuple[Segment, onnx.ModelProto]]:
    """Return each segment's description and graph. `model` is not modified."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, shapes = model.graph, get_shapes(model.graph)
    output_names = {output.name for output in graph.output}
    numbers = list(takewhile(lambda number: f"probabilities_{number}" in output_names, count(1)))
    exits = [
        [name for name in (f"probabilities_{n}", f"unfamiliarity_{n}") if name in output_names]
        for n in numbers
    ]
    # Constants are cheap to repeat, so only what depends on an image is cached.
    dependent = find_downstream_tensors(graph, {value.name for value in graph.input})
    cached = {value.name for value in graph.input}
    reads: list[list[str]] = []
    computed: list[set[str]] = []
    for outputs in exits:
        nodes = find_upstream_nodes(graph, outputs, stop_at=cached)
        reads.append(sorted({name for node in nodes for name in node.input} & cached))
        computed.append({name for node in nodes for name in node.output} & dependent)
        cached |= computed[-1]

    extractor, segments = Extractor(model), []
    for index, outputs in enumerate(exits):
        read_later = {name for names in reads[index + 1 :] for name in names}
        writes = [*outputs, *sorted(computed[index] & read_later - set(outputs))]
        segment_model = extractor.extract_model(reads[index], writes)
        segment = Segment(
            reads=tuple(reads[index]),
            writes=tuple(Tensor(name, shapes[name]) for name in writes),
            probabilities=outputs[0],
            unfamiliarity=outputs[1] if outputs[1:] else None,
            macs=sum(count_macs(node, shapes) for node in segment_model.graph.node),
        )
        segments.append((segment, segment_model))
    return segments


def find_upstream_nodes(
    graph: onnx.GraphProto, names: Iterable[str], stop_at: Iterable[str] = ()
) -> list[onnx.NodeProto]:
    """Return the nodes that compute `names` from the tensors `stop_at`, last first."""
    available = set(stop_at)
    needed, nodes = set(names) - available, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed |= set(node.input) - available - {""}
    return nodes


def find_downstream_tensors(graph: onnx.GraphProto, names: Iterable[str]) -> set[str]:
    """Return `names` and every tensor that depends on them."""
    reached = set(names)
    for node in graph.node:
        if reached.intersection(node.input):
            reached |= set(node.output) - {""}
    return reached


def get_shapes(graph: onnx.GraphProto) -> Shapes:
    """Return each known shape, with 0 for a length that is not fixed."""
    shapes = {weights.name: tuple(weights.dims) for weights in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
    return shapes


def count_macs(node: onnx.NodeProto, shapes: Shapes) -> int:
    """Count multiply-accumulates in convolutions and matrix products, as papers do."""
    if node.op_type not in WEIGHTED_OPS:
        return 0
    # Shapes are unknown after a custom operator.
    if not all(shapes.get(name) for name in (*node.input[:2], node.output[0])):
        return 0
    first, second = shapes[node.input[0]], shapes[node.input[1]]
    per_output = math.prod(second[1:]) if node.op_type == "Conv" else first[-1]
    return math.prod(shapes[node.output[0]]) * per_output
