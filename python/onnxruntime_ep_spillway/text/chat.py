"""Renders a conversation with a chat template, as transformers would, and encodes it."""

import contextlib
import functools
import json
import logging
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..sources.checks import blaming, require
from .added_tokens import AddedToken, TokenFinder
from .calls import find_syntax
from .calls.hermes import Described
from .calls.syntax import Syntax
from .harmony import without_reasoning
from .json_values import copy_as_json
from .reasoning import alias_reasoning, reads_reasoning, split_reasoning
from .sandbox import TemplateError, render
from .tokenizer import Tokenizer
from .tools import read_calls

Message = Mapping[str, Any]
Renderer = Callable[[list[dict[str, Any]]], str]

_log = logging.getLogger(__name__)
_MEDIA = re.compile("image|audio|video|file")


def _read_messages(given: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies, made of JSON values. As in transformers, a key whose value is None is left out."""
    messages = []
    for entry in copy_as_json(list(given), "the conversation"):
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
        messages.append(read_calls(message))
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

    def hide_all(self, value: Any) -> Any:
        return self._hide(value, self._in_text)

    def hide(self, message: dict[str, Any]) -> dict[str, Any]:
        finder = self._in_reply if message["role"] == "assistant" else self._in_text
        message = {
            self.hide_all(key): self._hide(value, self._in_text if key == "tool_calls" else finder)
            for key, value in message.items()
        }
        # A spelling may also arise where the template joins two parts.
        parts = _text_parts(message)
        if any(isinstance(piece, int) for piece in finder.split("".join(p["text"].strip() for p in parts))):
            table = {ord(character): self._disguise(character) for character in self._first_characters}
            for part in parts:
                part["text"] = part["text"].translate(table)
        return message

    def reveal(self, text: str) -> str:
        return re.sub(self._mark + "[0-9]{8}", lambda match: self._hidden.get(match[0], match[0]), text)


def _render(template: str, variables: Mapping[str, Any], messages: list[dict[str, Any]]) -> str:
    usual = {"add_generation_prompt": True, "tools": None, "documents": None}
    return render(template, {**usual, **variables, "messages": messages})


@functools.lru_cache(maxsize=16)
def _shows_in_order(template: str, *roles: str) -> bool:
    """Whether the template takes messages of these roles, and leaves each where it is."""
    messages = [{"role": role, "content": _secret()} for role in roles]
    try:
        text = _render(template, {"bos_token": "", "eos_token": ""}, messages)
    except TemplateError:
        return False
    places = [text.find(message["content"]) for message in messages]
    return min(places) >= 0 and places == sorted(places)


def _left_out(renderer: Renderer, messages: list[dict[str, Any]]) -> list[int]:
    """The indices of the messages whose text the template loses. It is given a number for each text."""
    mark, numbers, marked = _secret(), {}, []
    for index, message in enumerate(messages):
        content, parts = message.get("content"), _text_parts(message)
        if parts or (content and isinstance(content, str) and message["role"] != "assistant"):
            numbers[index] = number = f"{mark}{index:08}"
            message = message | {"content": [part | {"text": number} for part in parts] or number}
        marked.append(message)
    try:
        text = renderer(marked)
    except TemplateError:  # it may insist on a certain form of text
        return []
    shown = set(re.findall(f"(?<!'text': '){mark}[0-9]{{8}}", text))  # not inside a printed list of parts
    return [index for index, number in numbers.items() if number not in shown]


def _join_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = _text_parts(message)
    if not parts or len(parts) < len(message["content"]):
        return message
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _render_checked(renderer: Renderer, template: str, messages: list[dict[str, Any]]) -> str:
    joined = list(map(_join_parts, messages))
    if joined != messages:  # many templates take only strings, and fail on parts or lose them
        with contextlib.suppress(TemplateError):
            text = renderer(messages)
            if all(joined[index] is messages[index] for index in _left_out(renderer, messages)):
                return text
    text, lost = renderer(joined), _left_out(renderer, joined)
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


def _with_text_content(message: dict[str, Any]) -> dict[str, Any]:
    content = _join_parts(message).get("content") or ""
    return message | {
        "content": content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    }


def _place_system_messages(template: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Many templates take a system message only at the start. A later one then joins its neighbour.

    Moving it to the start would change the whole prompt, and nothing would come from the cache.
    """
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    if _shows_in_order(template, "system", "user", "assistant", "system", "user"):
        return messages
    placed, was_system = messages[:1], False
    for message in messages[1:]:
        is_system, last = message["role"] == "system", placed[-1]
        if (is_system and last["role"] != "assistant") or (
            was_system and message["role"] == last["role"] == "user"
        ):
            texts = [_with_text_content(each)["content"] for each in (last, message)]
            placed[-1] = last | {"content": "\n\n".join(texts)}
        else:
            placed.append(message | {"role": "user"} if is_system else message)
        was_system = is_system
    return placed


def choose_syntax(tokenizer: Tokenizer, template: str) -> Syntax:
    """The one in which the model is asked to call tools."""
    if syntax := find_syntax(tokenizer, template):
        return syntax
    return Described(template, "system" if _shows_in_order(template, "system", "user") else "user")


def _with_tools(
    tokenizer: Tokenizer, template: str, messages: list[dict[str, Any]], tools: list[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
    """The messages and the tools, as the template is to get them."""
    if not tools and not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        return messages, None
    syntax = choose_syntax(tokenizer, template)
    described = isinstance(syntax, Described)
    if described and not tools and "tool_calls" in template:  # it shows earlier calls in a way of its own
        return messages, None
    if ".description" in template:  # such templates fail on a tool without one
        for tool in tools:
            tool["function"].setdefault("description", "")
    return syntax.adapt(list(map(_with_text_content, messages)), tools), None if described else tools or None


def encode_chat(
    tokenizer: Tokenizer,
    template: str,
    conversation: Sequence[Message],
    most: int | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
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
        listed, given = disguise.hide_all([list(tools), dict(variables or {})])
    with blaming("chat template"):
        messages, listed = _with_tools(
            tokenizer, template, _place_system_messages(template, messages), listed
        )
        renderer = functools.partial(
            _render, template, tokenizer.special.variables | given | {"tools": listed}
        )
        text = _render_checked(renderer, template, messages)
    if messages[-1:] and messages[-1]["role"] == "tool":
        text = choose_syntax(tokenizer, template).finish(text)
    ids = tokenizer.encode_prompt(text, most, disguise.reveal)
    return (ids if ids[:1] == tokenizer.start else tokenizer.start + ids)[:most]
