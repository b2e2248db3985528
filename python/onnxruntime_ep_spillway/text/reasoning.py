"""Tells a reply's reasoning from its answer, on the way out and when it comes back in a conversation."""

import re
from typing import Any

_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
_ANY_TAG = "|".join(map(re.escape, _TAGS))
_OPENING, _LEFT_OPEN = re.compile(rf"\s*({_ANY_TAG})"), re.compile(rf"({_ANY_TAG})\s*\Z")

_FIELDS = ("reasoning_content", "thinking", "reasoning")
_READS_FIELD = re.compile(r"reasoning_content|\b(m|msg|message)\W+(get\W+)?(thinking|reasoning)\b")


def left_open(prompt_end: str) -> str:
    """The tag with which a prompt opens the reasoning, if it does. The reply would show only its end."""
    match = _LEFT_OPEN.search(prompt_end)
    return match[0] if match else ""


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
        closing = _TAGS[opening[1]]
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
