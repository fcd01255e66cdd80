import base64
import logging
import random
import re
import socket
from contextlib import ExitStack, suppress
from http.client import HTTPException
from pathlib import Path

import psutil
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.service.web import auth, responses, server
from edgeexit.service.web.api import ServiceApi
from edgeexit.service.web.auth import Authenticator, RequestLimiter
from edgeexit.service.web.frame_cache import FrameCache
from edgeexit.service.web.teaching_api import TeachingApi
from tests.waiting import wait_until

PASSWORD_TABLE = 'port = 0\npassword = "hunter2"'
BEARER = {"Authorization": "Bearer hunter2"}


def list_routes(live_service):
    return [
        *ServiceApi(FrameCache(live_service.service)).get_routes(),
        *TeachingApi(live_service.service).get_routes(),
    ]


def get_listening_addresses(live_service):
    sockets = psutil.Process().net_connections()
    return {
        s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == live_service.port
    }


def test_access_without_password_requires_loopback_host_and_same_origin(live_service):
    live_service.start()
    assert get_listening_addresses(live_service) == {"127.0.0.1"}
    for host in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8080"):
        assert live_service.send_request("/api/status", headers={"Host": host}).status == 200
    for host in ("example.test:8080", "localhost.example.test", "127.0.0.1.example.test:80", ""):
        for path in ("/", "/api/view.jpg", "/metrics"):
            assert live_service.send_request(path, headers={"Host": host}).status == 403
    for cross_site_headers in (
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert (
            live_service.send_request(
                "/api/mode", "PUT", {"mode": "eco"}, cross_site_headers
            ).status
            == 403
        )
    assert '"eco"' not in live_service.path.read_text()


def test_routes_with_password_are_documented_and_protected_except_health(live_service):
    live_service.start(web=PASSWORD_TABLE)
    assert get_listening_addresses(live_service) <= {"::", "0.0.0.0"}
    manual = (Path(__file__).parents[3] / "docs" / "web.md").read_text(encoding="utf-8")
    for route in list_routes(live_service):
        response = live_service.send_request(re.sub(r"\{.*?\}", "x", route.path), route.method)
        assert response.status == (200 if route.path == "/health" else 401), route
        assert (
            f"`{route.method} " + re.sub(r"\{(\w+).*?\}", lambda m: m[1].upper(), route.path)
            in manual
        )
    basic = {"Authorization": "Basic " + base64.b64encode(b"any:hunter2").decode()}
    for headers in (BEARER, basic):
        response = live_service.send_request("/api/view.jpg", headers=headers)
        assert response.status == 200
        assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert (
        live_service.send_request("/api/status", headers={"Authorization": "Basic !é"}).status
        == 401
    )


def test_session_logout_or_password_change_invalidates_it(live_service):
    def log_in():
        cookie = live_service.send_request("/api/login", "POST", {"password": "hunter2"}).headers[
            "Set-Cookie"
        ]
        assert "HttpOnly" in cookie
        assert "SameSite=Strict" in cookie
        return {"Cookie": cookie.partition(";")[0]}

    live_service.start(web=PASSWORD_TABLE)
    first, second = log_in(), log_in()
    assert live_service.send_request("/api/logout", "POST", headers=first).status == 204
    assert live_service.send_request("/api/status", headers=first).status == 401
    assert live_service.send_request("/api/status", headers=second).status == 200
    live_service.write_config(web=f'port = {live_service.port}\npassword = "another"')

    def is_session_rejected():
        with suppress(OSError, HTTPException):  # The server is restarting.
            return live_service.send_request("/api/status", headers=second).status == 401

    wait_until(is_session_rejected, interval=0.05)


def test_lockout_counts_failures_of_login_and_header(live_service):
    live_service.start(web=PASSWORD_TABLE)
    statuses = [
        live_service.send_request("/api/login", "POST", {"password": "no"}).status for _ in range(3)
    ]
    statuses += [
        live_service.send_request("/metrics", headers={"Authorization": "Bearer no"}).status
        for _ in "12"
    ]
    assert statuses == [401] * 5
    blocked = live_service.send_request("/api/status", headers=BEARER)
    assert blocked.status == 429
    assert 0 < int(blocked.headers["Retry-After"]) <= 60
    assert (
        live_service.send_request("/api/status", headers=BEARER, source="127.0.0.2").status == 200
    )


@given(st.integers(), st.integers(1, 20))
def test_authenticator_failures_per_minute_stay_within_limits(seed, client_count):
    rng = random.Random(seed)
    attempts = [(rng.randrange(client_count), rng.random()) for _ in range(200)]
    authenticator, now, failures = Authenticator("correct"), 0.0, []
    assert authenticator.check_password("correct", "owner", now)
    for address, delay_s in attempts:
        now += delay_s
        if not authenticator.get_lockout_s(str(address), now):
            assert not authenticator.check_password("wrong", str(address), now)
            failures.append((now, address))
        recent = [client for time, client in failures if now - time < 60]
        assert len(recent) <= auth.MAX_TOTAL_FAILURES
        assert recent.count(address) <= auth.MAX_FAILURES_PER_ADDRESS
        assert not authenticator.get_lockout_s("owner", now)
    assert not authenticator.get_lockout_s("0", now + 61)


def test_rate_limit_exceeded_rejects_only_that_client(live_service, monkeypatch):
    monkeypatch.setattr(auth, "MAX_REQUESTS", 3)
    monkeypatch.setattr(auth, "REQUEST_WINDOW_S", 600)
    live_service.start()
    results = [live_service.send_request("/api/setup") for _ in range(4)]
    assert [response.status for response in results] == [200, 200, 200, 429]
    assert 0 < int(results[-1].headers["Retry-After"]) <= 600
    assert live_service.send_request("/api/setup", source="127.0.0.2").status == 200


def test_rate_limit_after_window_allows_requests():
    limiter = RequestLimiter()
    delays = [limiter.count_request("a", 0) for _ in range(auth.MAX_REQUESTS + 1)]
    assert delays[-2:] == [0, auth.REQUEST_WINDOW_S]
    assert limiter.count_request("a", delays[-1]) == 0


def test_password_matches_in_either_unicode_form():
    assert Authenticator("cafe\u0301").check_password("caf\u00e9", "owner", 0)


def test_request_malformed_chunked_body_does_not_hang(live_service, caplog, monkeypatch):
    monkeypatch.setattr(responses, "READ_TIMEOUT_S", 0.1)
    live_service.start()
    with (
        socket.create_connection(("127.0.0.1", live_service.port), 30) as client,
        client.makefile("rb") as stream,  # One `recv` could return both responses.
    ):
        client.sendall(
            b"PUT /api/mode HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n"
            b"Expect: 100-continue\r\n\r\n"
        )
        assert b" 100 " in stream.readline()
        assert stream.readline() == b"\r\n"
        client.sendall(b"not a size\r\n")
        assert re.match(b"HTTP/1.1 40[08] ", stream.readline())
    assert "failed" not in caplog.text


def test_session_after_lifetime_expires():
    authenticator = Authenticator("correct")
    token = authenticator.open_session(0)
    assert authenticator.has_session(token, auth.SESSION_LIFETIME_S - 1)
    assert not authenticator.has_session(token, auth.SESSION_LIFETIME_S)


def test_connection_limit_evicts_unauthenticated_clients_first(live_service, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 5)
    live_service.start(web=PASSWORD_TABLE)
    with ExitStack() as stack:

        def connect(path):
            client = stack.enter_context(
                socket.create_connection(("127.0.0.1", live_service.port), 30)
            )
            client.sendall(request.replace(b"PATH", path))
            assert b"200 OK" in client.recv(9999)
            return client

        request = b"HEAD PATH HTTP/1.1\r\nHost: pi\r\nAuthorization: Bearer hunter2\r\n\r\n"
        user, anonymous_clients = connect(b"/api/status"), [connect(b"/health") for _ in range(8)]
        assert anonymous_clients[0].recv(1) == b""
        user.sendall(request.replace(b"PATH", b"/api/status"))
        assert b"200 OK" in user.recv(9999)


def test_secrets_appear_in_no_response_or_log(live_service, broker, caplog):
    caplog.set_level(logging.INFO)
    live_service.start(
        f'on_event = {{webhook = "http://me:hunter2@127.0.0.1:{broker.port}/hunter2"}}',
        web=PASSWORD_TABLE,
        camera='source = "rtsp://me:hunter2@127.0.0.1/hunter2"',
        mqtt=f'host="127.0.0.1"\nport={broker.port}\nname="a"\nusername="me"\npassword="hunter2"',
    )
    wait_until(lambda: "mqtt" in live_service.status.problems)
    with socket.create_connection(("127.0.0.1", live_service.port), 30) as client:
        client.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer hunter2\x01\r\n\r\n")
        assert b" 400 " in client.recv(9999)
    paths = [route.path for route in list_routes(live_service) if route.method == "GET"]
    bodies = b"".join(live_service.send_request(path, headers=BEARER).body for path in paths)
    live_service.stop()
    assert b"MQTT broker" in bodies
    assert b"hunter2" not in bodies
    assert "hunter2" not in caplog.text + repr(live_service.service.active_config.config)
