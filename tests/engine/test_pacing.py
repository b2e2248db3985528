"""The choice of a draft's length, on simulated machines, and the search for n-grams."""

import numpy as np
import pytest

from onnxruntime_ep_spillway.engine.drafters import Lookup
from onnxruntime_ep_spillway.engine.pacing import Acceptance, Offer, Pacer
from onnxruntime_ep_spillway.engine.requests import Request

MOST_ROWS = 8


def speedup(chances, slope, each=0.0, redoes=False, seed=0, pacing=None, sequences=1):
    """Over replies whose token t is guessed right with `chances[t]`. A plain step takes about 1."""
    rng, (pacer, acceptance) = np.random.default_rng(seed), pacing or new_pacing(sequences, redoes)
    rights = [[*(rng.random(len(chances)) < chances), False] for _ in range(sequences)]
    done, streaks, spent = [0] * sequences, [0] * sequences, 0.0
    pacer.begin(len(chances))
    while max(done) < len(chances):
        offers = [
            Offer(min(MOST_ROWS, len(chances) - n) - 1, streak, each)
            for n, streak in zip(done, streaks, strict=True)
        ]
        counts, before = pacer.choose(offers, 64 - sequences), sum(done)
        assert sum(counts) <= 64 - sequences
        acceptance.fade()
        for i, (right, count) in enumerate(zip(rights, counts, strict=True)):
            accepted = min(right[done[i] :].index(False), count)
            # As with n-grams, a drafter that costs nothing is checked even where it is not used.
            acceptance.compare(offers[i], right[done[i] :][: max(count, each == 0)], [True] * (accepted + 1))
            streaks[i] = streaks[i] + count if accepted == count else 0
            done[i] += accepted + 1
        seconds = (1 + slope * sum(counts) / sequences) * rng.uniform(0.95, 1.05)
        pacer.settle(sum(counts), sum(done) - before, seconds, seconds + max(counts) * each)
        spent += seconds + max(counts) * each
        if redoes and accepted < count:  # a step without a draft runs the accepted tokens again
            pacer.charge(1 + slope * (accepted + 1))
            done[0], spent = done[0] + 1, spent + 1 + slope * (accepted + 1)
    return sum(done) / sequences / spent


def new_pacing(sequences=1, redoes=False):
    acceptance = Acceptance()
    return Pacer(sequences, acceptance, redoes), acceptance


def best_fixed(chance, slope, each):
    return max(sum(chance**n for n in range(k + 1)) / (1 + k * (slope + each)) for k in range(MOST_ROWS))


@pytest.mark.parametrize("redoes", [False, True])
@pytest.mark.parametrize("each", [0, 0.2, 1])
@pytest.mark.parametrize("slope", [0.1, 0.5, 1])
@pytest.mark.parametrize("length", [40, 150])
def test_it_is_never_5_percent_slower(length, slope, each, redoes):
    for seed, chance in enumerate([0, 0.2, 0.5, 0.7, 1]):
        assert speedup([chance] * length, slope, each, redoes, seed) > 0.95


@pytest.mark.parametrize("sequences", [2, 5, 16])
def test_a_batch_gains_where_rows_are_cheap_and_never_loses_5_percent(sequences):
    assert speedup([0.9] * 300, 0.1, sequences=sequences) > 1.8
    for chance, slope, each in [(0, 0.3, 0), (0.3, 1, 0), (0.7, 1, 0.2), (0.2, 0.5, 1)]:
        assert speedup([chance] * 150, slope, each, sequences=sequences) > 0.95


def test_short_replies_do_not_each_lose_a_stake():
    pacing = new_pacing()
    assert np.mean([1 / speedup([0] * 12, 0.6, 0.3, pacing=pacing) for _ in range(40)]) < 1.05


def test_a_short_reply_does_not_keep_the_next_from_drafting():
    pacing = new_pacing()
    speedup([0.9] * 3, 0.15, 0.15, pacing=pacing)
    assert speedup([0.9] * 100, 0.15, 0.15, pacing=pacing) > 1.5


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


@pytest.mark.parametrize("last_step", [1.5, 500], ids=["failures", "a stall"])
def test_it_resumes_although_bookkeeping_takes_more_than_the_allowance(last_step):
    pacer, _ = new_pacing()
    pacer.settle(0, 1, 1, 1.03)
    for seconds in (1.5, 1.5, 1.5, last_step):
        pacer.settle(1, 1, seconds, seconds + 0.15)
    assert pacer.is_spent()
    for _ in range(400):
        pacer.settle(0, 1, 1, 1.03)
    assert not pacer.is_spent() and pacer.choose([Offer(7)], 7) != [0]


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
    lookup, request = Lookup(), Request(text[:1])
    lookup.offer(request, 4)
    request.tokens += text[1:]
    assert lookup.offer(request, 4) == Offer(len(guesses), streak)
    assert lookup.guess({request: 0}) == {request: guesses}
