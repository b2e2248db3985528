"""Sampling under a constraint, against plain sampling from logits with the other tokens taken out."""

import numpy as np
import pytest

from onnxruntime_ep_spillway.engine.batch import Scores
from onnxruntime_ep_spillway.engine.sampling import Sampler, Sampling

SIZE = 3000
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1, "top_p": 1},
    {"temperature": 2, "top_p": 1, "top_k": 0},
    {"temperature": 1, "top_p": 0.8, "top_k": 0},
    {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0.05},
    {"temperature": 1, "top_k": 100, "min_p": 0.01},
    {"repetition_penalty": 2.0},
    {"logit_bias": {7: 5.0}},
]


class Only:
    def __init__(self, mask):
        self.mask = mask

    def allows(self, token):
        return self.mask[token]

    def allowed(self):
        return np.flatnonzero(self.mask)


def with_shortlist(logits, read_all):
    best = np.argsort(-logits)[:64]
    return Scores(read_all, logits[best], best)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_token_is_that_of_masked_logits_with_a_shortlist_or_without(settings):
    chance = np.random.default_rng(0)
    sampler = Sampler(Sampling(**settings), 0, list(range(0, SIZE, 50)), SIZE)
    for position in range(400):
        logits = chance.normal(0, chance.choice([0.5, 2, 6, 12]), SIZE).astype(np.float32)
        mask = chance.random(SIZE) < chance.choice([0.001, 0.02, 0.3, 0.95])
        mask[chance.integers(SIZE)] = True
        expected = sampler.choose(Scores(np.where(mask, logits, np.float32(-1e20)).copy), position)
        for scores in (Scores(logits.copy), with_shortlist(logits, logits.copy)):
            assert sampler.choose_allowed(scores, position, Only(mask)) == expected


@pytest.mark.parametrize("settings", SETTINGS[:-1], ids=str)
@pytest.mark.parametrize("share", [0, 0.01, 0.95])
def test_the_shortlist_decides_where_the_model_is_sure_of_an_allowed_token(settings, share):
    chance = np.random.default_rng(0)
    sampler = Sampler(Sampling(**settings), 0, [], SIZE)
    for position in range(30):
        logits, mask = chance.normal(0, 2, SIZE).astype(np.float32), chance.random(SIZE) < share
        logits[position], mask[position] = 40, True
        assert sampler.choose_allowed(with_shortlist(logits, None), position, Only(mask)) == position
