"""Continuous batching: each step takes a token or a draft of every reply, and a chunk of the prompts."""

import time
from collections.abc import Sequence

from ..errors import SpillwayError
from ..graph.interface import PAGE_TOKENS
from .batch import Backend, Piece, Results
from .chunking import ChunkSizer
from .prefix_tree import common_length
from .requests import Generation, Request
from .speculation import Speculator

_MOST_ROWS = 256  # of logits, after which a step takes no more prompts
_NOT_FINITE = "the logits are not finite: damaged weights, or an overflow that the dtype bf16 may avoid"
_LEAST_CHUNK = 8

Plan = dict[Request, Piece]


def _is_decoding(request: Request) -> bool:
    return isinstance(request, Generation) and request.decoding


class Scheduler:
    """One thread makes all calls. Older requests come first, and the oldest can always run to its end."""

    def __init__(self, backend: Backend, chunk: int, speculator: Speculator | None = None) -> None:
        self.backend, self.speculator, self._chunk = backend, speculator, chunk
        self._sizer = ChunkSizer(chunk)
        self._fitting = chunk  # the longest chunk that memory is thought to have room for
        self._requests: list[Request] = []  # the oldest first; those with a place are running
        self._may_admit = False  # something has changed since a waiting request was last refused
        self._active = 0  # how many were not paused at the last step

    def add(self, request: Request) -> None:
        if not self._requests:
            self._fitting = self._chunk
        self._requests.append(request)
        self._may_admit = True

    def requests(self) -> list[Request]:
        """Those that run or wait. Any thread may ask."""
        return self._requests.copy()

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        started = time.perf_counter()
        for request in [each for each in self._requests if each.cancelled]:
            self._finish(request)
        active = [each for each in self._requests if not each.paused]
        waiting = len(self._requests)
        if self._may_admit or len(active) != self._active or not any(each.place for each in active):
            self._admit(active)
        self._active = len(active)
        plan, chunk = self._plan([each for each in active if each.place])
        if not plan:
            return len(self._requests) < waiting

        # With others in the batch, what the expert cache has counted still holds.
        first = next(iter(plan))
        new_turn = (
            len(active) == 1
            and isinstance(first, Generation)
            and len(first.tokens) == first.prompt
            and first.place.length == first.reused
        )
        run_started = time.perf_counter()
        try:
            results = self.backend.run(list(plan.values()), new_turn)
        except Exception as error:
            self._recover(plan, error)
            return True
        times = started, time.perf_counter()
        if chunk:
            self._sizer.observe(chunk, times[1] - run_started)
        self._deliver(plan, results, times)
        if self.speculator:
            self.speculator.learn(time.perf_counter() - run_started, results.captured_now)
        return True

    def abandon(self, error: Exception) -> None:
        """Ends every request with this error."""
        for request in list(self._requests):
            self._finish(request, error, damaged=True)

    # Who runs

    def _admit(self, active: Sequence[Request]) -> None:
        self._may_admit = False
        for request in active:
            if request.place or self._waits_for_a_prefix(request):
                continue
            while not self._open(request):
                idle = [each for each in self._requests if each.place and each.paused]
                if not any(each.place for each in self._requests):
                    self._finish(request, self._shortage())
                    self._may_admit = True
                    break
                if not idle:
                    return  # later ones wait too, or a long prompt might never find room
                self._set_aside(idle[-1])

    def _shortage(self) -> Exception:
        """Why a request that is alone finds no room. Another program must have taken the memory."""
        return self.backend.shortage or SpillwayError("the KV cache has no room")

    def _waits_for_a_prefix(self, request: Request) -> bool:
        """Whether a running prompt is about to compute a page that this one begins with too."""
        for other in self._requests:
            if other.place and not other.paused and len(other.tokens) >= other.place.length + PAGE_TOKENS:
                shared = min(common_length(other.tokens, request.tokens), request.reusable)
                shared -= shared % PAGE_TOKENS
                if shared > other.place.length:
                    other.place.marks.add(shared)
                    return True
        return False

    def _open(self, request: Request) -> bool:
        running = [each for each in self._requests if each.place]
        if len(running) >= self.backend.sequences:
            return False
        # Each keeps a page to grow into, so that one is not set aside as soon as it is let in.
        promised = sum(self.backend.pages_for(each.place, len(each.tokens)) + 1 for each in running)
        request.place = self.backend.open(request.tokens, request.reusable, promised)
        if not request.place:
            return False
        request.place.marks |= request.marks
        if request.admitted is None:
            request.admitted, request.reused = time.perf_counter(), request.place.length
        return True

    def _set_aside(self, request: Request, damaged: bool = False) -> None:
        """What it has computed stays in the cache, from which it resumes."""
        if request.place:
            place, request.place = request.place, None
            self.backend.close(place, request.precious, damaged)
        if self.speculator:
            self.speculator.release(request)
        self._may_admit = True

    def _finish(self, request: Request, error: Exception | None = None, damaged: bool = False) -> None:
        self._requests.remove(request)
        try:
            self._set_aside(request, damaged)
        finally:
            request.outbox.put(error)

    # What runs

    def _plan(self, running: list[Request]) -> tuple[Plan, int]:
        """Also returns the size of the prompts' chunk, if that is a whole one between replies' tokens."""
        running = [each for each in running if each.place.length < each.suspect_until][:1] or running
        prompts = [each for each in running if not _is_decoding(each)]
        chunk = self._sizer.size() if prompts and len(prompts) < len(running) else 0
        counts = self._share(prompts, min(chunk or self._chunk, self._fitting))

        plan: Plan = {}
        for request in running:
            wanted = counts.get(request, 1)
            if wanted and request.place and (count := self._reserve(request, wanted, plan)):
                start = request.place.length
                rows = min(max(start + count - request.wanted_from, 0), count)
                plan[request] = Piece(request.place, request.tokens[start : start + count], rows)
        if prompts:
            self._may_admit = True
        if self.speculator and plan:
            self.speculator.draft(plan, self.backend)
        return plan, chunk if sum(counts.values()) == chunk else 0

    def _share(self, prompts: Sequence[Request], chunk: int) -> dict[Request, int]:
        """The oldest prompt gets half of the chunk, and the rest goes to those nearest their ends."""
        needs = {each: self._next_stop(each) - each.place.length for each in prompts}
        counts, rows = dict.fromkeys(prompts, 0), 0
        turns = [(each, chunk // 2) for each in prompts[:1]] + [
            (each, chunk) for each in sorted(prompts, key=needs.__getitem__)
        ]
        for request, most in turns:
            count = min(needs[request] - counts[request], most, chunk)
            if rows < _MOST_ROWS or counts[request]:
                counts[request] += count
                chunk -= count
                rows += min(max(request.place.length + counts[request] - request.wanted_from, 0), count)
        return counts

    def _next_stop(self, request: Request) -> int:
        """A recurrent state is kept at each mark, so a run must end there."""
        marks = request.place.marks if self.backend.recurrent else ()
        return min([request.longest_end, *(mark for mark in marks if mark > request.place.length)])

    def _reserve(self, request: Request, wanted: int, plan: Plan) -> int:
        """If there is no room at all, others make way: first those that are paused, then the youngest."""
        while not (count := self.backend.reserve(request.place, wanted)):
            younger = self._requests[self._requests.index(request) + 1 :]
            others = [
                each for each in self._requests if each.place and each is not request and each not in plan
            ]
            victims = [each for each in others if each.paused] or [
                each for each in others if each in younger or not plan
            ]
            if not victims:
                if not plan:
                    self._finish(request, self._shortage())
                break
            self._set_aside(victims[-1])
        return count

    # What comes of it

    def _deliver(self, plan: Plan, results: Results, times: tuple[float, float]) -> None:
        row, all_finite = 0, results.finite(0, sum(piece.rows for piece in plan.values()))
        for request, piece in plan.items():
            try:
                if not (all_finite or results.finite(row, piece.rows)):
                    raise SpillwayError(_NOT_FINITE)
                count, finished = request.deliver(piece, results, row, times)
            except Exception as error:
                self._finish(request, error, damaged=True)
            else:
                self.backend.commit(piece, count)
                if finished:
                    self._finish(request)
            row += piece.rows

    def _recover(self, plan: Plan, error: Exception) -> None:
        """A chunk that lacked memory is halved. Else any sequence may be the cause, so each runs alone."""
        prompt_tokens = sum(len(piece.tokens) for request, piece in plan.items() if not _is_decoding(request))
        if "out of device memory" in str(error) and prompt_tokens > _LEAST_CHUNK:
            self._fitting = prompt_tokens // 2
            for request in plan:
                self._set_aside(request, damaged=True)
            return
        for request, piece in plan.items():
            if len(plan) == 1:
                self._finish(request, error, damaged=True)
            else:
                request.suspect_until = request.place.length + len(piece.tokens)
                self._set_aside(request, damaged=True)
