"""The preprocessing, labels and size that a model file states."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from edgeexit.cascade.networks.outputs import create_not_classifier_error
from edgeexit.cascade.networks.preprocessing import PRESETS, Preprocessing, parse_numbers
from edgeexit.data.labels import parse_labels
from edgeexit.names import get_name_key

# ONNX's own image metadata.
_PIXEL_FORMATS = {"rgb8": "rgb", "bgr8": "bgr"}
_PIXEL_RANGES = {
    "nominalrange_0_255": "raw",
    "normalized_0_1": "zero-to-one",
    "normalized_1_1": "minus-one-to-one",
}


def read_preprocessing(metadata: Mapping[str, str]) -> Preprocessing:
    """Return what `metadata` states. Here and below, its keys are in lower case."""
    pixel_range = _PIXEL_RANGES.get(get_name_key(metadata.get("image.nominalpixelrange", "")))
    standard = replace(
        PRESETS[pixel_range] if pixel_range else Preprocessing(),
        channel_order=_PIXEL_FORMATS.get(get_name_key(metadata.get("image.bitmappixelformat", ""))),
    )
    mean, std = (
        parse_numbers(metadata[key], f"model's {key}") if key in metadata else None
        for key in ("mean", "std")
    )
    stated = Preprocessing(channel_order=metadata.get("channel_order"), mean=mean, std=std)
    return stated.with_defaults(standard).with_defaults(_read_ultralytics_preprocessing(metadata))


def read_size(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """Return the width and height in Ultralytics' `imgsz`, which lists the height first."""
    sides = re.findall(r"\d{1,5}", metadata.get("imgsz", ""))
    return (int(sides[-1]), int(sides[0])) if _is_ultralytics(metadata) and sides else None


def read_class_names(metadata: Mapping[str, str], origin: str) -> tuple[str, ...] | None:
    names = metadata.get("labels") or metadata.get("names")
    return parse_labels(names, f"The metadata of {origin}") if names else None


def parse_ultralytics_files(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the table that Ultralytics appends to a TFLite file: JSON, or once a Python dict."""
    for content in files.values():
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                table = parse(content.decode())
                if isinstance(table, dict) and "author" in table:
                    return {get_name_key(str(key)): str(value) for key, value in table.items()}
    return {}


def _is_ultralytics(metadata: Mapping[str, str]) -> bool:
    return get_name_key(metadata.get("author", "")) == "ultralytics" and "task" in metadata


def _read_ultralytics_preprocessing(metadata: Mapping[str, str]) -> Preprocessing:
    if not _is_ultralytics(metadata):
        return Preprocessing()
    if metadata["task"] != "classify":
        raise create_not_classifier_error(f"its metadata gives the task '{metadata['task']}'")
    # Its `classify_transforms` crops to a square input, and stretches to any other.
    size = read_size(metadata)
    return replace(PRESETS["ultralytics"], keep_aspect=size is None or size[0] == size[1])
