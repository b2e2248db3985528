"""The choice of a token, against transformers' processors and the formulas of the penalties."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxruntime_ep_spillway import Logprob, Model
from onnxruntime_ep_spillway.engine.batch import Scores
from onnxruntime_ep_spillway.engine.sampling import Sampler, Sampling, _largest
from support.engine import open_model, tokens_of
from support.harness import DEVICES
from support.tiny_models import random_tokens, tiny

CHANCES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "weights"),
    [
        (1, 0, 1, 0, CHANCES),
        (0.5, 9, 1, 0, CHANCES**2),
        (1, 2, 1, 0, CHANCES * [0, 1, 0, 1, 0]),
        (1, 0, 0.8, 0, CHANCES * [0, 1, 0, 1, 1]),
        (1, 3, 0.7, 0, CHANCES * [0, 1, 0, 1, 0]),
        (1, 0, 1e-9, 0, CHANCES * [0, 1, 0, 0, 0]),
        (1, 0, 1, 0.2, CHANCES * [0, 1, 1, 1, 1]),
        (0, 0, 1, 0, CHANCES * [0, 1, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("vocabulary", [5, 100])
def test_sampling_follows_the_distribution(temperature, top_k, top_p, min_p, weights, vocabulary):
    sampler = Sampler(Sampling(temperature, top_k, top_p, min_p), 0, [], vocabulary)
    scores = Scores(np.pad(np.log(CHANCES).astype(np.float32) + 500, (0, vocabulary - 5)).copy)
    shares = np.bincount([sampler.choose(scores, position) for position in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.03)
    assert not shares[weights == 0].any()


@settings(max_examples=150)
@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.3, 1, 5]),
        top_k=st.sampled_from([0, 1, 5, 40, 64, 65, 200]),
        top_p=st.sampled_from([1, 0.95, 0.5]),
        min_p=st.sampled_from([0, 0.001, 0.2]),
        repetition_penalty=st.sampled_from([1, 1, 0.5, 1.1, 30]),
        presence_penalty=st.sampled_from([0, 0, -1, 9]),
        frequency_penalty=st.sampled_from([0, 0, -0.5, 2]),
        logit_bias=st.dictionaries(st.integers(0, 299), st.sampled_from([-math.inf, -2, 6]), max_size=2),
    )
)
def test_the_shortlist_gives_the_token_that_all_logits_would(sampling):
    rng = np.random.default_rng(0)
    usual = 2 * rng.standard_normal(300, np.float32)  # so that the same tokens keep leading
    prompt = np.argsort(-usual)[:70:2].tolist()
    sampler = Sampler(sampling, 0, prompt, 300)
    for position in range(80):
        logits = usual + 0.3 * rng.standard_normal(300, np.float32)
        best = np.argsort(-logits)[:64]
        token = sampler.choose(Scores(logits.copy), position)
        assert sampler.choose(Scores(logits.copy, logits[best], best), position) == token
        sampler.accept(token)


@pytest.mark.parametrize(
    "changes", [{}, {"temperature": 0}, {"top_k": 0, "top_p": 1, "min_p": 0.3}, {"presence_penalty": 1}]
)
def test_usual_settings_need_only_the_shortlist(changes, rng):
    logits = 3 * rng.standard_normal(5000, np.float32)
    best = np.argsort(-logits)[:64]
    assert Sampler(Sampling(**changes), 0, [], 5000).choose(Scores(None, logits[best], best), 0) in best


@pytest.mark.parametrize("count", [1, 2, 40, 3000, 151935, 200000])
def test_top_k_is_exact_on_a_large_vocabulary(count):
    logits = (
        np.random.default_rng(count).normal(size=151936).astype(np.float16).astype(np.float32)
    )  # with ties
    np.testing.assert_array_equal(logits[_largest(logits, count)], np.sort(logits)[-count:])


@pytest.mark.parametrize("device", DEVICES)
def test_penalties_and_bias_follow_their_formulas(device):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    prompt, bias = random_tokens(9), {7: 2.5, 300: -math.inf, 8: 1}
    chosen = {
        "repetition_penalty": 1.3,
        "presence_penalty": -0.9,
        "frequency_penalty": 0.3,
        "logit_bias": bias,
    }
    reply = tokens_of(open_model(tiny("llama").gguf, device), prompt, 50, chosen | {"temperature": 0})
    assert max(np.bincount(reply)) > 2
    for index, row in enumerate(tiny("llama").expected(prompt + reply)[len(prompt) - 1 : -1]):
        row[list(bias)] += list(bias.values())
        row = RepetitionPenaltyLogitsProcessor(1.3)(
            torch.tensor([prompt + reply[:index]]), torch.tensor(row)[None]
        )[0]
        counts = np.bincount(reply[:index], minlength=len(row))
        row = row.numpy() + 0.9 * (counts > 0) - 0.3 * counts
        assert row[reply[index]] >= row.max() - (0.02 if device == "gpu" else 1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_are_the_models_own(device):
    prompt, model = random_tokens(9), Model(tiny("mixtral").gguf, device=device)
    chosen = {"max_tokens": 12, "temperature": 9, "top_k": 0, "seed": 1, "logit_bias": {2: -99}}
    events = [each for each in model.complete(prompt, logprobs=5, **chosen) if isinstance(each, Logprob)]
    logits = tiny("mixtral").expected(prompt + [each.token for each in events])[len(prompt) - 1 : -1]
    expected, bound = (
        logits - np.logaddexp.reduce(logits, axis=1, keepdims=True),
        0.1 if device == "gpu" else 1e-4,
    )
    assert any((row > row[each.token]).sum() > 64 for row, each in zip(expected, events, strict=True))
    for row, each in zip(expected, events, strict=True):
        assert each.logprob == pytest.approx(row[each.token], abs=bound)
        assert [other.logprob for other in each.alternatives] == pytest.approx(
            np.sort(row)[:-6:-1], abs=bound
        )
        assert all(other.logprob == pytest.approx(row[other.token], abs=bound) for other in each.alternatives)
