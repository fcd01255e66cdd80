"""Translating a whole graph, node by node."""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto

from edgeexit.graph.editable import EditableGraph
from edgeexit.graph.lowering import layers, operators, shapes
from edgeexit.graph.lowering.builder import (
    FLOAT32,
    UINT8,
    LoweredValue,
    TfliteBuilder,
    create_indices,
)
from edgeexit.graph.lowering.program import (
    Program,
    TfliteQuantization,
    TfliteTensor,
    UnsupportedGraphError,
)
from edgeexit.graph.simplification import simplify_graph

_LOWERINGS: dict[str, Callable[[TfliteBuilder, NodeProto], None]] = {
    **dict.fromkeys(operators.UNARY_CODES, operators.lower_unary),
    **dict.fromkeys(operators.BINARY_CODES, operators.lower_binary),
    **dict.fromkeys(operators.REDUCTION_CODES, operators.lower_reduction),
    **dict.fromkeys(("Clip", "Relu"), operators.lower_clamp),
    **dict.fromkeys(("LogSoftmax", "Softmax"), operators.lower_softmax),
    **dict.fromkeys(("Gemm", "MatMul"), layers.lower_matrix_product),
    **dict.fromkeys(("AveragePool", "MaxPool"), layers.lower_pooling),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), shapes.lower_reshape),
    "BatchNormalization": operators.lower_batch_normalization,
    "Cast": operators.lower_cast,
    "Concat": shapes.lower_concatenation,
    "Conv": layers.lower_convolution,
    "DequantizeLinear": operators.lower_dequantize,
    "Gather": shapes.lower_gather,
    "HardSigmoid": operators.lower_hard_sigmoid,
    "Identity": shapes.lower_identity,
    "Pad": shapes.lower_pad,
    "QuantizeLinear": operators.lower_quantize,
    "Slice": shapes.lower_slice,
    "Split": shapes.lower_split,
    "Transpose": shapes.lower_transpose,
}


def lower_graph(onnx_file: bytes) -> Program:
    """Return the TFLite form of a float or QDQ graph, with the same inputs and outputs.

    Raises `UnsupportedGraphError` if a node cannot be lowered.
    """
    graph = EditableGraph(onnx_file)
    simplify_graph(graph)
    _convert_compact_weights(graph)
    builder = TfliteBuilder(graph)
    inputs = [_create_input(builder, name) for name in graph.inputs]
    for node in graph.nodes:
        if node.domain or node.op_type not in _LOWERINGS:
            raise UnsupportedGraphError(f"the operator {node.op_type}")
        if node.output[0] not in builder.fused_outputs:
            _LOWERINGS[node.op_type](builder, node)
    outputs = [_create_output(builder, name) for name in graph.outputs]
    return Program(builder.operators, inputs, outputs)


def _convert_compact_weights(graph: EditableGraph) -> None:
    """Replace each Cast and Mul of int8 weights by a DequantizeLinear, so they stay int8."""
    for cast in graph.nodes:
        steps = graph.get_constant(cast, 0) if cast.op_type == "Cast" else None
        product = graph.get_sole_consumer(cast.output[0], "Mul")
        scale = graph.get_constant(product, 1) if product else None
        if steps is None or product is None or scale is None or steps.dtype != np.int8:
            continue
        axis = int(np.argmax(scale.shape or [1]))
        if scale.ndim == steps.ndim and scale.size == steps.shape[axis]:
            inputs = (cast.input[0], scale.ravel(), np.zeros(scale.size, np.int8))
            name = product.output[0]
            product.CopyFrom(graph.create_node("DequantizeLinear", inputs, name, axis=axis))
    graph.reindex()


def _create_input(builder: TfliteBuilder, name: str) -> TfliteTensor:
    shape, dtype = builder.get_shape(name), builder.graph.dtypes[name]
    if dtype not in (FLOAT32, UINT8):
        raise UnsupportedGraphError(f"an input of type {dtype}")
    unit = TfliteQuantization(np.ones(1, np.float32), np.zeros(1, int)) if dtype == UINT8 else None
    tensor = TfliteTensor(shape, dtype, unit, name=name)
    builder.values[name] = LoweredValue(tensor, tuple(range(len(shape))))
    return tensor


def _create_output(builder: TfliteBuilder, name: str) -> TfliteTensor:
    if builder.graph.dtypes.get(name) != FLOAT32:
        raise UnsupportedGraphError("an output that is not float32")
    tensor = builder.convert_type(builder.apply_layout(builder.get_value(name)), FLOAT32)
    if tensor.name or tensor.data is not None:  # A tensor has one name, and so is copied.
        tensor = builder.add_operator("RESHAPE", [tensor, create_indices(tensor.shape)])
    tensor.name = name
    return tensor
