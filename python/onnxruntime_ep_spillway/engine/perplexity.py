"""Perplexity by llama.cpp's method: separate chunks of one size, each scored on its second half."""

from collections.abc import Callable

import numpy as np

from ..sources.checks import require
from .engine import Engine

_ROWS_AT_ONCE = 256  # bounds the memory for logits


def measure_perplexity(
    engine: Engine, size: int, start: list[int], encode: Callable[[int | None], list[int]], chunks: int | None
) -> float:
    """`start` replaces each chunk's first token. `encode` gives at most so many tokens of the text."""
    require(size >= 4, f"perplexity needs a context of 4 or more, not {size}")
    require(chunks is None or chunks > 0, f"chunks is {chunks}, but must be 1 or more")
    tokens = start + encode(chunks and chunks * size)
    count = chunks or max(len(tokens) // size, 1)
    require(
        count * size <= len(tokens),
        f"the text has {len(tokens)} tokens, but {count} x {size} are needed; lower context or chunks",
    )
    losses = []
    for offset in range(0, count * size, size):
        chunk = start + tokens[offset + len(start) : offset + size]
        for first in range(size // 2, size - 1, _ROWS_AT_ONCE):
            end = min(first + _ROWS_AT_ONCE, size - 1)
            logits = engine.logits(chunk[:end], end - first)
            logits -= logits.max(axis=1, keepdims=True)
            chosen = logits[np.arange(end - first), chunk[first + 1 : end + 1]]
            losses.append(np.log(np.exp(logits).sum(axis=1, dtype=np.float64)) - chosen)
    return float(np.exp(np.concatenate(losses).mean()))
