"""Tells a reply's reasoning from its answer, on the way out and when it comes back in a conversation."""

import re
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any

from ..events import Reasoning, Text
from .markers import MarkerFinder

TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
}
_ANY_TAG = "|".join(map(re.escape, TAGS))
_OPENING, _LEFT_OPEN = re.compile(rf"\s*({_ANY_TAG})"), re.compile(rf"({_ANY_TAG})\s*\Z")

_FIELDS = ("reasoning_content", "thinking", "reasoning")
_READS_FIELD = re.compile(r"reasoning_content|\b(m|msg|message)\W+(get\W+)?(thinking|reasoning)\b")


def left_open(prompt_end: str) -> str:
    """The tag with which a prompt opens the reasoning, if it does. The reply would show only its end."""
    match = _LEFT_OPEN.search(prompt_end)
    return match[0] if match else ""


def separate(pieces: Iterable[str], reasoned: bool = False) -> Iterator[Reasoning | Text]:
    """Reasoning opens a reply. Its tags, and the line breaks beside them, belong to neither part.

    With `reasoned`, the prompt ends with a closing tag.
    """
    pieces, text = iter(pieces), ""
    while True:
        text = _read_past_any_tag(text, pieces)
        if not (opening := _OPENING.match(text)):
            break
        text, reasoned = (yield from _reasoning(text[opening.end() :], pieces, TAGS[opening[1]])), True
    if text := text.lstrip("\n") if reasoned else text:
        yield Text(text)
    yield from map(Text, filter(None, pieces))


def _read_past_any_tag(text: str, pieces: Iterator[str]) -> str:
    """Adds pieces to the text until it is known whether an opening tag follows its white space."""
    parts, start = [text], text.lstrip()
    while any(tag.startswith(start) and tag != start for tag in TAGS):
        if (piece := next(pieces, None)) is None:
            break
        parts.append(piece)
        start = (start + piece).lstrip()
    return "".join(parts)


def _reasoning(start: str, pieces: Iterator[str], closing: str) -> Generator[Reasoning, None, str]:
    """Returns what follows the closing tag in its piece."""
    finder, begun = MarkerFinder([closing]), False
    breaks = 0  # of lines, which wait for more text
    for piece in chain([start], pieces):
        text, marker, rest = finder.feed(piece)
        text = text if begun else text.lstrip("\n")
        if shown := text.rstrip("\n"):
            yield Reasoning("\n" * breaks + shown)
            begun, breaks = True, 0
        breaks += len(text) - len(shown)
        if marker:
            return rest
    if finder.held:  # the reply was cut off
        yield Reasoning("\n" * breaks + finder.held)
    return ""


def reads_reasoning(template: str) -> bool:
    """Other templates look for the tags in the content themselves, or keep it whole."""
    return bool(_READS_FIELD.search(template))


def split_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Moves the reasoning that opens an assistant's content to a field of its own."""
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, str) or message.keys() & _FIELDS:
        return message
    thoughts, position = [], 0
    while opening := _OPENING.match(content, position):
        closing = TAGS[opening[1]]
        end = content.find(closing, opening.end())
        end = len(content) if end < 0 else end  # a reply may be cut off while it reasons
        thoughts.append(content[opening.end() : end].strip("\n"))
        position = min(end + len(closing), len(content))
    if not thoughts:
        return message
    return message | {"reasoning_content": "\n".join(thoughts), "content": content[position:].lstrip("\n")}


def alias_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, reasoning under any of its names is given under the two that templates read."""
    found = [message[field] for field in _FIELDS if field in message]
    return {"thinking": found[0], **message, "reasoning_content": found[0]} if found else message
