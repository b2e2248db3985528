"""Reads a text that is still arriving, as if it were whole."""

import json
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

# Outside its strings, JSON has no other characters.
_JSON_CHARACTERS = frozenset('{}[]",: \t\r\n0123456789+-.Etruefalsn')


class MalformedError(Exception):
    """What began like a tool call is none."""


def parse_json(text: str) -> Any:
    """A line break may stand in a string. What no client could be sent, such as NaN, is malformed."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value


class Reader:
    """It waits for no more text than it needs, and never goes back.

    So the result does not depend on how the text is cut, and the time is linear. `was_cut` tells, once the
    text is over, whether a limit ended it and not the model.
    """

    def __init__(self, pieces: Iterable[str], was_cut: Callable[[], bool]) -> None:
        self._pieces, self._was_cut = iter(pieces), was_cut
        self._ahead: deque[str] = deque()
        self._taken: list[str] = []

    @property
    def would_wait(self) -> bool:
        return not self._ahead

    def peek(self, offset: int = 0) -> str:
        """A character, or nothing past the end."""
        while len(self._ahead) <= offset:
            if (piece := next(self._pieces, None)) is None:
                return ""
            self._ahead.extend(piece)
        return self._ahead[offset]

    def sees(self, text: str) -> bool:
        return all(self.peek(offset) == character for offset, character in enumerate(text))

    def ends_with(self, text: str) -> bool:
        """Whether this is all that is left of a reply that the model ended."""
        return self.sees(text) and not self.peek(len(text)) and not self._was_cut()

    def advance(self) -> str:
        if not self.peek():
            raise MalformedError
        self._taken.append(self._ahead.popleft())
        return self._taken[-1]

    def take(self, text: str) -> bool:
        if found := self.sees(text):
            self._taken += [self._ahead.popleft() for _ in text]
        return found

    def expect(self, text: str) -> None:
        self.skip_space()
        if not self.take(text):
            raise MalformedError

    def expect_closing(self, text: str) -> None:
        """Models often end their reply in place of the last closing tag."""
        self.skip_space()
        if self.peek() or self._was_cut():
            self.expect(text)

    def take_while(self, test: Callable[[str], object]) -> str:
        start = len(self._taken)
        while (character := self.peek()) and test(character):
            self.advance()
        return "".join(self._taken[start:])

    def skip_space(self) -> str:
        return self.take_while(str.isspace)

    def json_object(self) -> dict[str, Any]:
        self.expect("{")
        start, depth = len(self._taken) - 1, 1
        while depth:
            if self.peek() not in _JSON_CHARACTERS:
                raise MalformedError
            character = self.advance()
            depth += (character == "{") - (character == "}")
            if character == '"':
                while (inner := self.advance()) != '"':
                    if inner == "\\":
                        self.advance()
        return dict(parse_json("".join(self._taken[start:])))

    def release(self) -> str:
        """All that was read since the last release."""
        text, self._taken = "".join(self._taken), []
        return text
