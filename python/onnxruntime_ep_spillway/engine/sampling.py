"""Chooses the next token from logits."""

import hashlib
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..sources.checks import require

TEMPERATURE, TOP_K, TOP_P = 0.7, 40, 0.95

Tokens = NDArray[np.int64]

# As arrays, which NumPy need not convert at each use.
_STRIDE, _SPARE_BITS = np.array(0x9E3779B97F4A7C15, np.uint64), np.array(12, np.uint64)
_ROUNDS = [
    (np.array(shift, np.uint64), np.array(factor, np.uint64))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
]


def _largest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values. A sample bounds them from below, leaving few to sort."""
    sample = values[:: max(math.isqrt(len(values) // count), 1)]
    candidates = np.flatnonzero(values >= np.sort(sample)[-count:][0])
    return candidates[np.argsort(values[candidates])[-count:]]


def _waiting_times(stream: int, tokens: Tokens) -> NDArray[np.float64]:
    """Independent and exponential, and fixed by the stream and the token: the high bits of SplitMix64."""
    bits = tokens.view(np.uint64) * _STRIDE + np.uint64(stream)
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    times: NDArray[np.float64] = -np.log(((bits >> _SPARE_BITS) + 0.5) * 2.0**-52)
    return times


@dataclass(frozen=True)
class Sampling:
    """The settings, with the values that hold where neither the user nor the model's file gives one."""

    temperature: float = TEMPERATURE
    top_k: int = TOP_K
    top_p: float = TOP_P
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalty_window: int = 64  # how many of the latest tokens the penalty is for

    def __post_init__(self) -> None:
        for name, valid, rule in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more, and finite"),
            ("top_k", self.top_k >= 0, "0 (no limit) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "0 to 1"),
            ("repetition_penalty", 1e-3 <= self.repetition_penalty <= 1e3, "0.001 to 1000"),
        ):
            require(valid, f"{name} is {getattr(self, name)}, but must be {rule}")

    def sampler(self, seed: int | None, prompt: Sequence[int]) -> "Sampler":
        penalty = None
        if self.repetition_penalty != 1 and self.penalty_window:
            penalty = Penalty(self.repetition_penalty, self.penalty_window, prompt)
        return Sampler(self.temperature, self.top_k, self.top_p, seed, self.min_p, penalty)


class Penalty:
    """Lowers the logits of the tokens that are among the latest of the text."""

    def __init__(self, factor: float, window: int, prompt: Sequence[int]) -> None:
        self._factor, self._window, self._text = factor, window, array("q", prompt)

    def apply(self, logits: NDArray[np.float32], position: int) -> NDArray[np.float32]:
        seen = np.asarray(self._text[max(position - self._window, 0) : position])
        seen = seen[seen < len(logits)]  # a draft model may have less padding
        logits, scores = logits.copy(), logits[seen]
        logits[seen] = np.where(scores > 0, scores / self._factor, scores * self._factor)
        return logits

    def record(self, position: int, token: int) -> None:
        """A draft's token is overwritten once the model itself chooses at that position."""
        self._text[position:] = array("q", [token])


class Sampler:
    """Applies the repetition penalty, then the temperature, top-k, top-p and min-p, as transformers does.

    The tokens race, each at the speed of its probability. Their luck depends on the seed and the position
    alone. So a draft model can share it, and the text does not depend on what was drafted.
    """

    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int | None,
        min_p: float = 0.0,
        penalty: Penalty | None = None,
    ) -> None:
        require(seed is None or seed >= 0, f"seed is {seed}, but must be 0 or more")
        self._temperature, self._top_p, self._min_p, self._penalty = temperature, top_p, min_p, penalty
        self._top_k = 1 if temperature < 1e-6 else top_k
        self.reach = 0 if penalty else self._top_k  # how many of the best logits matter; 0 for all
        self._key = np.random.default_rng(seed).bytes(16)

    def __call__(self, logits: NDArray[np.float32], position: int, ids: Tokens | None = None) -> int:
        """The token at this position of the text. With `ids`, the logits are only the best, falling."""
        if not self._penalty:
            return self._draw(logits, position, ids)
        token = self._draw(self._penalty.apply(logits, position), position, None)
        self._penalty.record(position, token)
        return token

    def _draw(self, logits: NDArray[np.float32], position: int, ids: Tokens | None) -> int:
        if self._top_k == 1:
            return int(logits.argmax() if ids is None else ids[logits.argmax()])
        if ids is not None:
            scores, tokens = logits[: self._top_k], ids[: self._top_k]
        else:
            tokens = _largest(logits, self._top_k) if self._top_k else np.arange(len(logits))
            scores = logits[tokens] if self._top_k else logits
        best = scores.max() if ids is None else scores[0]
        weights = np.exp((scores - best) / min(self._temperature, 1e30))
        if self._top_p < 1:
            kept = weights >= self._least_kept(weights, falling=ids is not None)
            tokens, weights = tokens[kept], weights[kept]
        if self._min_p:  # the best token's weight is 1
            kept = weights >= self._min_p
            tokens, weights = tokens[kept], weights[kept]
        stream = hashlib.blake2b(position.to_bytes(8, "little"), digest_size=8, key=self._key).digest()
        return int(tokens[(weights / _waiting_times(int.from_bytes(stream, "little"), tokens)).argmax()])

    def _least_kept(self, weights: NDArray[np.float32], falling: bool) -> np.float32:
        """The smallest weight that top-p keeps."""
        if falling:
            sums = weights.cumsum(dtype=np.float64)
            total = sums[-1]
        else:  # weights under this floor add up to less than what top-p leaves out, and need no sorting
            total = weights.sum(dtype=np.float64)
            weights = np.sort(weights[weights >= min((1 - self._top_p) * total / len(weights), 1)])[::-1]
            sums = weights.cumsum(dtype=np.float64)
        return np.float32(weights[sums[:-1].searchsorted(self._top_p * total)])
