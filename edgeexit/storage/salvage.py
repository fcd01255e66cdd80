"""Detecting damage to the log, and copying the rows that are still readable into a new one."""

import logging
import math
import sqlite3
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import chain, count
from pathlib import Path

import msgspec

from edgeexit.errors import EdgeExitError
from edgeexit.files import create_scratch_directory
from edgeexit.storage import queries, schema
from edgeexit.storage.records import Event, Interval
from edgeexit.storage.schema import FILE_NAME, TABLES, Metadata, SalvageResult
from edgeexit.storage.sqlite_pages import scan_rows

log = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 86_400.0
_RETRY_AFTER_S = 300.0
# Each table has its own number of columns, which identifies the table of a scanned row.
_RECORD_TYPES = {len(record_type.__struct_fields__): record_type for record_type in TABLES}


def copy_readable_rows(source: Path, target: Path, backup_name: str) -> SalvageResult:
    """Write a new log at `target`. `backup_name` is the file name that `source` will have."""
    metadata = Metadata()
    with closing(schema.connect_writer(target)) as connection:
        connection.execute("PRAGMA journal_mode = OFF")  # An unfinished copy is discarded.
        connection.execute("PRAGMA cache_size = -2000")
        with connection:
            for rowid, row in scan_rows(source):
                with suppress(msgspec.DecodeError, sqlite3.IntegrityError):
                    if record_type := _RECORD_TYPES.get(len(row)):
                        schema.insert_record(connection, schema.decode_row(record_type, row), rowid)
                    elif len(row) == 1:
                        connection.execute("INSERT INTO outbox VALUES (?)", row)
                    elif len(row) == 2 and row[0] == "state":
                        metadata = msgspec.json.decode(str(row[1]), type=Metadata)
            unsent = connection.execute(
                "DELETE FROM outbox WHERE event_id NOT IN (SELECT id FROM events)"
            )
            copied, indexed = _count_indexed_rows(connection), Counter[type]()
            with suppress(sqlite3.Error), closing(schema.connect_reader(source)) as damaged:
                indexed = _count_indexed_rows(damaged)
            metadata.count_dropped("logs_damaged", 1)
            metadata.count_dropped("events_damaged", indexed[Event] - copied[Event])
            metadata.count_dropped("intervals_damaged", indexed[Interval] - copied[Interval])
            metadata.count_dropped("mqtt_events", unsent.rowcount)
            metadata.salvage = SalvageResult(backup_name, copied[Event], copied[Interval])
            schema.save_metadata(connection, metadata)
    return metadata.salvage


@contextmanager
def open_salvaged_copy(state_dir: Path) -> Iterator[tuple[Path, SalvageResult]]:
    """Yield a temporary state directory with the readable rows. The log itself is only read."""
    with create_scratch_directory() as directory:
        yield directory, copy_readable_rows(state_dir / FILE_NAME, directory / FILE_NAME, FILE_NAME)


class Recovery:
    """Checks and salvages the log at `path` in a background thread, as both read all of it."""

    def __init__(self, path: Path) -> None:
        self.error: str | None = None
        """Why the last salvage failed."""
        self._path = path
        self._executor = ThreadPoolExecutor(1, "log-recovery")
        self._closing = threading.Event()
        self._check: Future[bool] | None = None
        self._salvage: Future[None] | None = None
        self._is_check_requested = False
        self._check_at = self._requested_check_at = self._retry_at = -math.inf

    def request_check(self) -> None:
        """Request a validation of every row, because a reader detected damage. Thread-safe."""
        self._is_check_requested = True

    def poll_check(self) -> bool:
        """Start a check if one is due, and return whether the last one has found damage."""
        now = time.monotonic()
        if self._check:
            if not self._check.done():
                return False
            is_damaged, self._check = self._check.result(), None
            self.error = self.error if is_damaged else None
            return is_damaged
        is_requested = self._is_check_requested and now >= self._requested_check_at
        if is_requested:  # Any local user can request one, so the rate is limited.
            self._is_check_requested, self._requested_check_at = False, now + _RETRY_AFTER_S
        if is_requested or now >= self._check_at:
            self._check_at = now + _CHECK_INTERVAL_S
            self._check = self._executor.submit(self._is_damaged, is_requested)
        return False

    def start_salvage(self) -> bool:
        """Return whether a salvage has started; after a failed one, it does not for a while.

        The writer must stay disconnected for as long as `poll_salvage` returns True.
        """
        if time.monotonic() >= self._retry_at:
            self._check, self._salvage = None, self._executor.submit(_replace_log, self._path)
        return self._salvage is not None

    def poll_salvage(self, wait: bool = False) -> bool:
        """Return whether a salvage is in progress."""
        if self._salvage and (wait or self._salvage.done()):
            salvage, self._salvage, self.error = self._salvage, None, None
            try:
                salvage.result()
            except (sqlite3.Error, OSError) as error:
                self._retry_at = self._check_at = time.monotonic() + _RETRY_AFTER_S
                self.error = (
                    f"{self._path} is damaged, and cannot be salvaged: {error}. "
                    "Free as much space as the file takes, and check the permissions."
                )
        return self._salvage is not None

    def close(self) -> None:
        self._closing.set()
        self._executor.shutdown()

    def _is_damaged(self, validate_rows: bool) -> bool:
        try:
            with closing(schema.connect_reader(self._path)) as connection:
                schema.read_version(connection, self._path)
                connection.execute("PRAGMA cache_size = -256")
                connection.set_progress_handler(self._closing.is_set, 100_000)
                if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    return True
            if validate_rows:
                readers = queries.read_events, queries.read_intervals, queries.read_event_counts
                deque(chain.from_iterable(read(self._path.parent) for read in readers), maxlen=0)
        except (sqlite3.Error, UnicodeDecodeError, EdgeExitError) as error:
            return isinstance(error, queries.DamagedLogError) or schema.is_damage(error)
        return False


def _replace_log(path: Path) -> None:
    """Replace the log with its readable rows. Until the final renames, it is unchanged."""
    names = (path.with_name(f"damaged-{number}.sqlite") for number in count(1))
    backup_path = next(name for name in names if not name.exists())
    log.warning("%s is damaged. Salvaging the readable rows.", path)
    with create_scratch_directory(path.parent) as directory:
        copy_readable_rows(path, directory / FILE_NAME, backup_path.name)
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{backup_path}{suffix}")
        (directory / FILE_NAME).rename(path)


def _count_indexed_rows(connection: sqlite3.Connection) -> Counter[type]:
    """Count by the time indexes, which list the rows of a damaged page too. 0 if unreadable."""
    row_counts = Counter[type]()
    for record_type in (Event, Interval):
        table = TABLES[record_type]
        query = f"SELECT count(time) FROM {table} INDEXED BY {table}_by_time"
        with suppress(sqlite3.Error, UnicodeDecodeError):
            row_counts[record_type] = connection.execute(query).fetchone()[0]
    return row_counts
