"""The backend of an onnxruntime-genai export, whose graph has one sequence and a cache without pages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.interface import MOST_TENTATIVE
from ..options import OffloadOptions
from ..provider import Device
from ..sources.checks import require
from ..sources.exports import Export
from .batch import Piece, Place, Results
from .buffers import Buffer, clear, copy
from .offloading import KEY, budget_of, with_group
from .outputs import Outputs
from .prefix_tree import common_length
from .session import DTYPES, UNCAPTURED, Bound, Call, Session
from .sizes import CHUNK


@dataclass
class _States:
    buffers: list[Buffer]
    length: int | None = None  # how many tokens they have taken in; None while that is not known


class ExportedBackend:
    """It remembers one text.

    Of its recurrent states it keeps a copy at the last mark, and one before a draft.
    """

    sequences = 1
    shortage: Exception | None = None

    def __init__(
        self, export: Export, device: Device, offload: OffloadOptions, dtype: str, speculative: bool = False
    ) -> None:
        require(
            dtype.lower() in ("auto", export.dtype), f"dtype is '{dtype}', but the export is {export.dtype}"
        )
        choices = DTYPES["gpu"] if device.kind == "gpu" else ("fp32", "fp16")
        require(
            export.dtype in choices,
            f"the export is {export.dtype}, but the {device.kind.upper()} runs {' or '.join(choices)}; "
            "export it for this device, or choose another",
        )
        graph = export.graph
        self._device, self._positions, self.context = device, graph.positions, export.context
        offload = with_group(offload) if device.kind == "gpu" else offload
        self._budget = budget_of(offload)
        self.vocabulary, self.recurrent = export.vocabulary, bool(graph.states)
        self._text: list[int] = []  # whose keys and values are in the cache
        self._live, self._marked, self._before_draft = (
            _States(
                [
                    Buffer(device, *layout, "the recurrent states", self._budget)
                    for layout in graph.states.values()
                    if needed
                ]
            )
            for needed in (True, True, speculative)
        )
        self._held = {
            names: Buffer(device, *layout, "the KV cache", self._budget)
            for names, layout in graph.caches.items()
        }
        self._held |= zip(graph.states, self._live.buffers, strict=True)
        for buffer in (
            self._held.values() if device.kind == "gpu" else ()
        ):  # a kernel may read past the length
            clear(device, buffer.address, buffer.size)
        longest = CHUNK[device.kind] + MOST_TENTATIVE
        self._inputs = {
            name: Buffer(device, (longest,), np.int64, "a run's inputs") for name in ("tokens", "rows")
        }
        self._inputs["last_position"] = Buffer(device, (1,), np.int32, "a run's inputs")
        if graph.positions is not None:
            self._inputs["positions"] = Buffer(
                device, (*graph.positions, longest), np.int64, "a run's inputs"
            )
        self._outputs = Outputs(device, self._budget, MOST_TENTATIVE, export.vocabulary)
        self._steps: dict[int, Call] = {}
        self.session = Session(graph.model, graph.folder, device, offload, exported=True)
        self.step_rows = min(
            max(int(offload.extra.get(KEY + "async_max_tokens") or MOST_TENTATIVE), 1), MOST_TENTATIVE
        )

    def _copy(self, source: _States, target: _States) -> None:
        target.length = None
        for first, second in zip(source.buffers, target.buffers, strict=True):
            copy(self._device, second.address, first.address, first.size)
        target.length = source.length

    def pages_for(self, place: Place, length: int) -> int:
        return 0

    def open(self, tokens: Sequence[int], limit: int, promised: int) -> Place:
        length = min(common_length(self._text, tokens), limit)
        if self.recurrent:
            usable = [
                each
                for each in (self._live, self._marked)
                if each.length is not None and each.length <= length
            ]
            if not usable:
                for buffer in self._live.buffers:
                    clear(self._device, buffer.address, buffer.size)
                self._live.length = 0
            elif usable[0] is self._marked:
                self._copy(self._marked, self._live)
            length = self._live.length or 0
            if (self._marked.length or 0) > length:  # other tokens will come before it
                self._marked.length = None
        del self._text[length:]
        return Place(length)

    def reserve(self, place: Place, count: int) -> int:
        return count

    def run(self, pieces: Sequence[Piece], new_turn: bool = False) -> Results:
        (piece,) = pieces
        past, count, rows = piece.place.length + piece.skipped, len(piece.tokens), max(piece.rows, 1)
        if self.recurrent and self._live.length != past:  # a draft has run, and was not committed
            self._copy(self._before_draft, self._live)
        if self.recurrent and piece.tentative:
            self._copy(self._live, self._before_draft)
        values = {
            "tokens": np.array([piece.tokens]),
            "rows": np.arange(count - rows, count),
            "last_position": np.array([past + count - 1], np.int32),
        }
        if self._positions is not None:
            values["positions"] = np.tile(np.arange(past, past + count), (*self._positions, 1))
        for name, array in values.items():
            self._inputs[name].write(array)

        is_step = rows == count <= self.step_rows and not new_turn
        outputs = (
            self._outputs
            if rows <= self._outputs.rows
            else Outputs(self._device, self._budget, rows, self.vocabulary)
        )
        call = known = self._steps.get(count) if is_step else None
        if not call:
            inputs = {
                name: Bound(self._inputs[name].address, array.shape, array.dtype)
                for name, array in values.items()
            }
            logits = outputs.bound(rows)["logits"]
            results = {"logits": logits._replace(shape=(1, *logits.shape))}
            for (before, after), buffer in self._held.items():
                inputs[before] = results[after] = Bound(buffer.address, buffer.shape, buffer.dtype)
            call = self.session.prepare(inputs, results, count if is_step else UNCAPTURED, new_turn)
            self._steps |= {count: call} if is_step else {}
        self._live.length = None
        self.session.run(call)
        return outputs.renew(is_step and not known and self.session.captures)

    def commit(self, piece: Piece, count: int) -> None:
        place: Place = piece.place
        if self.recurrent and count < len(piece.tokens):  # the next run takes the accepted tokens again
            self._copy(self._before_draft, self._live)
            return
        self._text += piece.tokens[:count]
        place.length = self._live.length = len(self._text)
        if self.recurrent and place.length in place.marks:
            self._copy(self._live, self._marked)

    def close(self, place: Place, precious: bool = True, damaged: bool = False) -> None:
        """A damaged state has no length, so nothing resumes from it."""

    def forget(self) -> None:
        self._text.clear()
