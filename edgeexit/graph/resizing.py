"""Removing from a graph the input size that its exporter wrote into poolings and reshapes."""

from collections.abc import Sequence
from itertools import pairwise

import onnx
from onnx import helper

from edgeexit.graph.edit import add_node, to_int64
from edgeexit.graph.partition import Shapes, find_upstream_nodes


def make_poolings_global(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Make each pooling global whose window is the whole map, such as 7x7. In place.

    Here and below, `shapes` are those at the graph's original size.
    """
    for node in graph.node:
        if node.op_type in ("AveragePool", "MaxPool"):
            window = tuple(helper.get_node_attr_value(node, "kernel_shape"))
            before, after = (shapes.get(name, ())[2:] for name in (node.input[0], node.output[0]))
            if before == window and after == (1, 1):
                node.op_type = f"Global{node.op_type}"
                del node.attribute[:]


def make_reshapes_dynamic(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Make reshapes follow the height and width of the last convolution before them. In place.

    Attention flattens a map to (height * width) tokens and back, and a channel shuffle keeps both
    sides. A length that only happens to equal them gives a graph that fails at another size, or a
    pass that is dropped as inaccurate.
    """
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    rewritten = onnx.GraphProto()
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            earlier = find_upstream_nodes(graph, node.input[:1])
            feature_map = next(
                (producer.output[0] for producer in earlier if producer.op_type == "Conv"), ""
            )
            sides, target = shapes.get(feature_map, ())[2:], shapes.get(node.output[0], ())
            if _depends_on_size(target, sides):
                name = f"edgeexit/shape of {node.output[0]}"
                node.input[1] = _add_dynamic_shape(rewritten, name, target, feature_map, sides)
        rewritten.node.append(node)
    del graph.node[:]
    graph.node.extend(rewritten.node)
    graph.initializer.extend(rewritten.initializer)


def _depends_on_size(target: Sequence[int], sides: Sequence[int]) -> bool:
    """Return whether the shape `target` holds the `sides` or their product. 0 is unknown."""
    if len(sides) != 2 or min(sides) <= 1 or len(target) <= 2 or not all(target):
        return False
    height, width = sides
    return height * width in target or (height, width) in pairwise(target[1:])


def _add_dynamic_shape(
    graph: onnx.GraphProto, name: str, target: Sequence[int], feature_map: str, sides: Sequence[int]
) -> str:
    """Add the shape `target`, with its last `sides`, or else each product of them, made dynamic."""
    actual_sides = add_node(graph, "Shape", [feature_map], f"{name}/sides", start=2)
    for axis in range(len(target) - 2, 0, -1):
        if target[axis : axis + 2] == sides:
            before, after = to_int64(*target[:axis]), to_int64(*target[axis + 2 :])
            return add_node(graph, "Concat", [before, actual_sides, after], name, axis=0)
    area = add_node(graph, "ReduceProd", [actual_sides], f"{name}/area")
    lengths = [area if length == sides[0] * sides[1] else to_int64(length) for length in target]
    return add_node(graph, "Concat", lengths, name, axis=0)
