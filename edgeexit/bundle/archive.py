"""Reading and writing the bundle file."""

import filecmp
import hashlib
import shutil
import zipfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from edgeexit.bundle.manifest import Manifest
from edgeexit.bundle.reader import (
    MANIFEST_NAME,
    MAX_BYTES,
    TRACE_DTYPES,
    BundleMembers,
    get_graph_name,
    group_graph_files,
    read_members,
    report_corruption,
)
from edgeexit.bundle.validation import check_manifest, check_modes, check_trace
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write, ensure_writable
from edgeexit.policy.trace import Trace


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    graphs: tuple[bytes, ...]
    """One ONNX file per segment."""
    trace: Trace | None = None
    """None until the bundle is calibrated. A file always has one."""
    lowered_graphs: tuple[bytes | None, ...] = ()
    """Each segment's TFLite file, if it has one. Empty until the bundle is lowered."""

    @property
    def graph_files(self) -> list[dict[str, bytes]]:
        """Each segment's files by their format."""
        return group_graph_files(self.graphs, self.lowered_graphs)


def read_bundle(path: Path) -> Bundle:
    """Return the bundle at `path`, after checking its version, checksums and shapes."""
    return create_bundle(read_members(path))


def create_bundle(members: BundleMembers) -> Bundle:
    """Return the bundle of `members`, after checking that its manifest and trace are consistent."""
    manifest, exit_count = members.manifest, len(members.graphs)
    with report_corruption(members.path):
        check_manifest(manifest)
        check_modes(manifest)
        probabilities, ood_scores, targets = (
            np.frombuffer(members.trace[name], dtype) for name, dtype in TRACE_DTYPES.items()
        )
        trace = Trace(
            probabilities.reshape(exit_count, len(targets), len(manifest.labels)),
            ood_scores.reshape(exit_count, len(targets)),
            targets,
            manifest.copy_fraction,
        )
        check_trace(trace)
    return Bundle(manifest, members.graphs, trace, members.lowered_graphs)


def check_output_path(path: Path) -> Path:
    """Return `path` if a bundle may be written there. Call it before a long job."""
    if path.is_dir():
        raise EdgeExitError(f"{path} is a directory. Name the file to write, such as my.edgeexit.")
    if (
        path.exists()
        and path.suffix.lower() != ".edgeexit"
        and path.stat().st_size
        and not _is_bundle(path)
    ):
        raise EdgeExitError(f"{path} exists and is no model. Name another file to write.")
    return ensure_writable(path)


def write_bundle(bundle: Bundle, path: Path) -> None:
    """Write `bundle` atomically. Equal bundles give equal files."""
    if (trace := bundle.trace) is None:
        raise ValueError("A bundle must be calibrated before it is written.")
    try:
        check_manifest(bundle.manifest)
    except ValueError as error:
        raise EdgeExitError(
            f"The model could not be loaded again: {error}. Correct that."
        ) from None
    members = {
        get_graph_name(index, graph_format): data
        for index, files in enumerate(bundle.graph_files)
        for graph_format, data in files.items()
    }
    arrays = (trace.probabilities, trace.ood_scores, trace.targets)
    for (name, dtype), array in zip(TRACE_DTYPES.items(), arrays, strict=True):
        members[f"trace/{name}"] = array.astype(dtype).tobytes()
    if sum(map(len, members.values())) > MAX_BYTES:
        raise EdgeExitError(f"The model is over {MAX_BYTES >> 20} MB. Use a smaller network.")
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    manifest_json = msgspec.json.encode(replace(bundle.manifest, sha256=checksums))
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {MANIFEST_NAME: msgspec.json.format(manifest_json), **members}.items():
            # Weights compress poorly, and decompressing them would slow every start.
            method = zipfile.ZIP_STORED if name.startswith("segment") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), data, method)


def write_bundle_with_backup(bundle: Bundle, path: Path, backup_tag: str = "previous") -> None:
    """Write `bundle`, after copying an existing `path` to `NAME-{backup_tag}`.

    No earlier backup is replaced: a name that holds other content gets a number, from 2.
    """
    from edgeexit.progress import logger  # Importing logging would slow `edgeexit.load`.

    if path.is_file() and path.stat().st_size:
        logger.info(f"The model that this replaces is kept as {_create_backup(path, backup_tag)}.")
    write_bundle(bundle, path)


def _create_backup(path: Path, tag: str) -> Path:
    for number in count(1):
        backup_path = path.with_stem(f"{path.stem}-{tag}" + (f"-{number}" if number > 1 else ""))
        if backup_path.is_symlink():  # It may point at `path` itself.
            continue
        if not backup_path.exists():
            with path.open("rb") as source, atomic_write(backup_path) as backup:
                shutil.copyfileobj(source, backup)
            break
        if filecmp.cmp(path, backup_path, shallow=False):
            break
    return backup_path


def _is_bundle(path: Path) -> bool:
    return zipfile.is_zipfile(path) and zipfile.Path(path, get_graph_name(0)).exists()
