"""Which tokens may come next in a reply: those that end its reasoning, or those of its grammar."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from .grammar import Matcher
from .thinking import Thinking


class Steering:
    """It is an engine.sampling.Constraint. Once `budget` tokens are reasoning, the reasoning is closed."""

    def __init__(self, matcher: Matcher | None, thinking: Thinking | None = None, budget: int = 0) -> None:
        self._matcher, self._thinking, self._budget = matcher, thinking, budget
        self._forced: deque[list[int]] = deque()  # the choices at each of the next places
        if thinking and not budget:
            self._force(thinking.closing() if thinking.inside else thinking.skipping())

    @property
    def free(self) -> bool:
        return not (self._forced or self._matcher)

    def allows(self, token: int) -> bool:
        if self._forced:
            return token in self._forced[0]
        return not self._matcher or self._matcher.allows(token)

    def allowed(self) -> NDArray[np.int64]:
        if self._forced:
            return np.array(sorted(self._forced[0]), np.int64)
        assert self._matcher
        return self._matcher.allowed()

    def accept(self, token: int) -> None:
        if self._matcher:
            self._matcher.accept(token)
        if not (thinking := self._thinking):
            return
        thinking.accept(token)
        if self._forced:
            self._forced.popleft()
        due = thinking.inside and thinking.tokens >= self._budget and not thinking.within_character
        self._force(list(self._forced) or (thinking.closing() if due else []))

    def _force(self, places: list[list[int]]) -> None:
        """The grammar has the last word, so a closing that it refuses is tried again after the next token."""
        if places and self._matcher:
            places[0] = list(filter(self._matcher.allows, places[0]))
        self._forced = deque(places if places and places[0] else ())
