"""Chooses the next token from logits."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from .checks import require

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


class Sampler:
    """Applies the temperature, then top-k, then top-p.

    The tokens race, each at the speed of its probability. Their luck depends on the seed and the position
    alone. So a draft model can share it, and the text does not depend on what was drafted.
    """

    def __init__(self, temperature: float, top_k: int, top_p: float, seed: int | None) -> None:
        require(
            0 <= temperature < math.inf, f"temperature is {temperature}, but must be 0 or more, and finite"
        )
        require(top_k >= 0, f"top_k is {top_k}, but must be 0 (no limit) or more")
        require(0 < top_p <= 1, f"top_p is {top_p}, but must be above 0 and at most 1")
        require(seed is None or seed >= 0, f"seed is {seed}, but must be 0 or more")
        self._temperature, self._top_p = temperature, top_p
        self.reach = 1 if temperature < 1e-6 else top_k  # how many of the best logits matter; 0 for all
        self._key = np.random.default_rng(seed).bytes(16)

    def __call__(self, logits: NDArray[np.float32], position: int, ids: Tokens | None = None) -> int:
        """The token at this position of the text. With `ids`, the logits are only the best, falling."""
        if self.reach == 1:
            return int(logits.argmax() if ids is None else ids[logits.argmax()])
        if ids is not None:
            scores, tokens = logits[: self.reach], ids[: self.reach]
        else:
            tokens = _largest(logits, self.reach) if self.reach else np.arange(len(logits))
            scores = logits[tokens] if self.reach else logits
        best = scores.max() if ids is None else scores[0]
        weights = np.exp((scores - best) / min(self._temperature, 1e30))
        if self._top_p < 1:
            kept = weights >= self._least_kept(weights, falling=ids is not None)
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
