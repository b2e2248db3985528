"""Hermes, Qwen2.5, Qwen3 and Granite 4: <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>"""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby

from ..lark import SPACE, Lark
from ..tools import Schema, Tools
from .reader import Reader
from .syntax import (
    Call,
    Message,
    Syntax,
    functions_as_json,
    json_call_grammar,
    read_json_call,
    repeated,
    with_calls_as_text,
    with_instruction,
)

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_INSTRUCTION = """You can use these tools, which are described in JSON, one on each line:
<tools>
{}
</tools>

To use a tool, write its name and its arguments like this, once for each call:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Then end your reply. The results will come back between <tool_response> tags."""


def _with_calls_written(message: Message) -> Message:
    calls = "\n".join(f"{OPEN}\n{call}\n{CLOSE}" for call in functions_as_json(message))
    return with_calls_as_text(message, calls) if calls else message


class Hermes(Syntax):
    openers = (OPEN,)

    @staticmethod
    def is_in(template: str) -> bool:
        return OPEN in template and "arguments" in template

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        reader.expect(OPEN)
        call = read_json_call(reader)
        reader.expect_closing(CLOSE)
        yield call

    def grammar(self, lark: Lark, tools: Tools) -> str:
        call = f"{lark.tag(OPEN)} {SPACE} {json_call_grammar(lark, tools)} {SPACE} {lark.tag(CLOSE)}"
        return repeated(call, SPACE, tools)

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        return messages if "tool_calls" in self.template else list(map(_with_calls_written, messages))


class Described(Hermes):
    """For a template that knows no tools. They are described in a message of the role `instructor`."""

    def __init__(self, template: str, instructor: str) -> None:
        super().__init__(template)
        self._instructor = instructor

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        plain: list[Message] = []
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(_with_calls_written, group)
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        return with_instruction(plain, _INSTRUCTION.format(listed), self._instructor) if tools else plain
