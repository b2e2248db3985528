"""Random weights that are valid in each format, for the yardstick."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Array = np.ndarray
F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)


class Format(NamedTuple):
    """A GGUF block format. `rms` is the typical decoded magnitude of random codes when d = 1."""

    id: int
    elements: int
    bytes: int
    rms: float
    d_at: int = 0
    dmin: float = 0.0  # dmin / d that centres the values; stored right after d
    fixed: str = ""  # in hex, the scales of a format that has no float16 d


FORMATS = {
    "Q4_0": Format(2, 32, 18, 4.6),
    "Q5_0": Format(6, 32, 22, 9.2),
    "Q8_0": Format(8, 32, 34, 74),
    "Q4_K": Format(12, 256, 144, 260, dmin=7.5),
    "Q5_K": Format(13, 256, 176, 530, dmin=15.5),
    "Q6_K": Format(14, 256, 210, 1370, d_at=208),
    "IQ2_XXS": Format(16, 256, 66, 55),
    "IQ2_XS": Format(17, 256, 74, 55),
    "IQ3_XXS": Format(18, 256, 98, 150),
    "IQ4_NL": Format(20, 32, 18, 67),
    "IQ2_S": Format(22, 256, 82, 55),
    "IQ4_XS": Format(23, 256, 136, 1240),
    "Q2_0": Format(42, 64, 18, 1.2),
    "Q4_1": Format(3, 32, 20, 4.6, dmin=-7.5),
    "Q5_1": Format(7, 32, 24, 9.2, dmin=-15.5),
    "Q2_K": Format(10, 256, 84, 14, d_at=80, dmin=1.5),
    "Q3_K": Format(11, 256, 110, 43, d_at=108),
    "IQ1_S": Format(19, 256, 50, 7.2),
    "IQ3_S": Format(21, 256, 110, 140),
    "IQ1_M": Format(29, 256, 56, 7.2, d_at=48, fixed="53c21ab7e4902d15"),
    "TQ1_0": Format(34, 256, 54, 0.8, d_at=52),
    "TQ2_0": Format(35, 256, 66, 1.2, d_at=64),
    "MXFP4": Format(39, 32, 17, 2.9, fixed="78"),
    "NVFP4": Format(40, 64, 36, 2.9, fixed="04030504"),
}


def random_scales(rng: np.random.Generator, shape: Any, size: float) -> Array:
    """Scales near +-size. The random sign cancels the off-centre mean of 4-bit codes."""
    return size * rng.uniform(0.5, 1.5, shape) * rng.choice([-1.0, 1.0], shape)


def random_blocks(rng: np.random.Generator, fmt: Format, count: int, std: float = 0.02) -> Array:
    """`count` valid blocks, uint8 [count, fmt.bytes], whose values have roughly this deviation."""
    blocks = rng.integers(0, 256, (count, fmt.bytes), dtype=np.uint8)
    d = random_scales(rng, (count, 1), std / fmt.rms)
    head = np.hstack([d, d * fmt.dmin] if fmt.dmin else [d]).astype(F16).view(np.uint8)
    if fmt.fixed:
        head = np.frombuffer(bytes.fromhex(fmt.fixed), np.uint8)[None]
    blocks[:, fmt.d_at : fmt.d_at + head.shape[1]] = head
    return blocks


class Pool:
    """Endless bytes cycled from one random buffer. Its length is a prime number of items, so
    successive tensors and experts start at different phases and none repeats another."""

    ITEMS = 100_003

    def __init__(self, items: Array) -> None:
        self.dtype = items.dtype
        self._data, self._at = items.reshape(-1).view(np.uint8).data, 0

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            chunk = self._data[self._at : self._at + size]
            self._at = (self._at + len(chunk)) % len(self._data)
            size -= len(chunk)
            yield chunk


def int4_pools(rng: np.random.Generator, dtype: np.dtype, std: float = 0.02) -> tuple[Pool, Pool]:
    codes = rng.integers(0, 256, (Pool.ITEMS, 16), dtype=np.uint8)
    return Pool(codes), Pool(random_scales(rng, Pool.ITEMS, std / 4.6).astype(dtype))
