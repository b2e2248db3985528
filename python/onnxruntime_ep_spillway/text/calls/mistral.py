"""Mistral and Mixtral: [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]

Later models write [TOOL_CALLS]f[ARGS]{"x": 1}
"""

import hashlib
from collections.abc import Iterator, Mapping

from ..lark import SPACE, Lark, either, literal
from ..tools import NAME, Schema, Tools
from .reader import Reader
from .syntax import Call, Message, Syntax, json_list_grammar, read_json_list, repeated

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _short_id(given: object) -> str:
    """The templates insist on nine letters or digits."""
    text = str(given)
    fits = len(text) == 9 and text.isalnum()
    return text if fits else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _with_short_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    calls = [call | {"id": _short_id(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


class Mistral(Syntax):
    openers = (_OPEN,)

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        reader.expect(_OPEN)
        reader.skip_space()
        if reader.sees("["):
            yield from read_json_list(reader)
            return
        name = reader.take_while(NAME.match)
        if reader.take(_ID):
            reader.take_while(NAME.match)
        reader.take(_ARGUMENTS)
        yield Call(name, reader.json_object())

    def grammar(self, lark: Lark, tools: Tools) -> str:
        if _ARGUMENTS not in self.template:
            return f"{lark.tag(_OPEN)} {SPACE} {json_list_grammar(lark, tools)}"
        call_id = f"({lark.tag(_ID)} /[a-zA-Z0-9]{{9}}/)?" if _ID in self.template else ""
        calls = either(
            f"{literal(name)} {call_id} {lark.tag(_ARGUMENTS)} {lark.arguments(parameters)}"
            for name, parameters in tools.parameters.items()
        )
        return repeated(lark.rule(f"{lark.tag(_OPEN)} {calls}"), "", tools)

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        return list(map(_with_short_ids, messages))
