"""Partitioning a quantized network, without changing any of its integers.

In the QDQ format, a layer is between a DequantizeLinear and a QuantizeLinear, and the engine
fuses the three. The cache holds floats, so a segment boundary needs a cut point: a further pair,
to floats and back. It is exact, and the engine removes it wherever there is no boundary.
"""

import dataclasses

import onnx
from msgspec.structs import replace
from onnx import helper

from edgeexit.bundle.archive import Bundle
from edgeexit.graph.partition import find_downstream_tensors

_TO_FLOATS, _TO_INTEGERS = "DequantizeLinear", "QuantizeLinear"


def is_quantized(graph: onnx.GraphProto) -> bool:
    return any(node.op_type in (_TO_INTEGERS, "DynamicQuantizeLinear") for node in graph.node)


def mark_quantized_segments(bundle: Bundle) -> Bundle:
    """Return `bundle` with each quantized segment described as int8."""
    segments = tuple(
        replace(segment, precision="int8")
        if is_quantized(onnx.load_from_string(graph).graph)
        else segment
        for segment, graph in zip(bundle.manifest.segments, bundle.graphs, strict=True)
    )
    return dataclasses.replace(bundle, manifest=replace(bundle.manifest, segments=segments))


def add_cut_points(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model`, which is modified, with a cut point before each quantized layer."""
    graph, nodes, cut_points = model.graph, [], set()
    dependent = find_downstream_tensors(graph, [graph.input[0].name])
    for node in graph.node:
        # Without a zero point, the integer type to convert back to is unknown.
        if node.op_type == _TO_FLOATS and node.input[0] in dependent and len(node.input) == 3:
            cut_point, requantized = f"{node.input[0]}/cut point", f"{node.output[0]}/integers"
            if cut_point not in cut_points:
                nodes.append(_copy_node(node, _TO_FLOATS, node.input[0], cut_point))
                cut_points.add(cut_point)
            nodes.append(_copy_node(node, _TO_INTEGERS, cut_point, requantized))
            node.input[0] = requantized
        nodes.append(node)
    if not cut_points:
        return model
    del graph.node[:]
    graph.node.extend(nodes)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def find_fused_tensors(graph: onnx.GraphProto) -> set[str]:
    """Return the float tensors that fusion removes. A cut there would undo it."""
    dequantized = {node.output[0] for node in graph.node if node.op_type == _TO_FLOATS}
    return dequantized ^ {node.input[0] for node in graph.node if node.op_type == _TO_INTEGERS}


def _copy_node(node: onnx.NodeProto, op_type: str, source: str, name: str) -> onnx.NodeProto:
    copy = helper.make_node(op_type, [source, *node.input[1:]], [name], domain=node.domain)
    copy.attribute.extend(node.attribute)
    return copy
