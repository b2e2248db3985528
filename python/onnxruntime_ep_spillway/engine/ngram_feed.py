"""Brings the rows of an n-gram table that a run needs to the device, before the run."""

from collections.abc import Sequence

import numpy as np

from ..graph.ngrams import NgramTable
from ..provider import Device
from ..sources.table_rows import TableRows
from .batch import Piece
from .buffers import Buffer
from .sizes import longest_run


class NgramFeed:
    """`buffers` are inputs of the graph. They keep their addresses, so a step stays one CUDA graph."""

    def __init__(self, table: NgramTable, device: Device) -> None:
        self._table, self._file, longest = table, TableRows(table.tensor), longest_run(device.kind)
        self.buffers = {
            "ngram_rows": Buffer(device, (longest, table.token_bytes), np.uint8, "the n-grams' rows"),
            "order": Buffer.holding(device, np.arange(longest, dtype=np.int32), "a run's inputs"),
        }

    def write(self, pieces: Sequence[Piece]) -> None:
        """The pieces are hashed as one text, each after the tokens that precede it."""
        reach, text = self._table.reach, list[int]()
        wanted: list[int] = []
        for piece in pieces:
            before = piece.place.latest(reach)
            wanted += range(len(text), len(text) + len(piece.tokens))
            text += [*[self._table.boundary] * (reach - len(before)), *before, *piece.tokens]
        rows = self._table.rows(np.array(text, np.uint64))[wanted]
        self.buffers["ngram_rows"].write(self._file.read(rows))
