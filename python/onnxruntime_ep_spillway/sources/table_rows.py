"""Reads scattered rows of a table that stays in its file, and may be larger than the memory."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from .checks import blaming
from .gguf_file import Tensor

# A disk is quick at small reads only with many of them under way. The system is told of a few rows one by
# one. For many that would take longer than threads that each wait for their own.
_FEW_ROWS, _THREADS = 2048, 32


class TableRows:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        with blaming(tensor.file), tensor.file.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapping.madvise(mmap.MADV_RANDOM)  # or each miss would read its neighbourhood too
        self._table = np.frombuffer(self._mapping, np.uint8, tensor.size, tensor.offset)
        self._table = self._table.reshape(tensor.packed_shape)

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The bytes of each, along one more axis."""
        size, wanted = self._table.shape[1], rows.ravel()
        if len(wanted) <= _FEW_ROWS:
            for start in (self._tensor.offset + wanted * size).tolist():
                lead = start % mmap.PAGESIZE
                self._mapping.madvise(mmap.MADV_WILLNEED, start - lead, lead + size)
            return self._table.take(rows, axis=0)
        with ThreadPoolExecutor(_THREADS, "spillway-rows") as threads:
            parts = threads.map(lambda part: self._table.take(part, axis=0), np.array_split(wanted, _THREADS))
            return np.concatenate(list(parts)).reshape(*rows.shape, size)

    def decode(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._tensor.decode_rows(self.read(rows))
