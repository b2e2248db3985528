"""Replies in gpt-oss's format, Harmony: several messages, each with a header that names its channel."""

import re
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple

from ..sources.special_tokens import HARMONY_MARKS
from .reasoning import split_reasoning
from .tokenizer import Tokenizer

_OPEN, _CLOSE = "<think>\n", "\n</think>\n\n"
_TO = " to="


class Marks(NamedTuple):
    start: int
    channel: int
    message: int
    end: int


def find_marks(tokenizer: Tokenizer) -> Marks:
    return Marks(*(tokenizer.special.spellings[mark] for mark in HARMONY_MARKS))


class Header(NamedTuple):
    channel: str
    recipient: str = ""
    rest: str = ""  # what follows the channel's name

    @staticmethod
    def read(tokenizer: Tokenizer, tokens: list[int]) -> "Header":
        mark = find_marks(tokenizer).channel
        data = b"".join(b"\0" if token == mark else tokenizer.token_bytes(token) or b" " for token in tokens)
        text = data.decode(errors="replace")
        recipient = re.search(r"\bto=(?!assistant\b)([^\s\0]+)", text)
        channel = re.search(r"\0\s*(\w*)([^\0]*)\Z", text)
        return Header(
            channel[1] if channel else "", recipient[1] if recipient else "", channel[2] if channel else ""
        )

    @property
    def is_reasoning(self) -> bool:
        return self.channel == "analysis" and not self.recipient


def read_messages(tokenizer: Tokenizer, ids: Iterator[int]) -> Iterator[tuple[Header, Iterator[str]]]:
    """Each one's text must be read before the next. Text with no header counts as final."""
    marks = find_marks(tokenizer)
    for first in ids:
        tokens = takewhile(lambda token: token != marks.end, chain([first], ids))
        header, has_header = _begin(tokenizer, tokens, marks)
        if not has_header:
            yield Header("final"), tokenizer.stream(chain(header, tokens))
            continue
        for token in tokens:
            if token == marks.message:
                yield Header.read(tokenizer, header), tokenizer.stream(tokens)
                break
            header.append(token)
        else:  # the model has left out the mark, or was cut off
            unclosed = Header.read(tokenizer, header)
            yield unclosed, iter([unclosed.rest.strip()])


def _begin(tokenizer: Tokenizer, tokens: Iterator[int], marks: Marks) -> tuple[list[int], bool]:
    """A message's first tokens, and whether they begin a header. The prompt has written the first role."""
    seen, text = [], b""
    for token in tokens:
        seen.append(token)
        text += tokenizer.token_bytes(token)
        if token in (marks.start, marks.channel) or text.startswith(_TO.encode()):
            return seen, True
        if not _TO.encode().startswith(text):
            break
    return seen, False


def stream_reply(tokenizer: Tokenizer, ids: Iterator[int]) -> Iterator[str]:
    """As other reasoning models' replies: all but the final channel is between think tags."""
    for header, pieces in read_messages(tokenizer, ids):
        if header.channel == "final":
            yield from pieces
        elif opening := next(pieces, ""):
            yield from chain([_OPEN, opening], pieces, [_CLOSE])


def without_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """The model is trained to see only the final channel of its earlier replies, unless they call a tool."""
    split = split_reasoning(message)
    return split if "tool_calls" in message else {key: split[key] for key in message}
