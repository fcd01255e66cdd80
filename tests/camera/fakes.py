"""Fake cameras and streams, and helpers for reading frame sources."""

import base64
import json
import os
import shlex
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import cv2
import numpy as np

from edgeexit.files import atomic_write
from tests.waiting import TIMEOUT_S

ORANGE_YUV = (135, 75, 175)
ORANGE_BGR = (41, 120, 201)


class FakeClock:
    def __init__(self, now=1000.0):
        self.now = now

    def __call__(self):
        return self.now


class FakeCsiCamera:
    """Installs a fake `rpicam-vid` in `directory`. Set PATH to `.path` to use it.

    `configure` takes these settings, which apply from the next frame:
      fault        None, "missing", "busy", "busy-v4l2", "bad-format", "cable", "hung", "frozen"
                   or "partial"
      yuv          the colour of every frame (orange by default); see also `set_image`
      dark_frames  how many frames the exposure takes to rise
      withheld_frames  how many frames libcamera drops after a start, while it converges
      sensor       such as "3280x2464"
      modes        (size, crop) pairs to list, instead of the sensor's real ones
      align        rows are padded to a multiple of this
      stderr_text  extra text on stderr for each frame
    """

    def __init__(self, directory, **control):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.path = f"{self.directory}{os.pathsep}{os.environ['PATH']}"
        script = Path(__file__).with_name("fake_rpicam.py")
        command = shlex.join([sys.executable, "-IS", str(script), str(self.directory)])
        program = self.directory / "rpicam-vid"
        program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        program.chmod(0o755)
        (self.directory / "calls.jsonl").touch()
        self._control = {"fault": None, "yuv": ORANGE_YUV, "image": None, "dark_frames": 0}
        self._control |= {"withheld_frames": 7, "modes": None}
        self.configure(**{"sensor": "3280x2464", "align": 64, "stderr_text": ""} | control)

    def configure(self, **control):
        self._control |= control
        with atomic_write(self.directory / "control.json") as file:
            file.write(json.dumps(self._control).encode())

    def set_image(self, image, size=(640, 480)):
        """Make every frame show the BGR `image`. `size` must equal the requested frame size."""
        y, v, u = cv2.split(cv2.cvtColor(cv2.resize(image, size), cv2.COLOR_BGR2YCrCb))
        with atomic_write(self.directory / "image.yuv") as file:
            file.write(y.tobytes() + u[::2, ::2].tobytes() + v[::2, ::2].tobytes())
        self.configure(image="image.yuv")

    @property
    def calls(self):
        """The arguments of every run so far."""
        return [
            json.loads(line) for line in (self.directory / "calls.jsonl").read_text().splitlines()
        ]

    @property
    def starts(self):
        return [call for call in self.calls if "--list-cameras" not in call]


class FakeStream:
    """An MJPEG server on localhost, at `.url`. It is a context manager.

    Assign a BGR array to `image`, and None, "down", "hung" or "frozen" to `fault`.
    With `snapshot`, it responds to each request with one JPEG.
    """

    def __init__(self, image=None, fps=25, password=None, snapshot=False):
        self.image = np.full((240, 320, 3), ORANGE_BGR, np.uint8) if image is None else image
        self.fault = None
        self.client_count = self.request_count = self.sent_frame_count = 0
        self._snapshot = snapshot
        self._fps = fps
        self._login = password and "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
        self._closed = threading.Event()
        stream = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(ConnectionError):
                    stream.handle_request(self)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        login = f"me:{quote(password, safe='')}@" if password else ""
        self.url = f"http://{login}127.0.0.1:{self._server.server_port}/stream"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def handle_request(self, request):
        if self.fault == "down":
            request.send_error(503)
        elif self._login and request.headers["Authorization"] != self._login:
            request.send_response(401)
            request.send_header("WWW-Authenticate", 'Basic realm="camera"')
            request.end_headers()
        elif self._snapshot:
            self.request_count += 1
            jpeg = self._encode_frame()
            request.send_response(200)
            request.send_header("Content-Type", "image/jpeg")
            request.send_header("Content-Length", str(len(jpeg)))
            request.end_headers()
            request.wfile.write(jpeg)
        else:
            request.send_response(200)
            request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            request.end_headers()
            self.client_count += 1
            try:
                self._send_frames(request.wfile)
            finally:
                self.client_count -= 1

    def _encode_frame(self):
        image = self.image.copy()
        # One corner simulates sensor noise.
        image[:8, :8] = 0 if self.fault == "frozen" else list(os.urandom(3))
        return cv2.imencode(".jpg", image)[1].tobytes()

    def _send_frames(self, output):
        while self.fault != "down" and not self._closed.is_set():
            if self.fault != "hung":
                jpeg = self._encode_frame()
                header = (
                    f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                )
                output.write(header.encode() + jpeg + b"\r\n")
                self.sent_frame_count += 1
            self._closed.wait(1 / self._fps)


def write_video(path, images, fps=10):
    """Write BGR images of one size as an .mp4 or .avi file, and return its path."""
    height, width = images[0].shape[:2]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, (width, height))
    for image in images:
        writer.write(image)
    writer.release()
    return path


def read_until(source, condition, timeout=TIMEOUT_S):
    """Read until `condition(frame)` holds, where the frame may be None, and return that frame."""
    deadline = time.monotonic() + timeout
    while not condition(frame := source.read(0.02)):
        assert time.monotonic() < deadline, f"still {source.state}: {source.error}"
    return frame


def read_next_frame(source):
    return read_until(source, lambda frame: frame is not None)
