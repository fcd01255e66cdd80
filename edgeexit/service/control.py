"""The control socket, by which commands query a running service without a write to disk."""

import errno
import hashlib
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from edgeexit.config.loader import find_state_dir, load_config
from edgeexit.errors import EdgeExitError
from edgeexit.service.status import Status
from edgeexit.storage.permissions import prepare_state_directory
from edgeexit.storage.queries import DamagedLogError, read_last_intervals, read_metadata
from edgeexit.storage.records import IntervalTotals
from edgeexit.storage.schema import Metadata

_MODE_TIMEOUT_S = 2.0
_TIMEOUT_S = 10
_STATUS, _FLUSH, _CHECK_LOG = b"s", b"f", b"c"


class ControlServer:
    """A Unix socket named after `state_dir`, and a lock that limits it to one service."""

    def __init__(self, state_dir: Path) -> None:
        address = _get_address(state_dir)
        if sys.platform != "linux" and _send_request(state_dir, _STATUS) is None:
            Path(address).unlink(missing_ok=True)
        with ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            try:
                self._socket.bind(address)
                _lock_directory(state_dir, stack)
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EWOULDBLOCK):
                    raise
                raise EdgeExitError(
                    f"Another `edgeexit serve` is using {state_dir}. "
                    "Stop it, or give this one its own `state_dir`."
                ) from None
            self._socket.listen()
            self._resources = stack.pop_all()
        self._thread: threading.Thread | None = None

    def start(
        self,
        get_status: Callable[[], Status],
        flush_log: Callable[[], None],
        check_log: Callable[[], None],
    ) -> None:
        """Serve requests on a thread. Each runs its handler, if any, and gets the status."""
        handlers = {_FLUSH: flush_log, _CHECK_LOG: check_log}
        self._thread = threading.Thread(
            target=self._serve_requests, args=(get_status, handlers), daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        # Without it the thread would stay blocked in `accept`, and the address bound.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._resources.close()
        if self._thread:
            self._thread.join(1)

    def _serve_requests(
        self, get_status: Callable[[], Status], handlers: dict[bytes, Callable[[], None]]
    ) -> None:
        while True:
            try:
                client, _ = self._socket.accept()
            except OSError:
                return
            with client, suppress(OSError):
                client.settimeout(1)
                if handler := handlers.get(client.recv(1)):
                    handler()
                client.sendall(msgspec.json.encode(get_status()))


def _lock_directory(state_dir: Path, stack: ExitStack) -> None:
    """Hold a lock until `stack` closes, or raise `BlockingIOError`.

    The socket's address excludes only services in the same network namespace.
    """
    import fcntl  # Windows lacks it, and imports this module for `status`.

    try:
        prepare_state_directory(state_dir)
        descriptor = os.open(state_dir, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:  # The log reports a disk that cannot be written.
        pass


def get_live_status(state_dir: Path) -> Status | None:
    """Return the status of the service that uses `state_dir`, if one is running."""
    response = _send_request(state_dir, _STATUS)
    return msgspec.json.decode(response, type=Status) if response else None


def read_status(path: Path) -> Status:
    """Return the live status or, with no service running, the last metrics in its log."""
    if status := get_live_status(find_state_dir(path)):
        return status
    config = load_config(path)
    intervals, metadata, log_error = [], Metadata(), None
    try:
        intervals, metadata = read_last_intervals(config.state_dir), read_metadata(config.state_dir)
    except DamagedLogError as error:
        log_error = str(error)
    if metadata.salvage:
        log_error = metadata.salvage.describe(config.state_dir)
    return Status(
        **msgspec.structs.asdict(IntervalTotals(intervals).get_metrics()),
        running=False,
        time=intervals[-1].time if intervals else time.time(),
        mode=config.mode,
        active_mode=intervals[-1].level if intervals else config.mode,
        model=config.model,
        problems={"log": log_error} if log_error else {},
        dropped=metadata.dropped,
    )


def confirm_mode(path: Path, mode: str) -> None:
    """Wait for a running service to apply `mode`. Raise if it rejects the config at `path`."""
    state_dir, deadline = find_state_dir(path), time.monotonic() + _MODE_TIMEOUT_S
    while status := get_live_status(state_dir):
        if status.mode == mode:
            return
        if time.monotonic() > deadline:
            if error := status.problems.get("config"):
                raise EdgeExitError(f"The mode is saved, but the service refuses it. {error}")
            return
        time.sleep(0.1)


def flush_and_get_state_dir(path: Path) -> Path:
    """Return the `state_dir` of the config at `path`, after a running service flushes its log."""
    state_dir = find_state_dir(path)
    with suppress(EdgeExitError):
        _send_request(state_dir, _FLUSH)
    return state_dir


def request_log_check(state_dir: Path) -> None:
    """Request that a running service check its log, and salvage it if it is damaged."""
    with suppress(EdgeExitError):
        _send_request(state_dir, _CHECK_LOG)


def _get_address(state_dir: Path) -> str:
    name = "edgeexit-" + hashlib.sha256(bytes(state_dir.resolve())).hexdigest()[:24]
    # Linux's abstract addresses need no writable disk, and are released on a kill.
    return f"\0{name}" if sys.platform == "linux" else str(Path(tempfile.gettempdir(), name))


def _send_request(state_dir: Path, request: bytes) -> bytes | None:
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(_TIMEOUT_S)
        try:
            client.connect(_get_address(state_dir))
            client.sendall(request)
            with client.makefile("rb") as stream:
                return stream.read()
        except TimeoutError:
            raise EdgeExitError(
                "The service is running but does not respond. Restart it."
            ) from None
        except (ConnectionError, FileNotFoundError):
            return None
