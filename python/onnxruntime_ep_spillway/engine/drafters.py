"""The two sources of guesses: the text so far, and a smaller model."""

import math
import statistics
import sys
import time
from collections import deque
from typing import Protocol

from .decoder import Decoder
from .pacing import Offer
from .placement import PREFILL_CHUNK
from .sampling import Sampler

_LONGEST_MATCH = 12


class Drafter(Protocol):
    def begin(self, prompt: list[int], keep: int) -> None:
        """Starts a reply. `keep` is as for `Decoder.logits`."""

    def extend(self, tokens: list[int]) -> None:
        """These are the text's next tokens."""

    def offer(self, most: int) -> Offer: ...

    def guess(self, count: int, sampler: Sampler) -> list[int]:
        """Takes up `count` tokens of the last offer. It may add more, where they cost nothing."""


class Lookup:
    """Finds the latest place where the text's longest ending occurred before, and guesses what followed."""

    def __init__(self) -> None:
        self.begin([], 0)

    def begin(self, prompt: list[int], keep: int) -> None:
        self._tokens: list[int] = []
        self._guesses: list[int] = []
        self._text = ""  # a character a token, for the speed of a string search
        self.extend(prompt)

    def extend(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._text += "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])

    def offer(self, most: int) -> Offer:
        end, length = len(self._text) - 1, 0
        while length < _LONGEST_MATCH and (start := self._text.rfind(self._text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        # Where the copy reaches the end of the text, it goes on with its own beginning.
        self._guesses = (self._tokens[end : end + most] * most)[:most] if length else []
        return Offer(len(self._guesses), max(length - 1, 0))

    def guess(self, count: int, sampler: Sampler) -> list[int]:
        return self._guesses


class SmallModel:
    """`vocabulary` is the target's size, which may differ in padding."""

    def __init__(self, decoder: Decoder, vocabulary: int) -> None:
        self._decoder, self._last = decoder, min(decoder.vocabulary, vocabulary) - 1
        self._tokens: list[int] = []
        self._guesses: list[int] = []
        self._streak = self._behind = 0
        self._step_times: deque[float] = deque(maxlen=5)
        self._token_seconds = math.inf  # in a long run
        if decoder.device.kind == "gpu":  # takes a prompt's memory now, before the target's cache is sized
            self._take_in([0] * min(decoder.context, PREFILL_CHUNK["gpu"]), 0)

    def begin(self, prompt: list[int], keep: int) -> None:
        self._tokens, self._guesses = [], []
        self.extend(prompt)
        if len(prompt) > 1:
            self._take_in(self._tokens[:-1], keep)
        started = time.perf_counter()
        self._decoder.logits(self._tokens)
        self._step_times.append(time.perf_counter() - started)
        self._token_seconds, self._behind = min(self._token_seconds, *self._step_times), 0

    def _take_in(self, tokens: list[int], keep: int) -> None:
        count, started = len(tokens) - self._decoder.reusable(tokens), time.perf_counter()
        self._decoder.logits(tokens, keep=keep)
        self._token_seconds = min(self._token_seconds, (time.perf_counter() - started) / count)

    def extend(self, tokens: list[int]) -> None:
        self._tokens += [min(token, self._last) for token in tokens]
        self._behind += len(tokens)
        for guess, token in zip(self._guesses, tokens, strict=False):
            self._streak = self._streak + 1 if guess == token else 0
        self._guesses = []

    def offer(self, most: int) -> Offer:
        catching_up = (self._behind - 1) * self._token_seconds
        return Offer(most, self._streak, statistics.median_low(self._step_times), catching_up)

    def guess(self, count: int, sampler: Sampler) -> list[int]:
        """The sampler's noise is the target's too, so that similar models draw the same tokens."""
        for _ in range(count):
            started = time.perf_counter()
            token = self._decoder.sample(self._tokens + self._guesses, sampler, guessed=len(self._guesses))
            self._step_times.append(time.perf_counter() - started)
            self._guesses.append(min(token, self._last))
            self._behind = 0
        return self._guesses
