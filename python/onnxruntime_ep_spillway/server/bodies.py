"""Checks a request's JSON against an API's declared fields, and finds those that it does not declare."""

from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct

from ..errors import SpillwayError
from ..sources.checks import blaming, require
from .query import Json

S = TypeVar("S", bound=Struct)


def decode(body: bytes | bytearray) -> Json:
    """Clients send null for a parameter that they leave to its default."""
    with blaming("the body", UnicodeError, msgspec.MsgspecError, RecursionError):
        value = msgspec.json.decode(body.decode("utf-8-sig"))
    require(isinstance(value, dict), "the body must be a JSON object")
    return {name: item for name, item in value.items() if item is not None}


def parse(body: Json, kind: type[S]) -> tuple[S, list[str]]:
    """Also returns the names of the fields that `kind` lacks, such as "messages.content.cache_control"."""
    with blaming("the body", msgspec.ValidationError):
        parsed = msgspec.convert(body, kind)
    return parsed, list(dict.fromkeys(_undeclared(body, parsed, "")))


def _undeclared(given: Any, parsed: Any, path: str) -> Iterator[str]:
    if isinstance(parsed, list) and parsed and isinstance(parsed[0], Struct):
        for pair in zip(given, parsed, strict=True):
            yield from _undeclared(*pair, path)
    elif isinstance(parsed, Struct):
        for name, value in given.items():
            if name not in parsed.__struct_fields__:
                if value not in (None, [], {}):
                    yield path + name
            elif isinstance(value, list | dict):
                yield from _undeclared(value, getattr(parsed, name), f"{path}{name}.")


def refuse_parameters(body: Json, **harmless: Any) -> None:
    """For those whose loss would give a wrong reply. Each may have its harmless value, and is taken out."""
    for name, allowed in harmless.items():
        other = "" if allowed is None else f" with any value but {msgspec.json.encode(allowed).decode()}"
        require(body.pop(name, allowed) == allowed, f"the parameter '{name}' is not supported{other}")


def refuse_content(kind: str) -> NoReturn:
    raise SpillwayError(f"content of type '{kind:.80}' is not supported: this server takes only text")
