"""DeepSeek-V4: <invoke name="f"><parameter name="x" string="false">1</parameter></invoke>

The calls are within <tool_calls>, and the name of each tag begins with a mark.
"""

from collections.abc import Mapping
from typing import Any

from ..lark import Lark, either, literal
from ..tools import NAME, Schema
from .reader import MalformedError, Reader
from .section import Section
from .syntax import Call
from .typed_text import alternatives_of, parameters_grammar, read_text, read_value, types_of

_MARK = "\uff5cDSML\uff5c"
_INVOKE, _END_INVOKE = f'<{_MARK}invoke name="', f"</{_MARK}invoke>"
_PARAMETER, _END_PARAMETER = f'<{_MARK}parameter name="', f"</{_MARK}parameter>"
_STRING, _OTHER = 'string="true"', 'string="false"'


def _read_argument(reader: Reader, parameters: Schema) -> tuple[str, Any]:
    """What the model calls a string is one, unless the schema rules that out."""
    key = reader.take_while(lambda character: character not in '"\n')
    reader.expect('"')
    reader.skip_space()
    is_string = reader.take(_STRING)
    reader.take(_OTHER)
    reader.expect(">")
    text = read_text(reader, _END_PARAMETER, _PARAMETER, _END_INVOKE)
    if is_string and _may_be_string(key, parameters):
        return key, text
    return key, read_value(text, key, parameters)


def _may_be_string(key: str, parameters: Schema) -> bool:
    alternatives = alternatives_of(parameters.get("properties", {}).get(key), parameters)
    return not alternatives or any("string" in types_of(each) for each in alternatives)


class Dsml(Section):
    openers, closing = (f"<{_MARK}tool_calls>", _INVOKE), f"</{_MARK}tool_calls>"

    @classmethod
    def is_in(cls, template: str) -> bool:
        """Templates keep the mark in a variable."""
        return _MARK in template and "tool_calls>" in template

    def read_call(self, reader: Reader, tools: Mapping[str, Schema]) -> Call:
        if (name := reader.take_while(NAME.match)) not in tools:
            raise MalformedError
        reader.expect('"')
        reader.skip_space()
        if reader.take("/>"):
            return Call(name, {})
        reader.expect(">")
        reader.skip_space()
        arguments = []
        while reader.take(_PARAMETER):
            arguments.append(_read_argument(reader, tools[name]))
        reader.expect(_END_INVOKE)
        return Call(name, dict(arguments))

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        def opening(key: str) -> str:
            return either(literal(f'{_PARAMETER}{key}" {kind}>') for kind in (_STRING, _OTHER))

        arguments = parameters_grammar(lark, parameters, opening, f"{_END_PARAMETER}\n")
        return " ".join([literal(f'{name}">\n'), arguments, r'"\n"?', literal(_END_INVOKE)])
