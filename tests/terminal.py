"""Running a program in a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
from contextlib import AbstractContextManager, suppress

from tests.waiting import TIMEOUT_S, wait_until


class Terminal(AbstractContextManager):
    def __init__(self, command, cwd=None, **environment):
        self._primary_fd, secondary_fd = pty.openpty()
        self._process = subprocess.Popen(
            command,
            cwd=cwd,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "200"} | environment,
            stdin=secondary_fd,
            stdout=secondary_fd,
            stderr=secondary_fd,
            start_new_session=True,
        )
        os.close(secondary_fd)
        self._output = b""

    def send_text(self, text):
        os.write(self._primary_fd, text.encode())

    def expect_output(self, pattern):
        """Wait for `pattern` in the output since the previous call, and return the match."""

        def find_match():
            with suppress(OSError):  # The program has exited.
                while select.select([self._primary_fd], [], [], 0)[0] and (
                    chunk := os.read(self._primary_fd, 65536)
                ):
                    self._output += chunk
            text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", self._output.decode(errors="ignore"))
            return re.search(pattern, text)

        match = wait_until(find_match)
        self._output = b""
        return match

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait(TIMEOUT_S)
        os.close(self._primary_fd)
