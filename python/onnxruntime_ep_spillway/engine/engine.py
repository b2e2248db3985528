"""A model on a device, which any number of threads can ask. One thread of its own runs the scheduler."""

import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import SpillwayError
from ..events import Load, Progress
from ..families.header import Header
from ..options import OffloadOptions, Statistics
from ..provider import Device
from ..sources.checks import blaming, require
from ..sources.exports import Export
from .batch import Backend
from .exported import ExportedBackend
from .paged import PagedBackend
from .requests import Drawn, Generation, Request, Routing, Scoring
from .scheduler import Scheduler
from .sizes import CHUNK, Limits
from .speculation import Speculator, capture_drafts

T = TypeVar("T")

_AHEAD = 256  # tokens by which a reply may lead its reader


def open_backend(
    model: Header | Export,
    device: Device,
    offload: OffloadOptions,
    dtype: str,
    limits: Limits,
    speculative: bool = False,
    modest: bool = False,
    beside_bytes: int = 0,
) -> Backend:
    backend: Backend
    with blaming(model.path):
        if isinstance(model, Header):
            backend = PagedBackend(
                model,
                device,
                offload,
                dtype,
                limits,
                speculative=speculative,
                modest=modest,
                beside_bytes=beside_bytes,
            )
        else:
            require(limits.sequences in (None, 1), "an export runs one sequence at a time")
            for name in ("cache_tokens", "host_cache_bytes"):
                require(
                    getattr(limits, name) is None, f"{name} does not apply to an export, which has one cache"
                )
            require(not limits.cache_bits, "kv_cache does not apply to an export, whose graph sets its type")
            backend = ExportedBackend(model, device, offload, dtype, speculative)
        if speculative:
            capture_drafts(backend)
    return backend


class _Worker:
    """Between steps it runs what other threads have sent.

    It must not refer to the engine, whose end stops it.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting, self._stopped = threading.Lock(), False
        self.arriving: set[Request] = set()  # sent, but not yet with the scheduler

    def take(self, request: Request) -> None:
        self._scheduler.add(request)
        self.arriving.discard(request)

    def send(self, work: Callable[[], object]) -> None:
        with self._starting:
            require(not self._stopped, "the model is closed")
            if not (self._thread and self._thread.is_alive()):  # a forked process has lost it
                self._thread = threading.Thread(target=self._serve, name="spillway-engine", daemon=True)
                self._thread.start()
        self._inbox.put(work)

    def wake(self) -> None:
        """Safe within a finalizer."""
        self._inbox.put(bool)

    def stop(self) -> None:
        self._stopped = True
        self._inbox.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        busy = False
        while True:
            while not (busy and self._inbox.empty()):
                if (work := self._inbox.get()) is None:
                    return self._scheduler.abandon(SpillwayError("the model is closed"))
                work()
                busy = True
                del work
            try:
                busy = self._scheduler.step()
            except Exception as error:  # such as a lost device; no client may be left waiting
                self._scheduler.abandon(error)
                busy = False


class Engine:
    def __init__(
        self, model: Header | Export, backend: Backend, speculator: Speculator | None = None
    ) -> None:
        self.path: Path = model.path
        self.context, self.backend = backend.context, backend
        self._experts = model.experts if isinstance(model, Header) else None
        self.scheduler = Scheduler(backend, CHUNK[backend.session.device.kind], speculator)
        self._worker = _Worker(self.scheduler)
        weakref.finalize(self, self._worker.stop)

    def between_steps(self, work: Callable[[], T]) -> T:
        """Runs this on the scheduler's thread, and waits for it."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        self._worker.send(attempt)
        return outcome.result()

    def check(self, tokens: Sequence[int]) -> None:
        require(len(tokens) <= self.context, f"{len(tokens)} tokens do not fit the context of {self.context}")
        known = min(tokens) >= 0 and max(tokens) < self.backend.vocabulary
        require(known, f"token ids must be 0 to {self.backend.vocabulary - 1}")

    def submit(self, request: Request) -> Request:
        self._worker.arriving.add(request)
        self._worker.send(partial(self._worker.take, request))
        return request

    def load(self) -> Load:
        requests = {*self._worker.arriving.copy(), *self.scheduler.requests()}
        running = sum(request.place is not None for request in requests)
        return Load(running, len(requests) - running)

    def receive(self, request: Request) -> Any:
        """The request's next answer, or None after its last."""
        answer = request.outbox.get()
        if isinstance(answer, Exception):
            raise SpillwayError(f"{self.path}: {str(answer) or type(answer).__name__}") from answer
        return answer

    def cancel(self, request: Request) -> None:
        """From any thread. Whoever waits for it gets None, before the running step ends."""
        request.cancelled = True
        request.outbox.put(None)
        self._worker.wake()

    def answers(self, request: Request) -> Iterator[Any]:
        """Of a request that has been submitted. It is cancelled when the iterator is closed or dropped."""
        try:
            while (answer := self.receive(request)) is not None:
                yield answer
        finally:
            self.cancel(request)

    def generate(self, request: Generation) -> Generator[Drawn | Progress, None, None]:
        """A reply that nobody reads pauses, and gives up its place to others."""
        request.allowed = request.prompt + _AHEAD
        for answer in self.answers(self.submit(request)):
            request.allowed += isinstance(answer, Drawn)
            if len(request.tokens) >= request.allowed - 1:
                self._worker.wake()
            yield answer
            request.rest_after(answer)

    def logits(self, tokens: list[int], rows: int = 1) -> NDArray[np.float32]:
        """[rows, vocabulary]: what follows each of the last `rows` tokens."""
        require(1 <= rows <= len(tokens), f"cannot give {rows} rows of logits for {len(tokens)} tokens")
        self.check(tokens)
        parts = list(self.answers(self.submit(Scoring(tokens, rows))))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def routes(self, tokens: list[int]) -> NDArray[np.uint16]:
        """[tokens, layers, top_k]: the ids of the chosen experts, best first. Ties go to the lower id."""
        assert self._experts
        self.check(tokens)
        self.forget()
        return np.concatenate(
            [self._experts.choose(part) for part in self.answers(self.submit(Routing(tokens)))]
        )

    def forget(self) -> None:
        """The next request reuses nothing. None may be running."""
        self.between_steps(self.backend.forget)

    def statistics(self) -> Statistics:
        return self.backend.session.attachment.statistics()
