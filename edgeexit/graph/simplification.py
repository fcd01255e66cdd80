"""Exact rewrites that leave fewer operators, or ones with faster kernels. They work in place."""

import numpy as np
from onnx import NodeProto

from edgeexit.graph.editable import Array, EditableGraph, get_attribute

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_PER_PIXEL = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear")


def simplify_graph(graph: EditableGraph) -> None:
    for rewrite in (_fuse_hard_swish, _fuse_global_pooling, _fold_channel_swap):
        for node in graph.nodes:
            rewrite(graph, node)
        graph.reindex()


def get_channel_values(constant: Array | None, channel_count: int) -> Array | None:
    """Return one value per channel, if `constant` varies along no other NCHW axis."""
    if constant is None:
        return None
    is_per_channel = constant.shape[-3:] == (channel_count, 1, 1) and constant.size == channel_count
    if constant.size != 1 and not is_per_channel:
        return None
    return np.broadcast_to(constant.ravel(), channel_count)


def _replace_operator(node: NodeProto, op_type: str, source: str) -> None:
    node.op_type = op_type
    node.input[:] = [source]
    del node.attribute[:]


def _fuse_hard_swish(graph: EditableGraph, node: NodeProto) -> None:
    if node.op_type != "HardSigmoid":
        return
    product = graph.get_sole_consumer(node.output[0], "Mul")
    parameters = get_attribute(node, "alpha", 0.2), get_attribute(node, "beta", 0.5)
    if product and node.input[0] in product.input and np.allclose(parameters, (1 / 6, 0.5)):
        _replace_operator(product, "HardSwish", node.input[0])


def _fuse_global_pooling(graph: EditableGraph, node: NodeProto) -> None:
    """onnxruntime has an integer kernel for GlobalAveragePool, and none for ReduceMean."""
    shape = graph.shapes.get(node.input[0], ()) if node.op_type == "ReduceMean" else ()
    if len(shape) == 4 and graph.shapes.get(node.output[0]) == (*shape[:2], 1, 1):
        _replace_operator(node, "GlobalAveragePool", node.input[0])


def _fold_channel_swap(graph: EditableGraph, node: NodeProto) -> None:
    """Permute the first convolution's weights once, instead of every image's channels."""
    permutation = graph.get_constant(node, 1) if node.op_type == "Gather" else None
    shape = graph.shapes.get(node.input[0], ()) if permutation is not None else ()
    if permutation is None or len(shape) != 4 or get_attribute(node, "axis", 0) != 1:
        return
    if permutation.ndim != 1 or sorted(permutation) != list(range(shape[1])):
        return
    inverse, edits = np.argsort(permutation), []
    current = graph.get_sole_consumer(node.output[0])
    while current and current.op_type != "Conv":
        operand = graph.get_constant(current, 1)
        if current.op_type in _ARITHMETIC:
            if (values := get_channel_values(operand, shape[1])) is None:
                return
            edits.append((current, 1, values[inverse].reshape(-1, 1, 1)))
        elif current.op_type == "Pad":
            if operand is None or operand.size != 8 or operand[1::4].any():
                return
        elif current.op_type not in _PER_PIXEL or (operand is not None and operand.size > 1):
            return
        current = graph.get_sole_consumer(current.output[0])
    if not current or get_attribute(current, "group", 1) != 1:
        return
    owner, index = current, 1
    source = graph.producers.get(current.input[1])
    if source and source.op_type == "DequantizeLinear":
        is_exclusive = graph.get_sole_consumer(source.output[0]) is not None
        is_per_input = get_attribute(source, "axis", 1) and graph.constants[source.input[1]].ndim
        if not is_exclusive or is_per_input:
            return
        owner, index = source, 0
    if (weights := graph.get_constant(owner, index)) is None:
        return
    for edit in (*edits, (owner, index, weights[:, inverse])):
        graph.set_constant(*edit)
    graph.consumers[node.output[0]][0].input[0] = node.input[0]
