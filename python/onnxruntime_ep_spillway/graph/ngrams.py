"""A table of embeddings for hashed n-grams. It is too large for a device, so the host picks its rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..sources.gguf_file import Tensor


@dataclass(frozen=True)
class NgramTable:
    """Each n-gram that ends with a token, from two tokens up, has as many heads: ranges of rows."""

    tensor: Tensor
    multipliers: tuple[int, ...]  # for the token, and for each of those before it
    offsets: tuple[int, ...]  # of each head's range
    sizes: tuple[int, ...]
    boundary: int  # a token that no n-gram reaches across. It also stands before the text.

    @property
    def reach(self) -> int:
        """How many earlier tokens count."""
        return len(self.multipliers) - 1

    @property
    def token_bytes(self) -> int:
        return len(self.sizes) * self.tensor.packed_shape[-1]

    def rows(self, tokens: NDArray[np.uint64]) -> NDArray[np.int64]:
        """[tokens after the first `reach`, heads]"""
        multipliers = np.array(self.multipliers, np.uint64)
        hashes = [tokens[self.reach :] * multipliers[0]]
        crossed = np.zeros(len(tokens) - self.reach, bool)
        for back in range(1, self.reach + 1):
            earlier = tokens[self.reach - back : -back]
            crossed |= earlier == self.boundary
            hashes.append(hashes[-1] ^ np.where(crossed, self.boundary, earlier) * multipliers[back])
        by_head = np.repeat(np.stack(hashes[1:], axis=1), len(self.sizes) // self.reach, axis=1)
        rows: NDArray[np.int64] = (by_head % np.array(self.sizes, np.uint64)).astype(np.int64) + self.offsets
        return rows
