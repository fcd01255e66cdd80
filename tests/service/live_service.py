"""The whole service on a thread in real time, and its peers: a broker and a webhook server."""

import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.camera import Frame, FrameSource
from edgeexit.service.daemon import add_plugins
from edgeexit.service.loop import Dependencies, Service
from tests.models import get_colour_bundle
from tests.power.fakes import FakeSysfs
from tests.service.harness import create_scene, write_config
from tests.waiting import TIMEOUT_S, wait_until

FAST_TABLES = {
    "events": "confirm_seconds = 0.01\nrelease_seconds = 0.01",
    "log": "interval_seconds = 0.2",
    "web": "port = 0",
}


def require_program(name):
    """Return the path of the program `name`, or skip the test."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"needs {name}, which .ci/run installs from Debian")


def write_relabelled_model(path, labels):
    """Write the colour model, with `labels` in place of blue, green and red."""
    bundle = get_colour_bundle()
    manifest = replace(bundle.manifest, labels=tuple(labels), groups={})
    write_bundle(Bundle(manifest, bundle.graphs, bundle.trace), path)
    return path


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class _RealTimeCamera(FrameSource):
    name = "test camera"

    def __init__(self, live_service):
        self._live_service = live_service

    def read(self, timeout=0.5):
        time.sleep(0.02)
        image = self._live_service.image
        self.frame_count += 1
        self.state = "failed" if image is None else "running"
        self.error = "The camera is gone." if image is None else None
        return None if image is None else Frame(time.monotonic(), image.copy)

    def close(self):
        pass


class LiveService:
    """Assign to `image` to change the camera's frames. None simulates a camera failure."""

    def __init__(self, directory):
        self.directory, self.state_dir = directory, directory / "state"
        self.sysfs = FakeSysfs(directory / "sys")
        self.image = create_scene("green")
        self.service = self._thread = None

    def write_config(self, top="", **tables):
        """Save a config with the top-level lines `top`, and the lines of each of `tables`."""
        text = "".join(f"\n[{name}]\n{lines}\n" for name, lines in (FAST_TABLES | tables).items())
        self.path = write_config(self.directory, top + text)

    def start(self, top="", **tables):
        self.write_config(top, **tables)
        dependencies = Dependencies(open_source=lambda _: _RealTimeCamera(self))
        self.service = add_plugins(Service(self.path, dependencies=dependencies))
        started = threading.Event()

        def run_service():
            with self.service:
                started.set()
                self.service.run()

        self._thread = threading.Thread(target=run_service, daemon=True)
        self._thread.start()
        assert started.wait(TIMEOUT_S)
        return self

    def stop(self):
        if self._thread:
            self.service.stop()
            self._thread.join(TIMEOUT_S)
            assert not self._thread.is_alive(), f"the service did not stop in {TIMEOUT_S} s"

    def show_scene(self, name, label=None):
        """Show the scene `name`, and wait until every region has `label` (by default, `name`)."""
        self.image = create_scene(name)
        expected = {label or name}
        wait_until(lambda: {region.label for region in self.status.regions.values()} == expected)

    @property
    def status(self):
        return self.service.get_status()

    @property
    def port(self):
        return urlsplit(wait_until(lambda: self.service.page_url)).port

    def send_request(self, path, method="GET", body=None, headers=None, source="127.0.0.1"):
        if isinstance(body, dict):
            body = json.dumps(body)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_S, (source, 0))
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()


@contextmanager
def run_webhook_server():
    """Yield a server that records `posts`, and responds with its `status_codes`, then with 200."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            # Taken first, because a test may append a status code once it sees the post.
            status_code = server.status_codes.pop(0) if server.status_codes else 200
            server.posts.append((self.path, self.headers, json.loads(body)))
            self.send_response(status_code)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status_codes = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Broker:
    """A mosquitto on loopback. By default it has no persistence."""

    def __init__(self, directory):
        self._program = require_program("mosquitto")
        self._config_path = directory / "mosquitto.conf"
        self._process, self._subscribers = None, []
        # Bound but not listening, so that no other test gets the port during an outage.
        self._port_reservation = socket.socket()
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_reservation.bind(("127.0.0.1", 0))
        self.port = self._port_reservation.getsockname()[1]

    def start(self, lines="allow_anonymous true"):
        self._config_path.write_text(f"user root\nlistener {self.port} 127.0.0.1\n{lines}\n")
        self._process = subprocess.Popen(
            [self._program, "-c", self._config_path], stderr=subprocess.DEVNULL
        )

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(is_listening)
        return self

    def send_signal(self, number):
        self._process.send_signal(number)

    def shut_down(self):
        """Terminate it gracefully, so that with `persistence` it saves its sessions."""
        self._process.terminate()
        self._process.wait(TIMEOUT_S)

    def stop(self):
        while self._subscribers:
            self._subscribers.pop().disconnect()
        if self._process:
            self._process.kill()
            self._process.wait(TIMEOUT_S)

    def close(self):
        self.stop()
        self._port_reservation.close()

    def create_subscriber(self, topics="#", session=""):
        """Return a subscribed client. With a `session`, the broker queues what it misses."""
        self._subscribers.append(Subscriber(self.port, topics, session))
        return self._subscribers[-1]


class Subscriber(Client):
    """Records every message in `received`, and the last payload of each topic in `latest`."""

    def __init__(self, port, topics, session):
        super().__init__(CallbackAPIVersion.VERSION2, session, clean_session=not session)
        self.reconnect_delay_set(1, 1)
        self.received, self.latest = [], {}
        subscribed = threading.Event()
        self.on_subscribe = lambda *_: subscribed.set()
        self.on_message = lambda _, __, message: self._record_message(message)
        self.connect("127.0.0.1", port)
        self.subscribe(topics, 1)
        self.loop_start()
        assert subscribed.wait(TIMEOUT_S)

    def _record_message(self, message):
        self.received.append((message.topic, message.payload))
        self.latest[message.topic] = message.payload

    def publish_retained(self, topic, payload):
        """Publish a retained message, and wait for the broker's acknowledgement."""
        wait_until(self.publish(topic, payload, qos=1, retain=True).is_published)

    def get_payloads(self, topic):
        return [payload for name, payload in list(self.received) if name == topic]

    def wait_for_message(self, topic, payload=None, **fields):
        """Wait for the last message on `topic` to be `payload`, or JSON with these `fields`."""

        def match_latest():
            latest = self.latest.get(topic)
            if payload is not None:
                return latest == payload
            return latest and json.loads(latest).items() >= fields.items() and json.loads(latest)

        return wait_until(match_latest)
