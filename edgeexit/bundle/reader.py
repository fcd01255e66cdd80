"""Reading and verifying a bundle's files. It imports no numpy, so it can run while numpy loads."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from edgeexit.bundle.manifest import FORMAT_VERSION, Manifest
from edgeexit.errors import EdgeExitError

MAX_BYTES = 400 * 2**20
"""The limit on the file, and on its uncompressed contents."""
MANIFEST_NAME = "manifest.json"
TRACE_DTYPES = {"probabilities": "<f4", "unfamiliarity": "<f4", "targets": "<i4"}
"""The members under `trace/`, in the order of the fields of `Trace`."""
_MAX_MANIFEST_BYTES = 8 * 2**20
_MAX_TRACE_BYTES = 32_000_000
_MAX_DIRECTORY_BYTES = 100_000
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    msgspec.DecodeError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    OSError,
    OverflowError,
)


class BundleMembers(msgspec.Struct, frozen=True):
    path: Path
    manifest: Manifest
    graphs: tuple[bytes, ...]
    lowered_graphs: tuple[bytes | None, ...]
    trace: dict[str, bytes]


class _Header(msgspec.Struct):
    format: int


def read_members(path: Path) -> BundleMembers:
    """Return the files of the bundle at `path`, after checking its version and checksums."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise EdgeExitError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    with report_corruption(path), file:
        size_bytes = path.stat().st_size
        _check_size(path, size_bytes)
        # zipfile parses the whole central directory on opening, and millions of entries would
        # take gigabytes. So first check that the directory fits in the end of the file.
        file.seek(max(size_bytes - _MAX_DIRECTORY_BYTES, 0))
        zipfile.ZipFile(io.BytesIO(file.read(_MAX_DIRECTORY_BYTES))).close()
        with zipfile.ZipFile(file) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
            return _extract_members(archive, path)


@contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Convert the errors that a corrupt bundle causes to an EdgeExitError that names `path`."""
    try:
        yield
    except MemoryError:
        raise EdgeExitError(f"{path} does not fit in memory. Use a smaller model.") from None
    except _CORRUPTION_ERRORS as error:
        cause = error.args[0] if isinstance(error, KeyError) else error
        raise EdgeExitError(
            f"{path} is damaged, or is no edgeexit model ({cause}). "
            "Copy it again, or recreate it with 'edgeexit train'."
        ) from None


def get_graph_name(segment_index: int, graph_format: str = "onnx") -> str:
    return f"segment-{segment_index + 1}.{graph_format}"


def group_graph_files(
    graphs: Sequence[bytes], lowered_graphs: Sequence[bytes | None]
) -> list[dict[str, bytes]]:
    """Return each segment's files by their format."""
    return [
        {"onnx": graph} | ({"tflite": lowered} if lowered else {})
        for graph, lowered in zip(graphs, lowered_graphs or [None] * len(graphs), strict=True)
    ]


def check_network_size(path: Path) -> None:
    """Raise if the network file at `path` is too large for a bundle."""
    if path.stat().st_size > MAX_BYTES:
        raise EdgeExitError(f"{path} is over {MAX_BYTES >> 20} MB. Use a smaller network.")


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise EdgeExitError(f"{path} holds over {MAX_BYTES >> 20} MB. Use a smaller model.")


def _extract_members(archive: zipfile.ZipFile, path: Path) -> BundleMembers:
    def read_member(name: str, max_bytes: int) -> bytes:
        member = archive.getinfo(name)
        if member.file_size > max_bytes:
            raise ValueError(f"{name} is over {max_bytes // 10**6} MB")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed with another method than deflate")
        with archive.open(member) as stream:
            # read() without a size would decompress past the size that the archive declares.
            return stream.read(member.file_size)

    def read_verified(name: str, max_bytes: int = MAX_BYTES) -> bytes:
        data = read_member(name, max_bytes)
        if hashlib.sha256(data).hexdigest() != manifest.sha256.get(name):
            raise ValueError(f"{name} fails its checksum")
        return data

    manifest_json = read_member(MANIFEST_NAME, _MAX_MANIFEST_BYTES)
    version = msgspec.json.decode(manifest_json, type=_Header).format
    if version > FORMAT_VERSION:
        raise EdgeExitError(
            f"{path} is in format {version}, and this edgeexit reads up to {FORMAT_VERSION}. "
            "Upgrade edgeexit."
        )
    manifest = msgspec.json.decode(manifest_json, type=Manifest)
    trace = {name: read_verified(f"trace/{name}", _MAX_TRACE_BYTES) for name in TRACE_DTYPES}
    indices = range(len(manifest.segments))
    graphs = tuple(read_verified(get_graph_name(index)) for index in indices)
    lowered_graphs = tuple(
        read_verified(name) if name in manifest.sha256 else None
        for name in (get_graph_name(index, "tflite") for index in indices)
    )
    return BundleMembers(path, manifest, graphs, lowered_graphs, trace)
