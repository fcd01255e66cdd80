"""The queue of events that the MQTT broker has not acknowledged. It is kept in the log."""

import sqlite3

from edgeexit.storage.records import Event
from edgeexit.storage.schema import decode_row

# Acknowledgements normally wait for the next write, so that they cost no write of their own.
_MAX_UNSAVED_ACKNOWLEDGEMENTS = 200


class Outbox:
    """The `outbox` table, and the changes to it that the next write will save."""

    def __init__(self) -> None:
        self._added: dict[str, Event] = {}
        self._acknowledged: set[str] = set()

    @property
    def needs_saving(self) -> bool:
        return len(self._acknowledged) >= _MAX_UNSAVED_ACKNOWLEDGEMENTS

    def add(self, event: Event) -> None:
        self._acknowledged.discard(event.id)
        self._added.pop(event.id, None)
        self._added[event.id] = event

    def update(self, event: Event) -> None:
        """Replace an unsaved event with a new version of it."""
        if event.id in self._added:
            self._added[event.id] = event

    def discard(self, event_id: str) -> bool:
        """Remove an unsaved event, and return whether it was queued."""
        return self._added.pop(event_id, None) is not None

    def acknowledge(self, event_id: str) -> None:
        if not self.discard(event_id):
            self._acknowledged.add(event_id)

    def read(self, connection: sqlite3.Connection | None, max_count: int) -> list[Event]:
        """Return the oldest events. Without a `connection`, only the unsaved ones."""
        events: dict[str, Event] = {}
        if connection:
            rows = connection.execute(
                "SELECT events.* FROM outbox CROSS JOIN events ON events.id = event_id "
                "ORDER BY outbox.rowid LIMIT ?",
                [max_count + len(self._acknowledged)],
            )
            events = {
                row[0]: decode_row(Event, row) for row in rows if row[0] not in self._acknowledged
            }
        return list((events | self._added).values())[:max_count]

    def save(self, connection: sqlite3.Connection) -> None:
        """Write the changes. Call `mark_saved` once the transaction is committed."""
        connection.executemany("DELETE FROM outbox WHERE event_id = ?", zip(self._acknowledged))
        connection.executemany("REPLACE INTO outbox VALUES (?)", zip(self._added))

    def mark_saved(self) -> None:
        self._added.clear()
        self._acknowledged.clear()
