"""Replies in gpt-oss's format, Harmony: several messages, each with a header that names its channel.

Users see them as other reasoning models' replies: all but the final channel is between think tags.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, takewhile

from .tokenizer import Tokenizer

_MARKS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
_OPEN, _CLOSE = "<think>\n", "\n</think>\n\n"
_REASONING = re.compile(f"^({_OPEN}.*?{_CLOSE})+", re.DOTALL)


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    return set(_MARKS) <= tokenizer.specials.keys()


def stream_reply(tokenizer: Tokenizer, ids: Iterator[int]) -> Iterator[str]:
    start, channel, message, end = (tokenizer.specials[mark] for mark in _MARKS)
    for first in ids:
        tokens = takewhile(lambda token: token != end, chain([first], ids))
        header = takewhile(lambda token: token != message, tokens)
        final = first not in (start, channel) or "final" in "".join(tokenizer.stream(header))
        pieces = tokenizer.stream(tokens)
        if final:
            yield from pieces
        elif opening := next(pieces, ""):
            yield from chain([_OPEN, opening], pieces, [_CLOSE])


def without_reasoning(message: Mapping[str, str]) -> Mapping[str, str]:
    """The model is trained to see only the final channel of its earlier replies."""
    if message["role"] != "assistant":
        return message
    return {**message, "content": _REASONING.sub("", message["content"])}
