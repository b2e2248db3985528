"""The one request that every API is translated to, and what writes the reply in that API's form."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..events import Event
from .failures import Failure

Json = dict[str, Any]


@dataclass(kw_only=True)
class Query:
    """A conversation for `Model.chat`, or else a prompt for `Model.complete`."""

    messages: list[Json] | None = None
    prompt: str | list[int] = ""
    options: Json  # that method's keyword arguments
    stream: bool
    ignored: list[str] = field(default_factory=list)  # the parameters that have no effect


class Writer(ABC):
    """Takes a reply's events in order. What its methods return as bytes goes to a client that streams."""

    def start(self) -> bytes:
        return b""

    @abstractmethod
    def write(self, event: Event) -> bytes: ...

    @abstractmethod
    def keep_alive(self) -> bytes:
        """An event that adds nothing. A comment would not do: some clients time the gaps between events."""

    @abstractmethod
    def fail(self, failure: Failure) -> bytes:
        """Ends a stream whose status has been sent."""

    @abstractmethod
    def whole(self) -> Json:
        """After Done: the body for a client that does not stream."""


def server_event(data: Json, named: bool = False) -> bytes:
    """In the format of server-sent events. A named one has its type for a name."""
    name = b"event: %b\n" % data["type"].encode() if named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
