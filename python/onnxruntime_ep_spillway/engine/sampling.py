"""Chooses a token from logits."""

import hashlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _binding
from ..sources.checks import require
from .batch import Scores

TEMPERATURE, TOP_K, TOP_P = 0.7, 40, 0.95
MOST_ALTERNATIVES = 64

Tokens = NDArray[np.int64]
Logits = NDArray[np.float32]

_ROUNDING = 1e-4  # more than FP32 changes a weight by
_MOST_ALLOWED = 8192  # allowed tokens whose luck is quicker to work out than all logits are to fetch
_NO_SHORTLIST = np.zeros(0, np.float32), np.zeros(0, np.int64), math.inf


def _largest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values. A sample bounds them from below, leaving few to sort."""
    sample = values[:: max(math.isqrt(len(values) // count), 1)]
    candidates = np.flatnonzero(values >= np.sort(sample)[-count:][0])
    return candidates[np.argsort(values[candidates])[-count:]]


@dataclass(frozen=True)
class Sampling:
    """The settings, with the values that hold where neither the user nor the model's file gives one."""

    temperature: float = TEMPERATURE
    top_k: int = TOP_K
    top_p: float = TOP_P
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalty_window: int = 64  # how many of the text's latest tokens the repetition penalty is for
    presence_penalty: float = 0.0  # these two are for the reply's own tokens
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, valid, rule in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more, and finite"),
            ("top_k", self.top_k >= 0, "0 (no limit) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "0 to 1"),
            ("repetition_penalty", 1e-3 <= self.repetition_penalty <= 1e3, "0.001 to 1000"),
            ("presence_penalty", abs(self.presence_penalty) <= 1e3, "-1000 to 1000"),
            ("frequency_penalty", abs(self.frequency_penalty) <= 1e3, "-1000 to 1000"),
        ):
            require(valid, f"{name} is {getattr(self, name)}, but must be {rule}")


class Adjustments:
    """The bias and the penalties, in that order. They follow the text as it grows."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        self._settings = settings
        self._bias = np.zeros(vocabulary, np.float32)
        for token, bias in settings.logit_bias.items():
            known = isinstance(token, int | np.integer) and 0 <= token < vocabulary
            require(known, f"logit_bias has the token {token!r}, but token ids are 0 to {vocabulary - 1}")
            require(bias <= 1e30, f"logit_bias is {bias} for token {token}, but must be finite or -inf")
            self._bias[token] = bias if bias > -1e30 else -math.inf
        require(np.isfinite(self._bias).any(), "logit_bias rules out every token")
        window = settings.penalty_window if settings.repetition_penalty != 1 else 0
        self._window = deque(prompt[max(len(prompt) - window, 0) :], maxlen=window)
        self._in_window = np.bincount(np.array(self._window, np.int64), minlength=vocabulary)
        self._in_reply = np.zeros(vocabulary, np.int32)
        lowest = min(settings.repetition_penalty - 1, settings.presence_penalty, settings.frequency_penalty)
        self.only_lower = lowest >= 0 and self._bias.max() <= 0

    @staticmethod
    def needed(settings: Sampling) -> bool:
        return bool(
            settings.logit_bias
            or settings.repetition_penalty != 1
            or settings.presence_penalty
            or settings.frequency_penalty
        )

    def accept(self, token: int) -> None:
        self._in_reply[token] += 1
        if self._window.maxlen:
            if len(self._window) == self._window.maxlen:
                self._in_window[self._window[0]] -= 1
            self._window.append(token)
            self._in_window[token] += 1

    def apply(self, logits: Logits, tokens: Tokens | slice) -> Logits:
        """To the logits of these tokens."""
        settings, adjusted = self._settings, logits + self._bias[tokens]
        if self._window:
            seen = np.flatnonzero(self._in_window[tokens] > 0)
            scores, factor = adjusted[seen], settings.repetition_penalty
            adjusted[seen] = np.where(scores > 0, scores / factor, scores * factor)
        if settings.presence_penalty or settings.frequency_penalty:
            counts = self._in_reply[tokens]
            seen = np.flatnonzero(counts > 0)
            adjusted[seen] -= settings.presence_penalty + settings.frequency_penalty * counts[seen]
        return adjusted


@dataclass(frozen=True)
class Likelihood:
    """The model's own log-probabilities, before any setting changes them."""

    logprob: float
    alternatives: tuple[tuple[int, float], ...]  # the likeliest tokens, falling


def likelihood(scores: Scores, token: int, alternatives: int) -> Likelihood:
    logits = scores.read_all()
    peak = logits.max()
    total = float(peak) + math.log(np.exp(logits - peak).sum(dtype=np.float64))
    best = _largest(logits, alternatives)[::-1] if alternatives else ()
    return Likelihood(
        float(logits[token]) - total, tuple((int(each), float(logits[each]) - total) for each in best)
    )


class Constraint(Protocol):
    """Rules out tokens, as a grammar does. It is told only those that are the text's, never a draft's."""

    @property
    def free(self) -> bool:
        """Any token may come next, and it is not asked which."""

    def allows(self, token: int) -> bool: ...

    def allowed(self) -> Tokens:
        """All that it allows, rising. This takes as long as several hundred single questions."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """Applies the adjustments, then the temperature, top-k, top-p and min-p, as transformers does.

    The tokens race, each at the speed of its probability. Their luck depends on the seed and the position
    alone. So a draft model can share it, and the text depends neither on what was drafted nor on the batch.
    """

    def __init__(self, settings: Sampling, seed: int | None, prompt: Sequence[int], vocabulary: int) -> None:
        require(seed is None or seed >= 0, f"seed is {seed}, but must be 0 or more")
        self._settings, self._vocabulary = settings, vocabulary
        self._temperature = min(settings.temperature, 1e30)
        self._top_k = 1 if settings.temperature < 1e-6 else min(settings.top_k, vocabulary)
        self._adjustments = (
            Adjustments(settings, prompt, vocabulary) if Adjustments.needed(settings) else None
        )
        self._key = np.random.default_rng(seed).bytes(16)

    def accept(self, token: int) -> None:
        """It is the text's next one."""
        if self._adjustments:
            self._adjustments.accept(token)

    def choose(self, scores: Scores, position: int) -> int:
        """The token at this position of the text. It is the same with a shortlist as without one."""
        return self._race(*(self._from_shortlist(scores) or self._from_all(scores)), position)

    def choose_among(self, logits: Logits, tokens: Tokens, position: int) -> int:
        """A drafter's guess, as if there were only these few tokens."""
        logits = self._adjustments.apply(logits, tokens) if self._adjustments else logits
        best = np.argsort(-logits, kind="stable")[: self._top_k or None]
        return self._race(logits[best], tokens[best], position) if logits[best[0]] > -math.inf else 0

    def choose_allowed(self, scores: Scores, position: int, constraint: Constraint) -> int:
        """As if the tokens that the constraint rules out had no chance, before any other setting applies."""
        logits, tokens, ceiling = self._shortlist(scores) or _NO_SHORTLIST
        if self._leaves_one(logits, ceiling) and constraint.allows(int(tokens[0])):
            return int(tokens[0])
        kept = self._allowed_among(tokens[logits >= ceiling], constraint)
        logits, tokens = logits[kept], tokens[kept]
        if len(tokens) and (len(tokens) == self._top_k or self._cuts_off_the_rest(logits, ceiling)):
            return self._race(logits, tokens, position)
        allowed = constraint.allowed()
        require(len(allowed), "the vocabulary has no token with which the reply could keep to its grammar")
        if len(allowed) == 1:
            return int(allowed[0])
        if len(tokens) and self._settings.top_p == 1 and len(allowed) <= _MOST_ALLOWED:
            winner = self._race(logits, tokens, position)
            if self._outruns(winner, logits[tokens == winner][0] - ceiling, allowed, tokens, position):
                return winner
        logits, tokens = self._from_all(scores, allowed)
        require(logits.max() > -math.inf, "logit_bias rules out every token that the grammar allows")
        return self._race(logits, tokens, position)

    def _race(self, logits: Logits, tokens: Tokens, position: int) -> int:
        if len(tokens) == 1:
            return int(tokens[0])
        settings, stream = self._settings, self._stream(position)
        arrays = np.asarray(logits, np.float32).tobytes(), np.asarray(tokens, np.int64).tobytes()
        return _binding.race(*arrays, self._temperature, settings.top_p, settings.min_p, stream)

    def _stream(self, position: int) -> int:
        digest = hashlib.blake2b(position.to_bytes(8, "little"), digest_size=8, key=self._key).digest()
        return int.from_bytes(digest, "little")

    def _shortlist(self, scores: Scores) -> tuple[Logits, Tokens, float] | None:
        """Adjusted and falling, with a ceiling for the logits of all other tokens."""
        logits, tokens = scores.best, scores.best_tokens
        if logits is None or tokens is None or len(logits) > MOST_ALTERNATIVES:
            return None
        ceiling = float(logits[-1])
        if self._adjustments:
            if not self._adjustments.only_lower or tokens.max() >= self._vocabulary:
                return None
            logits = self._adjustments.apply(logits, tokens)
            order = np.argsort(-logits, kind="stable")
            logits, tokens = logits[order], tokens[order]
        return logits, tokens, ceiling

    def _from_shortlist(self, scores: Scores) -> tuple[Logits, Tokens] | None:
        """The candidates, falling; or None if a token outside the shortlist could be among them."""
        if not (shortlist := self._shortlist(scores)):
            return None
        logits, tokens, ceiling = shortlist
        if 0 < self._top_k <= len(logits):
            return (
                (logits[: self._top_k], tokens[: self._top_k]) if logits[self._top_k - 1] >= ceiling else None
            )
        if self._settings.top_p == 1 and self._settings.min_p and not self._top_k:
            below_min_p = (ceiling - logits[0]) / self._temperature < math.log(self._settings.min_p)
            return (logits, tokens) if below_min_p else None
        return None

    def _leaves_one(self, logits: Logits, ceiling: float) -> bool:
        """Whether the settings keep only the best token, whichever of the others are ruled out."""
        if len(logits) < 2 or logits[0] < ceiling:
            return False
        if self._top_k == 1:
            return True
        second = self._heaviest(max(float(logits[1]), ceiling) - float(logits[0]))
        others = second * ((self._top_k or self._vocabulary) - 1)
        return second < self._settings.min_p or self._settings.top_p * (1 + others) < 1

    def _heaviest(self, difference: float) -> float:
        """A bound for the weight of a token whose logit differs by this from one of weight 1."""
        return math.exp(difference / self._temperature) * (1 + _ROUNDING)

    def _allowed_among(self, tokens: Tokens, constraint: Constraint) -> list[int]:
        """The places of the first that are allowed, top-k at most."""
        allows = constraint.allows
        return list(
            islice((n for n, token in enumerate(tokens.tolist()) if allows(token)), self._top_k or None)
        )

    def _cuts_off_the_rest(self, logits: Logits, ceiling: float) -> bool:
        """Whether top-p or min-p keeps the same of these tokens and no other, whatever the others weigh."""
        settings = self._settings
        heaviest = self._heaviest(ceiling - float(logits[0]))
        if settings.top_p == 1:
            return heaviest < settings.min_p
        weights = np.exp((logits - logits[0]) / self._temperature)
        sums = weights.cumsum(dtype=np.float64)
        unseen = heaviest * ((self._top_k or self._vocabulary) - len(logits))
        last = sums.searchsorted(settings.top_p * sums[-1])
        return bool(sums[last] >= settings.top_p * (sums[-1] + unseen) and weights[last] > heaviest)

    def _outruns(self, winner: int, lead: float, allowed: Tokens, seen: Tokens, position: int) -> bool:
        """Whether no allowed token outside `seen` can win, if the winner's logit is `lead` above theirs."""
        times = np.asarray(_binding.waiting_times(allowed.astype(np.int64).tobytes(), self._stream(position)))
        own = times[allowed.searchsorted(winner)]
        times[allowed.searchsorted(seen)] = math.inf
        return bool(self._heaviest(-float(lead)) * own < times.min())

    def _from_all(self, scores: Scores, allowed: Tokens | None = None) -> tuple[Logits, Tokens]:
        """The candidates, which are falling if they are few. A draft model's padding may differ."""
        logits = scores.read_all()[: self._vocabulary]
        among = slice(len(logits)) if allowed is None else allowed
        logits = self._adjustments.apply(logits[among], among) if self._adjustments else logits[among]
        if not self._top_k and len(logits) > MOST_ALTERNATIVES:
            return logits, np.arange(len(logits)) if allowed is None else allowed
        best = (
            logits.argmax(0, keepdims=True)
            if self._top_k == 1
            else _largest(logits, min(self._top_k or len(logits), len(logits)))[::-1].copy()
        )
        return logits[best], best if allowed is None else allowed[best]
