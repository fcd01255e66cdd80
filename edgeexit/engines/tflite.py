"""TFLite files: identifying, validating, pruning and writing them.

LiteRT verifies a flatbuffer's offsets itself, but crashes on operators with invalid inputs or
outputs. So `validate_tflite` runs first. It also rejects loops, custom operators, external data,
and any shape or index that depends on the image. LiteRT's generated schema module would take
6 MB, so validation reads the few fields that it needs by their slot numbers.
"""

import math
import struct
from collections.abc import Collection
from typing import Any, NamedTuple

import flatbuffers
from flatbuffers import number_types
from flatbuffers.table import Table

OPERATOR_CODES = {
    "ADD": 0, "AVERAGE_POOL_2D": 1, "CONCATENATION": 2, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 4,
    "DEQUANTIZE": 6, "FULLY_CONNECTED": 9, "LOGISTIC": 14, "MAX_POOL_2D": 17, "MUL": 18,
    "RELU": 19, "RELU6": 21, "RESHAPE": 22, "SOFTMAX": 25, "TANH": 28, "PAD": 34, "GATHER": 36,
    "TRANSPOSE": 39, "MEAN": 40, "SUB": 41, "DIV": 42, "EXP": 47, "LOG_SOFTMAX": 50,
    "MAXIMUM": 55, "MINIMUM": 57, "NEG": 59, "SLICE": 65, "LOG": 73, "SUM": 74, "SQRT": 75,
    "REDUCE_MAX": 82, "LEAKY_RELU": 98, "ABS": 101, "QUANTIZE": 114, "HARD_SWISH": 117,
    "BATCH_MATMUL": 126,
}  # fmt: skip
"""The operators that the exporter writes, with their numbers in TFLite's schema."""
MAX_TENSORS = 20_000
MAX_TENSOR_VALUES = 2**27

_FILE_IDENTIFIER = b"TFL3"
_FLOAT32, _INT32, _UINT8, _INT8 = 0, 2, 3, 9
_ITEM_SIZES = {_FLOAT32: 4, _INT32: 4, _UINT8: 1, _INT8: 1}
_MAX_RANK = 6
_OPERATOR_NAMES = {code: name for name, code in OPERATOR_CODES.items()}
_SIGNATURES = {
    **dict.fromkeys(("ADD", "BATCH_MATMUL", "DIV", "MAXIMUM", "MINIMUM", "MUL", "SUB"), "vv"),
    **dict.fromkeys(("GATHER", "MEAN", "PAD", "REDUCE_MAX", "RESHAPE", "SUM", "TRANSPOSE"), "vi"),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), "vvb"),
    "SLICE": "vii",
}
"""A letter for each input: values, constant int32 indices, or a bias. The default is "v"."""


class _Tensor(NamedTuple):
    is_constant: bool
    is_int32: bool


def has_tflite_identifier(content: bytes) -> bool:
    """Return whether `content`, at least the first 8 bytes of a file, is marked as TFLite."""
    return content[4:8] == _FILE_IDENTIFIER


def pack_model(model: Any) -> bytes:
    """Return the file of a `schema_py_generated.ModelT`."""
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), _FILE_IDENTIFIER)
    return bytes(builder.Output())


def prune_tflite(tflite_file: bytes, output_names: Collection[str]) -> tuple[bytes, list[str]]:
    """Return the graph reduced to its outputs among `output_names`, and its input names."""
    from ai_edge_litert.schema_py_generated import ModelT

    model = ModelT.InitFromPackedBuf(tflite_file)
    (graph,) = model.subgraphs
    names = [(tensor.name or b"").decode() for tensor in graph.tensors]
    graph.outputs = [index for index in graph.outputs if names[index] in output_names]
    needed, operators = set(graph.outputs), []
    for operator in reversed(graph.operators):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
            operators.append(operator)
    graph.operators = operators[::-1]
    graph.inputs = [index for index in graph.inputs if index in needed]
    return pack_model(model), [names[index] for index in graph.inputs]


def validate_tflite(tflite_file: bytes) -> None:
    """Raise ValueError with the cause unless `tflite_file` is a plain feed-forward graph."""
    if not has_tflite_identifier(tflite_file):
        raise ValueError("a .tflite member is no TFLite file")
    try:
        _validate_model(Table(tflite_file, int.from_bytes(tflite_file[:4], "little")))
    except (struct.error, TypeError, IndexError):
        raise ValueError("a .tflite member is damaged") from None


def _validate_model(model: Any) -> None:
    names = [_read_operator_name(code) for code in _read_tables(model, slot=1)]
    buffers, subgraphs = _read_tables(model, slot=4), _read_tables(model, slot=2)
    if len(subgraphs) != 1:
        raise ValueError(f"a .tflite member has {len(subgraphs)} subgraphs, and not one")
    if _has_any_slot(model, 8, 9) or any(_has_any_slot(buffer, 1, 2) for buffer in buffers):
        raise ValueError("a .tflite member refers to external data")
    (graph,) = subgraphs
    tensors = [_read_tensor(tensor, buffers) for tensor in _read_tables(graph, slot=0)]
    inputs, outputs = _read_integers(graph, slot=1), _read_integers(graph, slot=2)
    constants = {index for index, tensor in enumerate(tensors) if tensor.is_constant}
    unwritten = set(range(len(tensors))) - constants
    if len(set(inputs)) != len(inputs) or not unwritten.issuperset(inputs):
        raise ValueError("a .tflite member has an invalid input")
    unwritten.difference_update(inputs)
    available = constants.union(inputs)
    for operator in _read_tables(graph, slot=3):
        name = names[operator.GetSlot(_get_offset(0), 0, number_types.Uint32Flags)]
        reads, writes = _read_integers(operator, slot=1), _read_integers(operator, slot=2)
        is_ordered = len(writes) == 1 and writes[0] in unwritten and available.issuperset(reads)
        if not is_ordered or not _matches_signature(name, [tensors[index] for index in reads]):
            raise ValueError(f"a .tflite member has a {name} with invalid inputs or outputs")
        unwritten.remove(writes[0])
        available.add(writes[0])
    if len(set(outputs)) != len(outputs) or not (available - constants).issuperset(outputs):
        raise ValueError("a .tflite member has an output that nothing computes")


def _read_operator_name(operator_code: Any) -> str:
    code = max(
        operator_code.GetSlot(_get_offset(0), 0, number_types.Int8Flags),
        operator_code.GetSlot(_get_offset(3), 0, number_types.Int32Flags),
    )
    if code not in _OPERATOR_NAMES:
        raise ValueError(f"a .tflite member uses operator {code}, which is not allowed")
    return _OPERATOR_NAMES[code]


def _read_tensor(tensor: Any, buffers: list[Any]) -> _Tensor:
    if _has_any_slot(tensor, 5, 6, 7, 9, 10):
        raise ValueError("a .tflite member has a variable, sparse, dynamic or external tensor")
    tensor_type = tensor.GetSlot(_get_offset(1), _FLOAT32, number_types.Int8Flags)
    buffer = buffers[tensor.GetSlot(_get_offset(2), 0, number_types.Uint32Flags)]
    byte_count, shape = _count_items(buffer, slot=0), _read_integers(tensor, slot=0)
    if tensor_type not in _ITEM_SIZES or (tensor_type == _INT32 and not byte_count):
        raise ValueError("a .tflite member computes with another type than float or int8")
    if len(shape) > _MAX_RANK:
        raise ValueError(f"a .tflite member has a tensor with {len(shape)} axes")
    if min(shape, default=1) < 1 or math.prod(shape) > MAX_TENSOR_VALUES:
        raise ValueError(f"a .tflite member has a tensor of shape {shape}")
    if byte_count not in (0, math.prod(shape) * _ITEM_SIZES[tensor_type]):
        raise ValueError(f"a .tflite member has {byte_count} bytes for a tensor of shape {shape}")
    if _ITEM_SIZES[tensor_type] == 1 and not _has_any_slot(tensor, 4):
        raise ValueError("a .tflite member has 8-bit integers without a scale")
    return _Tensor(is_constant=byte_count > 0, is_int32=tensor_type == _INT32)


def _matches_signature(name: str, inputs: list[_Tensor]) -> bool:
    signature = "v" * max(len(inputs), 1) if name == "CONCATENATION" else _SIGNATURES.get(name, "v")
    return len(inputs) == len(signature) and all(
        kind == "b" or tensor.is_int32 == (kind == "i")
        for kind, tensor in zip(signature, inputs, strict=True)
    )


def _get_offset(slot: int) -> int:
    """Return the byte offset of field number `slot` in a table's vtable."""
    return 4 + 2 * slot


def _has_any_slot(table: Any, *slots: int) -> bool:
    return any(table.Offset(_get_offset(slot)) for slot in slots)


def _count_items(table: Any, slot: int) -> int:
    field = table.Offset(_get_offset(slot))
    return int(table.VectorLen(field)) if field else 0


def _read_tables(table: Any, slot: int) -> list[Any]:
    if (count := _count_items(table, slot)) > MAX_TENSORS:
        raise ValueError(f"a .tflite member has over {MAX_TENSORS} tensors or operators")
    start = count and table.Vector(table.Offset(_get_offset(slot)))
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(count)]


def _read_integers(table: Any, slot: int) -> tuple[int, ...]:
    count = _count_items(table, slot)
    start = count and table.Vector(table.Offset(_get_offset(slot)))
    return struct.unpack_from(f"<{count}i", table.Bytes, start)
