"""Gemma 4: <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>"""

from collections.abc import Iterator, Mapping

from ..lark import Lark, either, literal
from ..tools import NAME, Schema, Tools
from .gemma_values import ValueGrammar, read_object
from .reader import Reader
from .syntax import Call, Syntax, repeated

_OPEN, _CLOSE, _CALL = "<|tool_call>", "<tool_call|>", "call:"


class Gemma(Syntax):
    openers = (_OPEN,)

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        reader.expect(_OPEN)
        reader.expect(_CALL)
        call = Call(reader.take_while(NAME.match), read_object(reader))
        reader.expect_closing(_CLOSE)
        yield call

    def grammar(self, lark: Lark, tools: Tools) -> str:
        functions = either(
            f"{literal(f'{_CALL}{name}{{')} {ValueGrammar(lark, parameters).arguments()}"
            for name, parameters in tools.parameters.items()
        )
        return repeated(lark.rule(f'{lark.tag(_OPEN)} {functions} "}}" {lark.tag(_CLOSE)}'), "", tools)

    def finish(self, prompt: str) -> str:
        """After a message with both text and calls, the template closes the turn and opens no other."""
        return prompt + "<|turn>model\n" if prompt.endswith("<turn|>\n") else prompt
