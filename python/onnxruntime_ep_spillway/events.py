"""What `Model.chat` and `Model.complete` yield."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class Usage:
    """The work behind one reply. The prefill yields the first token, and decode steps the others."""

    reused_tokens: int = 0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    stop: Literal["end", "max_tokens", "context", "stop"] | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    output_tokens: int = 0  # all that were drawn, with the one that ends the reply
    reasoning_tokens: int = 0  # those of them that are reasoning, or the tags around it


@dataclass(frozen=True)
class Load:
    """How many requests a model has."""

    running: int
    waiting: int


@dataclass(frozen=True)
class Progress:
    """How many of the prompt's tokens have run, or came from the cache."""

    done: int
    total: int


@dataclass(frozen=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """A piece of what the model thinks before it answers, without the tags around that."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """The model asks for a tool to be run. The result goes back in a message with this id."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Logprob:
    """A token and the logarithm of its probability, as the model gives it before any sampling setting."""

    token: int
    data: bytes  # its text in UTF-8, which may be a part of a character
    logprob: float
    alternatives: tuple["Logprob", ...] = ()  # the likeliest tokens at its place, falling


@dataclass(frozen=True)
class Done:
    """The last event of a reply."""

    usage: Usage
    stop_string: str | None = None  # the one that ended it


Event = Progress | Reasoning | Text | ToolCall | Logprob | Done

USUAL_INTERVAL = 0.01


class Events:
    """The events of one reply. It starts to run when the first is asked for.

    A reader that has caught up sleeps for `interval` seconds before it waits for the next token. That spares
    the engine waking it, and lending it the interpreter's lock, between two steps.
    """

    def __init__(
        self,
        events: Generator[Event, None, None],
        cancel: Callable[[], None],
        set_interval: Callable[[float], None],
    ) -> None:
        self._events, self._cancel, self._set_interval = events, cancel, set_interval
        self._cancelled, self._interval = False, USUAL_INTERVAL

    @property
    def interval(self) -> float:
        """Any thread may change it at any time."""
        return self._interval

    @interval.setter
    def interval(self, seconds: float) -> None:
        self._interval = seconds
        self._set_interval(seconds)

    def __iter__(self) -> "Events":
        return self

    def __next__(self) -> Event:
        if not self._cancelled:
            event = next(self._events)
            if not self._cancelled:
                return event
        self._events.close()
        raise StopIteration

    def cancel(self) -> None:
        """Frees the reply's sequence. Any thread may call this. The reader gets no more events, nor Done."""
        self._cancelled = True
        self._cancel()

    close = cancel  # for contextlib.closing
