"""Responses that are not streams."""

import msgspec
from starlette.requests import HTTPConnection
from starlette.responses import Response

from .failures import Failure
from .query import Json

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def json_response(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def speaks_anthropic(request: HTTPConnection) -> bool:
    return request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers


def error_response(request: HTTPConnection, failure: Failure) -> Response:
    body = failure.for_anthropic() if speaks_anthropic(request) else failure.for_openai()
    return json_response(body, failure.status)
