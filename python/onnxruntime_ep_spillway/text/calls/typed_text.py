"""For the syntaxes that write each argument as bare text, whose type only the schema can tell."""

import contextlib
from typing import Any

from ..lark import Lark, either, literal
from ..tools import Schema
from .reader import MalformedError, parse_json

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


def _follow(reference: str, root: Schema) -> Any:
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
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


def _choices(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def _types(schema: Schema) -> set[str]:
    named = schema.get("type") or [_TYPES[type(value)] for value in _choices(schema)]
    types = set(map(str, named if isinstance(named, list) else [named]))
    return types | {"null"} if schema.get("nullable") else types


def read_value(text: str, key: str, parameters: Schema) -> Any:
    """Text that is not of its type stays a string, for the tool to complain about."""
    alternatives = _alternatives(parameters.get("properties", {}).get(key), parameters)
    types = {name for each in alternatives for name in _types(each)}
    if types == {"string"} or any(text in _choices(each) for each in alternatives):
        return text
    with contextlib.suppress(MalformedError):
        value = parse_json(_PYTHON_WORDS.get(text.strip(), text) if types else text)
        kind = _TYPES[type(value)]
        if kind != "string" and (
            "string" not in types or kind in types or (kind == "integer" and "number" in types)
        ):
            return value
    return text


def value_grammar(lark: Lark, key: str, parameters: Schema, ending: str) -> str:
    """Of an argument, and the `ending` that follows it."""
    schema = parameters["properties"][key]
    alternatives = _alternatives(schema, parameters)
    strings = [each for each in alternatives if "string" in _types(each)]
    if not alternatives or not all(map(_choices, strings)):
        return lark.text_through(ending)
    shared = {name: parameters[name] for name in ("$defs", "definitions") if name in parameters}
    if not strings:
        return f"{lark.argument(shared | schema)} {literal(ending)}"
    words = [value for each in strings for value in _choices(each)]
    options = [literal(word) if isinstance(word, str) else lark.argument({"const": word}) for word in words]
    options += [lark.argument(shared | each) for each in alternatives if each not in strings]
    return f"{either(options)} {literal(ending)}"
