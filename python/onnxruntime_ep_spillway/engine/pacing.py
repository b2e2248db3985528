"""Chooses how many drafted tokens a step verifies, from measured acceptance and cost.

Costs are in plain steps: the time of one that takes a single token.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

MOST_ROWS = 8  # of a step: the tokens that are certain, and the draft

# Failed drafts may cost a share of the time so far, and a stake that is a share of the reply to come. The
# rest of 5% covers a step that costs more than its estimate.
_ALLOWANCE, _STAKE = 0.02, 0.02
_USUAL_REPLY = 100  # tokens
_STREAKS = 8  # longer ones count as the longest
_CHECK_EVERY = 16  # steps, of which one is plain so that its cost stays known

# Hopeful first estimates. Measurements fade back to them, so that what once failed is tried again.
_FIRST_CHANCE, _FIRST_WEIGHT, _FIRST_SLOPE = 0.9, 2.0, 0.3
_FADING = 0.995


@dataclass(frozen=True)
class Offer:
    """What a drafter could guess now."""

    tokens: int
    streak: int = 0  # how many of the latest tokens its source got right
    seconds_each: float = 0.0
    seconds_first: float = 0.0  # on top, to catch up with the text


class Pacer:
    """With `redoes`, a step that rejects a token keeps none of its work, and the next one runs it again."""

    def __init__(self, redoes: bool) -> None:
        self._redoes = redoes
        self._right, self._tried = [0.0] * _STREAKS, [0.0] * _STREAKS  # guesses, by the streak before them
        self._slopes = [_FIRST_SLOPE] * (MOST_ROWS + 1)  # by rows: the cost of each but the first
        self._latest_slope = 1.0  # until one is measured, a row may cost a whole step
        self._credit = math.inf
        self.begin(_USUAL_REPLY)

    def begin(self, room: int) -> None:
        """Starts a reply of up to `room` tokens. It does not risk what earlier ones saved."""
        self._credit = min(self._credit, _STAKE * min(room, _USUAL_REPLY))
        self._unchecked, self._plain = 0, 0.0
        self._plain_times: deque[float] = deque(maxlen=5)

    def choose(self, offer: Offer, certain: int) -> int:
        """How many guesses should follow `certain` rows: the most tokens for the time, at a risk covered."""
        if len(self._plain_times) < 3 or self._unchecked >= _CHECK_EVERY:
            return 0
        each, first = offer.seconds_each / self._plain, offer.seconds_first / self._plain
        best, best_rate, chance, expected = 0, 1 / self._cost(certain), 1.0, 1.0
        for count in range(1, offer.tokens + 1):
            streak, rows = min(offer.streak + count - 1, _STREAKS - 1), certain + count
            chance *= (self._right[streak] + _FIRST_CHANCE * _FIRST_WEIGHT) / (
                self._tried[streak] + _FIRST_WEIGHT
            )
            expected += chance
            cost, redone = self._cost(rows) + count * each, self._redoes * (self._cost(rows) - 1)
            extra = max(self._cost(rows) - 1, (rows - 1) * self._latest_slope)
            # A long draft must leave enough for another try.
            if (extra * (1 + self._redoes) + count * each) * min(count, 2) + first > self._credit:
                break
            if (rate := expected / (cost + (1 - chance) * redone)) > best_rate:
                best, best_rate = count, rate
        return best

    def compare(self, offer: Offer, guesses: Sequence[int], tokens: Sequence[int]) -> None:
        """Learns from what followed, whether or not the guesses were in the step."""
        self._right = [count * _FADING for count in self._right]
        self._tried = [count * _FADING for count in self._tried]
        for index, (guess, token) in enumerate(zip(guesses, tokens, strict=False)):
            streak = min(offer.streak + index, _STREAKS - 1)
            self._tried[streak] += 1
            self._right[streak] += guess == token

    def settle(self, rows: int, tokens: int, step_seconds: float, seconds: float) -> None:
        """A step of `rows` gave `tokens`. `seconds` also holds the drafting and the bookkeeping."""
        if rows == 1:
            self._plain_times.append(step_seconds)
            self._plain, self._unchecked = min(self._plain_times), 0  # so that a gain is never noise
            self._credit += _ALLOWANCE - (seconds - step_seconds) / self._plain
            self._slopes = [_FIRST_SLOPE + (slope - _FIRST_SLOPE) * _FADING for slope in self._slopes]
        elif self._plain:
            self._unchecked += 1
            self._credit += tokens * (1 + _ALLOWANCE) - seconds / self._plain
            # Other sizes learn a little too. One stalled step must not rule them all out.
            measured = min(max((step_seconds / self._plain - 1) / (rows - 1), 0), 1.5)
            self._latest_slope = measured
            for size, slope in enumerate(self._slopes):
                self._slopes[size] += (measured - slope) * (0.3 if size == rows else 0.1)

    def _cost(self, rows: int) -> float:
        return 1 + (rows - 1) * self._slopes[min(rows, MOST_ROWS)]
