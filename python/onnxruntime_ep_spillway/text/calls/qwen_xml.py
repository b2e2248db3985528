"""Qwen3-Coder and Qwen3.5 on: <tool_call><function=f><parameter=x>1</parameter></function></tool_call>

Each tag has a line of its own. Only the line break on each side of a value belongs to the syntax.
"""

from collections.abc import Collection, Iterator, Mapping

from ..lark import SPACE, Lark, either, literal
from ..tools import Schema, Tools
from .hermes import CLOSE, OPEN
from .reader import MalformedError, Reader
from .syntax import Call, Syntax, repeated
from .typed_text import parameters_grammar, read_value

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"


def _read_name(reader: Reader, opening: str) -> str:
    reader.expect(opening)
    name = reader.take_while(lambda character: character not in ">\n")
    reader.expect(">")
    return name.strip()


def _lacks_its_end(reader: Reader, keys_left: Collection[str]) -> bool:
    """Whether the next line goes on with the call, as when the model has forgotten to close a value."""
    if reader.sees(f"\n{_PARAMETER}"):
        return any(reader.sees(f"\n{_PARAMETER}{key}>") for key in keys_left)
    return reader.sees(f"\n{_END_FUNCTION}\n{CLOSE}")


def _read_text(reader: Reader, keys_left: Collection[str]) -> str:
    """A closing tag is a part of the value unless the call goes on after it."""
    parts: list[str] = []
    while True:
        parts.append(reader.take_while(lambda character: character not in "<\n"))
        if reader.take(_END_PARAMETER):
            space = reader.skip_space()
            if reader.sees(_PARAMETER) or reader.sees(_END_FUNCTION):
                return "".join(parts).removeprefix("\n").removesuffix("\n")
            parts.append(_END_PARAMETER + space)
        elif _lacks_its_end(reader, keys_left):
            return "".join(parts).removeprefix("\n")
        else:
            parts.append(reader.advance())


def _function_grammar(lark: Lark, name: str, parameters: Schema) -> str:
    arguments = parameters_grammar(
        lark, parameters, lambda key: literal(f"{_PARAMETER}{key}>\n"), f"\n{_END_PARAMETER}\n"
    )
    return lark.rule(" ".join([literal(f"{name}>\n"), arguments]))


class QwenXml(Syntax):
    openers = (OPEN, _FUNCTION)  # Qwen3-Coder often leaves out the first

    @staticmethod
    def is_in(template: str) -> bool:
        return OPEN in template and _FUNCTION in template and _PARAMETER in template

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        reader.take(OPEN)
        if (name := _read_name(reader, _FUNCTION)) not in tools:
            raise MalformedError
        arguments, keys_left = {}, set(tools[name].get("properties", ()))
        reader.skip_space()
        while not reader.take(_END_FUNCTION):
            key = _read_name(reader, _PARAMETER)
            keys_left.discard(key)
            arguments[key] = read_value(_read_text(reader, keys_left), key, tools[name])
            reader.skip_space()
        reader.skip_space()
        if not (reader.sees(OPEN) or reader.sees(_FUNCTION)):
            reader.expect_closing(CLOSE)
        yield Call(name, arguments)

    def grammar(self, lark: Lark, tools: Tools) -> str:
        functions = either(_function_grammar(lark, *each) for each in tools.parameters.items())
        opening, closing = literal(f"\n{_FUNCTION}"), literal(f"{_END_FUNCTION}\n")
        call = lark.rule(f"{lark.tag(OPEN)} {opening} {functions} {closing} {lark.tag(CLOSE)}")
        return repeated(call, SPACE, tools)
