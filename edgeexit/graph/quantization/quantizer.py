"""The steps of quantization, and writing the QDQ graph."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto

from edgeexit.engines.base import Buffers
from edgeexit.graph.editable import Array, EditableGraph, get_clamp_range
from edgeexit.graph.quantization import folding
from edgeexit.graph.quantization.equalization import (
    equalize_channels,
    equalize_gates,
    split_hard_swishes,
)
from edgeexit.graph.quantization.scales import DATA_MOVEMENT_OPERATORS, select_parameters
from edgeexit.graph.quantization.statistics import compute_tensors, measure_channels
from edgeexit.graph.quantization.weights import QuantizedLayer, quantize_layer
from edgeexit.graph.simplification import simplify_graph
from edgeexit.graph.tensors import Uint8Quantization

_ELEMENTWISE_OPERATORS = ("Add", "GlobalAveragePool", "HardSwish", "Mul", "Sigmoid")
_RANGE_QUANTILES = (0.9, 1.0)
"""A typical image's range gives finer steps than the extreme one's, but clips the others."""
_COMPARED_IMAGES = 32
_LARGE_HEAD_WEIGHTS = 100_000
"""From this count, reading a head's weights as floats would take over 0.3 ms on a Pi 3B+."""
_NARROW_CHANNELS = 16
"""A stem of so few channels has no redundancy, and would cause most of the error. It stays in
floats, which are no slower than int8 on three input channels."""
_MAX_BIAS_STEPS = 2**30


def quantize_graph(onnx_file: bytes, features: str, calibration_inputs: Sequence[Buffers]) -> bytes:
    """Return a float graph in int8 up to the tensor `features`, calibrated on `calibration_inputs`.

    A narrow stem stays in floats, and so does the exit head after `features`, except for a large
    layer that reads `features` directly.
    """
    graph = EditableGraph(onnx_file)
    comparison_inputs = calibration_inputs[:: -(-len(calibration_inputs) // _COMPARED_IMAGES)]
    expected = _compute_first_outputs(graph, comparison_inputs)
    simplify_graph(graph)
    folding.normalize_products(graph)
    folding.fold_hard_sigmoids(graph)
    folding.merge_pointwise_layers(graph)
    pixels = {}
    for name in graph.inputs:
        if graph.dtypes[name] == np.uint8 and (
            pixel_name := folding.fold_normalization(graph, name)
        ):
            zero_point = int(graph.constants[graph.producers[pixel_name].input[2]])
            pixels[pixel_name] = Uint8Quantization(1.0, zero_point)
    nodes = _select_nodes(graph, features)
    if not any(folding.is_layer(graph, node) for node in nodes):
        return onnx_file
    split_hard_swishes(graph, {node.output[0] for node in nodes})
    nodes = _select_nodes(graph, features)  # Splitting adds nodes.
    names = [name for name in _list_activations(graph, nodes) if name not in pixels]
    gates = [node.output[0] for node in nodes if get_clamp_range(graph, node) == (0, 1)]
    if gates:
        equalize_gates(graph, measure_channels(graph, gates, calibration_inputs))
    equalize_channels(graph, measure_channels(graph, names, calibration_inputs))
    statistics = measure_channels(graph, (*names, *pixels), calibration_inputs)
    layers = {
        node.output[0]: quantize_layer(graph, node, statistics[node.input[0]])
        for node in nodes
        if folding.is_layer(graph, node)
    }
    candidates = [
        _insert_quantizers(graph, select_parameters(graph, names, statistics, q), pixels, layers)
        for q in _RANGE_QUANTILES
    ]
    errors = [
        np.abs(_compute_first_outputs(c, comparison_inputs) - expected).mean() for c in candidates
    ]
    return candidates[int(np.argmin(errors))].serialize()


def _select_nodes(graph: EditableGraph, features: str) -> list[NodeProto]:
    """Return the nodes to run on integers, with the clamps that are fused into them."""
    body = {node.output[0] for node in graph.find_ancestors([features])}
    layers = [n for n in graph.nodes if n.output[0] in body and folding.is_layer(graph, n)]
    is_wide = [len(graph.constants[layer.input[1]]) > _NARROW_CHANNELS for layer in layers]
    # onnxruntime would quantize a single float layer between integers by itself.
    if any(is_wide) and is_wide.index(True) > 1:
        body -= {layer.output[0] for layer in layers[: is_wide.index(True)]}
    selected: dict[str, NodeProto] = {}
    reached = {name for name in graph.inputs if graph.dtypes[name] == np.float32}
    for node in graph.nodes:
        output, operands = node.output[0], _get_operands(node)
        is_float = all(graph.dtypes.get(name) == np.float32 for name in (*operands, output))
        if node.domain or not is_float or any(name in graph.constants for name in operands):
            is_selected = False
        elif folding.is_layer(graph, node):
            is_large = graph.constants[node.input[1]].size >= _LARGE_HEAD_WEIGHTS
            is_selected = output in body or (is_large and operands[0] in selected)
        elif get_clamp_range(graph, node):
            source = selected.get(operands[0]) if graph.get_sole_consumer(operands[0]) else None
            is_selected = source is not None and source.op_type in ("Add", "Conv", "Gemm")
        elif node.op_type in DATA_MOVEMENT_OPERATORS:
            is_selected = all(name in selected for name in operands)
        else:
            is_integer = node.op_type in _ELEMENTWISE_OPERATORS and reached.issuperset(operands)
            is_selected = is_integer and output in body
        if is_selected:
            selected[output] = node
        if is_selected or reached.intersection(operands):
            reached.update(node.output)
    return list(selected.values())


def _get_operands(node: NodeProto) -> list[str]:
    """Return the inputs that hold activations, and not weights or parameters."""
    return list(node.input if node.op_type in ("Add", "Concat", "Mul") else node.input[:1])


def _list_activations(graph: EditableGraph, nodes: Sequence[NodeProto]) -> list[str]:
    """Return the tensors that `nodes` read and write as integers, in execution order."""
    fused = {node.input[0] for node in nodes if get_clamp_range(graph, node)}
    names = (name for node in nodes for name in (*_get_operands(node), node.output[0]))
    return [name for name in dict.fromkeys(names) if name not in fused]


def _insert_quantizers(
    source: EditableGraph,
    activations: Mapping[str, Uint8Quantization],
    pixels: Mapping[str, Uint8Quantization],
    layers: Mapping[str, QuantizedLayer],
) -> EditableGraph:
    """Return a copy of `source` with integer `layers`, and each of `activations` rounded."""
    graph = copy.copy(source)
    graph.constants, graph.nodes = dict(source.constants), []

    def append_rounding(name: str, exact: str, rounded: str) -> None:
        parameters = activations[name].operands
        integers = f"{name}/integers"
        graph.nodes.append(graph.create_node("QuantizeLinear", (exact, *parameters), integers))
        graph.nodes.append(graph.create_node("DequantizeLinear", (integers, *parameters), rounded))

    renamed = {name: f"{name}/rounded" for name in graph.inputs if name in activations}
    for name, rounded in renamed.items():
        append_rounding(name, name, rounded)
    for node in map(copy.deepcopy, source.nodes):
        output = node.output[0]
        if output in layers:
            input_scale = (pixels.get(node.input[0]) or activations[node.input[0]]).scale
            node.input[1:] = _append_constants(graph, output, layers[output], input_scale)
        node.input[:] = [renamed.get(name, name) for name in node.input]
        rounded_outputs = [name for name in node.output if name in activations]
        node.output[:] = [f"{n}/exact" if n in activations else n for n in node.output]
        graph.nodes.append(node)
        for name in rounded_outputs:
            append_rounding(name, f"{name}/exact", name)
    graph.reindex()
    return graph


def _append_constants(
    graph: EditableGraph, prefix: str, layer: QuantizedLayer, input_scale: float
) -> list[str]:
    """Append the nodes that give a layer its weights and bias, and return their outputs."""
    # A filter with near-zero weights gets a larger scale, or its bias would overflow int32.
    scales = np.maximum(layer.scales, np.abs(layer.bias) / (_MAX_BIAS_STEPS * input_scale))
    scales = scales.astype(np.float32)
    steps = np.rint(layer.steps.T * (layer.scales / scales)).T.astype(np.int8)
    bias_scales = np.float32(input_scale) * scales
    bias_steps = np.rint(layer.bias / bias_scales).astype(np.int32)
    constants = {f"{prefix}/weights": (steps, scales), f"{prefix}/bias": (bias_steps, bias_scales)}
    for name, (values, scale) in constants.items():
        inputs = values, scale, np.zeros(len(values), values.dtype)
        graph.nodes.append(graph.create_node("DequantizeLinear", inputs, name, axis=0))
    return list(constants)


def _compute_first_outputs(graph: EditableGraph, calibration_inputs: Sequence[Buffers]) -> Array:
    name = graph.outputs[0]
    return np.array(
        [tensors[name] for tensors in compute_tensors(graph, graph.outputs, calibration_inputs)]
    )
