"""Access control: rate limits, password checks, sessions and same-origin checks.

`RequestLimiter` and `Authenticator` read no clock: their methods take the time as `now`.
"""

import base64
import hashlib
import hmac
import math
import secrets
import time
import unicodedata
from asyncio import BaseTransport
from collections import Counter, deque
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakSet

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from edgeexit.service.web import responses
from edgeexit.service.web.responses import ApiError

MAX_REQUESTS = 1500
REQUEST_WINDOW_S = 10
MAX_FAILURES_PER_ADDRESS = 5
MAX_TOTAL_FAILURES = 30
FAILURE_WINDOW_S = 60.0
SESSION_LIFETIME_S = 30 * 86_400
MAX_SESSIONS = 100
_MAX_KNOWN_ADDRESSES = 100
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_DEFAULT_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    # Over plain HTTP a browser sends no Sec-Fetch-Site header, but it enforces this one.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class RequestLimiter:
    """A fixed-window limiter. Each window resets all counts, so former clients use no memory."""

    def __init__(self) -> None:
        self._counts = Counter[Hashable]()
        self._window_end = -math.inf

    def count_request(self, client: Hashable, now: float) -> int:
        """Count a request, and return the seconds that `client` must wait, or 0 to allow it."""
        if now >= self._window_end:
            self._counts, self._window_end = Counter(), now + REQUEST_WINDOW_S
        self._counts[client] += 1
        return math.ceil(self._window_end - now) if self._counts[client] > MAX_REQUESTS else 0


class Authenticator:
    """Checks one password, limits the failed attempts, and stores the sessions."""

    def __init__(self, password: str) -> None:
        self._password_hash = _hash_secret(password)
        self._failures = deque[tuple[float, str]]()
        self._known_addresses: dict[str, None] = {}
        self._sessions: dict[bytes, float] = {}

    def get_lockout_s(self, address: str, now: float) -> int:
        """Return the seconds until a password from `address` may be checked, or 0."""
        while self._failures and now - self._failures[0][0] >= FAILURE_WINDOW_S:
            self._failures.popleft()
        failure_times = [timestamp for timestamp, other in self._failures if other == address]
        if len(failure_times) >= MAX_FAILURES_PER_ADDRESS:
            return math.ceil(failure_times[0] + FAILURE_WINDOW_S - now)
        # Known addresses are exempt from the total limit, or an attacker could lock them out.
        if len(self._failures) >= MAX_TOTAL_FAILURES and address not in self._known_addresses:
            return math.ceil(self._failures[0][0] + FAILURE_WINDOW_S - now)
        return 0

    def check_password(self, password: str, address: str, now: float) -> bool:
        if hmac.compare_digest(_hash_secret(password), self._password_hash):
            self._known_addresses[address] = None
            if len(self._known_addresses) > _MAX_KNOWN_ADDRESSES:
                del self._known_addresses[next(iter(self._known_addresses))]
            return True
        self._failures.append((now, address))
        return False

    def open_session(self, now: float) -> str:
        token = secrets.token_urlsafe()
        self._sessions[_hash_secret(token)] = now + SESSION_LIFETIME_S
        if len(self._sessions) > MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return token

    def has_session(self, token: str, now: float) -> bool:
        return now < self._sessions.get(_hash_secret(token), -math.inf)

    def close_session(self, token: str) -> None:
        self._sessions.pop(_hash_secret(token), None)


def _hash_secret(secret: str) -> bytes:
    # A keyboard and a config file may use different Unicode forms of one accent.
    composed = unicodedata.normalize("NFC", secret)
    return hashlib.sha256(composed.encode(errors="backslashreplace")).digest()


class _LoginBody(Struct):
    password: str


class AccessControl:
    """Protects every path that is not in `public_paths`, so a new route is protected by default.

    With a `password`, a request needs it or a session. Without one, `Host` must be a loopback name.
    """

    def __init__(self, password: str, port: int, public_paths: set[str]) -> None:
        self.trusted_transports = WeakSet[BaseTransport]()
        """The connections that have authenticated."""
        self._authenticator = Authenticator(password) if password else None
        self._public_paths, self._limiter = public_paths, RequestLimiter()
        # Cookies are not isolated by port, and two services may run on one host.
        self._cookie_name = f"edgeexit-{port}"

    def install_middleware(self, app: web.Application) -> None:
        @web.middleware
        async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
            self._authorize_request(request)
            return await handler(request)

        app.middlewares.append(check_access)
        app.on_response_prepare.append(_add_headers)
        app.add_routes(
            [
                web.post("/api/login", self._handle_login),
                web.post("/api/logout", self._handle_logout),
            ]
        )

    def _authorize_request(self, request: web.Request) -> None:
        # Behind a proxy all clients have one address, so authenticated ones get a separate quota.
        client = request.remote, request.transport in self.trusted_transports
        if wait_s := self._limiter.count_request(client, time.monotonic()):
            raise _create_rate_error("requests", wait_s)
        host = request.headers.get("Host", "").lower()
        # DNS rebinding can point another site's name at 127.0.0.1, but cannot forge `Host`.
        is_loopback = host in _LOOPBACK_HOSTS or host.rpartition(":")[0] in _LOOPBACK_HOSTS
        if not self._authenticator and not is_loopback:
            raise ApiError(
                403, "Without a password the host name must be localhost. Set one under [web]."
            )
        if request.path in self._public_paths:
            return
        origin = request.headers.get("Origin", f"http://{host}").lower()
        fetch_site = request.headers.get("Sec-Fetch-Site", "none")
        if origin.partition("://")[2] != host or fetch_site not in ("same-origin", "none"):
            raise ApiError(
                403, "Cross-site requests are forbidden. A proxy must preserve the Host header."
            )
        if self._authenticator and request.path != "/api/login":
            token = request.cookies.get(self._cookie_name, "")
            if not self._authenticator.has_session(token, time.monotonic()):
                self._require_password(self._authenticator, _parse_password(request), request)
            if request.transport:
                self.trusted_transports.add(request.transport)

    def _require_password(
        self, authenticator: Authenticator, password: str | None, request: web.Request
    ) -> None:
        address, now = request.remote or "", time.monotonic()
        # Never "Basic": a browser would cache the password and send it automatically.
        challenge = {"WWW-Authenticate": "Bearer"}
        if password is None:
            raise ApiError(401, "A password is required.", challenge)
        if wait_s := authenticator.get_lockout_s(address, now):
            raise _create_rate_error("wrong passwords", wait_s)
        if not authenticator.check_password(password, address, now):
            raise ApiError(401, "The password is incorrect.", challenge)

    async def _handle_login(self, request: web.Request) -> web.Response:
        login, response = (
            await responses.parse_body(request, _LoginBody),
            responses.send_no_content(),
        )
        if self._authenticator:
            self._require_password(self._authenticator, login.password, request)
            response.set_cookie(
                self._cookie_name,
                self._authenticator.open_session(time.monotonic()),
                max_age=SESSION_LIFETIME_S,
                httponly=True,
                samesite="Strict",
                secure=request.headers.get("Origin", "").startswith("https:"),
            )
        return response

    async def _handle_logout(self, request: web.Request) -> web.Response:
        response = responses.send_no_content()
        if self._authenticator:
            self._authenticator.close_session(request.cookies.get(self._cookie_name, ""))
            response.del_cookie(self._cookie_name)
        return response


def _create_rate_error(subject: str, wait_s: int) -> ApiError:
    message = f"Too many {subject}. Try again in {wait_s} s."
    return ApiError(429, message, {"Retry-After": str(wait_s)})


def _parse_password(request: web.Request) -> str | None:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).decode().partition(":")[2]
    return credentials if scheme.lower() == "bearer" else None


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "edgeexit"
    for name, value in _DEFAULT_HEADERS.items():
        response.headers.setdefault(name, value)
