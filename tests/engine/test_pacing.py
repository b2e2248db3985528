"""The choice of a draft's length, on simulated machines, and the search for n-grams."""

import numpy as np
import pytest

from onnxruntime_ep_spillway.engine.drafters import Lookup
from onnxruntime_ep_spillway.engine.pacing import MOST_ROWS, Offer, Pacer


def speedup(chances, slope, each=0.0, redoes=False, seed=0, pacer=None):
    """Over one reply, whose token t is guessed right with `chances[t]`. A plain step takes about 1."""
    rng, pacer = np.random.default_rng(seed), pacer or Pacer(redoes)
    right = [*(rng.random(len(chances)) < chances), False]
    done, spent, certain, streak = 0, 0.0, 1, 0
    pacer.begin(len(chances))
    while done < len(chances):
        offer = Offer(min(MOST_ROWS - certain, len(chances) - done - 1), streak, each)
        count = pacer.choose(offer, certain)
        accepted = min(right[done:].index(False), count)
        seconds = (1 + slope * (certain + count - 1)) * rng.uniform(0.95, 1.05)
        # As with n-grams, a drafter that costs nothing is checked even where it is not used.
        pacer.compare(offer, right[done : done + max(count, each == 0)], [True] * (accepted + 1))
        pacer.settle(certain + count, accepted + 1, seconds, seconds + count * each)
        streak = streak + count if accepted == count else 0
        certain = certain + accepted + 1 if redoes and accepted < count else 1
        done, spent = done + accepted + 1, spent + seconds + count * each
    return done / spent


def best_fixed(chance, slope, each):
    return max(sum(chance**n for n in range(k + 1)) / (1 + k * (slope + each)) for k in range(MOST_ROWS))


@pytest.mark.parametrize("redoes", [False, True])
@pytest.mark.parametrize("each", [0, 0.2, 1])
@pytest.mark.parametrize("slope", [0.1, 0.5, 1])
@pytest.mark.parametrize("length", [40, 150])
def test_it_is_never_5_percent_slower(length, slope, each, redoes):
    for seed, chance in enumerate([0, 0.2, 0.5, 0.7, 1]):
        assert speedup([chance] * length, slope, each, redoes, seed) > 0.95


def test_short_replies_do_not_each_lose_a_stake():
    pacer = Pacer(redoes=False)
    assert np.mean([1 / speedup([0] * 12, 0.6, 0.3, pacer=pacer) for _ in range(40)]) < 1.05


@pytest.mark.parametrize(
    ("chance", "slope", "each"),
    [(0.95, 0.15, 0), (0.95, 0.55, 0), (0.5, 0.15, 0), (0.8, 0.15, 0.15), (0.9, 0.5, 0.05)],
)
def test_it_comes_close_to_the_best_fixed_length(chance, slope, each):
    mean = np.mean([speedup([chance] * 400, slope, each, seed=seed) for seed in range(5)])
    assert mean > 0.9 * best_fixed(chance, slope, each)


@pytest.mark.parametrize("each", [0, 0.15])
def test_it_resumes_when_the_text_becomes_predictable(each):
    assert speedup([0] * 300 + [0.95] * 700, 0.2, each) > 1.25


@pytest.mark.parametrize(
    ("text", "guesses", "streak"),
    [
        ([5], [], 0),
        ([1, 2, 3], [], 0),
        ([1, 2, 3, 4, 5, 6, 1], [2, 3, 4, 5], 0),
        ([1, 7, 1, 8, 9, 0, 1], [8, 9, 0, 1], 0),  # the latest
        ([3, 2, 1, 7, 7, 7, 2, 1, 8, 3, 2, 1], [7, 7, 7, 2], 2),  # the longest
        ([9, 1, 2, 1, 2], [1, 2, 1, 2], 1),
        ([0] * 30, [0] * 4, 11),
        ([0xD800, 2**24 - 1, 0xD800], [2**24 - 1, 0xD800] * 2, 0),
    ],
)
def test_n_grams(text, guesses, streak):
    lookup = Lookup()
    lookup.begin(text[:1], 0)
    lookup.extend(text[1:])
    assert lookup.offer(4) == Offer(len(guesses), streak)
    assert lookup.guess(0, None) == guesses
