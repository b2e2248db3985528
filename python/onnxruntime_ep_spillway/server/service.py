"""The model behind the routes, with the limit on how many requests it has at once."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ..events import Events
from .failures import Failure, HungUp
from .job import Job
from .metrics import Metrics
from .query import Query

if TYPE_CHECKING:
    from .._model import Model

_SHAPING_THE_PROMPT = ("tools", "tool_choice", "think", "template_arguments")
# A chunk costs the same however many tokens it has, so with more replies each one's chunks get rarer.
_CHUNKS_A_SECOND, _SHORTEST_INTERVAL, _LONGEST_INTERVAL = 160, 0.025, 0.1


def _ending() -> Failure:
    return Failure(503, "shutting_down", "the server is shutting down")


class Service:
    """Its methods are for the event loop. Whatever may take long runs on a thread."""

    def __init__(self, model: "Model", most_requests: int) -> None:
        self.model, self.metrics = model, Metrics(model)
        self._most_requests, self._requests = most_requests, 0
        self._threads = ThreadPoolExecutor(most_requests, "spillway-request")
        self._jobs: set[Job] = set()
        self._aborted = False

    @contextmanager
    def admission(self) -> Iterator[None]:
        if self._requests >= self._most_requests:
            message = f"the queue is full: the server has its limit of {self._most_requests} requests"
            raise Failure(429, "queue_full", message + " (--max-requests)")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    @contextmanager
    def running(self, query: Query) -> Iterator[Job]:
        """However the block ends, the reply's sequence is freed."""
        if self._aborted:
            raise _ending()
        job = Job(query.stream)
        self._jobs.add(job)
        try:
            self._pace()
            self._threads.submit(job.run, partial(self._begin, query))
            yield job
        finally:
            self._jobs.remove(job)
            self._pace()
            job.stop(HungUp())

    async def count_tokens(self, query: Query) -> int:
        options = {name: query.options[name] for name in _SHAPING_THE_PROMPT}
        count = partial(self.model.count_tokens, query.messages or [], **options)
        return await asyncio.wrap_future(self._threads.submit(count))

    def abort(self) -> None:
        """Ends every reply with an error that its client can see."""
        self._aborted = True
        for job in self._jobs:
            job.stop(_ending())

    def _pace(self) -> None:
        interval = min(max(len(self._jobs) / _CHUNKS_A_SECOND, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        for job in self._jobs:
            job.pace(interval)

    def _begin(self, query: Query) -> Events:
        if query.messages is None:
            return self.model.complete(query.prompt, **query.options)
        return self.model.chat(query.messages, **query.options)
