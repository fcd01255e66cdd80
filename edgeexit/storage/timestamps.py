"""Correcting the timestamps that were logged before the system clock was set."""

import sqlite3
from typing import NamedTuple, TypeVar

from msgspec import structs

from edgeexit.storage.records import Event, Interval
from edgeexit.storage.schema import TABLES, ClockPeriod, Metadata, TimeShift, get_last_rowid

MIN_STEP_S = 5.0
"""A smaller change of the clock is not corrected."""
_BATCH_ROWS = 500
_RecordT = TypeVar("_RecordT", Event, Interval)


class ClockState(NamedTuple):
    period_id: str
    """Records are corrected for a change of `offset_s` only within one period."""
    offset_s: float
    """The wall clock minus the monotonic clock."""
    is_trusted: bool
    """Whether the wall clock is known to be correct, which ends the period."""


def shift_record(record: _RecordT, shift_s: float) -> _RecordT:
    return structs.replace(record, time=record.time + shift_s)


def record_clock_state(
    connection: sqlite3.Connection, metadata: Metadata, clock: ClockState
) -> None:
    """If the clock has stepped, queue a shift of the rows of its period in `metadata`."""
    period = metadata.clock_period
    if period is None or period.period_id != clock.period_id:
        first_rowids = {table: get_last_rowid(connection, table) + 1 for table in TABLES.values()}
        period = ClockPeriod(clock.period_id, clock.offset_s, first_rowids)
    elif abs(shift_s := clock.offset_s - period.offset_s) >= MIN_STEP_S:
        period.offset_s = clock.offset_s
        for table in TABLES.values():
            last_rowid = get_last_rowid(connection, table)
            shift = TimeShift(table, period.first_rowids.get(table, 1), last_rowid, shift_s)
            metadata.time_shifts.append(shift)
        for region, event in metadata.ongoing_events.items():
            query = "SELECT 1 FROM events WHERE id = ? AND rowid >= ?"
            if connection.execute(query, [event.id, period.first_rowids["events"]]).fetchone():
                metadata.ongoing_events[region] = shift_record(event, shift_s)
    metadata.clock_period = None if clock.is_trusted else period


def apply_shift_batch(connection: sqlite3.Connection, metadata: Metadata) -> None:
    """Correct the next batch of rows of each queued shift."""
    for shift in metadata.time_shifts:
        last_rowid = min(shift.last_rowid, shift.first_rowid + _BATCH_ROWS - 1)
        connection.execute(
            f"UPDATE {shift.table} SET time = time + ? WHERE rowid BETWEEN ? AND ?",
            [shift.shift_s, shift.first_rowid, last_rowid],
        )
        shift.first_rowid = last_rowid + 1
    metadata.time_shifts = [
        shift for shift in metadata.time_shifts if shift.first_rowid <= shift.last_rowid
    ]
