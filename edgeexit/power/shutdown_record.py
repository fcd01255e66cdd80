"""The cause of the last shutdown, kept in the state directory because the journal is volatile."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from edgeexit.files import atomic_write

_FILE_NAME = "shutdown.json"


class _ShutdownRecord(Struct):
    version: Literal[1]
    time: Annotated[float, Meta(ge=0, le=1e11)]
    """Seconds since 1970."""
    reason: str


def save_shutdown(state_directory: Path, reason: str) -> None:
    """Record `reason`. A full or read-only disk must not prevent the shutdown."""
    with suppress(OSError), atomic_write(state_directory / _FILE_NAME) as file:
        file.write(msgspec.json.encode(_ShutdownRecord(1, time.time(), reason)))


def describe_last_shutdown(state_directory: Path) -> str | None:
    """Return a sentence about the last shutdown, or None without a readable record."""
    try:
        content = (state_directory / _FILE_NAME).read_bytes()
        record = msgspec.json.decode(content, type=_ShutdownRecord)
    except (OSError, msgspec.DecodeError, UnicodeError):
        return None
    date = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.time))
    return f"`shutdown_command` last ran on {date}: {record.reason}."
