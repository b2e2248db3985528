"""Follows a reply's reasoning token by token, to count it and to know how it can be closed."""

import codecs

from .harmony import Header, find_marks
from .lark import ANY_TEXT, SPACE, Lark
from .markers import MarkerFinder
from .reasoning import TAGS
from .tokenizer import Tokenizer

_CLOSED_ON_A_NEW_LINE = ("<think>", "<|channel>thought")


class Thinking:
    """Reasoning between tags. `opened` is the tag with which the prompt has begun it, if it has."""

    def __init__(self, tokenizer: Tokenizer, opened: str = "") -> None:
        self._tokenizer, self._decoder = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        self.tokens, self.inside = 0, bool(opened)
        self._tag, self._finder = opened, MarkerFinder([TAGS[opened]] if opened else [])
        self._opening: list[str] | None = []  # the pieces of what may be an opening; None once in the answer

    @property
    def within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def accept(self, token: int) -> None:
        if self._opening is None:
            return
        piece = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self.inside:
            self.tokens += 1
            _, closed, piece = self._finder.feed(piece)
            self.inside = not closed
        if self.inside or not (self._opening or piece.strip()):
            return
        self._opening.append(piece)
        text = "".join(self._opening).lstrip()
        if tag := next((tag for tag in TAGS if text.startswith(tag)), None):
            self.tokens += len(self._opening)
            self.inside, self._tag, self._finder, self._opening = True, tag, MarkerFinder([TAGS[tag]]), []
        elif not any(tag.startswith(text) for tag in TAGS):
            self._opening = None

    def closing(self) -> list[list[int]]:
        """The choices at each place of a text that ends the reasoning."""
        return self._spell("\n" * (self._tag in _CLOSED_ON_A_NEW_LINE)) + self._spell(TAGS[self._tag])

    def skipping(self) -> list[list[int]]:
        """Likewise, of a text that starts a reply without reasoning."""
        return []

    def grammar(self, lark: Lark, tag: str) -> str:
        """What may come before the answer. The model may open its reasoning with `tag`, if there is one."""
        if self.inside:
            return f"{lark.text_through(TAGS[self._tag])} {SPACE}"
        return f"({SPACE} {lark.tag(tag)} {lark.text_through(TAGS[tag])} {SPACE})?" if tag else ""

    def _spell(self, text: str) -> list[list[int]]:
        return [[token] for token in self._tokenizer.spell(text)]


class HarmonyThinking(Thinking):
    """Reasoning in messages of the analysis channel."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self._marks = find_marks(tokenizer)
        self._header: list[int] | None = []  # None within a message's text

    def accept(self, token: int) -> None:
        self._decoder.decode(self._tokenizer.token_bytes(token))
        self.tokens += self.inside
        if token == self._marks.end:
            self.inside, self._header = False, []
        elif self._header is not None:
            self._header.append(token)
            if token == self._marks.message:
                self.inside = Header.read(self._tokenizer, self._header).is_reasoning
                self.tokens += self.inside * len(self._header)
                self._header = None

    def closing(self) -> list[list[int]]:
        return [[self._marks.end], [self._marks.start], *self._spell("assistant"), *self.skipping()]

    def skipping(self) -> list[list[int]]:
        return [[self._marks.channel], [self._tokenizer.spell(name)[0] for name in ("final", "commentary")]]

    def grammar(self, lark: Lark, tag: str) -> str:
        start, channel, message, end = (f"<[{mark}]>" for mark in self._marks)
        return f'({channel} "analysis" {message} {ANY_TEXT} {end} {start} "assistant")?'
