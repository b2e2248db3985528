"""Llama 3: a reply that is {"name": "f", "parameters": {"x": 1}}, which may follow <|python_tag|>"""

from collections.abc import Iterator, Mapping

from ..lark import Lark
from ..tools import Schema, Tools
from .reader import Reader
from .syntax import Call, Message, Syntax, json_call_grammar, one_call_a_message, read_json_call

_OPEN = "<|python_tag|>"


class Llama(Syntax):
    openers, first_openers = (_OPEN,), ("{",)

    @staticmethod
    def is_in(template: str) -> bool:
        return "ipython" in template and '"parameters": ' in template

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        reader.take(_OPEN)
        call = read_json_call(reader)
        reader.take(";")  # between parallel calls
        yield call

    def grammar(self, lark: Lark, tools: Tools) -> str:
        return f"{lark.tag(_OPEN)}? {json_call_grammar(lark, tools, 'parameters')}"

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        return one_call_a_message(messages)
