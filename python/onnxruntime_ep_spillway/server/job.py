"""Carries one reply's events from the thread that reads the model to the event loop.

The engine's thread shares the GIL with both. So they wake a few dozen times a second at most, however fast
the tokens come, and each time they pass on all that is ready.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from itertools import groupby

from ..errors import SpillwayError
from ..events import Done, Event, Events, Logprob, Reasoning, Text
from .failures import Failure, refusal
from .log import internal_failure

_MOST_UNSENT = 256  # events; then the reader waits for the client, and the engine pauses the reply


def coalesce(events: list[Event]) -> list[Event]:
    """Joins neighbouring pieces of text. Logprobs go first, so each still comes before its token's text."""
    joined: list[Event] = [event for event in events if isinstance(event, Logprob)]
    for kind, run in groupby((event for event in events if not isinstance(event, Logprob)), type):
        if kind in (Text, Reasoning):
            joined.append(kind("".join(each.text for each in run if isinstance(each, Text | Reasoning))))
        else:
            joined.extend(run)
    return joined


class Job:
    """A thread calls `run`. All else is for the event loop."""

    def __init__(self, stream: bool) -> None:
        self._stream, self._loop = stream, asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._changed = threading.Condition(threading.Lock())  # guards what follows
        self._events: Events | None = None
        self._unsent: list[Event] = []
        self._failure: Failure | None = None
        self._interval = 0.0

    def run(self, begin: Callable[[], Events]) -> None:
        try:
            if not self._failure and (events := self._accept(begin)):
                for event in events:
                    self._put(event)
        except BaseException as error:  # a panic in a Rust library is no Exception
            self.stop(internal_failure(error))

    def pace(self, interval: float) -> None:
        """For so many seconds, a reader that has caught up leaves the tokens to gather."""
        with self._changed:
            self._interval = interval
            if self._events:
                self._events.interval = interval

    def stop(self, failure: Failure) -> None:
        """Frees the reply's sequence. Whoever waits for its events gets this failure."""
        with self._changed:
            self._failure, events = self._failure or failure, self._events
            self._changed.notify()
        if events:
            events.cancel()
        self._wake()

    async def accepted(self) -> None:
        """Waits until the model has checked the request."""
        while not self._events:
            self._raise_failure()
            await self._wait(None)

    async def take(self, patience: float | None = None) -> list[Event]:
        """All the events that are ready, or none after so many seconds."""
        if not (self._unsent or self._failure):
            await self._wait(patience)
        with self._changed:
            events, self._unsent = self._unsent, []
            self._changed.notify()
        if not events:
            self._raise_failure()
        return coalesce(events)

    def _accept(self, begin: Callable[[], Events]) -> Events | None:
        try:
            events = begin()
        except SpillwayError as error:
            self.stop(refusal(error))
            return None
        with self._changed:
            if self._failure:
                events.cancel()
            self._events, events.interval = events, self._interval
        self._wake()
        return events

    def _put(self, event: Event) -> None:
        with self._changed:
            while self._stream and len(self._unsent) >= _MOST_UNSENT and not self._failure:
                self._changed.wait()
            self._unsent.append(event)
            wanted = len(self._unsent) == 1 if self._stream else isinstance(event, Done)
        if wanted:
            self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, as the server ends
            self._loop.call_soon_threadsafe(self._news.set)

    async def _wait(self, patience: float | None) -> None:
        timer = None if patience is None else self._loop.call_later(patience, self._news.set)
        await self._news.wait()
        self._news.clear()
        if timer:
            timer.cancel()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
