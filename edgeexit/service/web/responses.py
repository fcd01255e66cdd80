"""Request parsing, response constructors, and the middleware that converts errors to JSON."""

import asyncio
import codecs
import logging
from collections.abc import Awaitable
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from edgeexit.errors import EdgeExitError
from edgeexit.storage.dataset import ImageNotFoundError

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16_384
READ_TIMEOUT_S = 30.0
_REMEDIES_BY_STATUS = {413: f"A JSON body takes at most {MAX_BODY_BYTES // 1000} kB."}
_T = TypeVar("_T")


class ApiError(Exception):
    """An error that is returned to the client with an HTTP `status`."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


def send_json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def send_jpeg(body: bytes, is_cacheable: bool = True) -> web.Response:
    headers = {"Cache-Control": "private, max-age=3600"} if is_cacheable else None
    return web.Response(body=body, content_type="image/jpeg", headers=headers)


def send_no_content() -> web.Response:
    return web.Response(status=204)


async def read_with_timeout(pending_read: Awaitable[bytes]) -> bytes:
    try:
        return await asyncio.wait_for(pending_read, READ_TIMEOUT_S)
    except TimeoutError:
        raise ApiError(408, "Reading the request's body timed out. Send it again.") from None


async def parse_body(request: web.Request, struct_type: type[_T]) -> _T:
    try:
        text = await read_with_timeout(request.read())
        return msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=struct_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON for this route: {error}.") from None


def parse_query(request: web.Request, struct_type: type[_T]) -> _T:
    try:
        return msgspec.convert(dict(request.query), struct_type, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The query is invalid: {error}.") from None


@web.middleware
async def handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Convert every exception to an error status with the body `{"error": message}`."""
    try:
        return await handler(request)
    except ApiError as error:
        response = send_json({"error": str(error)}, error.status)
        response.headers.update(error.headers)
        return response
    except web.HTTPException as error:
        remedy = _REMEDIES_BY_STATUS.get(
            error.status, "Check the method and the path in docs/web.md."
        )
        return send_json({"error": f"{error.reason}. {remedy}"}, error.status)
    except (web.RequestPayloadError, HttpProcessingError):
        return send_json({"error": "The request's body is damaged. Send it again."}, 400)
    except EdgeExitError as error:
        status = 404 if isinstance(error, ImageNotFoundError) else 400
        return send_json({"error": str(error)}, status)
    except ConnectionError:
        raise
    except OSError as error:
        remedy = "Check the free space and the permissions."
        return send_json(
            {"error": f"{error.filename or 'A file'}: {error.strerror}. {remedy}"}, 500
        )
    except Exception:
        log.exception("The web server failed on a %s request.", request.method)
        return send_json({"error": "The service failed on this request. See its journal."}, 500)
