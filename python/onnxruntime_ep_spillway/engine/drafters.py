"""What a drafter does, and the two that any model can have: the text so far, and a smaller model."""

import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from .batch import Backend, Piece
from .pacing import Offer
from .requests import Generation, Request
from .sizes import CHUNK

_LONGEST_MATCH = 12


class Drafter(Protocol):
    def take_in(self, request: Generation, length: int) -> None:
        """The model is about to run the request's prompt up to this length."""

    def offer(self, request: Generation, most: int) -> Offer: ...

    def guess(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """Takes up so many tokens of each one's last offer. It may add more, where they cost nothing."""

    def release(self, request: Request) -> None:
        """It has stopped running."""


class Lookup:
    """Finds the latest place where the text's longest ending occurred before, and guesses what followed."""

    def __init__(self) -> None:
        self._texts: dict[Request, str] = {}  # a character a token, for the speed of a string search
        self._guesses: dict[Request, list[int]] = {}

    def take_in(self, request: Generation, length: int) -> None:
        pass

    def offer(self, request: Generation, most: int) -> Offer:
        text = self._texts.pop(request, "")
        text += "".join([chr(token % (sys.maxunicode + 1)) for token in request.tokens[len(text) :]])
        self._texts[request] = text
        end, length = len(text) - 1, 0
        while length < _LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        # Where the copy reaches the end of the text, it goes on with its own beginning.
        guesses = self._guesses[request] = (request.tokens[end : end + most] * most)[:most] if length else []
        return Offer(len(guesses), max(length - 1, 0))

    def guess(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        return {request: self._guesses[request] for request in counts}

    def release(self, request: Request) -> None:
        self._texts.pop(request, None)
        self._guesses.pop(request, None)


@dataclass
class _Draft:
    """A request in the small model."""

    place: Any
    guesses: list[int] = field(default_factory=list)
    start: int = 0  # the length of the text that they follow
    streak: int = 0


class SmallModel:
    """`vocabulary` is the target's size, which may differ in padding."""

    def __init__(self, backend: Backend, vocabulary: int) -> None:
        self.backend, self._last = backend, min(backend.vocabulary, vocabulary) - 1
        self._chunk = CHUNK[backend.session.device.kind]
        self._drafts: dict[Request, _Draft] = {}
        self._step_times: deque[float] = deque(maxlen=5)
        self._token_seconds = math.inf  # in a long run
        # On the GPU this takes a prompt's memory now, before the target's expert cache is sized.
        length = min(backend.context, self._chunk if backend.session.device.kind == "gpu" else 2)
        place = backend.open([0] * length, 0, 0)
        for end in (length - 1, length):
            self._advance(place, [0] * length, end)
        backend.close(place)
        backend.forget()

    def _advance(self, place: Any, tokens: list[int], end: int) -> bool:
        """Runs the text up to `end`, if there is room for it."""
        while place.length < end:
            stop = min(
                [end, place.length + self._chunk, *(mark for mark in place.marks if mark > place.length)]
            )
            if not (count := self.backend.reserve(place, stop - place.length)):
                return False
            piece = Piece(
                place, self._known(tokens[place.length : place.length + count]), rows=int(count == 1)
            )
            started = time.perf_counter()
            self.backend.run([piece])
            seconds = time.perf_counter() - started
            self._token_seconds = min(self._token_seconds, seconds / count)
            if count == 1:
                self._step_times.append(seconds)
            self.backend.commit(piece, count)
        return True

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._last) for token in tokens]

    def _open(self, request: Generation) -> _Draft | None:
        if request not in self._drafts and len(self._drafts) < self.backend.sequences:
            tokens = self._known(request.tokens)
            if place := self.backend.open(tokens, len(tokens) - 1, 0):
                place.marks = place.marks | request.marks if self.backend.recurrent else set()
                self._drafts[request] = _Draft(place)
        return self._drafts.get(request)

    def take_in(self, request: Generation, length: int) -> None:
        if draft := self._open(request):
            self._advance(draft.place, request.tokens, min(length, len(request.tokens) - 1))

    def offer(self, request: Generation, most: int) -> Offer:
        if not (draft := self._drafts.get(request)):
            return Offer(0)
        self._settle(draft, request.tokens)
        catching_up = (len(request.tokens) - draft.place.length - 1) * self._token_seconds
        return Offer(most, draft.streak, statistics.median_low(self._step_times), catching_up)

    def _settle(self, draft: _Draft, tokens: list[int]) -> None:
        """The guesses that were right, and that the small model has run, need not run again."""
        right = 0
        for guess, token in zip(draft.guesses, tokens[draft.start :], strict=False):
            if guess != token:
                draft.streak = 0
                break
            right, draft.streak = right + 1, draft.streak + 1
        ran = draft.guesses[:-1]
        if right and ran:
            self.backend.commit(
                Piece(draft.place, ran, 0, tentative=True),
                min(right, len(ran), len(tokens) - 1 - draft.start),
            )
        draft.guesses = []

    def guess(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """The sampler's noise is the target's too, so that similar models draw the same tokens."""
        drafts = {
            request: self._drafts[request]
            for request, count in counts.items()
            if count and self._has_room(request, count)
        }
        try:
            for depth in range(max((counts[request] for request in drafts), default=0)):
                self._guess_once(
                    {request: draft for request, draft in drafts.items() if counts[request] > depth}
                )
        except Exception:
            for request in drafts:
                self.backend.close(self._drafts.pop(request).place, damaged=True)
            raise
        return {request: list(drafts[request].guesses) if request in drafts else [] for request in counts}

    def _has_room(self, request: Generation, count: int) -> bool:
        place = self._drafts[request].place
        if len(request.tokens) - place.length > 2:  # too many for a step
            self._advance(place, request.tokens, len(request.tokens) - 1)
        needed = len(request.tokens) - place.length + count - 1
        return bool(self.backend.reserve(place, needed) == needed)

    def _guess_once(self, drafts: Mapping[Generation, _Draft]) -> None:
        pieces = []
        for request, draft in drafts.items():
            if not draft.guesses:
                tokens, skipped = self._known(request.tokens[draft.place.length :]), 0
                draft.start = len(request.tokens)
            else:  # a recurrent state records the updates of one run only, so its guesses all run again
                skipped = 0 if self.backend.recurrent else len(draft.guesses) - 1
                tokens = draft.guesses[skipped:]
            pieces.append(Piece(draft.place, tokens, len(tokens), bool(draft.guesses), skipped))
        started, row = time.perf_counter(), -1
        results = self.backend.run(pieces)
        for (request, draft), piece in zip(drafts.items(), pieces, strict=True):
            row += piece.rows
            if not piece.tentative:
                self.backend.commit(piece, len(piece.tokens))
            token = (
                request.sampler.choose(results.scores(row), draft.start + len(draft.guesses))
                if results.finite(row, 1)
                else 0
            )
            draft.guesses.append(min(token, self._last))
        if not results.captured_now:
            self._step_times.append(time.perf_counter() - started)

    def release(self, request: Request) -> None:
        if draft := self._drafts.pop(request, None):
            self.backend.close(draft.place)
