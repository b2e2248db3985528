"""Runs the server until a signal, and then lets the replies under way finish."""

import asyncio
import gc
import socket
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from . import log
from .access import Access
from .listening import url_of
from .routes import build_app
from .service import Service

if TYPE_CHECKING:
    from .._model import Model

_IDLE_SECONDS = 120  # longer than clients and routers keep a connection, so that they close it first
_LAST_WORDS_SECONDS = 2  # for clients to take the error that ends their replies


class Server(uvicorn.Server):
    def __init__(self, model: "Model", access: Access, most_requests: int, drain_seconds: int) -> None:
        self._service, self._drain_seconds = Service(model, most_requests), drain_seconds
        config = uvicorn.Config(
            build_app(self._service, access),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # or each full collection walks the model's tables, while every reply waits
        model = self._service.model
        for listener in sockets or ():
            where = f"on the {model.device.kind}, with a context of {model.context} tokens"
            log.say(f"Serving {model.name} {where}, at {url_of(listener)}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, it does not raise the signal again: a drained server has ended well."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._hurry)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.say(f"Stopping. Replies have {self._drain_seconds} s to finish; a second signal ends them now.")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._service.abort)
        await super().shutdown(sockets)

    def _hurry(self) -> None:
        self._service.abort()
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, setattr, self, "force_exit", True)
