"""Storing weights in a quarter of the space, while the arithmetic stays in fp32."""

import dataclasses

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeexit.bundle.archive import Bundle
from edgeexit.graph.partition import WEIGHTED_OPS

_MIN_WEIGHT_COUNT = 16_384
"""Smaller layers, such as the stem and depthwise ones, lose the most accuracy and save little."""


def compact_bundle(bundle: Bundle) -> Bundle:
    """Return `bundle` with its large weights as int8, which onnxruntime expands as it loads."""
    return dataclasses.replace(bundle, graphs=tuple(map(_compact_graph, bundle.graphs)))


def _compact_graph(onnx_file: bytes) -> bytes:
    model = onnx.load_from_string(onnx_file)
    graph = model.graph
    axes = {
        node.input[1]: _get_output_axis(node) for node in graph.node if node.op_type in WEIGHTED_OPS
    }
    expansion_nodes, scales = [], []
    for tensor in graph.initializer:
        weights, name = numpy_helper.to_array(tensor), tensor.name
        if name not in axes or weights.dtype != np.float32 or weights.size < _MIN_WEIGHT_COUNT:
            continue
        reduced_axes = tuple(
            axis for axis in range(weights.ndim) if axis != axes[name] % weights.ndim
        )
        scale = np.abs(weights).max(reduced_axes, keepdims=True).clip(1e-30) / 127
        steps = (weights / scale).round().astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(steps, f"{name}/steps"))
        scales.append(numpy_helper.from_array(scale, f"{name}/scale"))
        # DequantizeLinear would run again for every image.
        expansion_nodes += [
            helper.make_node("Cast", [f"{name}/steps"], [f"{name}/float"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}/float", f"{name}/scale"], [name]),
        ]
    nodes = [*expansion_nodes, *graph.node]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.initializer.extend(scales)
    return bytes(model.SerializeToString())


def _get_output_axis(node: onnx.NodeProto) -> int:
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return 0 if node.op_type == "Conv" or is_transposed else -1
