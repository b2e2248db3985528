"""Chooses how many drafted tokens a step verifies, from measured acceptance and cost.

Costs are in plain steps: the time of one that takes a single token of each sequence in the batch.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

# Failed drafts may cost a share of the time so far, and a stake that is a share of the reply to come. The
# rest of 5% covers a step that costs more than its estimate.
ALLOWANCE, _STAKE = 0.02, 0.02
ATTACHED_ALLOWANCE = 0.01  # where even a plain step stores keys and values for the drafter
_USUAL_REPLY = 100  # tokens
_STREAKS = 8  # longer ones count as the longest
_CHECK_EVERY = 16  # steps, of which one is plain so that its cost stays known
_MOST_GUESSES = 64  # of a step

# Hopeful first estimates. Measurements fade back to them, so that what once failed is tried again.
_FIRST_CHANCE, _FIRST_WEIGHT, _FIRST_SLOPE = 0.9, 2.0, 0.3
_FADING = 0.995
_STEEPEST_SLOPE = 1.5  # a step whose guesses seem to cost more has stalled for another reason


@dataclass(frozen=True)
class Offer:
    """What a drafter could guess for one sequence now."""

    tokens: int
    streak: int = 0  # how many of the latest tokens its source got right
    seconds_each: float = 0.0  # for one more guess in every sequence
    seconds_first: float = 0.0  # on top, to catch up with the text
    seconds_once: float = 0.0  # for a draft of any length, in all sequences together
    places: int = 0  # in the cache, that a draft of any length needs


class Acceptance:
    """The chance that a guess is right, by how many were before it."""

    def __init__(self) -> None:
        self._right, self._tried = [0.0] * _STREAKS, [0.0] * _STREAKS

    def chance(self, streak: int) -> float:
        streak = min(streak, _STREAKS - 1)
        return (self._right[streak] + _FIRST_CHANCE * _FIRST_WEIGHT) / (self._tried[streak] + _FIRST_WEIGHT)

    def compare(self, offer: Offer, guesses: Sequence[int], tokens: Sequence[int]) -> None:
        """Learns from what followed, whether or not the guesses were in the step."""
        for index, (guess, token) in enumerate(zip(guesses, tokens, strict=False)):
            streak = min(offer.streak + index, _STREAKS - 1)
            self._tried[streak] += 1
            self._right[streak] += guess == token

    def fade(self) -> None:
        """Once a step."""
        self._right = [count * _FADING for count in self._right]
        self._tried = [count * _FADING for count in self._tried]


class Pacer:
    """For batches of one size. With `redoes`, a step that rejects a token keeps none of its work."""

    def __init__(
        self, sequences: int, acceptance: Acceptance, redoes: bool = False, allowance: float = ALLOWANCE
    ) -> None:
        self._sequences, self._acceptance, self._redoes = sequences, acceptance, redoes
        self._allowance = allowance
        # By the number of guesses in a step: the cost of each, times the number of sequences.
        self._slopes = [_FIRST_SLOPE] * (_MOST_GUESSES + 1)
        self._latest_slope = 1.0  # until one is measured, a guess may cost as much as a token
        self._credit, self._withheld = math.inf, 0.0
        self.begin(_USUAL_REPLY)

    def begin(self, room: int) -> None:
        """Starts on other replies, of up to `room` tokens. It does not risk what earlier ones saved.

        A short reply may risk little. What it may not is kept for later ones.
        """
        stake = min(self._credit + self._withheld, _STAKE * _USUAL_REPLY)
        self._credit = min(stake, _STAKE * room)
        self._withheld = stake - self._credit
        self._unchecked, self._plain = 0, 0.0
        self._plain_times: deque[float] = deque(maxlen=5)

    def is_spent(self) -> bool:
        """No guess can be afforded, so the drafter need not even be asked."""
        cheapest = max(self._slopes[1], self._latest_slope) / self._sequences
        return bool(self._plain) and self._credit < cheapest

    def choose(self, offers: Sequence[Offer], most: int) -> list[int]:
        """How many guesses each sequence gets, of `most`: the most tokens for the time, at a risk covered."""
        counts = [0] * len(offers)
        best, best_rate, expected = list(counts), 1.0, 1.0
        if len(self._plain_times) < 3 or self._unchecked >= _CHECK_EVERY:
            return best
        each, first = max(offer.seconds_each for offer in offers) / self._plain, 0.0
        once = max(offer.seconds_once for offer in offers) / self._plain
        # That each sequence's next guess is accepted. The likeliest joins the step first.
        chances = [self._acceptance.chance(offer.streak) if offer.tokens else 0.0 for offer in offers]
        for guesses in range(1, min(most, _MOST_GUESSES) + 1):
            chance = max(chances)
            if not chance:
                break
            index = chances.index(chance)
            offer, count = offers[index], counts[index] + 1
            counts[index] = count
            chances[index] *= self._acceptance.chance(offer.streak + count) if count < offer.tokens else 0
            expected += chance / self._sequences
            first += offer.seconds_first / self._plain if count == 1 else 0
            extra, drafting = guesses / self._sequences * self._slopes[guesses], max(counts) * each + once
            worst = max(extra, guesses / self._sequences * self._latest_slope) * (1 + self._redoes)
            # A long draft must leave enough for another try.
            if (worst + drafting) * min(max(counts), 2) + first > self._credit:
                break
            if (rate := expected / (1 + extra * (1 + self._redoes * (1 - chance)) + drafting)) > best_rate:
                best, best_rate = list(counts), rate
        return best

    def settle(self, guesses: int, tokens: int, step_seconds: float, seconds: float) -> None:
        """A step with `guesses` gave `tokens`. `seconds` also holds the drafting and the bookkeeping."""
        if guesses == 0:
            self._plain_times.append(step_seconds)
            self._plain, self._unchecked = min(self._plain_times), 0  # so that a gain is never noise
            # Where steps are quick, the bookkeeping alone would use up the allowance for good.
            self._credit += max(self._allowance - (seconds - step_seconds) / self._plain, self._allowance / 2)
            self._slopes = [_FIRST_SLOPE + (slope - _FIRST_SLOPE) * _FADING for slope in self._slopes]
        elif self._plain:
            self._unchecked += 1
            share = guesses / self._sequences
            step = min(step_seconds / self._plain, 1 + share * _STEEPEST_SLOPE)
            drafting = (seconds - step_seconds) / self._plain
            self._credit += tokens / self._sequences * (1 + self._allowance) - step - drafting
            # Other sizes learn a little too.
            measured = self._latest_slope = max((step - 1) / share, 0)
            for size, slope in enumerate(self._slopes):
                self._slopes[size] += (measured - slope) * (0.3 if size == guesses else 0.1)

    def charge(self, seconds: float) -> None:
        """For a step that ran a rejected draft's accepted tokens again."""
        self._credit += 1 - seconds / self._plain if self._plain else 0
