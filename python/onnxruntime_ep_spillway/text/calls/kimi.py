"""Kimi-K2: <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"x": 1}<|tool_call_end|>

What stands before the arguments is the call's id. Its number counts the calls of the conversation.
"""

import re
from collections.abc import Mapping
from itertools import count

from ..lark import Lark, literal
from ..tools import NAME, Schema
from .reader import Reader
from .section import Section
from .syntax import Call, Message

_ARGUMENTS, _END_CALL = "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_NAMESPACE = "functions."


class Kimi(Section):
    openers, closing = ("<|tool_calls_section_begin|>", "<|tool_call_begin|>"), "<|tool_calls_section_end|>"

    def read_call(self, reader: Reader, tools: Mapping[str, Schema]) -> Call:
        reader.skip_space()
        name = re.sub(r":\d+$", "", reader.take_while(NAME.match).removeprefix(_NAMESPACE))
        reader.expect(_ARGUMENTS)
        arguments = reader.json_object()
        reader.expect(_END_CALL)
        return Call(name, arguments)

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        call_id = f"{literal(f'{_NAMESPACE}{name}:')} /[0-9]{{1,6}}/"
        return f"{call_id} {lark.tag(_ARGUMENTS)} {lark.arguments(parameters)} {lark.tag(_END_CALL)}"

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The templates show a call's id and not its name, so the ids must be the model's own."""
        adapted, numbers = [], count()
        waiting: list[tuple[str | None, str]] = []  # the given and the new id of each call without a result
        for message in messages:
            if calls := message.get("tool_calls"):
                ids = [f"{_NAMESPACE}{call['function']['name']}:{next(numbers)}" for call in calls]
                waiting = [(call.get("id"), new) for call, new in zip(calls, ids, strict=True)]
                renamed = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
                message = message | {"tool_calls": renamed}
            elif message["role"] == "tool" and waiting:
                given, wanted = [old for old, _ in waiting], message.get("tool_call_id")
                _, new = waiting.pop(given.index(wanted) if wanted in given else 0)
                message = message | {"tool_call_id": new}
            adapted.append(message)
        return adapted
