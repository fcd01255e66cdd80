"""Folding arithmetic into convolutions, where it then costs neither time nor a rounding."""

import numpy as np
from onnx import NodeProto

from edgeexit.graph.editable import Array, EditableGraph, get_attribute
from edgeexit.graph.simplification import get_channel_values

_MAX_PADDING_ERROR = 16
"""Grey levels by which the one padding value may miss a channel's mean colour."""
_LAYOUT_OPERATORS = ("Transpose", "Reshape", "Identity")


def get_layer_parameters(graph: EditableGraph, layer: NodeProto) -> tuple[Array, Array]:
    """Return the weights of a Conv or of a Gemm in `normalize_products`' form, and its bias."""
    weights, bias = graph.constants[layer.input[1]], graph.get_constant(layer, 2)
    return weights, np.zeros(len(weights), np.float32) if bias is None else bias


def set_layer_parameters(
    graph: EditableGraph, layer: NodeProto, weights: Array, bias: Array
) -> None:
    graph.set_constant(layer, 1, weights.astype(np.float32))
    graph.set_constant(layer, 2, bias.astype(np.float32))


def is_layer(graph: EditableGraph, node: NodeProto) -> bool:
    """Return whether `node` has constant weights whose axis 0 is its output channels."""
    is_plain_product = node.op_type == "Gemm" and get_attribute(node, "transB") == 1
    if not (node.op_type == "Conv" or is_plain_product) or node.domain:
        return False
    if any(name and name not in graph.constants for name in node.input[1:]):
        return False
    weights, bias = get_layer_parameters(graph, node)
    factors = [get_attribute(node, name, 1) for name in ("alpha", "beta")]
    is_plain = factors == [1, 1] and not get_attribute(node, "transA")
    return is_plain and weights.ndim in (2, 4) and bias.shape == weights.shape[:1]


def broadcast_over_inputs(layer: NodeProto, weights: Array, channel_values: Array) -> Array:
    """Return a value for each input channel in a shape that broadcasts over `weights`."""
    group_count = get_attribute(layer, "group", 1)
    by_output = channel_values.reshape(group_count, -1).repeat(len(weights) // group_count, 0)
    return by_output.reshape(*weights.shape[:2], *[1] * (weights.ndim - 2))


def normalize_products(graph: EditableGraph) -> None:
    """Write each product of a row with constant weights as a Gemm with transposed weights."""
    for node in graph.nodes:
        weights = graph.get_constant(node, 1) if node.op_type in ("Gemm", "MatMul") else None
        if weights is None or weights.ndim != 2 or len(graph.shapes.get(node.input[0], ())) != 2:
            continue
        if not get_attribute(node, "transB"):
            attributes = {a.name: get_attribute(node, a.name) for a in node.attribute}
            inputs = (node.input[0], weights.T.copy(), *node.input[2:])
            attributes["transB"] = 1
            node.CopyFrom(graph.create_node("Gemm", inputs, node.output[0], **attributes))
    graph.reindex()


def fold_hard_sigmoids(graph: EditableGraph) -> None:
    """Leave only a clamp to [0, 1], which the saturation of the integers then performs."""
    for layer in graph.nodes:
        gate = graph.get_sole_consumer(layer.output[0], "HardSigmoid")
        if gate and is_layer(graph, layer):
            alpha, beta = get_attribute(gate, "alpha", 0.2), get_attribute(gate, "beta", 0.5)
            weights, bias = get_layer_parameters(graph, layer)
            set_layer_parameters(graph, layer, alpha * weights, alpha * bias + beta)
            gate.CopyFrom(create_unit_clamp(graph, layer.output[0], gate.output[0]))
    graph.reindex()


def merge_pointwise_layers(graph: EditableGraph) -> None:
    """Merge two consecutive 1x1 convolutions, where that adds no arithmetic."""
    for first in graph.nodes:
        second = graph.get_sole_consumer(first.output[0], "Conv")
        if not (second and _is_pointwise(graph, first) and _is_pointwise(graph, second)):
            continue
        (inner, inner_bias), (outer, bias) = (
            get_layer_parameters(graph, n) for n in (first, second)
        )
        if len(outer) * inner.shape[1] <= inner.size + outer.size:
            outer = outer[..., 0, 0]
            set_layer_parameters(
                graph, second, np.tensordot(outer, inner, 1), bias + outer @ inner_bias
            )
            second.input[0] = first.input[0]
    graph.reindex()


def _is_pointwise(graph: EditableGraph, node: NodeProto) -> bool:
    return (
        is_layer(graph, node)
        and graph.constants[node.input[1]].shape[2:] == (1, 1)
        and get_attribute(node, "group", 1) == 1
        and max(get_attribute(node, "strides", [1])) == 1
        and not any(get_attribute(node, "pads", ()))
    )


def create_unit_clamp(graph: EditableGraph, source: str, output: str) -> NodeProto:
    return graph.create_node("Clip", (source, np.zeros((), "f4"), np.ones((), "f4")), output)


def fold_normalization(graph: EditableGraph, image: str) -> str | None:
    """Make the first convolution read the raw pixels of `image`, and return their tensor's name.

    Its zero padding represented the mean colour, and becomes the nearest grey. Returns None, with
    the graph unchanged, if anything but a scale and a shift precedes the convolution.
    """
    name, node = image, graph.get_sole_consumer(image)
    while node and node.op_type in _LAYOUT_OPERATORS:
        name, node = node.output[0], graph.get_sole_consumer(node.output[0])
    shape = graph.shapes.get(name, ())
    if not node or node.op_type != "Cast" or len(shape) != 4:
        return None
    cast, scale, shift = node, np.ones(shape[1]), np.zeros(shape[1])
    node = graph.get_sole_consumer(cast.output[0])
    while node and not is_layer(graph, node):
        values = get_channel_values(graph.get_constant(node, 1), shape[1])
        if values is None or node.op_type not in ("Add", "Sub", "Mul", "Div"):
            return None
        if node.op_type in ("Add", "Sub"):
            shift = shift + (values if node.op_type == "Add" else -values)
        else:
            factor = values if node.op_type == "Mul" else 1 / values
            scale, shift = scale * factor, shift * factor
        node = graph.get_sole_consumer(node.output[0])
    if not node or not scale.all():
        return None
    mean_color = -shift / scale
    zero_point = int(np.clip(np.rint(mean_color.mean()), 0, 255))
    is_padded = any(get_attribute(node, "pads", ())) or b"SAME" in get_attribute(
        node, "auto_pad", b""
    )
    if is_padded and np.abs(mean_color - zero_point).max() > _MAX_PADDING_ERROR:
        return None
    weights, bias = get_layer_parameters(graph, node)
    offsets = weights * broadcast_over_inputs(node, weights, shift + zero_point * scale)
    scaled = weights * broadcast_over_inputs(node, weights, scale)
    set_layer_parameters(graph, node, scaled, bias + offsets.sum((1, 2, 3)))
    inputs = (name, np.ones((), np.float32), np.array(zero_point, np.uint8))
    cast.CopyFrom(graph.create_node("DequantizeLinear", inputs, cast.output[0]))
    node.input[0] = cast.output[0]
    graph.reindex()
    return str(cast.output[0])
