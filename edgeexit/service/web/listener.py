"""The listening socket. The loop opens it, and a separate thread serves it."""

import logging
import os
import selectors
import socket
import threading
from contextlib import suppress

from edgeexit import memory
from edgeexit.config.settings import Config, WebSettings
from edgeexit.service.observer import Observer
from edgeexit.service.web.frame_cache import FrameCache

log = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 5.0
_JOIN_TIMEOUT_S = 1.0


class WebListener(Observer):
    """New `[web]` settings start a new server, which ends every session and connection."""

    def __init__(self, frame_cache: FrameCache) -> None:
        self._frame_cache, self._service = frame_cache, frame_cache.service
        self._settings = WebSettings(enabled=False)
        self._server: tuple[threading.Thread, socket.socket] | None = None
        self._next_retry_time = 0.0

    def on_config(self, config: Config) -> None:
        if config.web != self._settings:
            self._stop_server()
            self._settings, self._next_retry_time, self.component_errors = config.web, 0.0, {}
            self.on_tick()

    def on_tick(self) -> None:
        now = self._service.dependencies.clock()
        if self._server and not self._server[0].is_alive():
            self._stop_server()
        if self._settings.enabled and not self._server and now >= self._next_retry_time:
            self._next_retry_time = now + _RETRY_INTERVAL_S
            self._start_server(self._settings)

    def on_stop(self, restarting: bool) -> None:
        self._stop_server()

    def _start_server(self, settings: WebSettings) -> None:
        try:
            listening_socket = _open_listening_socket(settings)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            self.component_errors = {
                "web": f"The page cannot use port {settings.port}: {cause}. "
                "Set another `port` under [web], or stop the program that uses it."
            }
            return
        host = socket.gethostname() if settings.password else "localhost"
        self._service.page_url, self.component_errors = (
            f"http://{host}:{listening_socket.getsockname()[1]}/",
            {},
        )
        log.info("The page is at %s", self._service.page_url)
        stop_sender, stop_socket = socket.socketpair()
        thread = threading.Thread(
            target=self._serve_on_demand,
            args=(listening_socket, stop_socket, settings),
            name="web",
            daemon=True,
        )
        thread.start()
        self._server = thread, stop_sender

    def _stop_server(self) -> None:
        if self._server:
            thread, stop_sender = self._server
            self._server = self._service.page_url = None
            stop_sender.close()
            thread.join(_JOIN_TIMEOUT_S)

    def _serve_on_demand(
        self, listening_socket: socket.socket, stop_socket: socket.socket, settings: WebSettings
    ) -> None:
        with listening_socket, stop_socket:
            with selectors.DefaultSelector() as selector:
                selector.register(listening_socket, selectors.EVENT_READ)
                selector.register(stop_socket, selectors.EVENT_READ)
                if any(key.fileobj is stop_socket for key, _ in selector.select()):
                    return
            # Imported at the first connection, so that aiohttp costs no memory or start-up time.
            from edgeexit.service.web.server import run_server

            run_server(listening_socket, stop_socket, settings, self._frame_cache)
        _release_server_memory()


def _release_server_memory() -> None:
    """Clear aiohttp's middleware cache, which would retain a frame, the service and a model."""
    from aiohttp import web_app

    with suppress(AttributeError):
        web_app._cached_build_middleware.cache_clear()
    memory.collect_garbage()


def _open_listening_socket(settings: WebSettings) -> socket.socket:
    if not settings.password:
        return socket.create_server(("127.0.0.1", settings.port))
    if socket.has_dualstack_ipv6():
        address = "", settings.port
        return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", settings.port))
