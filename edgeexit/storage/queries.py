"""Reading the log, whether or not the service is writing it."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from edgeexit.errors import EdgeExitError
from edgeexit.storage.records import (
    MAX_RECENT_INTERVALS,
    ChartPoint,
    Event,
    EventCount,
    Interval,
    select_recent_intervals,
)
from edgeexit.storage.schema import (
    FILE_NAME,
    TABLES,
    Metadata,
    RecordT,
    connect_reader,
    decode_row,
    is_damage,
    load_metadata,
    read_version,
)

_IN_PERIOD = "WHERE time BETWEEN ? AND ? ORDER BY time"


class DamagedLogError(EdgeExitError):
    pass


def read_events(
    state_dir: Path, since: float = -math.inf, until: float = math.inf
) -> Iterator[Event]:
    """Yield the events that began in a period, oldest first."""
    return _read_records(state_dir, Event, _IN_PERIOD, since, until)


def read_event_counts(
    state_dir: Path, since: float = -math.inf, until: float = math.inf
) -> Iterator[EventCount]:
    """Yield the roll-ups of a period's events that the cap has deleted, in any order."""
    return _read_records(state_dir, EventCount, "WHERE time BETWEEN ? AND ?", since, until)


def read_intervals(
    state_dir: Path, since: float = -math.inf, until: float = math.inf
) -> Iterator[Interval]:
    """Yield the intervals that ended in a period, oldest first."""
    return _read_records(state_dir, Interval, _IN_PERIOD, since, until)


def read_last_events(state_dir: Path, count: int, before: float = math.inf) -> list[Event]:
    """Return the newest events that began before the timestamp `before`, newest first."""
    clauses = "WHERE time < ? ORDER BY time DESC LIMIT ?"
    return list(_read_records(state_dir, Event, clauses, before, count))


def read_chart_points(
    state_dir: Path, since: float, until: float, step_s: float
) -> list[ChartPoint]:
    """Return a period's intervals aggregated into steps of `step_s`, oldest first."""
    query = """SELECT max(time), sum(seconds), sum(frames) / sum(seconds),
                      sum(joules) / sum(seconds), max(temperature_c), avg(battery_percent)
               FROM intervals WHERE time BETWEEN ? AND ? GROUP BY CAST(time / ? AS INTEGER)"""
    with _open_log(state_dir) as connection:
        if not _has_table(connection, "intervals"):
            return []
        return [ChartPoint(*row) for row in connection.execute(query, [since, until, step_s])]


def read_last_intervals(state_dir: Path) -> list[Interval]:
    """Return the intervals that were written last, oldest first, as `status` would sum them."""
    intervals = _read_records(
        state_dir, Interval, "ORDER BY rowid DESC LIMIT ?", MAX_RECENT_INTERVALS
    )
    return select_recent_intervals([*intervals][::-1])


def read_metadata(state_dir: Path) -> Metadata:
    with _open_log(state_dir) as connection:
        if _has_table(connection, "metadata"):
            return load_metadata(connection)
    return Metadata()


def _read_records(
    state_dir: Path, record_type: type[RecordT], clauses: str, *parameters: float
) -> Iterator[RecordT]:
    table = TABLES[record_type]
    with _open_log(state_dir) as connection:
        # A log that this release has not written to yet lacks the newer tables.
        if _has_table(connection, table):
            for row in connection.execute(f"SELECT * FROM {table} {clauses}", parameters):
                yield decode_row(record_type, row)


def _has_table(connection: sqlite3.Connection, table: str) -> bool:
    query = "SELECT 1 FROM sqlite_master WHERE name = ?"
    return connection.execute(query, [table]).fetchone() is not None


@contextmanager
def _open_log(state_dir: Path) -> Iterator[sqlite3.Connection]:
    path = (state_dir / FILE_NAME).absolute()
    try:
        path.stat()
        with closing(connect_reader(path)) as connection:
            read_version(connection, path)
            yield connection
    except (FileNotFoundError, NotADirectoryError):
        raise EdgeExitError(f"There is no log at {path} yet. Run `edgeexit serve` first.") from None
    except (sqlite3.Error, OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        if is_damage(error):
            raise DamagedLogError(
                f"{path} is damaged. `edgeexit serve` salvages its readable rows, "
                "and `edgeexit report` shows them."
            ) from None
        raise EdgeExitError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. "
            "Check its permissions: only the service's user and group may read it."
        ) from None
