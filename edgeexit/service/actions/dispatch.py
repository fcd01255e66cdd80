"""Dispatching events to the actions whose filters match. Each has a thread and a queue."""

import logging
import queue
import threading
import time
from contextlib import suppress

from edgeexit.config.settings import ActionSettings, Config
from edgeexit.errors import EdgeExitError
from edgeexit.runtime.model import Model
from edgeexit.service.actions.base import ActionHandler, EventPayload
from edgeexit.service.filters import ACTION_OUTCOMES, get_state_key, resolve_state_keys
from edgeexit.service.loop import Service
from edgeexit.service.observer import Observer
from edgeexit.service.regions import resolve_region
from edgeexit.storage.records import Event
from edgeexit.storage.snapshots import SnapshotStore

log = logging.getLogger(__name__)

MAX_QUEUE_LENGTH = 256
"""Enough for eight lighting changes in all 32 regions while a receiver restarts."""
STOP_TIMEOUT_S = 5.0


class _Worker:
    def __init__(self, action: ActionSettings, handler: ActionHandler) -> None:
        self.action, self._handler = action, handler
        self.error: str | None = None
        self._queue: queue.SimpleQueue[EventPayload | None] = queue.SimpleQueue()
        self._cooldown_ends: dict[tuple[str, str], float] = {}
        self._is_aborted = False
        # No lock: only the worker writes `_failure_count`, and only the loop writes the others.
        self._overflow_count = self._failure_count = self._reported_count = 0
        self._thread = threading.Thread(target=self._process_queue, name="action", daemon=True)
        self._thread.start()

    def check_cooldown(self, event: Event, now: float) -> bool:
        """Return whether `event` is within its cooldown. If not, start the cooldown."""
        key = event.region, get_state_key(event)
        if now < self._cooldown_ends.get(key, now):
            return True
        if self.action.cooldown:
            self._cooldown_ends[key] = now + self.action.cooldown
        return False

    def enqueue_event(self, payload: EventPayload) -> None:
        if self._queue.qsize() >= MAX_QUEUE_LENGTH:
            self.error = (
                f"{self.action.name} cannot keep up, so old events are dropped. "
                "Give it `labels` or a `cooldown`."
            )
            with suppress(queue.Empty):
                self._queue.get_nowait()
                self._overflow_count += 1
        self._queue.put(payload)

    def take_dropped_count(self) -> int:
        """Return how many events were dropped or failed since the last call."""
        count = self._overflow_count + self._failure_count - self._reported_count
        self._reported_count += count
        return count

    def request_stop(self) -> None:
        """Stop the thread once it has handled the queued events."""
        self._queue.put(None)

    def join(self, deadline: float) -> bool:
        """Return whether the thread has stopped by `deadline`, a `time.monotonic` value."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        return not self._thread.is_alive()

    def abort(self) -> None:
        self._is_aborted = True
        # The queue's None sentinel accounts for the event in progress.
        self._overflow_count += self._queue.qsize()
        self._handler.abort()

    def _process_queue(self) -> None:
        while (payload := self._queue.get()) and not self._is_aborted:
            try:
                self._handler.handle_event(payload)
            except EdgeExitError as error:
                self.error = str(error)
                self._failure_count += not self._is_aborted
            except Exception as error:
                # The next event may succeed. Report only the type: the text may contain a token.
                self.error = f"{self.action.name} failed with {type(error).__name__}. Check it."
                self._failure_count += not self._is_aborted
            else:
                self.error = self.error if self._queue.qsize() else None


class ActionDispatcher(Observer):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._workers: list[_Worker] = []
        self._stopping_workers: list[_Worker] = []
        self._filters: list[tuple[set[str], set[str]]] = []
        self._filter_error: str | None = None

    def on_config(self, config: Config) -> None:
        unused_workers = list(self._workers)
        self._workers = []
        for action in config.on_event:
            existing = next((worker for worker in unused_workers if worker.action == action), None)
            if existing:
                unused_workers.remove(existing)
            self._workers.append(existing or _Worker(action, self._create_handler(action)))
        for worker in unused_workers:
            worker.request_stop()
        self._stopping_workers = [
            worker for worker in self._stopping_workers if not worker.join(0)
        ] + unused_workers
        self._resolve_filters()

    def on_model(self, model: Model) -> None:
        self._resolve_filters()

    def on_tick(self) -> None:
        self._count_dropped()
        errors = [self._filter_error, *(worker.error for worker in self._workers)]
        self.component_errors = {"on_event": " ".join(filter(None, errors))}

    def on_event(self, event: Event) -> None:
        now, jpeg = self._service.dependencies.clock(), None
        for worker, (keys, regions) in zip(self._workers, self._filters, strict=True):
            is_match = (not worker.action.labels or get_state_key(event) in keys) and (
                not worker.action.regions or event.region in regions
            )
            if is_match and not worker.check_cooldown(event, now):
                if worker.action.command:
                    state_dir = self._service.active_config.config.state_dir
                    jpeg = jpeg or SnapshotStore.read(state_dir, event.snapshot)
                worker.enqueue_event(EventPayload(event, jpeg if worker.action.command else None))

    def on_stop(self, restarting: bool) -> None:
        for worker in self._workers:
            worker.request_stop()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for worker in self._workers + self._stopping_workers:
            if not worker.join(deadline):
                log.warning("Stopping without waiting for %s.", worker.action.name)
                worker.abort()
        self._count_dropped()

    def _count_dropped(self) -> None:
        for worker in self._workers + self._stopping_workers:
            self._service.database.count_dropped("on_event", worker.take_dropped_count())

    def _resolve_filters(self) -> None:
        """Report an unknown name without rejecting the config: the next model may define it."""
        active_config = self._service.active_config
        self._filters, self._filter_error = [], None
        for worker in self._workers:
            keys, regions = set[str](), set[str]()
            self._filters.append((keys, regions))
            for key, names in ("labels", worker.action.labels), ("regions", worker.action.regions):
                for name in names:
                    try:
                        if key == "labels":
                            keys |= resolve_state_keys(name, active_config, ACTION_OUTCOMES)
                        else:
                            regions.add(resolve_region(name, active_config.config))
                    except EdgeExitError as error:
                        self._filter_error = f"`on_event.{key}`: {error}"

    def _create_handler(self, action: ActionSettings) -> ActionHandler:
        # Lazy imports save memory in a service without that kind of action.
        if action.command:
            from edgeexit.service.actions.command import CommandHandler

            return CommandHandler(action, self._service.path.parent)
        from edgeexit.service.actions.webhook import WebhookHandler

        return WebhookHandler(action)
