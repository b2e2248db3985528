"""What `Model.chat` and `Model.complete` yield."""

from dataclasses import dataclass
from typing import Literal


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


@dataclass(frozen=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """A piece of what the model thinks before it answers, without the tags around that."""

    text: str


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


Event = Text | Reasoning | Logprob | Done
