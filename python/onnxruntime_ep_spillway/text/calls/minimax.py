"""MiniMax-M2: <invoke name="f"><parameter name="x">1</parameter></invoke>, within <minimax:tool_call>"""

from collections.abc import Mapping

from ..lark import Lark, literal
from ..tools import Schema
from .reader import MalformedError, Reader
from .section import Section
from .syntax import Call
from .typed_text import parameters_grammar, read_text, read_value

_INVOKE, _END_INVOKE = "<invoke name=", "</invoke>"
_PARAMETER, _END_PARAMETER = "<parameter name=", "</parameter>"


def _read_name(reader: Reader) -> str:
    name = reader.take_while(lambda character: character not in ">\n")
    reader.expect(">")
    return name.strip(" \"'")


class MiniMax(Section):
    openers, closing = ("<minimax:tool_call>", _INVOKE), "</minimax:tool_call>"

    def read_call(self, reader: Reader, tools: Mapping[str, Schema]) -> Call:
        if (name := _read_name(reader)) not in tools:
            raise MalformedError
        arguments = {}
        reader.skip_space()
        while reader.take(_PARAMETER):
            key = _read_name(reader)
            text = read_text(reader, _END_PARAMETER, _PARAMETER, _END_INVOKE)
            arguments[key] = read_value(text, key, tools[name])
        reader.expect(_END_INVOKE)
        return Call(name, arguments)

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        arguments = parameters_grammar(
            lark, parameters, lambda key: literal(f'{_PARAMETER}"{key}">'), f"{_END_PARAMETER}\n"
        )
        return " ".join([literal(f'"{name}">\n'), arguments, literal(_END_INVOKE)])
