"""Drafters that read the model's insides. They have a graph of their own, over the model's cache."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ..graph.interface import BlockDrafts, ChainDrafts
from ..provider import Device
from ..sources.table_rows import TableRows
from .batch import Piece, Results, Scores
from .buffers import Buffer, copy
from .cache import Cache, PagedPlace
from .offloading import STEP_ROWS
from .pacing import Offer
from .requests import Generation, Request
from .runner import Runner

# Opens the drafter's graph, given its further inputs and outputs.
Opener = Callable[[Mapping[str, Buffer]], Runner]


class _Attached:
    """The model's runs keep its cache up to date, so it holds nothing for a request."""

    def __init__(self, runner: Runner, cache: Cache, tokens: int) -> None:
        """A first run takes its memory before the model's expert cache is sized. A second is timed."""
        self._runner = runner
        self._times: deque[float] = deque(maxlen=5)
        place = cache.open([0] * tokens, 0, 0)
        assert place
        cache.reserve(place, tokens)
        for _ in range(2):
            started = time.perf_counter()
            self._note_time(started, runner.run([Piece(place, [0] * tokens, tokens)]))
        cache.close(place, damaged=True)

    def _note_time(self, started: float, results: Results) -> None:
        if not results.captured_now:
            self._times.append(time.perf_counter() - started)

    @property
    def _seconds(self) -> float:
        return statistics.median_low(self._times) if self._times else 0.0

    def take_in(self, request: Generation, length: int) -> None:
        pass

    def release(self, request: Request) -> None:
        pass


class ChainDrafter(_Attached):
    """Multi-token prediction: each run guesses one more token of every sequence."""

    def __init__(self, kind: ChainDrafts, open_graph: Opener, cache: Cache, device: Device) -> None:
        assert cache.states
        self._kind, self._states = kind, cache.states.buffer
        # A run leaves here what the next one takes.
        self._hidden = Buffer.holding(
            device, np.zeros((STEP_ROWS, kind.width), np.float32), "a drafter's input"
        )
        super().__init__(open_graph({"previous": self._hidden, "hidden": self._hidden}), cache, 1)

    def offer(self, request: Generation, most: int) -> Offer:
        return Offer(most, seconds_each=self._seconds)

    def guess(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """The longest drafts come first, so that a sequence keeps its row from run to run."""
        guesses: dict[Generation, list[int]] = {request: [] for request in counts}
        going = sorted(filter(counts.get, counts), key=lambda request: -counts[request])
        for row, request in enumerate(going):
            self._begin(row, request.place)
        while going:
            started, depth = time.perf_counter(), len(guesses[going[0]])
            latest = [(guesses[request] or request.tokens)[-1] for request in going]
            results = self._runner.run(
                [
                    Piece(each.place, [token], 1, skipped=depth)
                    for each, token in zip(going, latest, strict=True)
                ]
            )
            for row, request in enumerate(going):
                position = len(request.tokens) + depth
                finite = results.finite(row, 1)
                guesses[request].append(
                    request.sampler.choose(results.scores(row), position) if finite else 0
                )
            going = [request for request in going if counts[request] > depth + 1]
            self._note_time(started, results)
        return guesses

    def _begin(self, row: int, place: PagedPlace) -> None:
        """From what the model made of the last token that it accepted."""
        assert place.slot and place.slot.index is not None
        states, width = self._states, self._kind.width
        first = place.slot.index * states.shape[1] + self._kind.offset + place.replays * width
        copy(states.device, self._hidden.address + 4 * row * width, states.address + 4 * first, 4 * width)


def _best(scores: Scores, count: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    if scores.best is not None and scores.best_tokens is not None:
        return scores.best[:count], scores.best_tokens[:count]
    logits = scores.read_all()
    tokens = np.argpartition(logits, -min(count, len(logits)))[-count:]
    return logits[tokens], tokens


class BlockDrafter(_Attached):
    """DFlash: one run guesses a whole block for every sequence."""

    def __init__(
        self, kind: BlockDrafts, open_graph: Opener, cache: Cache, device: Device, context: int
    ) -> None:
        self._kind, self._context, outputs = kind, context, {}
        if selector := kind.selector:
            self._predecessors, self._successors = (
                TableRows(selector.predecessors),
                TableRows(selector.successors),
            )
            shape = STEP_ROWS, selector.successors.shape[1]
            self._hidden = outputs["hidden"] = Buffer(device, shape, np.float32, "a drafter's output")
        super().__init__(open_graph(outputs), cache, kind.size)

    def offer(self, request: Generation, most: int) -> Offer:
        size = self._kind.size
        fits = request.place.length + size <= self._context
        return Offer(min(most, size - 1) if fits else 0, seconds_once=self._seconds, places=size)

    def guess(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        guesses: dict[Generation, list[int]] = {request: [] for request in counts}
        wanted, size, started = list(filter(counts.get, counts)), self._kind.size, time.perf_counter()
        for first in range(0, len(wanted), STEP_ROWS // size):
            requests = wanted[first : first + STEP_ROWS // size]
            masks = [self._kind.mask_token] * (size - 1)
            results = self._runner.run(
                [Piece(each.place, [each.tokens[-1], *masks], size) for each in requests]
            )
            for index, request in enumerate(requests):
                if results.finite(index * size, size):
                    rows = range(index * size + 1, index * size + 1 + counts[request])
                    guesses[request] = self._choose(request, results, rows)
        if wanted:
            self._note_time(started, results)
        return guesses

    def _choose(self, request: Generation, results: Results, rows: Sequence[int]) -> list[int]:
        """With a selector, each guess is among its row's best tokens, which score by the guess before."""
        sampler, start, selector = request.sampler, len(request.tokens), self._kind.selector
        if not selector:
            return [sampler.choose(results.scores(row), start + depth) for depth, row in enumerate(rows)]
        best = [_best(results.scores(row), selector.candidates) for row in rows]
        successors = self._successors.decode(np.stack([tokens for _, tokens in best]))
        hidden, path = self._hidden.read(rows[0], len(rows)), request.tokens[-1:]
        for depth, (logits, tokens) in enumerate(best):
            before = self._predecessors.decode(np.array(path[-1:]))[0]
            scores = np.nan_to_num(logits + successors[depth] @ (before * hidden[depth]))
            path.append(sampler.choose_among(scores, tokens, start + depth))
        return path[1:]
