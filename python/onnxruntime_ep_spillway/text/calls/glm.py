"""GLM-4.5 on: <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>

Before GLM-4.7, a line break follows the name, each key and each value.
"""

from collections.abc import Iterator, Mapping

from ..lark import Lark, either, literal
from ..tools import NAME, Schema, Tools
from .hermes import CLOSE, OPEN
from .reader import MalformedError, Reader
from .syntax import Call, Syntax, repeated
from .typed_text import parameters_grammar, read_text, read_value

_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_BREAK = r'"\n"?'


class Glm(Syntax):
    openers = (OPEN,)

    @staticmethod
    def is_in(template: str) -> bool:
        return OPEN in template and _KEY in template

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        reader.expect(OPEN)
        reader.skip_space()
        if (name := reader.take_while(NAME.match)) not in tools:
            raise MalformedError
        arguments = {}
        reader.skip_space()
        while reader.take(_KEY):
            key = reader.take_while(lambda character: character not in "<\n").strip()
            reader.expect(_END_KEY)
            reader.expect(_VALUE)
            arguments[key] = read_value(read_text(reader, _END_VALUE, _KEY, CLOSE), key, tools[name])
        reader.expect_closing(CLOSE)
        yield Call(name, arguments)

    def grammar(self, lark: Lark, tools: Tools) -> str:
        def opening(key: str) -> str:
            return (
                f"{_BREAK} {lark.tag(_KEY)} {literal(key)} {lark.tag(_END_KEY)} {_BREAK} {lark.tag(_VALUE)}"
            )

        functions = either(
            lark.rule(f"{literal(name)} {parameters_grammar(lark, parameters, opening, _END_VALUE)}")
            for name, parameters in tools.parameters.items()
        )
        call = lark.rule(f"{_BREAK} {lark.tag(OPEN)} {functions} {_BREAK} {lark.tag(CLOSE)}")
        return repeated(call, "", tools)
