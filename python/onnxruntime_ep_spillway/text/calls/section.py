"""For the syntaxes that put one pair of tags around all the calls of a reply."""

from collections.abc import Iterator, Mapping

from ..lark import SPACE, Lark, either
from ..tools import Schema, Tools
from .reader import Reader
from .syntax import Call, Syntax, repeated


class Section(Syntax):
    openers: tuple[str, str]  # of the section, which a model may leave out, and of each call
    closing: str

    def read_call(self, reader: Reader, tools: Mapping[str, Schema]) -> Call:
        """From what follows the opener of a call."""
        raise NotImplementedError

    def call_grammar(self, lark: Lark, name: str, parameters: Schema) -> str:
        """Of what follows the opener of a call."""
        raise NotImplementedError

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        opening, call_opening = self.openers
        reader.take(opening)
        more = True
        while more:
            reader.expect(call_opening)
            call = self.read_call(reader, tools)
            reader.skip_space()
            if not (more := reader.sees(call_opening)):
                reader.expect_closing(self.closing)
            yield call

    def grammar(self, lark: Lark, tools: Tools) -> str:
        opening, call_opening = map(lark.tag, self.openers)
        functions = either(lark.rule(self.call_grammar(lark, *each)) for each in tools.parameters.items())
        call = lark.rule(f"{call_opening} {functions} {SPACE}")
        return f"{opening} {SPACE} {repeated(call, '', tools)} {lark.tag(self.closing)}"
