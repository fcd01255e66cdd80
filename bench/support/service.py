"""`edgeexit serve` as a subprocess, with an MQTT broker and web clients on loopback."""

import http.client
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import click
import psutil

from bench.support.cli import EDGEEXIT_COMMAND
from edgeexit.service.control import read_status
from tests.service import live_service

VIEWER_COUNT = 10


class RunningService(NamedTuple):
    process: psutil.Process
    config: Path
    first_answer_s: float
    """The time from the start of the process to its first prediction."""

    def read_peak_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6, 1)


@contextmanager
def start_service(model: Path, camera_toml: str) -> Iterator[RunningService]:
    """Start a service in `auto` with an empty state directory, and wait for its first prediction.

    `camera_toml` is the body of the `[camera]` table, which further tables may follow.
    """
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "edgeexit.toml")
        config.write_text(
            f"model = '{model}'\nmode = 'auto'\nweb.port = 0\n[camera]\n{camera_toml}\n"
        )
        started = time.monotonic()
        command = [*EDGEEXIT_COMMAND, "serve", "--config", str(config)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                if not any("first prediction" in line for line in process.stderr or ()):
                    raise click.ClickException(
                        f"The service exited before its first prediction, with {camera_toml}."
                    )
                elapsed_s = round(time.monotonic() - started, 2)
                yield RunningService(psutil.Process(process.pid), config, elapsed_s)
            finally:
                process.terminate()


@contextmanager
def start_broker() -> Iterator[int]:
    """Start mosquitto on loopback, and yield its port."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(live_service.Broker(Path(directory))) as broker,
    ):
        yield broker.start().port


def format_mqtt_table(port: int, name: str) -> str:
    return f"[mqtt]\nhost = '127.0.0.1'\nport = {port}\nname = '{name}'\nsnapshots = true"


def get_web_port(config: Path) -> int:
    """Return the web port of the service that uses `config`. Raise if it reports a problem."""
    status = read_status(config)
    if status.problems:
        raise click.ClickException(" ".join(status.problems.values()))
    return urlsplit(status.page or "").port or 0


@contextmanager
def connect_viewers(port: int, viewer_count: int = VIEWER_COUNT) -> Iterator[list[int]]:
    """Connect one client that never reads, and `viewer_count - 1` that poll as the page does.

    Yield a live list of the numbers of the frames that they receive.
    """
    frame_numbers: list[int] = []
    stop = threading.Event()
    with socket.create_connection(("127.0.0.1", port)) as stalled_client:
        stalled_client.sendall(b"GET /api/view HTTP/1.1\r\nHost: localhost\r\n\r\n" * 500)
        for _ in range(viewer_count - 1):
            arguments = port, frame_numbers, stop
            threading.Thread(target=_poll_frames, args=arguments, daemon=True).start()
        try:
            yield frame_numbers
        finally:
            stop.set()


def _poll_frames(port: int, frame_numbers: list[int], stop: threading.Event) -> None:
    frame_number, next_status_time = -1, 0.0
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection, suppress(OSError):

        def fetch_body(path: str) -> bytes:
            connection.request("GET", path)
            return connection.getresponse().read()

        for path in ("/", "/api/setup", "/api/history", "/api/events", "/api/teaching"):
            fetch_body(path)
        while not stop.is_set():
            body = fetch_body(f"/api/view?after={frame_number}&wait=5")
            if match := re.match(rb'{"number":(\d+)', body):
                frame_numbers.append(frame_number := int(match[1]))
            if time.monotonic() > next_status_time:
                next_status_time = time.monotonic() + 1
                fetch_body("/api/status")
