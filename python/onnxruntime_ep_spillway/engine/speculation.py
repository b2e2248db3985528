"""Speculative decoding: a drafter guesses the next tokens, and the model checks them all in one step."""

import time
from collections.abc import Mapping, Sequence

from ..errors import SpillwayError
from ..graph.interface import MOST_TENTATIVE
from .batch import Backend, Piece
from .drafters import Drafter
from .pacing import ALLOWANCE, Acceptance, Offer, Pacer
from .requests import Generation, Request

_NOTHING = Offer(0)


def capture_drafts(backend: Backend) -> None:
    """Runs a lone sequence's step of each length, so that no reply waits for its CUDA graph."""
    if not backend.session.captures:
        return
    with backend.session.warming_up():
        for length in range(1, min(MOST_TENTATIVE, backend.step_rows, backend.context) + 1):
            place = backend.open([0] * length, 0, 0)
            if not place or backend.reserve(place, length) < length:
                raise backend.shortage or SpillwayError("the cache has no room for a draft")
            backend.run([Piece(place, [0] * length, length, tentative=length > 1)])
            backend.close(place, damaged=True)


def _reserve(backend: Backend, request: Generation, offer: Offer, count: int) -> int:
    """How many of `count` guesses the cache has room for."""
    room = backend.reserve(request.place, max(1 + count, offer.places))
    return min(count, room - 1) if room >= offer.places else 0


class Speculator:
    """It remembers what drafts were worth. With `redoes`, the backend cannot keep part of a draft's work."""

    def __init__(self, drafter: Drafter, redoes: bool = False, allowance: float = ALLOWANCE) -> None:
        self.drafter, self._redoes, self._allowance = drafter, redoes, allowance
        self._acceptance = Acceptance()
        self._pacers: dict[int, Pacer] = {}  # by the size of the batch
        self._batch: list[Generation] = []  # of the last step that could have had drafts
        # Of the step that is running, for each of those: its text's length, its offer and its guesses.
        self._step: list[tuple[int, Offer, list[int]]] = []
        self._guessed, self._drafting_seconds = 0, 0.0
        self._is_redoing = False

    def draft(self, plan: Mapping[Request, Piece], backend: Backend) -> None:
        """Adds guesses to the pieces of a step, unless it has a part of a prompt."""
        started = time.perf_counter()
        self._add_guesses(plan, backend)
        self._drafting_seconds = time.perf_counter() - started

    def _add_guesses(self, plan: Mapping[Request, Piece], backend: Backend) -> None:
        replies = [request for request in plan if isinstance(request, Generation)]
        self._step, self._is_redoing = [], False
        if sum(request.decoding for request in replies) < len(plan):
            self._is_redoing = (
                self._redoes
                and replies == self._batch
                and all(len(each.tokens) > each.prompt for each in replies)
            )
            for request in replies:
                if not (request.decoding or self._is_redoing):
                    self.drafter.take_in(request, request.place.length + len(plan[request].tokens))
            return

        pacer = self._pacers.get(len(replies)) or self._pacers.setdefault(
            len(replies), Pacer(len(replies), self._acceptance, self._redoes, self._allowance)
        )
        if replies != self._batch:
            for request in set(replies).difference(
                self._batch
            ):  # it may have resumed with nothing to run again
                self.drafter.take_in(request, 0)
            pacer.begin(min(request.end - len(request.tokens) for request in replies))
            self._batch = replies
        if pacer.is_spent():
            self._step, self._guessed = [(len(each.tokens), _NOTHING, []) for each in replies], 0
            return
        offers = [
            self.drafter.offer(each, min(MOST_TENTATIVE, each.end - len(each.tokens)) - 1) for each in replies
        ]
        chosen = self._choose(pacer, offers, backend.step_rows - len(replies))
        counts = {
            each: count and _reserve(backend, each, offer, count)
            for each, offer, count in zip(replies, offers, chosen, strict=True)
        }
        guesses, self._guessed = self.drafter.guess(counts), 0
        for request, offer in zip(replies, offers, strict=True):
            piece = plan[request]
            piece.tokens += guesses[request][: counts[request]]
            piece.rows, piece.tentative = len(piece.tokens), len(piece.tokens) > 1
            self._guessed += piece.rows - 1
            self._step.append((len(request.tokens), offer, guesses[request]))

    def _choose(self, pacer: Pacer, offers: Sequence[Offer], most: int) -> list[int]:
        return pacer.choose(offers, most)

    def learn(self, step_seconds: float, untypical: bool) -> None:
        """After the step. Drafts answer for their own time alone, as any step has to be planned."""
        seconds = step_seconds + self._drafting_seconds
        if self._is_redoing:
            self._pacers[len(self._batch)].charge(seconds)
        if not self._step:
            return
        tokens = 0
        self._acceptance.fade()
        for request, (length, offer, guesses) in zip(self._batch, self._step, strict=True):
            self._acceptance.compare(offer, guesses, request.tokens[length:])
            tokens += len(request.tokens) - length
        if not untypical:
            self._pacers[len(self._batch)].settle(self._guessed, tokens, step_seconds, seconds)

    def release(self, request: Request) -> None:
        self.drafter.release(request)
