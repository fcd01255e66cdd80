"""Atomic writes that survive a power cut, temporary files, and detecting changes to a file."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from edgeexit.errors import EdgeExitError

TEMPORARY_PREFIX = ".edgeexit-"
"""The prefix of every temporary file and directory."""

FileSignature = tuple[str | int, ...]


def ensure_writable(path: Path) -> Path:
    """Create the directory of `path`, raise unless it is writable, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise EdgeExitError(f"Cannot write in {path.parent}. Name a file in another directory.")
    return path


@contextmanager
def atomic_write(path: Path, temporary_directory: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block ends without an error.

    An existing file keeps its permissions and owner, and a symbolic link stays a link.
    `temporary_directory` must be on the same file system; the default is the parent of `path`.
    """
    path = path.resolve()
    with _reserve_temporary_path(temporary_directory or path.parent) as temporary_path:
        with temporary_path.open("xb") as file:
            _copy_permissions(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    _sync_directory(path.parent)


@contextmanager
def create_scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private temporary directory in `parent`, by default the system's temporary one."""
    with _reserve_temporary_path(parent or Path(tempfile.gettempdir())) as directory:
        directory.mkdir(0o700)
        yield directory


@lru_cache  # Once per process is enough, and a directory of images is slow to list.
def remove_stale_temporaries(directory: Path) -> None:
    """Remove the temporary files of terminated processes. A running process holds its lock."""
    for lock_path in directory.glob(f"{TEMPORARY_PREFIX}*.lock"):
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(lock_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                _remove_temporary(lock_path)
            finally:
                os.close(descriptor)


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes whenever the file does, even if the system clock is set back."""
    try:
        info = path.stat()
    except OSError:
        return (str(path),)
    return str(path), info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


class FileWatcher:
    """Polls `path` for changes since `signature`, by default its current one."""

    def __init__(self, path: Path, signature: FileSignature | None = None) -> None:
        self.path = path
        self._latest = self._reported = signature or get_file_signature(path)

    def has_changed(self) -> bool:
        """Return True once per change, after two equal polls, so that a write has completed."""
        previous, self._latest = self._latest, get_file_signature(self.path)
        if self._latest != previous or self._latest == self._reported:
            return False
        self._reported = self._latest
        return True


@contextmanager
def _reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path. It is removed afterwards or, after a kill, by the next process."""
    remove_stale_temporaries(directory)
    lock_path = directory / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}.lock"
    try:
        with lock_path.open("xb") as lock_file:
            # Windows and some network drives have no flock, so stale files remain there.
            with suppress(ImportError, OSError):
                import fcntl

                fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield lock_path.with_suffix(".partial")
    finally:
        _remove_temporary(lock_path)


def _remove_temporary(lock_path: Path) -> None:
    temporary_path = lock_path.with_suffix(".partial")
    with suppress(OSError):  # The lock file is removed last, so a failed removal is retried.
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)
        lock_path.unlink()


def _copy_permissions(source: Path, destination: Path) -> None:
    # FAT has no permissions, and only root may change a file's owner.
    with suppress(OSError):
        shutil.copymode(source, destination)
        if hasattr(os, "chown"):
            info = source.stat()
            os.chown(destination, info.st_uid, info.st_gid)


def _sync_directory(directory: Path) -> None:
    # Windows cannot open a directory, and does not need this.
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
