"""Who may use the server.

With a key, whoever has it. Without one, the danger is a web page in the user's own browser. It can post to
the loopback, and then names itself in Origin. Or it can point its own domain at the loopback, and then that
domain is in Host.
"""

import hmac
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from . import log
from .failures import Failure
from .replies import error_response

_HOST_AND_PORT = re.compile(r"\[?(?P<name>[^\[\]]*?)\]?(:\d+)?")
_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _host_name(host: str) -> str:
    found = _HOST_AND_PORT.fullmatch(host.lower())
    return found["name"] if found else host


@dataclass(frozen=True)
class Access:
    key: str | None = None
    hosts: tuple[str, ...] = ()  # the server's names, besides localhost and its addresses
    origins: tuple[str, ...] = ()  # the pages that may call it, besides those on the loopback

    def middleware(self) -> list[Middleware]:
        """A browser's preflight never has the key, so CORS answers it before the key is checked."""
        origins = ".*" if self.key else self._origin_pattern()
        cors = Middleware(
            CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"]
        )
        if self.key:
            return [cors, Middleware(_Guard, self._check_key)]
        return [Middleware(_Guard, self._check_page), cors]

    def _origin_pattern(self) -> str:
        return "|".join([_LOCAL_ORIGIN, *(re.escape(each.lower().rstrip("/")) for each in self.origins)])

    def _check_key(self, path: str, headers: Headers) -> Failure | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        key = str(self.key).encode()
        if path == "/health" or any(hmac.compare_digest(each.encode("latin-1"), key) for each in given):
            return None
        message = (
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        )
        return Failure(401, "invalid_api_key", message)

    def _check_page(self, path: str, headers: Headers) -> Failure | None:
        host, origin = _host_name(headers.get("host", "localhost")), headers.get("origin")
        # Nobody can point an address elsewhere, as they can a name.
        if not (host == "localhost" or _is_address(host) or host in map(_host_name, self.hosts)):
            message = f"the Host '{host:.80}' is not allowed; start the server with --allow-host or --api-key"
            return Failure(403, "foreign_host", message)
        if origin is not None and not re.fullmatch(self._origin_pattern(), origin):
            message = (
                f"the Origin '{origin:.80}' is not allowed; start the server with --allow-origin or --api-key"
            )
            return Failure(403, "foreign_origin", message)
        return None


class _Guard:
    def __init__(self, app: ASGIApp, check: Callable[[str, Headers], Failure | None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        if failure := self._check(scope["path"], request.headers):
            log.failed("A request was turned away:", failure)
            await error_response(request, failure)(scope, receive, send)
        else:
            await self._app(scope, receive, send)
