"""Reading the labels and the normalization in a TFLite file's metadata.

TFLite metadata is a second flatbuffer in one of the model's buffers, and its associated files are
a zip archive appended to the model. LiteRT ships no reader for it, so the few required fields
are read by their positions in metadata_schema.fbs.
"""

import io
import zipfile
from dataclasses import dataclass
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from edgeexit.graph.tflite_import.conversion import parse_tflite_model

_MAX_FILE_BYTES = 4 * 2**20
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_PROCESS_UNITS, _TENSOR_FILES = 4, 6
_UNIT_TYPE, _UNIT_OPTIONS, _NORMALIZATION_TYPE = 0, 1, 1
_NORMALIZATION_MEAN, _NORMALIZATION_STD = 0, 1
_FILE_NAME, _FILE_TYPE, _AXIS_LABELS_TYPE = 0, 2, 2


@dataclass(frozen=True)
class TfliteMetadata:
    files: dict[str, bytes]
    """The associated files, by name."""
    labels_name: str | None = None
    """The file that names the classes."""
    mean: tuple[float, ...] | None = None
    """The model reads `(pixel - mean) / std`, for RGB or grey pixels from 0 to 255."""
    std: tuple[float, ...] | None = None


def read_tflite_metadata(content: bytes) -> TfliteMetadata:
    """Return the metadata of a TFLite file. A damaged one raises any type of exception."""
    model, files = parse_tflite_model(content), _read_files(content)
    entry = next((e for e in model.metadata or () if e.name == b"TFLITE_METADATA"), None)
    if entry is None:
        return TfliteMetadata(files)
    buffer = bytes(model.buffers[entry.buffer].data)
    root = Table(buffer, int.from_bytes(buffer[:4], "little"))
    subgraphs = _get_tables([root], _MODEL_SUBGRAPHS)[:1]
    # Further label files are translations.
    label_names = [
        file.String(file.Pos + _get_offset(file, _FILE_NAME)).decode()
        for file in _get_tables(_get_tables(subgraphs, _SUBGRAPH_OUTPUTS), _TENSOR_FILES)
        if _get_byte(file, _FILE_TYPE) == _AXIS_LABELS_TYPE
    ]
    mean = std = None
    for unit in _get_tables(_get_tables(subgraphs, _SUBGRAPH_INPUTS), _TENSOR_PROCESS_UNITS):
        if _get_byte(unit, _UNIT_TYPE) == _NORMALIZATION_TYPE:
            options = Table(buffer, unit.Indirect(unit.Pos + _get_offset(unit, _UNIT_OPTIONS)))
            mean, std = (_get_floats(options, f) for f in (_NORMALIZATION_MEAN, _NORMALIZATION_STD))
    return TfliteMetadata(files, next((n for n in label_names if n in files), None), mean, std)


def _read_files(content: bytes) -> dict[str, bytes]:
    if not zipfile.is_zipfile(stream := io.BytesIO(content)):
        return {}
    files, remaining_bytes = {}, _MAX_FILE_BYTES
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.file_size <= remaining_bytes:
                remaining_bytes -= member.file_size
                with archive.open(member) as file:
                    files[member.filename] = file.read(member.file_size)
    return files


def _get_offset(table: Any, field: int) -> int:
    """Return a field's offset in its table, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * field))


def _get_byte(table: Any, field: int) -> int:
    return int(table.GetSlot(4 + 2 * field, 0, number_types.Uint8Flags))


def _get_floats(table: Any, field: int) -> tuple[float, ...] | None:
    if not (offset := _get_offset(table, field)):
        return None
    return tuple(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist())


def _get_tables(parents: list[Any], field: int) -> list[Any]:
    """Return the tables in the vector `field` of each of the `parents`."""
    return [
        Table(parent.Bytes, parent.Indirect(parent.Vector(offset) + 4 * index))
        for parent in parents
        if (offset := _get_offset(parent, field))
        for index in range(parent.VectorLen(offset))
    ]
