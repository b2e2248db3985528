"""Renders a conversation with a chat template, as transformers would, and encodes it."""

import contextlib
import dataclasses
import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from ..sources.checks import blaming, require
from .added_tokens import AddedToken, TokenFinder
from .harmony import without_reasoning
from .reasoning import alias_reasoning, reads_reasoning, split_reasoning
from .sandbox import LONGEST_PROMPT, TemplateError, render
from .tokenizer import Tokenizer

Message = Mapping[str, Any]

_log = logging.getLogger(__name__)
_MEDIA = re.compile("image|audio|video|file")


def _plain(value: Any) -> Any:
    """For the objects that are no JSON values, such as the messages of OpenAI's client."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    require(hasattr(value, "model_dump"), f"it holds {value!r:.80}, which is not a JSON value")
    return value.model_dump()


def _read_messages(given: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies, made of JSON values. As in transformers, a key whose value is None is left out."""
    with blaming("the conversation", TypeError, ValueError, RecursionError):
        text = json.dumps(list(given), default=_plain, ensure_ascii=False)
        require(len(text) <= LONGEST_PROMPT, f"it is longer than the limit of {LONGEST_PROMPT:,} characters")
    messages = []
    for entry in json.loads(text):
        message = {k: v for k, v in entry.items() if v is not None} if isinstance(entry, dict) else {}
        role, content = message.get("role"), message.get("content")
        require(
            isinstance(role, str)
            and (isinstance(content, str | list | dict) or (content is None and role == "assistant")),
            f"a message needs a role and a content, but is {entry!r:.80}",
        )
        for part in content if isinstance(content, list) else ():
            kind = str(part.get("type")) if isinstance(part, dict) else "text"
            require(not _MEDIA.search(kind), f"a message has a part of type '{kind:.80}', but only text runs")
        messages.append(message)
    return messages


def _text_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]


def _secret() -> str:
    """Digits, which pass unchanged through a template's filters and a tokenizer's normalizer."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


class _Disguise:
    """Carries the spellings of special tokens in messages through the template, so that they stay text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokens, special = tokenizer.tokens, tokenizer.special
        self._mark = _secret()
        self._hidden: dict[str, str] = {}  # by disguise
        every = {spelling: AddedToken(n) for spelling, n in special.spellings.items()}
        self._first_characters = {spelling[0] for spelling in every}
        self._in_text = TokenFinder(every)
        # The tokens that a reply shows, such as </think>, are the model's own when it comes back.
        self._in_reply = TokenFinder({s: token for s, token in every.items() if token.id in special.hidden})

    def _disguise(self, text: str) -> str:
        disguise = f"{self._mark}{len(self._hidden):08}"
        self._hidden[disguise] = text
        return disguise

    def _hide(self, value: Any, finder: TokenFinder) -> Any:
        if isinstance(value, dict):
            return {self._hide(key, finder): self._hide(item, finder) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item, finder) for item in value]
        if isinstance(value, str):
            pieces = finder.split(value)
            return "".join(p if isinstance(p, str) else self._disguise(self._tokens[p]) for p in pieces)
        return value

    def hide(self, message: dict[str, Any]) -> dict[str, Any]:
        finder = self._in_reply if message["role"] == "assistant" else self._in_text
        message = dict(self._hide(message, finder))
        # A spelling may also arise where the template joins two parts.
        parts = _text_parts(message)
        if any(isinstance(piece, int) for piece in finder.split("".join(p["text"].strip() for p in parts))):
            table = {ord(character): self._disguise(character) for character in self._first_characters}
            for part in parts:
                part["text"] = part["text"].translate(table)
        return message

    def reveal(self, text: str) -> str:
        return re.sub(self._mark + "[0-9]{8}", lambda match: self._hidden.get(match[0], match[0]), text)


def _render(tokenizer: Tokenizer, template: str, messages: list[dict[str, Any]]) -> str:
    settings = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    return render(template, tokenizer.special.variables | settings)


def _left_out(tokenizer: Tokenizer, template: str, messages: list[dict[str, Any]]) -> list[int]:
    """The indices of the messages whose text the template loses. It is given a number for each text."""
    mark, numbers, marked = _secret(), {}, []
    for index, message in enumerate(messages):
        content, parts = message.get("content"), _text_parts(message)
        if parts or (content and isinstance(content, str) and message["role"] != "assistant"):
            numbers[index] = number = f"{mark}{index:08}"
            message = message | {"content": [part | {"text": number} for part in parts] or number}
        marked.append(message)
    try:
        text = _render(tokenizer, template, marked)
    except TemplateError:  # it may insist on a certain form of text
        return []
    shown = set(re.findall(f"(?<!'text': '){mark}[0-9]{{8}}", text))  # not inside a printed list of parts
    return [index for index, number in numbers.items() if number not in shown]


def _join_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = _text_parts(message)
    if not parts or len(parts) < len(message["content"]):
        return message
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _render_checked(tokenizer: Tokenizer, template: str, messages: list[dict[str, Any]]) -> str:
    joined = list(map(_join_parts, messages))
    if joined != messages:  # many templates take only strings, and fail on parts or lose them
        with contextlib.suppress(TemplateError):
            text = _render(tokenizer, template, messages)
            if all(joined[index] is messages[index] for index in _left_out(tokenizer, template, messages)):
                return text
    text, lost = _render(tokenizer, template, joined), _left_out(tokenizer, template, joined)
    spoken = [index for index, message in enumerate(joined) if message.get("content")]
    question = max([index for index in spoken if joined[index]["role"] == "user"] or spoken, default=None)
    require(
        question not in lost,
        f"it does not render the messages, and is no known format: {template!r:.60}; "
        "give another with --chat-template",
    )
    for role in sorted({joined[index]["role"] for index in lost}):
        _log.warning("The chat template leaves out a message of the role '%s', which has no effect.", role)
    return text


def encode_chat(
    tokenizer: Tokenizer, template: str, conversation: Sequence[Message], most: int | None = None
) -> list[int]:
    """The tokens up to the start of the reply, or the first `most`. Users' text makes no special token."""
    messages = _read_messages(conversation)
    if tokenizer.special.harmony:
        messages = list(map(without_reasoning, messages))
    elif reads_reasoning(template):
        messages = list(map(split_reasoning, messages))
    disguise = _Disguise(tokenizer)
    with blaming("the conversation", RecursionError):
        messages = [alias_reasoning(disguise.hide(message)) for message in messages]
    with blaming("chat template"):
        text = _render_checked(tokenizer, template, messages)
    ids = tokenizer.encode_prompt(text, most, disguise.reveal)
    return (ids if ids[:1] == tokenizer.start else tokenizer.start + ids)[:most]
