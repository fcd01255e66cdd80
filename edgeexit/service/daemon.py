"""The service as a process: its signals, its journal, systemd's notifications and its plug-ins."""

import logging
import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import cv2

from edgeexit import memory
from edgeexit.config.settings import Config
from edgeexit.names import escape_controls
from edgeexit.service.actions.dispatch import ActionDispatcher
from edgeexit.service.loop import Service
from edgeexit.service.mqtt.publisher import MqttPublisher
from edgeexit.service.observer import FrameResult, Observer
from edgeexit.service.status import Status
from edgeexit.service.teaching.collector import ImageCollector
from edgeexit.service.web.frame_cache import FrameCache
from edgeexit.service.web.listener import WebListener
from edgeexit.storage.records import Event, format_metrics

log = logging.getLogger(__name__)


class SystemdNotifier(Observer):
    """Implements the sd_notify protocol. Outside a `Type=notify` unit it does nothing."""

    def __init__(self) -> None:
        # Removed from the environment, so that no child process can notify as the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._watchdog_interval_s = int(os.environ.pop("WATCHDOG_USEC", 0)) / 2e6
        self._next_watchdog_time = 0.0

    def on_config(self, config: Config) -> None:
        self._send_message("READY=1")

    def on_reload(self, finished: bool) -> None:
        reloading = f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}"
        self._send_message("READY=1" if finished else reloading)

    def on_tick(self) -> None:
        now = time.monotonic()
        if self._watchdog_interval_s and now >= self._next_watchdog_time:
            self._next_watchdog_time = now + self._watchdog_interval_s
            self._send_message("WATCHDOG=1")

    def on_status(self, status: Status) -> None:
        summary = next(iter(status.problems.values()), None) or format_metrics(status)
        self._send_message(f"STATUS={status.active_mode}: {' '.join(summary.split())}")

    def on_stop(self, restarting: bool) -> None:
        if restarting:
            self.on_reload(finished=False)
        else:
            self._send_message("STOPPING=1")

    def _send_message(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
                client.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)


class JournalLogger(Observer):
    """Logs the first prediction, and every event."""

    _has_logged_prediction = False

    def on_frame(self, result: FrameResult) -> None:
        if result.fresh and not self._has_logged_prediction:
            self._has_logged_prediction, prediction = True, result.fresh[0].prediction
            log.info("The first prediction is %s.", prediction.label or prediction.outcome)

    def on_event(self, event: Event) -> None:
        log.info("Event in %s", event)


class _EscapingFormatter(logging.Formatter):
    """Keeps control characters in file names out of the terminal and the journal."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return escape_controls(super().formatMessage(record))


def serve(path: Path, observers: Sequence[Observer] = ()) -> None:
    """Run the service of the config at `path` until SIGTERM, SIGINT or the end of a file source."""
    # The journal adds its own timestamps.
    prefix = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter(f"{prefix}%(message)s", datefmt="%H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # On images this small, waking OpenCV's thread pool costs more than it saves.
    cv2.setNumThreads(0)
    memory.use_single_arena()
    # Until there is a service to reload, a SIGHUP must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    persistent_observers = [SystemdNotifier(), *observers]
    while _run_service(path.absolute(), persistent_observers):
        log.info("Starting again in the new state directory.")


def add_plugins(service: Service) -> Service:
    """Add the web page, teaching, MQTT and the actions. Each follows its table of the config."""
    frame_cache = FrameCache(service)
    service.add_observers(
        frame_cache,
        WebListener(frame_cache),
        ImageCollector(service.active_config.config, service.dependencies),
        MqttPublisher(service),
        ActionDispatcher(service),
    )
    return service


def _run_service(path: Path, observers: Sequence[Observer]) -> bool:
    """Run one service until it stops, and return whether to start another."""
    service = add_plugins(Service(path, [JournalLogger(), *observers]))
    signal.signal(signal.SIGHUP, lambda *_: service.request_reload())
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: service.stop())
    with service:
        service.run()
    return service.needs_restart
