"""For the syntaxes that write each argument as bare text, whose type only the schema can tell."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from ..lark import Lark, either, literal
from ..tools import Schema
from .reader import MalformedError, Reader, parse_json

_log = logging.getLogger(__name__)

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


def _follow(reference: str, root: Schema) -> Any:
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def alternatives_of(schema: Any, root: Schema) -> list[Schema]:
    """The schemas that say what type a value has, behind any unions and references."""
    found, waiting, seen = [], [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        if each.keys() & {"type", "enum", "const"}:
            found.append(each)
            continue
        waiting.append(_follow(str(each.get("$ref")), root) if "$ref" in each else None)
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += each[key] if isinstance(each.get(key), list) else []
    return found


def choices_of(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def types_of(schema: Schema) -> set[str]:
    named = schema.get("type") or [_TYPES[type(value)] for value in choices_of(schema)]
    types = set(map(str, named if isinstance(named, list) else [named]))
    return types | {"null"} if schema.get("nullable") else types


@functools.lru_cache(maxsize=64)  # clients send the same tools with every request
def _warn_of(keyword: str) -> None:
    _log.warning("A part of a tool's parameters is not enforced in this model's syntax: %s", keyword)


def warn_of_unenforced(schema: Schema, keywords: Sequence[str]) -> None:
    for keyword in keywords:
        if schema.get(keyword):
            _warn_of(keyword)


def read_text(reader: Reader, closing: str, next_argument: str, call_closing: str) -> str:
    """A `closing` tag is a part of the value unless the call goes on after it.

    A model may forget the last.
    """
    parts: list[str] = []
    while True:
        parts.append(reader.take_while("<".__ne__))
        if reader.take(closing):
            space = reader.skip_space()
            if reader.sees(next_argument) or reader.sees(call_closing) or not reader.peek():
                return "".join(parts)
            parts.append(closing + space)
        elif reader.ends_with(call_closing):
            return "".join(parts)
        else:
            parts.append(reader.advance())


def read_value(text: str, key: str, parameters: Schema) -> Any:
    """Text that is not of its type stays a string, for the tool to complain about."""
    alternatives = alternatives_of(parameters.get("properties", {}).get(key), parameters)
    types = {name for each in alternatives for name in types_of(each)}
    if types == {"string"} or any(text in choices_of(each) for each in alternatives):
        return text
    with contextlib.suppress(MalformedError):
        value = parse_json(PYTHON_WORDS.get(text.strip(), text) if types else text)
        kind = _TYPES[type(value)]
        if kind != "string" and (
            "string" not in types or kind in types or (kind == "integer" and "number" in types)
        ):
            return value
    return text


def _value_grammar(lark: Lark, key: str, parameters: Schema, ending: str) -> str:
    """Of an argument, and the `ending` that follows it."""
    schema = parameters["properties"][key]
    alternatives = alternatives_of(schema, parameters)
    strings = [each for each in alternatives if "string" in types_of(each)]
    if not alternatives or not all(map(choices_of, strings)):
        for each in strings:
            warn_of_unenforced(each, STRING_KEYWORDS)
        return lark.text_through(ending)
    shared = {name: parameters[name] for name in ("$defs", "definitions") if name in parameters}
    if not strings:
        return f"{lark.argument(shared | schema)} {literal(ending)}"
    words = [value for each in strings for value in choices_of(each)]
    options = [literal(word) if isinstance(word, str) else lark.argument({"const": word}) for word in words]
    options += [lark.argument(shared | each) for each in alternatives if each not in strings]
    return f"{either(options)} {literal(ending)}"


def parameters_grammar(lark: Lark, parameters: Schema, opening: Callable[[str], str], ending: str) -> str:
    """Of all arguments. `opening` gives the grammar of what stands before the value of a key."""
    required = parameters.get("required", ())
    return " ".join(
        f"({opening(key)} {_value_grammar(lark, key, parameters, ending)}){'' if key in required else '?'}"
        for key in parameters.get("properties", {})
    )
