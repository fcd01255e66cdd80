"""A TFLite graph as plain objects, and its flatbuffer."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgeexit.engines.tflite import OPERATOR_CODES, pack_model
from edgeexit.graph.editable import Array, Shape

_SCHEMA_VERSION = 3
_OPTIONS_TABLES = {
    "ADD": "AddOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "DIV": "DivOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "GATHER": "GatherOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "MUL": "MulOptions",
    "REDUCE_MAX": "ReducerOptions",
    "SOFTMAX": "SoftmaxOptions",
    "SUB": "SubOptions",
    "SUM": "ReducerOptions",
}


class UnsupportedGraphError(Exception):
    """The graph cannot be lowered to TFLite. The message names the unsupported part."""


class TfliteQuantization(NamedTuple):
    """An integer `q` represents `scale * (q - zero_point)`. Arrays run along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0

    def equals(self, other: "TfliteQuantization | None") -> bool:
        return other is not None and all(map(np.array_equal, self[:2], other[:2]))


@dataclass(eq=False)
class TfliteTensor:
    shape: Shape
    dtype: np.dtype[Any]
    quantization: TfliteQuantization | None = None
    data: Array | None = None
    """A constant's values."""
    name: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class TfliteOperator:
    code: str
    """A key of `OPERATOR_CODES`."""
    inputs: list[TfliteTensor]
    output: TfliteTensor
    options: dict[str, Any] = field(default_factory=dict)
    """Fields of the operator's options table, by their names in the schema."""


@dataclass
class Program:
    operators: list[TfliteOperator]
    inputs: list[TfliteTensor]
    outputs: list[TfliteTensor]

    def serialize(self) -> bytes:
        used = (t for operator in self.operators for t in (*operator.inputs, operator.output))
        indices = {tensor: i for i, tensor in enumerate(dict.fromkeys((*self.inputs, *used)))}
        codes = sorted({operator.code for operator in self.operators})
        buffers = [schema.BufferT()]  # By convention, computed tensors point at an empty first one.
        subgraph = schema.SubGraphT(
            tensors=[_create_tensor(tensor, buffers) for tensor in indices],
            inputs=[indices[tensor] for tensor in self.inputs],
            outputs=[indices[tensor] for tensor in self.outputs],
            operators=[_create_operator(operator, codes, indices) for operator in self.operators],
        )
        operator_codes = [
            schema.OperatorCodeT(deprecatedBuiltinCode=number, builtinCode=number)
            for number in map(OPERATOR_CODES.__getitem__, codes)
        ]
        model = schema.ModelT(
            version=_SCHEMA_VERSION,
            operatorCodes=operator_codes,
            subgraphs=[subgraph],
            buffers=buffers,
        )
        return pack_model(model)


def _create_tensor(tensor: TfliteTensor, buffers: list[Any]) -> Any:
    result = schema.TensorT(
        shape=list(tensor.shape),
        type=getattr(schema.TensorType, tensor.dtype.name.upper()),
        name=tensor.name,
    )
    if tensor.data is not None:
        result.buffer = len(buffers)
        buffers.append(schema.BufferT(data=np.frombuffer(tensor.data.tobytes(), np.uint8)))
    if quantization := tensor.quantization:
        result.quantization = schema.QuantizationParametersT(
            scale=quantization.scale.astype(np.float32).ravel(),
            zeroPoint=quantization.zero_point.astype(np.int64).ravel(),
            quantizedDimension=quantization.axis,
        )
    return result


def _create_operator(
    operator: TfliteOperator, codes: list[str], indices: dict[TfliteTensor, int]
) -> Any:
    result = schema.OperatorT(
        opcodeIndex=codes.index(operator.code),
        inputs=[indices[tensor] for tensor in operator.inputs],
        outputs=[indices[operator.output]],
    )
    if table := _OPTIONS_TABLES.get(operator.code):
        result.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        result.builtinOptions = getattr(schema, f"{table}T")(**operator.options)
    return result
