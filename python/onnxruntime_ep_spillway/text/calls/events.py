"""Finds the tool calls in a reply as it streams. What is no whole call of a known tool stays text."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from ...events import Reasoning, Text, ToolCall
from ..harmony import Header
from ..tools import Tools
from .harmony import read_call
from .reader import MalformedError, Reader
from .syntax import Call, Syntax

Part = Reasoning | Text | ToolCall


class _Found(NamedTuple):
    call: Call
    source: str  # as it was written, with the blank lines before it


def _event(call: Call) -> ToolCall:
    return ToolCall(f"call_{secrets.token_hex(12)}", *call)


class CallFinder:
    """`was_cut` is a Reader's. With `only_first`, an answer that begins as text has no calls."""

    def __init__(
        self, syntax: Syntax, tools: Tools, was_cut: Callable[[], bool], only_first: bool = False
    ) -> None:
        self._syntax, self._tools = syntax, tools.parameters
        self._was_cut, self._only_first = was_cut, only_first

    def events(self, reply: Iterable[Reasoning | Text]) -> Iterator[Part]:
        """A call inside the reasoning counts if the model ends its reply with it. Else it was only a plan."""
        planned: list[_Found] = []
        for kind, group in groupby(reply, type):
            for part in self._scan((event.text for event in group), kind is Text):
                if isinstance(part, _Found) and kind is Reasoning:
                    planned.append(part)
                    continue
                yield from (Reasoning(each.source) for each in planned)
                planned.clear()
                yield _event(part.call) if isinstance(part, _Found) else kind(part)
        yield from (Reasoning(each.source) if self._was_cut() else _event(each.call) for each in planned)

    def _scan(self, pieces: Iterable[str], is_answer: bool) -> Iterator[str | _Found]:
        """White space waits for what follows it, and beside a call it is not shown."""
        reader, syntax = Reader(pieces, self._was_cut), self._syntax
        openers = syntax.openers + syntax.first_openers * is_answer
        has_text = after_call = False
        while True:
            space = reader.skip_space() if after_call or not has_text else reader.take_while("\n".__eq__)
            if not reader.peek():
                yield from [space] if space and not after_call else []
                return
            if any(map(reader.sees, openers)):
                try:
                    yield from self._calls(reader)
                    after_call = True
                    continue
                except MalformedError:
                    pass
            else:
                self._take_text(reader, openers)
            yield reader.release()
            has_text, after_call = True, False
            openers = () if self._only_first and is_answer else syntax.openers

    def _calls(self, reader: Reader) -> Iterator[_Found]:
        for call in self._syntax.read(reader, self._tools):
            if call.name not in self._tools:
                raise MalformedError
            yield _Found(call, reader.release())

    @staticmethod
    def _take_text(reader: Reader, openers: tuple[str, ...]) -> None:
        """At least a character, and then what has arrived and begins nothing else."""
        stops = {"\n", *(opener[0] for opener in openers)}
        reader.advance()
        while not reader.would_wait and reader.peek() not in stops:
            reader.advance()


def harmony_events(messages: Iterable[tuple[Header, Iterator[str]]], tools: Tools) -> Iterator[Part]:
    """Commentary without a recipient is for the user, so it is text. A blank line parts two messages."""
    seen: set[type] = set()
    for header, pieces in messages:
        if header.recipient:
            text = "".join(pieces)
            if call := _harmony_call(header.recipient, text, tools):
                yield _event(call)
                continue
            address = f"to={header.recipient}"
            pieces = iter([text if text.startswith(address) else f"{address} {text}"])
        kind = Reasoning if header.is_reasoning else Text
        for index, piece in enumerate(filter(None, pieces)):
            yield kind("\n\n" + piece if index == 0 and kind in seen else piece)
            seen.add(kind)


def _harmony_call(recipient: str, text: str, tools: Tools) -> Call | None:
    try:
        call = read_call(recipient, text)
    except MalformedError:
        return None
    return call if call.name in tools.parameters else None
