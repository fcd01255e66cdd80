"""The interface of an action's handler, and its payload."""

from typing import NamedTuple, Protocol

from edgeexit.storage.records import Event


class EventPayload(NamedTuple):
    event: Event
    jpeg: bytes | None
    """The snapshot at the time of the event. Its file may be overwritten before the action runs."""


class ActionHandler(Protocol):
    def handle_event(self, payload: EventPayload) -> None:
        """Deliver `payload`, or raise `EdgeExitError`."""

    def abort(self) -> None:
        """Interrupt `handle_event` as soon as possible. Called from another thread."""
