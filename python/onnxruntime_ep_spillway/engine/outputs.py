"""Where a run leaves its results."""

import numpy as np
from numpy.typing import NDArray

from ..provider import Device
from .batch import Scores
from .buffers import Budget, Buffer
from .session import Bound


class Outputs:
    """Room for so many rows of logits, and for the routers' logits of so many tokens.

    It is a batch.Results.
    """

    def __init__(
        self,
        device: Device,
        budget: Budget,
        rows: int,
        vocabulary: int,
        shortlist: int = 0,
        routers: tuple[int, int] = (0, 0),
    ) -> None:
        self.rows, self.captured_now, self._on_host = rows, False, device.kind == "cpu"
        self._buffers = {"logits": Buffer(device, (rows, vocabulary), np.float32, "the logits", budget)}
        self._best: NDArray[np.float32] | None = None
        if shortlist:
            for name, dtype in (("best_logits", np.float32), ("best_tokens", np.int64)):
                self._buffers[name] = Buffer(device, (rows, shortlist), dtype, "the best logits", shared=True)
            self._best, self._best_tokens = (
                self._buffers[name].view() for name in ("best_logits", "best_tokens")
            )
        if routers[1]:
            self._buffers["routers"] = Buffer(device, routers, np.float32, "the routers' logits", budget)
        self._copies: dict[int, NDArray[np.float32]] = {}

    def bound(self, rows: int) -> dict[str, Bound]:
        return {
            name: Bound(
                buffer.address, buffer.shape if name == "routers" else (rows, buffer.shape[1]), buffer.dtype
            )
            for name, buffer in self._buffers.items()
        }

    def renew(self, captured_now: bool) -> "Outputs":
        """After a run."""
        self.captured_now = captured_now
        self._copies.clear()
        return self

    def _row(self, row: int) -> NDArray[np.float32]:
        if row not in self._copies:
            buffer = self._buffers["logits"]
            self._copies[row] = buffer.view()[row] if self._on_host else buffer.read(row, 1)[0]
        return self._copies[row]

    def finite(self, first: int, count: int) -> bool:
        if self._best is not None:  # NaN counts as the best
            return bool(np.isfinite(self._best[first : first + count]).all())
        return all(np.isfinite(self._row(row)).all() for row in range(first, first + count))

    def scores(self, row: int) -> Scores:
        if self._best is None:
            return Scores(lambda: self._row(row))
        return Scores(lambda: self._row(row), self._best[row], self._best_tokens[row])

    def logits(self, first: int, count: int) -> NDArray[np.float32]:
        return self._buffers["logits"].read(first, count)

    def routers(self) -> NDArray[np.float32]:
        buffer = self._buffers["routers"]
        return buffer.read(0, buffer.shape[0])
