"""One request to the model over HTTP, from its body to its last byte."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ..errors import SpillwayError
from ..events import Done
from . import log
from .bodies import decode
from .failures import Failure, HungUp, refusal
from .job import Job
from .query import Json, Query, Writer
from .replies import error_response, json_response
from .service import Service

LARGEST_BODY = 32 * 2**20
BODY_SECONDS = 120  # for a body to arrive
STALL_SECONDS = 300  # for a client to read on, once the connection's buffers are full
KEEP_ALIVE_SECONDS = 5

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]

Reader = Callable[[Json, str], tuple[Query, Writer]]


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application. One that `counts` answers with the prompt's length, and runs nothing."""

    service: Service
    read: Reader
    counts: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, Request(scope, receive), send).run()


async def _read_body(request: Request) -> bytearray:
    too_large = Failure(413, "request_too_large", f"the body is over the limit of {LARGEST_BODY >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > LARGEST_BODY:
                    raise too_large
    except ClientDisconnect:
        raise HungUp from None
    except TimeoutError:
        raise Failure(408, "request_timeout", f"the body did not arrive within {BODY_SECONDS} s") from None
    return body


class _Exchange:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self._endpoint, self._service, self._request, self._send = endpoint, endpoint.service, request, send
        self._route, self._started = request.scope["path"], time.monotonic()
        self._streaming: Writer | None = None  # once the status has been sent

    async def run(self) -> None:
        try:
            with self._service.admission():
                await self._answer()
        except Failure as failure:
            await self._fail(failure)
        except SpillwayError as error:
            await self._fail(refusal(error))
        except Exception as error:
            await self._fail(log.internal_failure(error))

    async def _answer(self) -> None:
        query, writer = self._endpoint.read(decode(await _read_body(self._request)), self._service.model.name)
        log.no_effect(self._route, query.ignored)
        if self._endpoint.counts:
            tokens = await self._service.count_tokens(query)
            self._service.metrics.count(self._route, 200)
            return await self._respond({"input_tokens": tokens})
        with self._service.running(query) as job:
            watcher = asyncio.create_task(self._watch(job))
            try:
                await job.accepted()
                await (self._stream if query.stream else self._gather)(job, writer)
            finally:
                watcher.cancel()

    async def _watch(self, job: Job) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        job.stop(HungUp())

    async def _gather(self, job: Job, writer: Writer) -> None:
        while True:
            for event in await job.take():
                writer.write(event)
                if isinstance(event, Done):
                    self._record(event)
                    return await self._respond(writer.whole())

    async def _stream(self, job: Job, writer: Writer) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = writer
        await self._write(writer.start())
        keep_alive_at = time.monotonic() + KEEP_ALIVE_SECONDS
        while True:
            events = await job.take(keep_alive_at - time.monotonic())
            data = b"".join(map(writer.write, events))
            if events and isinstance(events[-1], Done):
                self._record(events[-1])
                return await self._write(data, last=True)
            if data or time.monotonic() >= keep_alive_at:
                await self._write(data or writer.keep_alive())
                keep_alive_at = time.monotonic() + KEEP_ALIVE_SECONDS

    async def _write(self, data: bytes, last: bool = False) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        except TimeoutError:
            if not last:
                raise HungUp("stopped_reading") from None

    async def _respond(self, body: Json) -> None:
        await json_response(body)(self._request.scope, self._request.receive, self._send)

    def _record(self, done: Done) -> None:
        seconds = time.monotonic() - self._started
        self._service.metrics.add(done.usage, seconds)
        self._service.metrics.count(self._route, 200)
        log.finished(self._route, done.usage, seconds)

    async def _fail(self, failure: Failure) -> None:
        self._service.metrics.count(self._route, failure.status)
        log.failed(self._route, failure)
        if isinstance(failure, HungUp):
            return
        if self._streaming:
            await self._write(self._streaming.fail(failure), last=True)
        else:
            await error_response(self._request, failure)(
                self._request.scope, self._request.receive, self._send
            )
