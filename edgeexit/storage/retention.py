"""Keeping the log under its cap without changing any total.

Old intervals are rolled up into hourly rows of the same table, and old events into counts. Rows
are taken in rowid order, which is the order of writing, so a clock jump does not affect it.
"""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from edgeexit.storage.records import Event, EventCount, Interval, IntervalTotals
from edgeexit.storage.schema import TABLES, Metadata, decode_row, get_last_rowid, insert_record

_HOUR_S, _DAY_S = 3600, 86_400
# The larger buckets are used only once hourly rows exceed their fraction of the cap.
_COARSE_BUCKETS_S = (_DAY_S, 30 * _DAY_S, 360 * _DAY_S)
_RECENT_S = 2 * _DAY_S
_RECENT_FRACTION = 0.2
_BATCH_ROWS = 400
# Each deleted event rewrites a random page of the index on `id`, so this batch is smaller.
_EVENT_BATCH_ROWS = 50


class _Series(NamedTuple):
    """A table whose rows can be added up."""

    record_type: type[Interval | EventCount]
    get_key: Callable[[Any], Hashable]
    merge: Callable[[Sequence[Any]], Interval | EventCount]
    row_bytes: int
    """An estimate, with the indexes."""
    roll_up_fraction: float
    """The fraction of the cap that its roll-ups may take before they are made coarser."""


def _merge_intervals(intervals: Sequence[Interval]) -> Interval:
    return IntervalTotals(intervals).get_merged_interval(intervals[-1])


def _merge_counts(counts: Sequence[EventCount]) -> EventCount:
    return EventCount(counts[-1].time, counts[-1].name, sum(row.count for row in counts))


_INTERVALS = _Series(Interval, Interval.get_kind, _merge_intervals, 150, 0.25)
_COUNTS = _Series(EventCount, lambda count: count.name, _merge_counts, 35, 0.1)


def get_used_bytes(connection: sqlite3.Connection) -> int:
    used_pages = _read_pragma(connection, "page_count") - _read_pragma(connection, "freelist_count")
    return used_pages * _read_pragma(connection, "page_size")


def release_free_pages(connection: sqlite3.Connection, max_pages: int) -> bool:
    """Shrink the file by up to `max_pages`, and return whether free pages remain."""
    free_pages = _read_pragma(connection, "freelist_count")
    for _ in range(min(free_pages, max_pages)):
        connection.execute("PRAGMA incremental_vacuum(1)")  # Python steps it once a call.
    return free_pages > max_pages and _read_pragma(connection, "freelist_count") < free_pages


def roll_up_in_memory(intervals: Sequence[Interval]) -> list[Interval]:
    """Return `intervals` as hourly roll-ups."""
    groups = _group_rows(_INTERVALS, list(enumerate(intervals)), _HOUR_S)
    return [_merge_intervals(records) for _, records in groups]


class Compactor:
    """Frees space in batches, inside the caller's transaction."""

    def __init__(self, connection: sqlite3.Connection, metadata: Metadata, max_bytes: float):
        self._connection, self._metadata, self._max_bytes = connection, metadata, max_bytes

    def compact_batch(self) -> bool:
        """Roll up the least valuable rows. Return False if no row can be rolled up."""
        return (
            self._roll_up_old_intervals()
            or self._coarsen_roll_ups(_INTERVALS)
            or self._coarsen_roll_ups(_COUNTS)
            or self._roll_up_old_events()
        )

    def _roll_up_old_intervals(self) -> bool:
        last_rowid = get_last_rowid(self._connection, "intervals")
        if not last_rowid:
            return False
        query = "SELECT time FROM intervals WHERE rowid = ?"
        (last_time,) = self._connection.execute(query, [last_rowid]).fetchone()
        max_recent_rows = self._max_bytes * _RECENT_FRACTION / _INTERVALS.row_bytes

        def is_old(rowid: int, timestamp: float) -> bool:
            return last_rowid - rowid > max_recent_rows or abs(last_time - timestamp) > _RECENT_S

        return self._roll_up(_INTERVALS, _HOUR_S, is_old)

    def _coarsen_roll_ups(self, series: _Series) -> bool:
        last_rowid = self._get_cursor(series, _HOUR_S)
        query = f"SELECT count(*) FROM {TABLES[series.record_type]} WHERE rowid <= ?"
        (row_count,) = self._connection.execute(query, [last_rowid]).fetchone()
        return row_count * series.row_bytes > self._max_bytes * series.roll_up_fraction and any(
            self._roll_up(series, bucket_s, lambda rowid, _: rowid <= last_rowid)
            for bucket_s in _COARSE_BUCKETS_S
        )

    def _roll_up_old_events(self) -> bool:
        # An ongoing event would be written again when it ends, and so be counted twice.
        ongoing_ids = [event.id for event in self._metadata.ongoing_events.values()]
        rows = self._connection.execute(
            f"SELECT * FROM events WHERE id NOT IN ({', '.join('?' * len(ongoing_ids))}) "
            f"AND rowid < (SELECT max(rowid) FROM events) ORDER BY rowid LIMIT {_EVENT_BATCH_ROWS}",
            ongoing_ids,
        )
        events = [decode_row(Event, row) for row in rows]
        for event in events:
            insert_record(self._connection, EventCount(event.time, event.label or event.outcome, 1))
        event_ids = [(event.id,) for event in events]
        self._connection.executemany("DELETE FROM events WHERE id = ?", event_ids)
        unsent = self._connection.executemany("DELETE FROM outbox WHERE event_id = ?", event_ids)
        self._metadata.count_dropped("events_at_cap", len(events))
        self._metadata.count_dropped("mqtt_events", unsent.rowcount)
        self._roll_up(_COUNTS, _HOUR_S, lambda *_: True)
        return bool(events)

    def _get_cursor(self, series: _Series, bucket_s: int) -> int:
        return self._metadata.rolled_up_rowids.get(f"{TABLES[series.record_type]}/{bucket_s}", 0)

    def _roll_up(self, series: _Series, bucket_s: int, is_old: Callable[[int, Any], bool]) -> bool:
        """Merge the next batch of rows that satisfy `is_old`. Return whether that is progress."""
        table, cursor = TABLES[series.record_type], self._get_cursor(series, bucket_s)
        if cursor > get_last_rowid(self._connection, table):  # The user has deleted rows.
            cursor = 0
        batch = self._connection.execute(
            f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {_BATCH_ROWS}",
            [cursor],
        )
        rows = [
            (rowid, decode_row(series.record_type, row))
            for rowid, *row in takewhile(lambda row: is_old(row[0], row[1]), batch)
        ]
        batch.close()
        if not rows:
            return False
        groups = _group_rows(series, rows, bucket_s)
        if is_smaller := len(groups) < len(rows):
            self._connection.execute(
                f"DELETE FROM {table} WHERE rowid BETWEEN ? AND ?", [rows[0][0], rows[-1][0]]
            )
            for rowid, records in groups:
                insert_record(self._connection, series.merge(records), rowid)
        # The last bucket may be incomplete, so the next batch starts with it again.
        last_bucket, next_cursor = _get_bucket(rows[-1][1].time, bucket_s), cursor
        for rowid, record in reversed(rows):
            if _get_bucket(record.time, bucket_s) != last_bucket:
                next_cursor = rowid
                break
        if next_cursor == cursor and len(groups) > _BATCH_ROWS // 2:  # It would fill that batch.
            next_cursor = rows[-1][0]
        self._metadata.rolled_up_rowids[f"{table}/{bucket_s}"] = next_cursor
        return is_smaller or next_cursor > cursor


def _read_pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def _group_rows(
    series: _Series, rows: Sequence[tuple[int, Any]], bucket_s: int
) -> list[tuple[int, list[Any]]]:
    """Return the records of each bucket and key, with the last of their rowids, in that order."""
    groups: defaultdict[Hashable, list[Any]] = defaultdict(list)
    last_rowids: dict[Hashable, int] = {}
    for rowid, record in rows:
        key = _get_bucket(record.time, bucket_s), series.get_key(record)
        groups[key].append(record)
        last_rowids[key] = rowid
    return sorted((last_rowids[key], records) for key, records in groups.items())


def _get_bucket(timestamp: float, bucket_s: int) -> tuple[float, int]:
    """Buckets follow local time, so that a report on whole days splits none."""
    offset_s = time.localtime(timestamp).tm_gmtoff
    # The hour that repeats at the end of summer time is two buckets.
    return (timestamp + offset_s) // bucket_s, offset_s if bucket_s == _HOUR_S else 0
