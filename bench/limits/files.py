"""A file just over each limit, the command that reads it, and the expected error."""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from edgeexit.bundle.manifest import MAX_CLASSES, MAX_SEGMENTS
from edgeexit.bundle.reader import MANIFEST_NAME, MAX_BYTES
from edgeexit.config import camera, loader, settings
from edgeexit.data import labels
from edgeexit.embedded import locate_bundle
from edgeexit.power import profiles

_PREDICT, _INFO, _CHECK = "predict fashion", "info", "serve --check --config"
_TRAIN, _EXPORT = "train -o unwritten.edgeexit", "export -o unwritten.edgeexit --data ."


class FileCase(NamedTuple):
    command: str
    """The arguments before the file's path."""
    name: str
    write: Callable[[Path], object]
    expected_message: str


def _write_video(path: Path) -> None:
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 1, (8000, 8000), False)
    writer.write(np.zeros((8000, 8000), np.uint8))
    writer.release()


def _write_sparse_file(size: int, path: Path) -> None:
    with path.open("wb") as empty:
        empty.truncate(size)


def _write_zero_zip(megabytes: int, member: str, path: Path) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(member, "w") as stream,
    ):
        for _ in range(megabytes):
            stream.write(bytes(2**20))


def _write_many_members(path: Path) -> None:
    """Write a zip whose central directory has a million entries for one member."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", b"")
    data = path.read_bytes()
    start, end = data.index(b"PK\x01\x02"), data.index(b"PK\x05\x06")
    directory = data[start:end] * 1_000_000
    size = len(directory).to_bytes(4, "little")
    path.write_bytes(data[:start] + directory + data[end : end + 12] + size + data[end + 16 :])


def _write_class_directories(path: Path) -> None:
    for index in range(MAX_CLASSES + 1):
        (path / str(index)).mkdir(parents=True)
        (path / str(index) / "1.jpg").touch()


def _write_edited_bundle(edit_manifest: Callable[[Any], object], path: Path) -> None:
    with zipfile.ZipFile(locate_bundle("fashion")) as old, zipfile.ZipFile(path, "w") as new:
        manifest = json.loads(old.read(MANIFEST_NAME))
        edit_manifest(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == MANIFEST_NAME else old.read(name))


def _create_bundle_case(edit_manifest: Callable[[Any], object], expected_message: str) -> FileCase:
    return FileCase(
        _INFO, "m.edgeexit", partial(_write_edited_bundle, edit_manifest), expected_message
    )


def _create_config_case(text: str, expected_message: str) -> FileCase:
    return FileCase(
        _CHECK, "c.toml", lambda path: path.write_text(f'model="fashion"\n{text}'), expected_message
    )


def _create_table_case(line: str, max_count: int, table: str) -> FileCase:
    return _create_config_case(
        "".join(line.format(n) for n in range(max_count + 1)), f"more than {max_count} `{table}`"
    )


FILE_CASES = {
    "image pixels": FileCase(
        _PREDICT, "p.png", lambda path: Image.new("1", (8000, 8000)).save(path), "million pixels"
    ),
    "video pixels": FileCase(_PREDICT, "v.avi", _write_video, "million pixels a frame"),
    "bundle size": FileCase(
        _INFO, "m.edgeexit", partial(_write_sparse_file, MAX_BYTES + 1), "over 400 MB"
    ),
    "bundle unpacked": FileCase(
        _INFO,
        "m.edgeexit",
        partial(_write_zero_zip, (MAX_BYTES >> 20) + 1, "a.onnx"),
        "over 400 MB",
    ),
    "bundle members": FileCase(_INFO, "m.edgeexit", _write_many_members, "is no edgeexit model"),
    "manifest size": FileCase(
        _INFO, "m.edgeexit", partial(_write_zero_zip, 9, MANIFEST_NAME), "over 8 MB"
    ),
    "classes": _create_bundle_case(
        lambda m: m.update(labels=[str(n) for n in range(MAX_CLASSES + 1)]), f"<= {MAX_CLASSES}"
    ),
    "segments": _create_bundle_case(
        lambda m: m.update(segments=m["segments"][:1] * (MAX_SEGMENTS + 1)), f"<= {MAX_SEGMENTS}"
    ),
    "input side": _create_bundle_case(lambda m: m["inputs"][0].update(width=4097), "<= 4096"),
    "cache values": _create_bundle_case(
        lambda m: m["segments"][0]["writes"].append({"name": "wide", "shape": [2**25]}),
        "tensors hold over",
    ),
    "config size": _create_config_case("#" * loader.MAX_BYTES, "over 250 kB"),
    "config nesting": _create_config_case("a." * 100_000 + "a = 1", "nests too deeply"),
    "regions": _create_table_case("[regions.r{}]\n", settings.MAX_REGIONS, "regions"),
    "modes": _create_table_case("[modes.m{}]\n", settings.MAX_MODES, "modes"),
    "groups": _create_table_case('groups.g{} = "bag"\n', settings.MAX_GROUPS, "groups"),
    "periods": _create_table_case("[[schedule]]\n", settings.MAX_PERIODS, "schedule"),
    "actions": _create_table_case("[[on_event]]\n", settings.MAX_ACTIONS, "on_event"),
    "masks": _create_config_case(
        f"motion.masks = {[[0, 0, 1, 1]] * (camera.MAX_MASKS + 1)}", "more than 100 `motion.masks`"
    ),
    "class directories": FileCase(
        _TRAIN, "photos", _write_class_directories, f"over {MAX_CLASSES} classes"
    ),
    "zip unpacked": FileCase(
        _TRAIN, "photos.zip", partial(_write_zero_zip, 257, "a.jpg"), "would grow to"
    ),
    "network size": FileCase(
        _EXPORT, "n.onnx", partial(_write_sparse_file, MAX_BYTES + 1), "over 400 MB"
    ),
    "labels size": FileCase(
        f"{_EXPORT} resnet18 --labels",
        "l.txt",
        partial(_write_sparse_file, labels.MAX_LABEL_FILE_BYTES + 1),
        "over 4 MB",
    ),
    "profile size": FileCase(
        "simulate fashion --solar",
        "sun.csv",
        partial(_write_sparse_file, profiles.MAX_BYTES + 1),
        "over 2 MB",
    ),
}
