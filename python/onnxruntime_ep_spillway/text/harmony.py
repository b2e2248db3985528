"""Replies in gpt-oss's format, Harmony: several messages, each with a header that names its channel.

Users see them as other reasoning models' replies: all but the final channel is between think tags.
"""

from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any

from ..sources.special_tokens import HARMONY_MARKS
from .reasoning import split_reasoning
from .tokenizer import Tokenizer

_OPEN, _CLOSE = "<think>\n", "\n</think>\n\n"


def stream_reply(tokenizer: Tokenizer, ids: Iterator[int]) -> Iterator[str]:
    start, channel, message, end = (tokenizer.special.spellings[mark] for mark in HARMONY_MARKS)
    for first in ids:
        tokens = takewhile(lambda token: token != end, chain([first], ids))
        header = takewhile(lambda token: token != message, tokens)
        final = first not in (start, channel) or "final" in "".join(tokenizer.stream(header))
        pieces = tokenizer.stream(tokens)
        if final:
            yield from pieces
        elif opening := next(pieces, ""):
            yield from chain([_OPEN, opening], pieces, [_CLOSE])


def without_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """The model is trained to see only the final channel of its earlier replies."""
    return {key: value for key, value in split_reasoning(message).items() if key in message}
