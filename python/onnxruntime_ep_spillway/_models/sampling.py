"""Chooses the next token from logits."""

import math

import numpy as np
from numpy.typing import NDArray

from .checks import require

TEMPERATURE, TOP_K, TOP_P = 0.7, 40, 0.95


def _largest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values. A sample bounds them from below, leaving few to sort."""
    sample = values[:: max(math.isqrt(len(values) // count), 1)]
    candidates = np.flatnonzero(values >= np.sort(sample)[-count:][0])
    return candidates[np.argsort(values[candidates])[-count:]]


class Sampler:
    """Applies the temperature, then top-k, then top-p."""

    def __init__(self, temperature: float, top_k: int, top_p: float, seed: int | None) -> None:
        require(
            0 <= temperature < math.inf, f"temperature is {temperature}, but must be 0 or more, and finite"
        )
        require(top_k >= 0, f"top_k is {top_k}, but must be 0 (no limit) or more")
        require(0 < top_p <= 1, f"top_p is {top_p}, but must be above 0 and at most 1")
        require(seed is None or seed >= 0, f"seed is {seed}, but must be 0 or more")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)
        self.reach = 1 if temperature < 1e-6 else top_k  # how many of the best logits matter; 0 for all

    def __call__(self, logits: NDArray[np.float32]) -> int:
        if self._temperature < 1e-6:
            return int(logits.argmax())
        tokens = _largest(logits, self._top_k) if self._top_k else np.arange(len(logits))
        scores = logits[tokens] if self._top_k else logits
        weights = np.exp((scores - scores.max()) / np.float32(min(self._temperature, 1e30)))
        if self._top_p < 1:
            # Weights under this floor add up to less than what top-p leaves out, and need no sorting.
            total = float(weights.sum(dtype=np.float64))
            falling = np.sort(weights[weights >= min((1 - self._top_p) * total / len(weights), 1)])[::-1]
            last = np.searchsorted(falling.cumsum(dtype=np.float64)[:-1], self._top_p * total)
            kept = np.flatnonzero(weights >= falling[last])
            tokens, weights = tokens[kept], weights[kept]
        bounds = weights.cumsum(dtype=np.float64)
        return int(tokens[np.searchsorted(bounds, self._random.random() * bounds[-1], side="right")])
