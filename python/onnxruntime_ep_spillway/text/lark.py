"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from .tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
# White space is bounded everywhere, since a model that may not say what it wants can pad without end.
SPACE = r"/[ \n]{1,2}/?"
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,64}"}
# Tools are written for any server, so a keyword that cannot be enforced is passed over with a warning.
_TOOL_OPTIONS = _JSON_OPTIONS | {"lenient": True, "coerce_one_of": True}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    """Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}  # names, by what follows them
        self._declared: dict[str, str] = {}  # expressions, by their names

    def rule(self, expression: str, attributes: str = "") -> str:
        return self._rules.setdefault(f"{attributes}: {expression}", f"rule_{len(self._rules)}")

    def declare(self) -> str:
        """The name of a rule that is defined later, and so can refer to itself."""
        name = f"declared_{len(self._declared)}"
        self._declared[name] = ""
        return name

    def define(self, name: str, expression: str) -> None:
        self._declared[name] = expression

    def tag(self, spelling: str) -> str:
        """The model's own token for this, where it has one."""
        token = self._tokenizer.find(spelling)
        return literal(spelling) if token is None else f"<[{token}]>"

    def text_through(self, ending: str) -> str:
        """Any text, up to and with the first `ending`."""
        return self.rule(f"{ANY_TEXT} {literal(ending)}", "[lazy]")

    def answer(self, schema: Mapping[str, Any]) -> str:
        return self._json(schema, _JSON_OPTIONS)

    def argument(self, schema: Mapping[str, Any]) -> str:
        return self._json(schema, _TOOL_OPTIONS)

    def arguments(self, parameters: Mapping[str, Any]) -> str:
        """Where a tool lists its parameters, a model is not to invent others."""
        listed = parameters.get("properties")
        has_others = parameters.keys() & _COMBINING or any(
            str(name) not in (listed or ()) for name in parameters.get("required", ())
        )
        closed = {} if listed is None or has_others else {"additionalProperties": False}
        return self.argument({"type": "object", **closed, **parameters})

    def _json(self, schema: Mapping[str, Any], options: Mapping[str, Any]) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def source(self, start: str) -> str:
        # With forcing, a mask would allow only one way to cut a fixed text, but a test of one token any.
        head = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        declared = (f"{name}: {expression}" for name, expression in self._declared.items())
        return "\n".join([*head, *declared, *(name + body for body, name in self._rules.items())])
