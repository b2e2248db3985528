"""DeepSeek-V3.1: the name, a separator and {"x": 1}, between tags of their own

In V3 and R1, the word "function" is before the separator, and the name and a fenced block of JSON follow it.
"""

import json
from collections.abc import Mapping

from ..lark import Lark, literal
from ..tools import NAME, Schema
from .reader import Reader
from .section import Section
from .syntax import Call, Message, with_calls_as_text, with_instruction

_OPEN, _CLOSE, _CALL, _END_CALL, _SEPARATOR = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_KIND, _FENCE, _END_FENCE = "function", "```json", "```"

_INSTRUCTION = """## Tools

You can use these tools, which are described in JSON, one on each line:
{}

To use tools, write their names and arguments exactly like this, and then end your reply:
{}"""
_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}


class DeepSeek(Section):
    openers, closing = (_OPEN, _CALL), _CLOSE

    @property
    def _is_fenced(self) -> bool:
        return _FENCE in self.template

    def read_call(self, reader: Reader, tools: Mapping[str, Schema]) -> Call:
        name = reader.take_while(NAME.match)
        reader.expect(_SEPARATOR)
        reader.skip_space()
        if name == _KIND and not reader.sees("{"):
            name = reader.take_while(NAME.match)
            reader.expect(_FENCE)
            arguments = reader.json_object()
            reader.expect(_END_FENCE)
        else:
            arguments = reader.json_object()
        reader.expect(_END_CALL)
        return Call(name, arguments)

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        separator, arguments = lark.tag(_SEPARATOR), lark.arguments(parameters)
        if not self._is_fenced:
            return f"{literal(name)} {separator} {arguments} {lark.tag(_END_CALL)}"
        before, after = literal(f"{name}\n{_FENCE}\n"), rf'"\n"? {literal(_END_FENCE)}'
        return f"{literal(_KIND)} {separator} {before} {arguments} {after} {lark.tag(_END_CALL)}"

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """Calls are written into the content, since some templates lose all but the first round's tags.

        The published templates do not show the tools.
        """
        adapted = []
        for message in messages:
            if functions := [call["function"] for call in message.get("tool_calls", ())]:
                message = with_calls_as_text(message, self._write(functions), separator="")
            adapted.append(message)
        if not tools or self.shows_tools:
            return adapted
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        return with_instruction(adapted, _INSTRUCTION.format(listed, self._write([_EXAMPLE])))

    def _write(self, functions: list[Message]) -> str:
        calls = []
        for function in functions:
            # The templates drop what a content has before this tag.
            arguments = json.dumps(function["arguments"], ensure_ascii=False).replace(
                "</think>", r"<\/think>"
            )
            fenced = f"{_KIND}{_SEPARATOR}{function['name']}\n{_FENCE}\n{arguments}\n{_END_FENCE}"
            plain = f"{function['name']}{_SEPARATOR}{arguments}"
            calls.append(_CALL + (fenced if self._is_fenced else plain) + _END_CALL)
        return _OPEN + ("\n" if self._is_fenced else "").join(calls) + _CLOSE
