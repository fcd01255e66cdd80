"""The log's file format: tables, row encoding, metadata and connections."""

import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from edgeexit.errors import EdgeExitError
from edgeexit.storage.permissions import FILE_MODE
from edgeexit.storage.records import Event, EventCount, Interval

FILE_NAME = "log.sqlite"
# Added tables leave the version unchanged, so a log still opens after a downgrade.
_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS events (
    id TEXT NOT NULL UNIQUE, time REAL NOT NULL, region TEXT NOT NULL, outcome TEXT NOT NULL,
    label TEXT, confidence REAL, seconds REAL, position_s REAL, snapshot TEXT
);
CREATE TABLE IF NOT EXISTS intervals (
    time REAL NOT NULL, seconds REAL NOT NULL, mode TEXT NOT NULL, level TEXT NOT NULL,
    frames INTEGER NOT NULL, classified INTEGER NOT NULL, inference_ms REAL NOT NULL,
    slowest_ms REAL NOT NULL, exits TEXT NOT NULL, cpu_percent REAL NOT NULL,
    other_cpu_percent REAL, temperature_c REAL, battery_percent REAL,
    joules REAL NOT NULL, energy_source TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS event_counts (
    time REAL NOT NULL, name TEXT NOT NULL, count INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS outbox (event_id TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS metadata (key TEXT NOT NULL, value TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
CREATE INDEX IF NOT EXISTS intervals_by_time ON intervals (time);
PRAGMA user_version = {_VERSION};
COMMIT;
"""

RecordT = TypeVar("RecordT", bound=Struct)
TABLES: dict[type[Struct], str] = {
    Event: "events",
    Interval: "intervals",
    EventCount: "event_counts",
}
"""The table of each record type. A record's fields are its table's columns, in order."""

DropReason = Literal[
    "events_at_cap",
    "events_unwritten",
    "events_damaged",
    "intervals_damaged",
    "logs_damaged",
    "snapshots_at_cap",
    "snapshots_unwritten",
    "mqtt_events",
    "on_event",
]


class ClockPeriod(Struct):
    """The rows that were stamped by a clock that may yet be corrected."""

    period_id: str
    offset_s: float
    """The wall clock minus the monotonic clock."""
    first_rowids: dict[str, int]


class TimeShift(Struct):
    """A correction that is still to be added to `time` in an inclusive range of rows."""

    table: str
    first_rowid: int
    last_rowid: int
    shift_s: float


class SalvageResult(Struct):
    file_name: str
    """The damaged file, in the state directory."""
    event_count: int
    interval_count: int

    def describe(self, state_dir: Path) -> str | None:
        """Return a notice for the status, until the user removes the damaged file."""
        path = state_dir / self.file_name
        if not os.access(path, os.F_OK):
            return None
        return (
            f"The log was damaged; {self.event_count} events and {self.interval_count} intervals "
            f"were salvaged. Check the disk, then delete the damaged file, {path}."
        )


class Metadata(Struct):
    """The writer's state. It is saved in the same transaction as the rows that it describes."""

    dropped: dict[str, int] = {}
    """Counts by `DropReason`."""
    ongoing_events: dict[str, Event] = {}
    """By region, the event that was open at the last write, with its duration until then."""
    rolled_up_rowids: dict[str, int] = {}
    """By "TABLE/BUCKET_SECONDS", the last rowid that is rolled up to that bucket size."""
    clock_period: ClockPeriod | None = None
    time_shifts: list[TimeShift] = []
    salvage: SalvageResult | None = None

    def count_dropped(self, reason: DropReason, count: int) -> None:
        if count > 0:
            self.dropped[reason] = self.dropped.get(reason, 0) + count


def connect_writer(path: Path) -> sqlite3.Connection:
    """Open the log at `path`, creating the file and any table that it lacks."""
    if not path.exists():
        path.touch(FILE_MODE)  # SQLite gives its side files the same mode.
    connection = sqlite3.connect(path, timeout=0.5, check_same_thread=False)
    try:
        read_version(connection, path)
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # With a write-ahead log, a long report never blocks the service.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA wal_autocheckpoint = 100")
        connection.execute("PRAGMA journal_size_limit = 500000")
        connection.execute("PRAGMA cache_size = -256")
        connection.executescript(_SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection


def connect_reader(path: Path) -> sqlite3.Connection:
    uri = path.absolute().as_uri()
    connection = sqlite3.connect(f"{uri}?mode=ro", uri=True)
    try:
        connection.execute("PRAGMA user_version")
    except sqlite3.DatabaseError as error:
        connection.close()
        if is_damage(error):
            raise
        # A stopped service's log, in a directory where this user may not create the side files.
        return sqlite3.connect(f"{uri}?immutable=1", uri=True)
    return connection


def read_version(connection: sqlite3.Connection, path: Path) -> int:
    """Return the log's format version, or 0 if it is still empty."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > _VERSION:
        raise EdgeExitError(f"{path} is from a newer edgeexit. Upgrade, or move the file away.")
    return version


def is_damage(error: Exception) -> bool:
    """Return whether `error` means that the file's content is corrupt."""
    if (code := getattr(error, "sqlite_errorcode", None)) is not None:
        return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    # An OperationalError without a code is Python's, for a text column that is not UTF-8.
    return isinstance(error, msgspec.DecodeError | sqlite3.OperationalError | UnicodeDecodeError)


def decode_row(record_type: type[RecordT], row: Sequence[Any]) -> RecordT:
    """Raise `msgspec.DecodeError` if a column of `row` has the wrong type or range."""
    fields = dict(zip(record_type.__struct_fields__, row, strict=False))
    if "exits" in fields:
        fields["exits"] = msgspec.json.decode(str(fields["exits"]))
    return msgspec.convert(fields, record_type)


def insert_record(
    connection: sqlite3.Connection, record: Struct, rowid: int | None = None, on_conflict: str = ""
) -> None:
    columns = record.__struct_fields__
    values = [
        msgspec.json.encode(value).decode() if isinstance(value, list) else value
        for value in msgspec.structs.astuple(record)
    ]
    connection.execute(
        f"INSERT INTO {TABLES[type(record)]} (rowid, {', '.join(columns)}) "
        f"VALUES (?{', ?' * len(columns)}) {on_conflict}",
        [rowid, *values],
    )


def get_last_rowid(connection: sqlite3.Connection, table: str) -> int:
    return connection.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] or 0


def load_metadata(connection: sqlite3.Connection) -> Metadata:
    row = connection.execute("SELECT value FROM metadata WHERE key = 'state'").fetchone()
    return msgspec.json.decode(str(row[0]), type=Metadata) if row else Metadata()


def save_metadata(connection: sqlite3.Connection, metadata: Metadata) -> None:
    """Write `metadata` if it has changed."""
    connection.execute(
        "REPLACE INTO metadata (rowid, key, value) SELECT 1, 'state', :value "
        "WHERE NOT EXISTS (SELECT 1 FROM metadata WHERE value = :value)",
        {"value": msgspec.json.encode(metadata).decode()},
    )
