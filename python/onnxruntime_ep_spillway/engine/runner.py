"""Runs a ragged batch through a graph. It holds no sequence: the pieces say where theirs are."""

import weakref
from array import array
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from ..graph.interface import MOST_TENTATIVE, Graph
from ..options import OffloadOptions
from ..provider import Device
from .batch import Piece
from .buffers import Buffer
from .cache import Cache, PagedPlace
from .offloading import STEP_ROWS, budget_of, gpu_options, step_rows
from .outputs import Outputs
from .session import UNCAPTURED, Bound, Call, Session
from .sizes import Sizes, longest_run, pages_in

_MOST_GRAPHS = 48  # each takes a few megabytes of the device
_INT32 = np.dtype(np.int32)


def _pack(pieces: Sequence[Piece], sequences: int) -> dict[str, list[int]]:
    """The small inputs, as graph/interface.py describes them. Empty sequences fill up the batch."""
    tokens: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    starts, pasts, slots, tentative, replays = [0], [], [], [], []
    for piece in pieces:
        place: PagedPlace = piece.place
        past, count = place.length + piece.skipped, len(piece.tokens)
        tokens += piece.tokens
        positions += range(past, past + count)
        rows += range(len(tokens) - piece.rows, len(tokens))
        starts.append(len(tokens))
        pasts.append(past)
        slots.append(place.slot.index or 0 if place.slot else 0)
        tentative.append(count if piece.tentative else 0)
        replays.append(place.replays)
    zeros = [0] * (sequences - len(pieces))
    return {
        "tokens": tokens,
        "positions": positions,
        "rows": rows or [0],  # a graph cannot do without any
        "starts": starts + [len(tokens)] * len(zeros),
        "pasts": pasts + zeros,
        "slots": slots + [-1] * len(zeros),
        "tentative": tentative + zeros,
        "replays": replays + zeros,
    }


class Runner:
    def __init__(
        self,
        graph: Graph,
        device: Device,
        offload: OffloadOptions,
        sizes: Sizes,
        cache: Cache,
        speculative: bool,
        borrowed: Mapping[str, Buffer],
        by_token: Mapping[str, Buffer],
    ) -> None:
        """Its buffers come before the session, whose expert cache takes the memory that is then free.

        `borrowed` has weights. `by_token` has further inputs and outputs, with a row for each token of a run.
        """
        offload = gpu_options(offload) if device.kind == "gpu" else offload
        self._by_token, self._budget = by_token, budget_of(offload)
        self._cache: Cache = weakref.proxy(cache)  # which owns this, and must go with its last reference
        self._graph, self._device, self._most_sequences = graph, device, sizes.sequences
        longest = longest_run(device.kind)
        self._small_inputs = Buffer(
            device, (3 * longest + 5 * (sizes.sequences + 1),), _INT32, "a run's inputs"
        )
        self._tables = [
            Buffer(device, (sizes.sequences, pages_in(sizes.context)), _INT32, "the page tables")
            for _ in graph.pools
        ]
        # What each row of the tables shows: a place, its version, and the cache's moves.
        self._shown: list[tuple[PagedPlace, int, int] | None] = [None] * sizes.sequences
        self._fixed = {
            f"{pool.name}.table": table for pool, table in zip(graph.pools, self._tables, strict=True)
        }
        self._fixed |= {
            pool.name: store.buffer for pool, store in zip(graph.pools, cache.stores, strict=True)
        }
        self._fixed |= {"states": cache.states.buffer} if cache.states else {}
        self._fixed |= borrowed
        rows = min(sizes.sequences * (MOST_TENTATIVE if speculative else 1), STEP_ROWS)
        self._outputs = Outputs(device, self._budget, rows, graph.vocabulary, graph.shortlist)
        self._steps: dict[tuple[int, int], Call] = {}  # by their tokens and sequences
        self.session = Session(graph.model, graph.folder, device, offload)
        self.step_rows = step_rows(offload)

    def run(self, pieces: Sequence[Piece], new_turn: bool = False) -> Outputs:
        """A step gives logits after each of a few tokens.

        It is prepared once: on the GPU, as a CUDA graph.
        """
        tokens, rows = sum(len(piece.tokens) for piece in pieces), sum(piece.rows for piece in pieces)
        has_prompt = any(len(piece.tokens) > MOST_TENTATIVE for piece in pieces)
        fits_a_step = rows == tokens <= min(self.step_rows, self._outputs.rows)
        is_step = fits_a_step and not (has_prompt or new_turn or self._graph.router_width)
        sequences = len(pieces)
        if is_step and tokens > sequences:  # drafts come in many combinations, which then share few graphs
            sequences = min(1 << (sequences - 1).bit_length(), self._most_sequences)
        inputs = _pack(pieces, sequences)
        for row, piece in enumerate(pieces):
            if "replays" in self._graph.inputs:  # this run applies them
                piece.place.replays = 0
            if self._shown[row] != (piece.place, piece.place.version, self._cache.moves):
                self._show(row, piece.place)

        outputs, call = self._outputs, self._steps.get((tokens, sequences)) if is_step else None
        is_new_step = is_step and not call and len(self._steps) < _MOST_GRAPHS
        if is_new_step:
            call = self._steps[tokens, sequences] = self._prepare(inputs, outputs, len(self._steps))
        elif not call:
            if rows > outputs.rows or self._graph.router_width:
                graph = self._graph
                outputs = Outputs(
                    self._device,
                    self._budget,
                    max(rows, 1),
                    graph.vocabulary,
                    graph.shortlist,
                    (tokens, graph.router_width),
                )
            call = self._prepare(inputs, outputs, UNCAPTURED, new_turn, has_prompt)
        assert call
        packed = array("i", chain.from_iterable(inputs.values())).tobytes()
        self.session.run(call, self._small_inputs.address, packed)
        return outputs.renew(is_new_step and self.session.captures)

    def _show(self, row: int, place: PagedPlace) -> None:
        """A table changes once in 64 tokens, so a step's work does not grow with the context."""
        self._shown[row] = None
        for table, pages in zip(self._tables, place.pages, strict=True):
            indices = np.array([block.index for block in pages.values()], _INT32)
            table.write(indices, row * table.shape[1] + next(iter(pages)))
        self._shown[row] = place, place.version, self._cache.moves

    def _prepare(
        self,
        inputs: dict[str, list[int]],
        outputs: Outputs,
        graph_id: int,
        new_turn: bool = False,
        prompt: bool = False,
    ) -> Call:
        bound = {name: Bound(each.address, each.shape, each.dtype) for name, each in self._fixed.items()}
        address = self._small_inputs.address
        for name, values in inputs.items():
            bound[name] = Bound(address, (len(values),), _INT32)
            address += len(values) * _INT32.itemsize
        results = outputs.bound(len(inputs["rows"]))
        for name, each in self._by_token.items():
            side = bound if name in self._graph.inputs else results
            side[name] = Bound(each.address, (len(inputs["tokens"]), *each.shape[1:]), each.dtype)
        read = {name: tensor for name, tensor in bound.items() if name in self._graph.inputs}
        return self.session.prepare(read, results, graph_id, new_turn, prompt)
