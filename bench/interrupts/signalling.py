"""Running a job in a fork of this process, and signalling it at a chosen point."""

import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

_WRITE_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "subprocess.Popen"}


class SignalTrigger(NamedTuple):
    """`call_count` calls after the write `write_index`, or if that is None, after `seconds`."""

    write_index: int | None = None
    call_count: int = 0
    seconds: float = 0.0


class JobResult(NamedTuple):
    status: int
    was_signalled: bool
    change_count: int
    output: str


def run_in_fork(
    job: Callable[[], object],
    signal_number: int | None = None,
    trigger: SignalTrigger | None = None,
) -> JobResult:
    """Run `job` in a child that signals itself, so that machine load cannot shift the `trigger`."""
    read_fd, write_fd = os.pipe()
    with tempfile.TemporaryFile("w+", buffering=1) as output, open(read_fd, "rb") as pipe:  # noqa: PTH123
        if (child := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                sys.stdout = sys.stderr = output
                _install_trigger(write_fd, signal_number, trigger)
                os._exit(_get_exit_status(job))
            finally:
                os._exit(1)
        os.close(write_fd)
        markers = pipe.read()
        with suppress(ProcessLookupError):
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
            os.killpg(child, signal.SIGKILL)  # Its remaining subprocesses.
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return JobResult(status, b"!" in markers, markers.count(b"."), output.read())


def _get_exit_status(job: Callable[[], object]) -> int:
    try:
        job()
    except SystemExit as exit_error:
        return int(exit_error.code or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _install_trigger(
    write_fd: int, signal_number: int | None, trigger: SignalTrigger | None
) -> None:
    write_counter, call_counter = count(), count()

    def send_signal() -> None:
        assert signal_number
        os.write(write_fd, b"!")
        # Ctrl-C reaches the whole group, and `kill` the one process.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(os.getpid(), signal_number)

    def on_call(frame: object, event: str, argument: object) -> None:
        if trigger and event in ("call", "c_return") and next(call_counter) == trigger.call_count:
            sys.setprofile(None)
            send_signal()

    def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _WRITE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            os.write(write_fd, b".")
            if trigger and next(write_counter) == trigger.write_index:
                sys.setprofile(on_call)

    # Restore the default handlers, which a background shell or a test runner may have changed.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.unraisablehook = sys.__unraisablehook__
    sys.addaudithook(on_audit)
    if trigger and trigger.write_index is None:
        threading.Timer(trigger.seconds, send_signal).start()
