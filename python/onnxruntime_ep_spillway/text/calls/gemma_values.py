"""Gemma's notation for values. It is JSON with bare keys, and strings that stand unescaped between <|"|>."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..lark import ANY_TEXT, Lark, either, literal
from ..tools import Schema
from .reader import MalformedError, Reader, parse_json
from .typed_text import (
    PYTHON_WORDS,
    STRING_KEYWORDS,
    alternatives_of,
    choices_of,
    types_of,
    warn_of_unenforced,
)

_QUOTE = '<|"|>'
_DEEPEST = 100
_BARE_KEY = "[A-Za-z0-9_.$-]{1,256}"
_UNENFORCED = (
    *STRING_KEYWORDS,
    *("uniqueItems", "prefixItems", "contains", "allOf", "not", "if"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired"),
)
_ANY_VALUE: Schema = {"type": ["string", "number", "boolean", "null", "array", "object"]}


def _read_string(reader: Reader) -> str:
    reader.expect(_QUOTE)
    parts = []
    while not reader.take(_QUOTE):
        parts += [reader.advance(), reader.take_while("<".__ne__)]
    return "".join(parts)


def _read_key(reader: Reader) -> str:
    if reader.sees(_QUOTE):
        key = _read_string(reader)
    else:
        key = reader.take_while(lambda character: character not in ":{}<\n").strip()
    reader.expect(":")
    return key


def _entries(reader: Reader, opening: str, closing: str) -> Iterator[None]:
    """Stops in front of each entry of an object or an array."""
    reader.expect(opening)
    reader.skip_space()
    while not reader.take(closing):
        yield
        reader.skip_space()
        if not reader.sees(closing):
            reader.expect(",")
            reader.skip_space()


def read_object(reader: Reader, depth: int = 0) -> dict[str, Any]:
    return {_read_key(reader): _read_value(reader, depth + 1) for _ in _entries(reader, "{", "}")}


def _read_value(reader: Reader, depth: int) -> Any:
    if depth > _DEEPEST:
        raise MalformedError
    reader.skip_space()
    if reader.sees(_QUOTE):
        return _read_string(reader)
    if reader.sees("{"):
        return read_object(reader, depth)
    if reader.sees("["):
        return [_read_value(reader, depth + 1) for _ in _entries(reader, "[", "]")]
    word = reader.take_while(lambda character: character.isalnum() or character in "+-.")
    return parse_json(PYTHON_WORDS.get(word, word))


def _write_key(key: str) -> str:
    return f"{key if re.fullmatch(_BARE_KEY, key) else _write(key)}:"


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(_write_key(key) + _write(item) for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)


class ValueGrammar:
    """Of one tool's arguments. Each schema gets a rule by name, since one may refer to itself."""

    def __init__(self, lark: Lark, parameters: Schema) -> None:
        self._lark, self._root = lark, parameters
        self._string = lark.rule(f"{literal(_QUOTE)} {ANY_TEXT} {literal(_QUOTE)}", "[lazy]")
        self._names: dict[int, str] = {}  # by the identity of the schema
        self._waiting: list[Schema] = []

    def arguments(self) -> str:
        """What stands between the braces."""
        warn_of_unenforced(self._root, _UNENFORCED)
        members = self._members(self._root)
        while self._waiting:
            schema = self._waiting.pop()
            warn_of_unenforced(schema, _UNENFORCED)
            self._lark.define(self._names[id(schema)], either(self._options(schema)))
        return members

    def _value(self, schema: Any) -> str:
        alternatives = alternatives_of(schema, self._root) or [_ANY_VALUE]
        for each in alternatives:
            if id(each) not in self._names:
                self._names[id(each)] = self._lark.declare()
                self._waiting.append(each)
        return either(self._names[id(each)] for each in alternatives)

    def _options(self, schema: Schema) -> list[str]:
        if choices := choices_of(schema):
            return [literal(_write(choice)) for choice in choices]
        return [self._typed(schema, kind) for kind in sorted(types_of(schema) or types_of(_ANY_VALUE))]

    def _typed(self, schema: Schema, kind: str) -> str:
        if kind == "string":
            return self._string
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
        return self._lark.argument({key: schema[key] for key in bounds if key in schema} | {"type": kind})

    def _items(self, schema: Schema) -> str:
        least, most = (schema.get(key) for key in ("minItems", "maxItems"))
        if most == 0:
            return ""
        item = self._value(schema.get("items"))
        least = least if isinstance(least, int) else 0
        others = f"{{{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}}}"
        items = item if most == 1 else f'{item} ("," {item}){others}'
        return items if least else f"({items})?"

    def _members(self, schema: Schema) -> str:
        """Keys come in the order of the alphabet, as the model has seen them."""
        listed, required = schema.get("properties"), schema.get("required")
        required = list(map(str, required)) if isinstance(required, list) else []
        if not (isinstance(listed, dict) or required):
            member = f'(/{_BARE_KEY}/ | {self._string}) ":" {self._value(schema.get("additionalProperties"))}'
            return f'({member} ("," {member})*)?'
        properties = dict.fromkeys(required) | (listed if isinstance(listed, dict) else {})
        first = later = '""'  # the members from a key on: with none before them, and with some
        for key in sorted(properties, key=str.lower, reverse=True):
            members = f"{literal(_write_key(key))} {self._value(properties[key])} {later}"
            first = self._lark.rule(members if key in required else f"{members} | {first}")
            later = self._lark.rule(f'"," {members}' if key in required else f'"," {members} | {later}')
        return first
