"""A request just over each of the web server's limits, and the expected status."""

import json
import re
import socket
import time
from typing import NamedTuple

from edgeexit.service.teaching.jobs import MAX_IMAGE_COUNT
from edgeexit.service.web.auth import MAX_FAILURES_PER_ADDRESS, MAX_REQUESTS
from edgeexit.service.web.responses import MAX_BODY_BYTES
from edgeexit.service.web.teaching_api import MAX_UPLOAD_BYTES

PASSWORD = "a few words"
_BATCH_SIZE = 50


class RequestCase(NamedTuple):
    method: str
    path: str
    status: int
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()
    max_repeats: int = 1
    """The number of requests within which the server must return `status`."""

    def time_rejection(self, port: int) -> float | None:
        """Return the seconds that the response with `status` took, or None if there was none."""
        headers = {"Host": "localhost", "Authorization": f"Bearer {PASSWORD}"}
        headers |= {"Content-Length": str(len(self.body)), **dict(self.headers)}
        lines = [f"{self.method} {self.path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        # Sent one by one, a flood would stay under the limit on a busy machine.
        batch_size = min(self.max_repeats, _BATCH_SIZE)
        with socket.create_connection(("127.0.0.1", port), 60) as client:
            for _ in range(0, self.max_repeats, batch_size):
                started, responses = time.perf_counter(), b""
                client.sendall(("\r\n".join(lines).encode() + self.body) * batch_size)
                while len(_parse_statuses(responses)) < batch_size and (
                    chunk := client.recv(2**16)
                ):
                    responses += chunk
                if self.status in _parse_statuses(responses):
                    return time.perf_counter() - started
        return None


def _parse_statuses(responses: bytes) -> list[int]:
    return [int(status) for status in re.findall(rb"HTTP/1\.[01] (\d{3}) ", responses)]


_UPLOAD_HEADERS = (("Content-Length", str(MAX_UPLOAD_BYTES + 1)),)
_CAPTURE_BODY = json.dumps({"label": "robin", "count": MAX_IMAGE_COUNT + 1}).encode()
_LABEL_BODY = json.dumps({"label": "a" * 61}).encode()
REQUEST_CASES = {
    "upload size": RequestCase("PUT", "/api/model", 413, bytes(100_000), _UPLOAD_HEADERS),
    "JSON body": RequestCase("PUT", "/api/mode", 413, bytes(MAX_BODY_BYTES + 1)),
    "header size": RequestCase("GET", "/health", 400, headers=(("X-Long", "a" * 8200),)),
    "images in a capture": RequestCase("POST", "/api/capture", 400, _CAPTURE_BODY),
    "label length": RequestCase("POST", "/api/capture", 400, _LABEL_BODY),
    # A flood may begin late in one window, and so only be refused in the next.
    "request rate": RequestCase("POST", "/api/logout", 429, max_repeats=2 * MAX_REQUESTS + 2),
    "wrong passwords": RequestCase(
        "GET",
        "/api/status",
        429,
        b"",
        (("Authorization", "Bearer no"),),
        MAX_FAILURES_PER_ADDRESS + 1,
    ),
}
"""Ordered so that no case blocks the later ones."""
