"""Renders a conversation with the model's own template, in a sandbox, and encodes it."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import SpillwayError
from .checks import blaming, require
from .harmony import speaks_harmony, without_reasoning
from .tokenizer import Tokenizer

Message = Mapping[str, str]


def _raise(message: str) -> NoReturn:
    raise SpillwayError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def encode_chat(tokenizer: Tokenizer, template: str, messages: Sequence[Message]) -> list[int]:
    """The tokens up to the start of the reply. Only the template can produce special tokens."""
    for message in messages:
        require(
            isinstance(message, Mapping)
            and {"role", "content"} <= message.keys()
            and all(isinstance(value, str) for value in message.values()),
            f"a message needs a role and a content, as strings, but is {message!r:.80}",
        )
    if speaks_harmony(tokenizer):
        messages = list(map(without_reasoning, messages))
    spellings = sorted(tokenizer.specials, key=len, reverse=True)
    special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    # Spellings in the messages pass through the template in disguise.
    mark = uuid.uuid4().hex
    disguised = re.compile(rf"{mark}(\d+){mark}")

    def hide(text: str) -> str:
        return special.sub(lambda match: f"{mark}{tokenizer.specials[match[0]]}{mark}", text)

    def reveal(text: str) -> str:
        return disguised.sub(lambda match: tokenizer.tokens[int(match[1])], text)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    with blaming("chat template", Exception):
        text = environment.from_string(template).render(
            messages=[{key: hide(value) for key, value in message.items()} for message in messages],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise,
            strftime_now=lambda layout: datetime.now().strftime(layout),
            **{f"{name}_token": tokenizer.tokens[index] for name, index in tokenizer.named.items()},
        )

    ids: list[int] = []
    for index, part in enumerate(special.split(text)):
        ids += [tokenizer.specials[part]] if index % 2 else tokenizer.encode(reveal(part))
    return ids if ids[:1] == tokenizer.start else tokenizer.start + ids
