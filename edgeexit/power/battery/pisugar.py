"""A client for PiSugar's daemon."""

import socket
from contextlib import ExitStack
from itertools import islice
from typing import TextIO

from edgeexit.errors import EdgeExitError
from edgeexit.power.readings import BatteryReading, parse_percent

_TIMEOUT_S = 3
_FLAGS = {"true": True, "false": False}


class PiSugarClient:
    """Keeps one connection open, because the daemon logs every new one."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._connection: tuple[socket.socket, TextIO] | None = None
        self._cleanup = ExitStack()

    def read(self) -> BatteryReading:
        try:
            percent = parse_percent(self._request_value("battery"))
            plugged = _FLAGS.get(self._request_value("battery_power_plugged"))
            if plugged is None:
                plugged = _FLAGS.get(self._request_value("battery_charging"))
        except OSError:
            # A late reply must not be read as the reply to the next request.
            self.close()
            raise EdgeExitError(
                f"nothing answers on port {self._port}. Check that pisugar-server is running"
            ) from None
        return BatteryReading(percent=percent, plugged=plugged)

    def close(self) -> None:
        self._connection = None
        self._cleanup.close()

    def _request_value(self, key: str) -> str:
        """Return the value of `key`, or "" if the daemon does not know the key."""
        if self._connection is None:
            connection = socket.create_connection(("127.0.0.1", self._port), _TIMEOUT_S)
            self._cleanup.enter_context(connection)
            self._connection = (
                connection,
                self._cleanup.enter_context(connection.makefile(errors="replace")),
            )
        connection, replies = self._connection
        connection.sendall(f"get {key}\n".encode())
        # Button events and the remaining lines of an error come between the replies.
        for line in islice(iter(lambda: replies.readline(500), ""), 200):
            if line.startswith(f"{key}:"):
                return line.removeprefix(f"{key}:").strip()
            if line.startswith(("Invalid request", "error:")):
                return ""
        raise ConnectionError
