"""The aiohttp application: its routes, its static files and its connection limit."""

import asyncio
import logging
import socket
from pathlib import Path

from aiohttp import web

from edgeexit import memory
from edgeexit.config.settings import WebSettings
from edgeexit.service.web.api import ServiceApi
from edgeexit.service.web.auth import AccessControl
from edgeexit.service.web.frame_cache import FrameCache
from edgeexit.service.web.responses import MAX_BODY_BYTES, handle_errors
from edgeexit.service.web.teaching_api import TeachingApi

MAX_CONNECTIONS = 100
_KEEPALIVE_TIMEOUT_S = 30
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def run_server(
    listening_socket: socket.socket,
    stop_socket: socket.socket,
    settings: WebSettings,
    frame_cache: FrameCache,
) -> None:
    """Serve on `listening_socket` until the peer of `stop_socket` is closed."""
    files = {
        f"/{file.relative_to(_STATIC_DIRECTORY).as_posix()}": file
        for file in _STATIC_DIRECTORY.rglob("*")
        if file.suffix in _CONTENT_TYPES
    }
    files["/"] = files.pop("/index.html")

    async def get_static_file(request: web.Request) -> web.Response:
        file = files[request.path]
        return web.Response(
            body=file.read_bytes(), content_type=_CONTENT_TYPES[file.suffix], charset="utf-8"
        )

    app = web.Application(middlewares=[handle_errors], client_max_size=MAX_BODY_BYTES)
    port = listening_socket.getsockname()[1]
    access_control = AccessControl(settings.password, port, {*files, "/health"})
    access_control.install_middleware(app)
    app.add_routes(web.get(path, get_static_file) for path in files)
    app.add_routes(
        [*ServiceApi(frame_cache).get_routes(), *TeachingApi(frame_cache.service).get_routes()]
    )
    memory.trim_heap()
    asyncio.run(_run_app(app, access_control, listening_socket, stop_socket))


async def _run_app(
    app: web.Application,
    access_control: AccessControl,
    listening_socket: socket.socket,
    stop_socket: socket.socket,
) -> None:
    # aiohttp logs the content of a malformed request, which may include a password.
    silent_logger = logging.Logger("aiohttp", logging.CRITICAL)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=silent_logger,
        auto_decompress=False,
        keepalive_timeout=_KEEPALIVE_TIMEOUT_S,
        shutdown_timeout=0.05,
    )
    await runner.setup()
    loop = asyncio.get_running_loop()
    stop_socket.setblocking(False)
    server = await loop.create_server(
        lambda: _accept_connection(runner, access_control), sock=listening_socket
    )
    await loop.sock_recv(stop_socket, 1)
    server.close()
    for transport in _list_transports(runner):
        transport.abort()
    await runner.cleanup()


def _accept_connection(runner: web.AppRunner, access_control: AccessControl) -> web.RequestHandler:
    """Return a handler, after evicting the oldest connections, unauthenticated ones first.

    Idle clients must not exhaust the file descriptors that the camera and the log need.
    """
    transports = sorted(
        _list_transports(runner), key=access_control.trusted_transports.__contains__
    )
    for oldest in transports[: max(0, len(transports) + 1 - MAX_CONNECTIONS)]:
        oldest.abort()
    assert runner.server
    return runner.server()


def _list_transports(runner: web.AppRunner) -> list[asyncio.Transport]:
    handlers = runner.server.connections if runner.server else []
    return [
        handler.transport
        for handler in handlers
        if handler.transport and not handler.transport.is_closing()
    ]
