"""Finds the tokens that are matched by their spelling, before the text between them goes through BPE."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_WHITE_SPACE = (  # as Unicode defines it; Python's own notion is wider
    "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
)
_SPACES = re.compile(f"[{_WHITE_SPACE}]*")


def _is_in_word(character: str) -> bool:
    """As `tokenizers` has it. Python's \\w leaves out marks, and takes in fractions."""
    return unicodedata.category(character).startswith(("L", "M", "Nd", "Nl", "Pc"))


@dataclass(frozen=True)
class AddedToken:
    """The flags are those of tokenizer.json."""

    id: int
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False  # and after it
    single_word: bool = False  # it is not found inside a word


class TokenFinder:
    """A regular expression of all spellings would be slow for the vocabularies that have thousands."""

    def __init__(self, tokens: Mapping[str, AddedToken]) -> None:
        self._tokens = tokens
        lengths = defaultdict(set)
        for spelling in tokens:
            lengths[spelling[0]].add(len(spelling))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._first_character = re.compile(f"[{re.escape(''.join(lengths))}]" if lengths else "(?!)")

    def _matches(self, text: str) -> Iterator[tuple[int, int]]:
        """From the left, the longest spelling at each place."""
        end = 0
        for candidate in self._first_character.finditer(text):
            if (start := candidate.start()) < end:
                continue
            for length in self._lengths[candidate[0]]:
                if (spelling := text[start : start + length]) in self._tokens:
                    end = start + len(spelling)
                    yield start, end
                    break

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the tokens, and the text between them."""
        done = 0
        for start, end in self._matches(text):
            token = self._tokens[text[start:end]]
            if token.single_word and any(map(_is_in_word, text[start - 1 : start] + text[end : end + 1])):
                continue
            if before := text[done:start].rstrip(_WHITE_SPACE if token.lstrip else ""):
                yield before
            yield token.id
            spaces = token.rstrip and _SPACES.match(text, end)
            done = spaces.end() if spaces else end
        if text[done:]:
            yield text[done:]
