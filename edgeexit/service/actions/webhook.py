"""The handler that posts each event to a user's URL."""

import base64
import http.client
import threading
from contextlib import closing
from urllib.parse import quote, unquote, urlsplit

import msgspec

from edgeexit.config.settings import ActionSettings
from edgeexit.errors import EdgeExitError
from edgeexit.service.actions.base import EventPayload

RETRY_DELAYS_S = (1.0, 5.0, 25.0)
_TOO_MANY_REQUESTS = 429


class WebhookHandler:
    """Follows no redirect, which could disclose the event and its tokens to another host."""

    def __init__(self, action: ActionSettings) -> None:
        self._action, self._url = action, urlsplit(action.webhook)
        headers = {"content-type": "application/json", "user-agent": "edgeexit"}
        if self._url.username is not None:
            credentials = unquote(f"{self._url.username}:{self._url.password or ''}")
            headers["authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        headers |= {name.lower(): value for name, value in action.headers.items()}
        self._headers = {name: value.encode() for name, value in headers.items()}
        self._abort_event = threading.Event()

    def handle_event(self, payload: EventPayload) -> None:
        for delay_s in (*RETRY_DELAYS_S, None):
            try:
                status = self._post_json(msgspec.json.encode(payload.event))
            except (OSError, http.client.HTTPException) as error:
                # The text of an HTTPException may contain the URL and its token.
                cause = getattr(error, "strerror", None) or type(error).__name__
            else:
                if 200 <= status < 300:
                    return
                cause = f"it returned HTTP {status}"
                if status < 500 and status != _TOO_MANY_REQUESTS:
                    break
            if delay_s is None or self._abort_event.wait(delay_s):
                break
        raise EdgeExitError(
            f"The webhook at {self._action.name} failed: {cause}. "
            "Check the URL, its token and the network."
        )

    def abort(self) -> None:
        self._abort_event.set()

    def _post_json(self, body: bytes) -> int:
        url = self._url
        is_secure = url.scheme == "https"
        connection_class = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        port = url.port or connection_class.default_port
        with closing(
            connection_class(self._action.name, port, timeout=self._action.timeout)
        ) as connection:
            connection.request("POST", quote(target, "%/?&=:@!$'()*+,;[]"), body, self._headers)
            return connection.getresponse().status
