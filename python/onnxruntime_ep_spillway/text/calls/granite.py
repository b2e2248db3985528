"""Granite 3: <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]"""

from collections.abc import Iterator, Mapping

from ..lark import SPACE, Lark
from ..tools import Schema, Tools
from .reader import Reader
from .syntax import (
    Call,
    Message,
    Syntax,
    functions_as_json,
    json_list_grammar,
    read_json_list,
    with_calls_as_text,
    with_instruction,
)

_OPEN = "<|tool_call|>"
_SPELLED = "<tool_call>"  # which Granite 3.1 writes as well

_INSTRUCTION = (
    f"You have access to the following tools. To use them, respond with {_OPEN} and then a JSON list of "
    'the calls, each with its "name" and its "arguments".'
)


class Granite(Syntax):
    openers, first_openers = (_OPEN, _SPELLED), ("[",)

    @staticmethod
    def is_in(template: str) -> bool:
        return _OPEN in template and "<|start_of_role|>" in template

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        if not reader.take(_OPEN):
            reader.take(_SPELLED)
        return read_json_list(reader)

    def grammar(self, lark: Lark, tools: Tools) -> str:
        return f"{lark.tag(_OPEN)} {SPACE} {json_list_grammar(lark, tools)}"

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The templates show only roles and contents, and explain calls only in their own system message."""
        adapted = []
        for message in messages:
            if calls := functions_as_json(message):
                message = with_calls_as_text(message, f"{_OPEN}[{', '.join(calls)}]")
            adapted.append(message | {"role": "tool_response"} if message["role"] == "tool" else message)
        return (
            with_instruction(adapted, _INSTRUCTION) if tools and adapted[0]["role"] == "system" else adapted
        )
