"""The writer of the SQLite log of events and intervals."""

import sqlite3
import time
from collections import Counter
from pathlib import Path

import msgspec

from edgeexit.errors import EdgeExitError
from edgeexit.storage import retention, schema, timestamps
from edgeexit.storage.outbox import Outbox
from edgeexit.storage.permissions import prepare_state_directory
from edgeexit.storage.records import Event, Interval
from edgeexit.storage.salvage import Recovery
from edgeexit.storage.schema import DropReason, Metadata
from edgeexit.storage.timestamps import ClockState, shift_record

MAX_PENDING_RECORDS = 10_000
"""How many events, and how many intervals, are buffered while the log cannot be written."""
# The rest of the cap is for the write-ahead log.
_MAIN_FILE_FRACTION = 0.99
_MAINTENANCE_BUDGET_S = 0.015
_MAX_RELEASED_PAGES = 200
# An update keeps the rowid, which orders the rows, and `time`, which a queued shift may correct.
_UPDATE_EVENT = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in Event.__struct_fields__ if name not in ("id", "time")
)
_ERRORS = (sqlite3.Error, OSError, EdgeExitError, msgspec.DecodeError, UnicodeDecodeError)


class EventDatabase:
    """It never raises: records that cannot be written stay in memory, and `error` has the cause.

    Work that grows with the size of the log is done in short batches, by `poll`.
    """

    def __init__(self, state_dir: Path, max_mb: float) -> None:
        self.path = state_dir / schema.FILE_NAME
        self.max_mb = max_mb
        self.is_outbox_enabled = False
        """Whether announced events are queued for MQTT."""
        self.ongoing_events: dict[str, Event] = {}
        """By region, the open or interrupted event with its duration so far. The caller updates
        it, each write saves it, and the first write adds those of the previous run."""
        self.dropped: dict[str, int] = {}
        """Counts by `DropReason` over the life of the log. Any thread may read it."""
        self.needs_maintenance = False
        self._connection: sqlite3.Connection | None = None
        self._write_error: str | None = None
        self._events: dict[str, Event] = {}
        self._intervals: list[Interval] = []
        self._unsaved_drops = Counter[DropReason]()
        self._metadata: Metadata | None = None
        self._clock: ClockState | None = None
        self._outbox, self._recovery = Outbox(), Recovery(self.path)
        self._is_salvaging = False

    @property
    def error(self) -> str | None:
        if self._is_salvaging:
            return f"{self.path} is damaged, and is being salvaged. Records wait in memory."
        if error := self._recovery.error or self._write_error:
            return error
        salvage = self._metadata.salvage if self._metadata else None
        return salvage.describe(self.path.parent) if salvage else None

    def add_event(self, event: Event, is_announced: bool = False) -> None:
        """Write an event now, or a new version of one."""
        self._events[event.id] = event
        if is_announced and self.is_outbox_enabled:
            self._outbox.add(event)
        else:
            self._outbox.update(event)
        if len(self._events) > MAX_PENDING_RECORDS:
            oldest = self._events.pop(next(iter(self._events)))
            self.count_dropped("events_unwritten")
            self.count_dropped("mqtt_events", self._outbox.discard(oldest.id))
        # A failing disk is retried with each interval, and not with each event.
        if self._write_error is None:
            self.flush()

    def add_interval(self, interval: Interval) -> None:
        """Queue an interval for the next `flush`."""
        self._intervals.append(interval)
        if len(self._intervals) % MAX_PENDING_RECORDS == 0 and self._write_error:
            self._intervals = retention.roll_up_in_memory(self._intervals)
        if self._write_error and self._events:
            self.flush()

    def count_dropped(self, reason: DropReason, count: int = 1) -> None:
        if count:
            self._unsaved_drops[reason] += count
            self.dropped = self.dropped | {reason: self.dropped.get(reason, 0) + count}

    def set_clock(self, clock: ClockState) -> None:
        """Correct the records of the clock's period by the change of its offset, if any."""
        previous, self._clock = self._clock, clock
        if previous and previous.period_id == clock.period_id and not previous.is_trusted:
            shift_s = clock.offset_s - previous.offset_s
            self._intervals = [shift_record(interval, shift_s) for interval in self._intervals]
            for events in (self._events, self.ongoing_events):
                events.update({key: shift_record(event, shift_s) for key, event in events.items()})
            for event in self._events.values():
                self._outbox.update(event)
        self.needs_maintenance = True

    def read_outbox(self, max_count: int) -> list[Event]:
        """Return the oldest announced events that `acknowledge_event` was not called for."""
        if self._metadata and any(shift.table == "events" for shift in self._metadata.time_shifts):
            return []  # Their times are about to be corrected.
        try:
            return self._outbox.read(self._connection, max_count)
        except _ERRORS as error:
            self._handle_error(error)
            return []

    def acknowledge_event(self, event_id: str) -> None:
        self._outbox.acknowledge(event_id)
        self.needs_maintenance |= self._outbox.needs_saving

    def request_check(self) -> None:
        """Request an integrity check, because a reader detected damage. Thread-safe."""
        self._recovery.request_check()

    def poll(self) -> None:
        """Do a batch of any outstanding maintenance. Call it a few times a second."""
        if self._is_salvaging:
            self.flush()
        elif self._write_error is None:
            if self._recovery.poll_check():
                self._start_salvage()
            elif self.needs_maintenance:
                self.flush(_MAINTENANCE_BUDGET_S)

    def flush(self, maintenance_budget_s: float = 0.0) -> None:
        """Write the pending records, in one transaction."""
        self._is_salvaging = self._recovery.poll_salvage()
        if self._is_salvaging:
            return
        try:
            self._write_transaction(maintenance_budget_s)
        except _ERRORS as error:
            self._handle_error(error)

    def close(self) -> None:
        """Write the pending records, after waiting for any salvage."""
        self.flush()
        if self._is_salvaging:
            self._recovery.poll_salvage(wait=True)
            self.flush()
        self._recovery.close()
        self._disconnect()

    def _write_transaction(self, budget_s: float) -> None:
        if not self.path.exists():
            self._disconnect()
        if self._connection is None:
            prepare_state_directory(self.path.parent)
            self._connection = schema.connect_writer(self.path)
        with self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            metadata = schema.load_metadata(connection)
            previous_bytes = retention.get_used_bytes(connection)
            if self._clock:
                timestamps.record_clock_state(connection, metadata, self._clock)
            self._insert_pending(connection, metadata)
            needs_maintenance = self._run_maintenance(
                connection, metadata, previous_bytes, budget_s
            )
            schema.save_metadata(connection, metadata)
        self._events.clear()
        self._intervals.clear()
        self._unsaved_drops.clear()
        self._outbox.mark_saved()
        self.ongoing_events.update(metadata.ongoing_events)
        self._metadata, self.dropped = metadata, metadata.dropped
        self._write_error, self.needs_maintenance = None, needs_maintenance

    def _insert_pending(self, connection: sqlite3.Connection, metadata: Metadata) -> None:
        if self._metadata is None:
            # If the previous run was killed, its open events end at their last checkpoint.
            connection.executemany(
                "UPDATE events SET seconds = ? WHERE id = ? AND seconds IS NULL",
                [(event.seconds, event.id) for event in metadata.ongoing_events.values()],
            )
            metadata.ongoing_events |= self.ongoing_events
        else:
            metadata.ongoing_events = dict(self.ongoing_events)
        for event in self._events.values():
            schema.insert_record(connection, event, on_conflict=_UPDATE_EVENT)
        for interval in self._intervals:
            schema.insert_record(connection, interval)
        self._outbox.save(connection)
        for reason, count in self._unsaved_drops.items():
            metadata.count_dropped(reason, count)

    def _run_maintenance(
        self, connection: sqlite3.Connection, metadata: Metadata, min_bytes: int, budget_s: float
    ) -> bool:
        """Apply time shifts and the cap for `budget_s`, and return whether work remains.

        Beyond the budget, a log that is over its cap is still compacted down to `min_bytes`, its
        size before this write, so that it never grows.
        """
        if metadata.time_shifts:
            timestamps.apply_shift_batch(connection, metadata)
            if metadata.time_shifts:
                return True  # A roll-up would mix corrected and uncorrected rows.
        max_bytes = self.max_mb * 1e6 * _MAIN_FILE_FRACTION
        compactor = retention.Compactor(connection, metadata, max_bytes)
        is_deferred, has_budget, deadline = False, budget_s > 0, time.monotonic() + budget_s
        while (used_bytes := retention.get_used_bytes(connection)) > max_bytes:
            is_deferred = used_bytes <= min_bytes and not has_budget
            if is_deferred or not compactor.compact_batch():
                break
            has_budget = deadline > time.monotonic()
        return retention.release_free_pages(connection, _MAX_RELEASED_PAGES) or is_deferred

    def _handle_error(self, error: Exception) -> None:
        self._disconnect()
        self._write_error = (
            f"Cannot write {self.path}: {str(error).rstrip('.')}. "
            "Records wait in memory; check the free space and the permissions."
        )
        if schema.is_damage(error):
            self._start_salvage()

    def _start_salvage(self) -> None:
        self._disconnect()
        self._is_salvaging = self._recovery.start_salvage()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
