"""What the scheduler and a backend tell each other. A backend holds a model's caches, and runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .session import Session


@dataclass(eq=False)
class Place:
    """A text's place in a backend's caches."""

    length: int  # how many of its tokens they have taken in
    # Lengths from which a later text will probably go on.
    marks: set[int] = field(default_factory=set)


@dataclass
class Piece:
    """One sequence's part of a run."""

    place: Any  # the backend's own kind
    tokens: list[int]
    rows: int  # logits are wanted after so many of the last tokens
    tentative: bool = False  # not all of the tokens may be committed
    skipped: int = 0  # how many tentative tokens of earlier runs come before these


class Scores:
    """The logits after one token. They last until the next run."""

    def __init__(
        self,
        read_all: Callable[[], NDArray[np.float32]],
        best: NDArray[np.float32] | None = None,
        best_tokens: NDArray[np.int64] | None = None,
    ) -> None:
        """A GPU gives the `best` few, falling, at no cost. All of them have to be copied."""
        self.read_all, self.best, self.best_tokens = read_all, best, best_tokens


class Results(Protocol):
    """Of a run. Rows are numbered over all pieces."""

    captured_now: bool  # so that the run took longer than its like will

    def finite(self, first: int, count: int) -> bool: ...
    def scores(self, row: int) -> Scores: ...
    def logits(self, first: int, count: int) -> NDArray[np.float32]: ...
    def routers(self) -> NDArray[np.float32]:
        """[tokens, layers x experts]"""


class Backend(Protocol):
    session: Session
    vocabulary: int
    context: int
    shortage: Exception | None  # why memory for the cache was last refused
    sequences: int  # the most that can have a place at once
    step_rows: int  # the most tokens of a run that is quick to start
    recurrent: bool  # it has states, so a text can only be resumed at a mark or at an end

    def pages_for(self, place: Any, length: int) -> int:
        """How much of the cache a place still needs to reach this length, for `open`'s `promised`."""

    def open(self, tokens: Sequence[int], limit: int, promised: int) -> Any:
        """A place for this text, with what is known of its first `limit` tokens; None if room is lacking."""

    def reserve(self, place: Any, count: int) -> int:
        """Finds room for up to `count` more tokens, and returns for how many."""

    def run(self, pieces: Sequence[Piece], new_turn: bool = False) -> Results: ...

    def commit(self, piece: Piece, count: int) -> None:
        """The first `count` tokens of a piece that has run are the text's. The place may take in fewer."""

    def close(self, place: Any, precious: bool = True, damaged: bool = False) -> None:
        """What it holds stays for later texts.

        It is `damaged` if a run has touched it since the last commit.
        """

    def forget(self) -> None:
        """No later text reuses anything. No place may be open."""
