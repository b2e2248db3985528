"""Multi-token prediction and DFlash. A wrong drafter only looks slow, so these compare its logits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxruntime_ep_spillway import OffloadOptions
from onnxruntime_ep_spillway.engine.sizes import CHUNK
from support.drafters import DFlash, predicting, watch_drafts, with_prediction_block
from support.engine import GREEDY, assert_drawn_from, assert_nothing_lost, open_model, tokens_of
from support.harness import DEVICES, assert_close
from support.pacing import dictate_drafts
from support.tiny_models import random_tokens, tiny

pytestmark = pytest.mark.usefixtures("every_length")

PREDICTING = ["qwen35", "qwen35moe", "qwen3next", "qwen4exp", "glm4moe", "deepseek3"]
PROMPT = random_tokens(41, seed=3)
SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1, "seed": 7}
BOUNDS = {"cpu": 1e-4, "gpu": 0.03}


def often_right(name, device, prompts, count, settings=GREEDY):
    """Random drafters guess nothing. This gives most of their guesses the tokens of plain decoding."""
    model, random = open_model(tiny(name).gguf, device), np.random.default_rng(0)
    texts = [prompt + tokens_of(model, prompt, count, settings) for prompt in prompts]

    def correct(text, guesses):
        right = next((each for each in texts if each[: len(text)] == text), [])[len(text) :]
        return [
            right[n] if n < len(right) and random.random() < 0.7 else own for n, own in enumerate(guesses)
        ]

    return correct


def assert_drafts_match(drafts, reference, device):
    assert len(drafts) >= 5
    expected = np.concatenate([reference.expected(each.text, each.guesses) for each in drafts])
    assert_close(np.concatenate([each.logits for each in drafts]), expected, BOUNDS[device])


def check_reply(model, name, prompt=PROMPT, settings=GREEDY, count=30):
    assert_drawn_from(name, model.device.kind, prompt, tokens_of(model, prompt, count, settings), settings)
    assert 0 < model.usage.accepted_tokens < model.usage.drafted_tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PREDICTING)
def test_prediction_is_on_by_default_and_matches_transformers(name, device, monkeypatch):
    """The prompt runs in chunks, the reply passes a page's end, and drafts are rejected at any row."""
    monkeypatch.setitem(CHUNK, device, 16)
    drafts = watch_drafts(monkeypatch, often_right(name, device, [PROMPT], 30))
    check_reply(open_model(predicting(name).gguf, device), name)
    assert_drafts_match(drafts, predicting(name), device)
    if device == "cpu":
        assert all(each.guesses == each.logits.argmax(1).tolist() for each in drafts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["deepseek4", "glm5"])
def test_rejected_drafts_leave_no_trace_in_entries_and_states(name, device, monkeypatch):
    """A late draft is that of a model which has just read its text. llama.cpp is the oracle for such ones."""
    drafts = watch_drafts(monkeypatch, often_right(name, device, [PROMPT], 30))
    check_reply(open_model(with_prediction_block(name), device), name)
    late = drafts[-2]
    drafts.clear()
    dictate_drafts(monkeypatch, lambda offers, most: [each.tokens for each in offers])
    tokens_of(open_model(with_prediction_block(name), device), late.text[:-1], 12)
    assert drafts[0].text == late.text
    assert_close(late.logits[:1], drafts[0].logits[:1], BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("second", [True, False])
@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe", "qwen4exp", "deepseek4"])
def test_dflash_matches_its_formula(name, second, device, tmp_path, monkeypatch):
    monkeypatch.setitem(CHUNK, device, 16)
    drafts, drafter = watch_drafts(monkeypatch, often_right(name, device, [PROMPT], 30)), DFlash(name, second)
    check_reply(open_model(tiny(name).gguf, device, draft=drafter.save(tmp_path / "dflash.gguf")), name)
    assert_drafts_match(drafts, drafter, device)
    if second:
        paths = [(each.guesses, drafter.greedy_guesses(each.text)[: len(each.guesses)]) for each in drafts]
        assert np.mean([ours == theirs for ours, theirs in paths]) >= (1 if device == "cpu" else 0.5)
        assert any(each.guesses != each.logits.argmax(1).tolist() for each in drafts)


def open_drafting(kind, name, device, folder, **settings):
    """The model, and its drafter's reference."""
    if kind == "mtp":
        return open_model(predicting(name).gguf, device, draft="MTP", **settings), predicting(name)
    drafter = DFlash(name)
    return open_model(
        tiny(name).gguf, device, draft=drafter.save(folder / "dflash.gguf"), **settings
    ), drafter


KINDS = [("mtp", "qwen4exp"), ("mtp", "deepseek3"), ("dflash", "qwen35moe")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_each_sequence_of_a_batch_has_its_own_draft(kind, name, device, tmp_path, monkeypatch):
    prompts = [random_tokens(9 + 7 * n, n + 10) for n in range(10)]
    drafts = watch_drafts(monkeypatch, often_right(name, device, prompts, 24, SAMPLED))
    model, reference = open_drafting(kind, name, device, tmp_path)
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda prompt: tokens_of(model, prompt, 24, SAMPLED), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_drawn_from(name, device, prompt, reply, SAMPLED)
    assert_drafts_match(sorted(drafts, key=lambda each: -each.batch)[:12], reference, device)
    assert max(each.batch for each in drafts) > 4
    model._engine.between_steps(lambda: assert_nothing_lost(model._engine.backend))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_a_text_from_the_prefix_cache_drafts_as_a_new_one(kind, name, device, tmp_path, monkeypatch):
    """A model without recurrent layers keeps no state, so one of the drafter's keys lacks its input."""
    drafts = watch_drafts(monkeypatch, often_right(name, device, [PROMPT], 30))
    model, reference = open_drafting(kind, name, device, tmp_path)
    text = PROMPT + tokens_of(model, PROMPT, 30) + random_tokens(3)
    drafts.clear()
    assert_drawn_from(name, device, text, tokens_of(model, text, 8))
    assert model.usage.prefill_tokens == 4
    if model._engine.backend.recurrent:
        assert_drafts_match(drafts, reference, device)
    else:
        assert_close(drafts[-1].logits, reference.expected(drafts[-1].text, drafts[-1].guesses), 0.2)


@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_a_reply_fills_the_context_and_a_small_cache(kind, name, tmp_path):
    model, _ = open_drafting(kind, name, "cpu", tmp_path, context=128, cache_tokens=128)
    prompts = [random_tokens(55 + n, n) for n in range(3)]
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda prompt: tokens_of(model, prompt, None), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(prompt + reply) == 128
        assert_drawn_from(name, "cpu", prompt, reply)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_offloaded(kind, name, tmp_path, monkeypatch):
    drafts = watch_drafts(monkeypatch, often_right(name, "gpu", [PROMPT], 30))
    model, reference = open_drafting(
        kind, name, "gpu", tmp_path, offload=OffloadOptions(device_expert_bytes="25%")
    )
    check_reply(model, name)
    assert_drafts_match(drafts, reference, "gpu")
    assert model.statistics().misses > 0
