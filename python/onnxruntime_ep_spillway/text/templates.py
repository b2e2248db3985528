"""Finds the chat template: the file's, one that the user gives, or a format that either of them names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..sources.checks import Fields, blaming, require
from ..sources.json_files import read_json
from .sandbox import LONGEST_TEMPLATE

KEY = "tokenizer.chat_template"

_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def _mistral_v7(space: str) -> str:
    return (
        "{% for m in messages %}"
        f"{{% set said = '{space}' + m.content %}}"
        "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ said }}[/SYSTEM_PROMPT]"
        "{% elif m.role == 'user' %}[INST]{{ said }}[/INST]"
        "{% else %}{{ said }}</s>{% endif %}"
        "{% endfor %}"
    )


def _early_mistral(before: str, after: str, reply: str = "m.content") -> str:
    """`before` and `after` are the spaces beside the tags. The system message opens the user's turn."""
    return (
        f"{{% set before, after = '{before}', '{after}' %}}"
        "{% for m in messages %}"
        "{% if loop.first or loop.previtem.role not in ('system', 'user') %}{{ before }}[INST]{{ after }}"
        "{% endif %}"
        "{% if m.role == 'system' %}{{ m.content + '\n\n' }}"
        "{% elif m.role == 'user' %}{{ m.content + before }}[/INST]"
        f"{{% else %}}{{{{ after + {reply} }}}}</s>{{% endif %}}"
        "{% endfor %}"
    )


# The names that llama.cpp's converter, and the publishers who use it, store in place of a template.
_FORMATS = {
    "chatml": _CHATML,
    "mistral-v1": _early_mistral(" ", " "),
    "mistral-v3": _early_mistral("", " ", "m.content | trim"),
    "mistral-v3-tekken": _early_mistral("", ""),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
}


def _read_file(path: Path) -> str:
    if path.suffix.lower() == ".json":  # chat_template.json, or tokenizer_config.json
        return Fields(read_json(path)).get("chat_template", str)
    with path.open(encoding="utf-8-sig") as file:
        return file.read(LONGEST_TEMPLATE + 1)


def choose_template(metadata: Mapping[str, Any], given: str | os.PathLike[str] | None = None) -> str:
    """The template's source, which is empty if the model has none. `given` is a source, a name or a file."""
    prefix, fields = KEY + ".", Fields(metadata)
    named = {key.removeprefix(prefix): fields.get(key, str, "") for key in metadata if key.startswith(prefix)}
    if given is None:
        # With no default, llama.cpp takes the template for tools too.
        source = fields.get(KEY, str, "") or named.get("default") or named.get("tool_use") or ""
        if named and not source:  # refused when a chat begins, since all else works without a template
            advice = f"the file has no default; choose one of {', '.join(named)} with --chat-template"
            return f"{{{{ raise_exception({advice!r}) }}}}"
    elif isinstance(given, str) and ("{{" in given or "{%" in given or given in {*named, *_FORMATS}):
        source = named.get(given) or given
    else:
        with blaming(f"chat template {os.fspath(given):.200}", ValueError):
            path = Path(given).expanduser()
            require(path.exists(), f"is no file, and none of the names {', '.join([*named, *_FORMATS])}")
            source = _read_file(path)
            require(source.strip(), "is empty")
    return _FORMATS.get(source.strip(), source)


def choose_tool_template(metadata: Mapping[str, Any], given: str | os.PathLike[str] | None = None) -> str:
    """As in transformers, a template named tool_use serves the requests that have tools."""
    has_one = given is None and metadata.get(f"{KEY}.tool_use")
    return choose_template(metadata, "tool_use") if has_one else ""
