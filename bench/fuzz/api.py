"""Fuzzes the HTTP API: paths, queries, bodies and headers of every route, and raw HTTP bytes.

The requests go to a service on loopback, which must return a clear error and keep running.
"""

import json
import logging
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from logging.handlers import BufferingHandler
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch
from urllib.parse import quote, urlencode

import cv2
import numpy as np

from bench.fuzz.cases import FuzzCase, create_small_bundle
from bench.fuzz.mutate import mutate_bytes, mutate_number, mutate_text, mutate_tree
from edgeexit.bundle.archive import write_bundle
from edgeexit.errors import EdgeExitError
from edgeexit.service.loop import Service
from edgeexit.service.teaching.collector import ImageCollector
from edgeexit.service.web import auth
from edgeexit.service.web.frame_cache import FrameCache
from edgeexit.service.web.server import run_server
from edgeexit.storage.dataset import ImageStore

_CONFIG = """model = "colours.edgeexit"
mode = "balanced"
camera = {source = "scene.png", loop = true, fps = 5}
power = {sysfs = "sys"}
web = {password = "secret"}
regions = {door = {}, feeder = {}}
"""
_IMAGE_ID = "20250101-120000-000-abcd"
_SCENE = np.full((48, 64, 3), (60, 60, 200), np.uint8)
_PAGES = ("", "app.js", "health", "metrics", "api/status", "api/setup", "api/view.jpg")
_REQUESTS: tuple[tuple[str, str, dict[str, Any], Any], ...] = (
    *(("GET", page, {}, None) for page in _PAGES),
    ("POST", "api/login", {}, {"password": "secret"}),
    ("POST", "api/logout", {}, None),
    ("PUT", "api/mode", {}, {"mode": "Balanced"}),
    ("PUT", "api/mode", {}, {"mode": "full"}),
    ("GET", "api/view", {"after": 1, "wait": 0.1}, None),
    ("GET", "api/history", {"seconds": 3600}, None),
    ("GET", "api/events", {"count": 20, "before": 2e9}, None),
    ("GET", "api/snapshots/door/20250101-120000-000-red.jpg", {}, None),
    ("GET", "api/teaching", {}, None),
    ("PUT", "api/teaching", {}, {"keep_unsure": 20}),
    ("POST", "api/capture", {}, {"label": "red", "region": "door", "count": 2, "seconds": 9}),
    ("DELETE", "api/capture", {}, None),
    ("GET", "api/pictures", {"label": "red", "start": 0, "count": 24}, None),
    ("GET", "api/pictures.zip", {}, None),
    ("GET", f"api/pictures/{_IMAGE_ID}.jpg", {}, None),
    ("PUT", f"api/pictures/{_IMAGE_ID}", {}, {"label": "blue tit"}),
    ("DELETE", f"api/pictures/{_IMAGE_ID}", {}, None),
)
_HEADERS = {
    "Cookie": 'edgeexit-8080=token; other="a b"',
    "Origin": "http://localhost",
    "Sec-Fetch-Site": "same-origin",
    "Content-Type": "application/json; charset=utf-8",
    "Content-Encoding": "gzip",
    "Authorization": "Basic OnNlY3JldA==",
    "Accept": "text/plain",
    "Range": "bytes=0-1",
}


@contextmanager
def open_target(directory: Path) -> Iterator[FuzzCase]:
    write_bundle(create_small_bundle(), directory / "colours.edgeexit")
    cv2.imwrite(str(directory / "scene.png"), _SCENE)
    (directory / "edgeexit.toml").write_text(_CONFIG)
    model, image_store = (
        (directory / "colours.edgeexit").read_bytes(),
        ImageStore(directory / "state"),
    )
    image_store.unlabelled_directory.mkdir(parents=True)
    errors = BufferingHandler(1000)
    errors.setLevel(logging.ERROR)

    def run_case(rng: Random) -> None:
        try:
            image_store.find_image(_IMAGE_ID)
        except EdgeExitError:
            cv2.imwrite(str(image_store.unlabelled_directory / f"{_IMAGE_ID}.jpg"), _SCENE)
        request, is_valid_http = _create_request(rng, model), rng.random() < 0.85
        try:
            _send_request(
                port, request if is_valid_http else mutate_bytes(rng, request), is_valid_http
            )
        finally:
            logged, errors.buffer = errors.buffer, []
            assert not logged, [(record.getMessage(), record.exc_info) for record in logged]
            assert all(thread.is_alive() for thread in threads)
            assert not service.get_status().problems

    service = Service(directory / "edgeexit.toml")
    frame_cache = FrameCache(service)
    service.add_observers(
        frame_cache, ImageCollector(service.active_config.config, service.dependencies)
    )
    listener, (stop, stopped) = socket.create_server(("127.0.0.1", 0)), socket.socketpair()
    port, web = listener.getsockname()[1], service.active_config.config.web
    threads = [
        threading.Thread(target=_run_service, args=(service,)),
        threading.Thread(target=run_server, args=(listener, stopped, web, frame_cache)),
    ]
    with ExitStack() as stack, listener, stopped:
        # Disable the login and rate limits, which would reject requests before they are parsed.
        stack.enter_context(patch.multiple(auth, FAILURE_WINDOW_S=0, REQUEST_WINDOW_S=0))
        stack.enter_context(patch.object(logging.getLogger(), "handlers", [errors]))
        for thread in threads:
            thread.start()
        try:
            yield run_case
        finally:
            service.stop()
            stop.close()
            for thread in threads:
                thread.join()


def _run_service(service: Service) -> None:
    with service:
        service.run()


def _create_request(rng: Random, model: bytes) -> bytes:
    method, path, query, fields = rng.choice(_REQUESTS)
    body = b"" if fields is None else json.dumps(fields).encode()
    if rng.random() < 0.002:  # An upload starts a smoke test process, which is slow.
        method, path, query = "PUT", "api/model", {"name": "mine.edgeexit"}
        body = mutate_bytes(rng, model) if rng.random() < 0.5 else model
        path = rng.choice([path, path, "api/model/rollback"])
        method = method if path == "api/model" else "POST"
    headers = {"Host": "localhost", "Authorization": "Bearer secret", "Connection": "close"}
    roll = rng.random()
    if query and roll < 0.8:
        query = {key: _mutate_parameter(rng, value) for key, value in query.items()}
    elif fields and roll < 0.8:
        body = json.dumps(mutate_tree(rng, fields), ensure_ascii=rng.random() < 0.5).encode()
        body = mutate_bytes(rng, body) if roll < 0.15 else body
    elif roll < 0.4 or roll > 0.95:
        path = mutate_text(rng, path)
    else:
        name = rng.choice([*_HEADERS, "Host"])
        value = mutate_text(rng, (headers | _HEADERS)[name])
        headers[name] = value.replace("\r", "").replace("\n", "")
    if rng.random() < 0.03:
        method = rng.choice(["GET", "HEAD", "PUT", "POST", "DELETE", "OPTIONS", "PATCH"])
    if body and rng.random() < 0.2:
        headers["Transfer-Encoding"] = "chunked"
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    else:
        headers["Content-Length"] = str(len(body))
    lines = [f"{method} /{quote(path, '/%')}?{urlencode(query)} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


def _mutate_parameter(rng: Random, value: str | float) -> str | float:
    if rng.random() < 0.4:
        return value
    if isinstance(value, str) or rng.random() < 0.3:
        return mutate_text(rng, str(value))
    return mutate_number(rng, value)


def _send_request(port: int, request: bytes, is_valid_http: bool) -> None:
    with socket.create_connection(("127.0.0.1", port), 50) as client:
        with suppress(ConnectionError):  # The server may reject it before it is complete.
            client.sendall(request)
        if not is_valid_http:
            # The server may be waiting for the rest of a truncated request, so send EOF.
            if not select.select([client], [], [], 0.05)[0]:
                client.shutdown(socket.SHUT_WR)
            if not client.recv(1, socket.MSG_PEEK):
                raise EdgeExitError("The connection was closed.")
        with HTTPResponse(client, method=request[:5].decode("latin-1").strip()) as response:
            response.begin()
            body = response.read()
    assert response.status < 500, (response.status, body)
    is_json = body and response.getheader("Content-Type", "").startswith("application/json")
    fields = json.loads(body) if is_json else None
    if response.status >= 400:
        # Only aiohttp's errors for malformed HTTP, and responses to HEAD, have no JSON body.
        assert fields or not body or response.status in (400, 417), (response.status, body)
        raise EdgeExitError(fields["error"] if fields else "The request is not valid HTTP.")
