"""Holds a reply to a grammar, with llguidance. It has no way to open a file or a URL."""

import logging
import re
import threading

import llguidance
import numpy as np
from numpy.typing import NDArray

from ..errors import SpillwayError
from ..sources.checks import require
from .tokenizer import Tokenizer

LONGEST_GRAMMAR = 2**22  # in characters
_LONGEST_TOKEN = 255  # bytes; the library fails on very long ones, whose text shorter tokens can spell

_log = logging.getLogger(__name__)
# Verbose errors would quote the reply. Each of an object's 1,000 optional properties takes four items.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=8000)
# What an error says of the grammar's source, which the user did not write.
_PLACE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|(\n +\d+ \| |<backtrace>|<non-verbose).*", re.DOTALL
)


def _cause(matcher: llguidance.LLMatcher) -> str:
    cause = " ".join(_PLACE.sub("", matcher.get_error()).split())
    if cause.startswith("oneOf constraints"):
        return "the alternatives of a oneOf may overlap; use anyOf"
    if cause.startswith("NoExtension"):
        return "no text can satisfy it"
    return cause if len(cause) <= 300 else f"{cause[:150]} ... {cause[-150:]}"


class Matcher:
    """One reply's place in its grammar. A token that ends a reply is allowed where the grammar may end."""

    def __init__(self, matcher: llguidance.LLMatcher, stops: set[int], size: int) -> None:
        self._matcher, self._stops, self._size = matcher, stops, size

    def allows(self, token: int) -> bool:
        if token in self._stops:
            return self._matcher.is_accepting()
        return token < self._size and self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> NDArray[np.int64]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        mask[list(self._stops)] = self._matcher.is_accepting()
        return np.flatnonzero(mask)

    def accept(self, token: int) -> None:
        if token not in self._stops:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SpillwayError(f"the schema cannot be enforced: {_cause(self._matcher)}")


class _Vocabulary:
    """A tokenizer as llguidance reads it. A token that shows no text can only be asked for by its id."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode, self.eos_token_id = tokenizer.encode, min(tokenizer.stops)
        texts = map(tokenizer.token_bytes, range(len(tokenizer.tokens)))
        self.tokens = [
            text if 0 < len(text) <= _LONGEST_TOKEN and index not in tokenizer.stops else b"\xff<%d>" % index
            for index, text in enumerate(texts)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())


class Grammars:
    """Compiles grammars for one tokenizer, in the caller's thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._indexed: llguidance.LLTokenizer | None = None

    def _index(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._indexed is None:
                require(
                    self._tokenizer.stops, "a grammar needs a token that ends a reply; the model has none"
                )
                vocabulary = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer))
                self._indexed = llguidance.LLTokenizer(
                    vocabulary, slices=llguidance.LLTokenizer.json_slices()
                )
            return self._indexed

    def compile(self, source: str, subject: str) -> Matcher:
        require(
            len(source) <= LONGEST_GRAMMAR,
            f"the grammar of {subject} is longer than the limit of {LONGEST_GRAMMAR:,} characters",
        )
        matcher = llguidance.LLMatcher(self._index(), source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only here
        require(not matcher.is_error(), f"{subject} cannot be enforced: {_cause(matcher)}")
        for warning in matcher.get_grammar_warnings():
            _log.warning("A part of a tool's parameters is not enforced: %.200s", warning)
        return Matcher(matcher, self._tokenizer.stops, len(self._tokenizer.tokens))
