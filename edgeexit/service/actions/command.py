"""The handler that runs a user's command for each event."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from edgeexit.config.settings import ActionSettings
from edgeexit.errors import EdgeExitError
from edgeexit.service.actions.base import EventPayload

_STDERR_FILENO = 2


class CommandHandler:
    """Passes the event only on stdin, so no label is ever part of a command line."""

    def __init__(self, action: ActionSettings, working_directory: Path) -> None:
        self._action, self._working_directory = action, working_directory
        self._process: subprocess.Popen[bytes] | None = None

    def handle_event(self, payload: EventPayload) -> None:
        name, timeout = self._action.name, self._action.timeout
        try:
            status = self._run_command(payload)
        except subprocess.TimeoutExpired:
            raise EdgeExitError(
                f"The command {name} timed out after {timeout}. Raise its `timeout` if it is slow."
            ) from None
        except OSError as error:
            raise EdgeExitError(
                f"Cannot run the command {name}: {error.strerror}. "
                "Check its path, and that the service's user may run it."
            ) from None
        if status:
            raise EdgeExitError(
                f"The command {name} failed with status {status}. Its output is in the journal."
            )

    def abort(self) -> None:
        if (process := self._process) and process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def _run_command(self, payload: EventPayload) -> int:
        with ExitStack() as stack:
            fields = msgspec.structs.asdict(payload.event) | {"snapshot_file": None}
            if payload.jpeg:
                with suppress(OSError):  # On a full disk the command runs without the snapshot.
                    snapshot_file = stack.enter_context(
                        tempfile.NamedTemporaryFile(buffering=0, suffix=".jpg")
                    )
                    if snapshot_file.write(payload.jpeg) == len(payload.jpeg):
                        fields["snapshot_file"] = snapshot_file.name
            process = self._process = stack.enter_context(
                subprocess.Popen(
                    self._action.command,
                    cwd=self._working_directory,
                    stdin=subprocess.PIPE,
                    stdout=_STDERR_FILENO,
                    # A new process group, so that a timeout also kills its children.
                    process_group=0,
                )
            )
            stack.callback(self.abort)
            process.communicate(msgspec.json.encode(fields) + b"\n", self._action.timeout)
            return process.returncode
