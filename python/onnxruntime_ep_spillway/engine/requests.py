"""What clients ask of the scheduler.

It answers through each request's outbox, and ends with None or an error.
"""

import queue
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..events import USUAL_INTERVAL, Progress
from .batch import Piece, Results, Scores
from .sampling import Constraint, Likelihood, Sampler, likelihood

_MOST_SCORED = 256  # rows of logits in one run, which bounds their memory


class Request:
    wanted_from: int  # the first token after which logits are still wanted
    precious = False  # whether a later text is likely to go on from its end

    def __init__(self, tokens: list[int], marks: Iterable[int] = ()) -> None:
        self.tokens, self.marks = tokens, set(marks)
        self.outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.cancelled = False  # any thread may set this
        # The rest is the scheduler's.
        self.place: Any = None  # while it runs
        self.admitted: float | None = None  # when it first did
        self.reused = 0  # how many tokens the cache then had
        self.suspect_until = 0  # it was in a run that failed, and runs alone until it is past that

    @property
    def paused(self) -> bool:
        """Its client is behind, so it need not run now."""
        return False

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the cache."""
        return self.wanted_from

    @property
    def longest_end(self) -> int:
        """The furthest that its next run may reach."""
        return len(self.tokens)

    def deliver(
        self, piece: Piece, results: Results, row: int, times: tuple[float, float]
    ) -> tuple[int, bool]:
        """Takes the results of its piece, from `row` on. `times` are the step's start and end.

        Returns how many of the piece's tokens are the text's, and whether the request is finished.
        """
        raise NotImplementedError


class Scoring(Request):
    """Sends the logits after each of the last `rows` tokens, in several arrays."""

    def __init__(self, tokens: list[int], rows: int) -> None:
        super().__init__(tokens)
        self.wanted_from = len(tokens) - rows

    @property
    def longest_end(self) -> int:
        return min(len(self.tokens), self.wanted_from + _MOST_SCORED)

    def deliver(
        self, piece: Piece, results: Results, row: int, times: tuple[float, float]
    ) -> tuple[int, bool]:
        if piece.rows:
            self.outbox.put(results.logits(row, piece.rows))
            self.wanted_from += piece.rows
        return len(piece.tokens), self.wanted_from == len(self.tokens)


class Routing(Request):
    """Sends the routers' logits for every token, in several arrays. It must be the only request."""

    reusable = 0

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens)
        self.wanted_from = len(tokens) - 1

    def deliver(
        self, piece: Piece, results: Results, row: int, times: tuple[float, float]
    ) -> tuple[int, bool]:
        self.outbox.put(results.routers())
        return len(piece.tokens), piece.rows > 0


@dataclass(slots=True)
class Drawn:
    """A token of a reply. The first of a step carries the step's figures."""

    token: int
    time: float  # by `time.perf_counter`
    stop: Literal["end", "length"] | None  # why it is the last; an "end" token is no part of the text
    likelihood: Likelihood | None
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0


class Generation(Request):
    """Sends a Drawn for each token, until one of `stops` comes or the text has `end` tokens."""

    precious = True

    def __init__(
        self,
        tokens: list[int],
        sampler: Sampler,
        end: int,
        stops: Collection[int] = (),
        marks: Iterable[int] = (),
        alternatives: int | None = None,
        progress: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        """With `alternatives`, each token comes with its likelihood. `progress` reports on the prompt."""
        super().__init__(list(tokens), marks)
        self.sampler, self.end, self.prompt = sampler, end, len(tokens)
        self._stops, self._alternatives, self._progress = stops, alternatives, progress
        self._constraint = constraint
        if progress:
            self.outbox.put(Progress(0, self.prompt))
        self.wanted_from = len(tokens) - 1
        self.allowed = end  # it pauses when the text is so long; its client may change this
        self.interval = USUAL_INTERVAL  # seconds that its client sleeps when it has caught up

    @property
    def paused(self) -> bool:
        return len(self.tokens) >= self.allowed

    def rest_after(self, answer: object) -> None:
        """On its client's thread."""
        if isinstance(answer, Drawn) and not answer.stop and self.outbox.empty():
            time.sleep(self.interval)

    def _draw(self, scores: Scores) -> int:
        constraint, position = self._constraint, len(self.tokens)
        if constraint and not constraint.free:
            token = self.sampler.choose_allowed(scores, position, constraint)
        else:
            token = self.sampler.choose(scores, position)
        self.sampler.accept(token)
        if constraint:
            constraint.accept(token)
        self.tokens.append(token)
        return token

    @property
    def decoding(self) -> bool:
        """Its prompt has run, and so has its reply but for the last token."""
        return len(self.tokens) > self.prompt and self.place.length == self.wanted_from

    def deliver(
        self, piece: Piece, results: Results, row: int, times: tuple[float, float]
    ) -> tuple[int, bool]:
        """Each token is drawn as in plain decoding. A row counts if the guesses before it were right."""
        drafted = max(piece.rows - 1, 0)
        known, drawn = len(piece.tokens) - drafted, []
        if self._progress and len(self.tokens) == self.prompt:
            self.outbox.put(Progress(piece.place.length + known, self.prompt))
        for index in range(piece.rows):
            scores = results.scores(row + index)
            token = self._draw(scores)
            stop: Any = "end" if token in self._stops else "length" if len(self.tokens) == self.end else None
            chances = None if self._alternatives is None else likelihood(scores, token, self._alternatives)
            drawn.append(Drawn(token, times[1], stop, chances))
            if stop or index == drafted or token != piece.tokens[known + index]:
                break
        if not drawn:
            return known, False
        self.wanted_from = len(self.tokens) - 1
        drawn[0].seconds, drawn[0].drafted, drawn[0].accepted = times[1] - times[0], drafted, len(drawn) - 1
        for each in drawn:
            self.outbox.put(each)
        return known + len(drawn) - 1, drawn[-1].stop is not None
