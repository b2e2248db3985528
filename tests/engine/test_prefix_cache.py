"""What a later text reuses of earlier ones."""

import pytest

from onnxruntime_ep_spillway.engine.sizes import CHUNK
from support.engine import assert_drawn_from, assert_nothing_lost, open_model, tokens_of
from support.harness import DEVICES
from support.tiny_models import random_tokens, tiny


def turn(model, name, prompt, count=6):
    """The reply, which is checked, and how many tokens came from the cache."""
    reply = tokens_of(model, prompt, count)
    assert_drawn_from(name, model.device.kind, prompt, reply)
    return reply, model.usage.reused_tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache_tokens", [None, 512])
@pytest.mark.parametrize(
    "name", ["mixtral", "gpt-oss", "mistral-window", "qwen35moe", "deepseek3", "granitehybrid", "deepseek4"]
)
def test_eight_conversations_take_turns(name, cache_tokens, device):
    """With a cache of one context, nearly all of them wait in host memory."""
    model = open_model(tiny(name).gguf, device, cache_tokens=cache_tokens, sequences=2)
    texts = [random_tokens(70) for _ in range(8)]  # the same system prompt
    for number in range(4):
        for index, text in enumerate(texts):
            text += random_tokens(50 + index, seed=1 + 8 * number + index)
            text += turn(model, name, text)[0]
            assert model.usage.prefill_tokens == 50 + index + 1 or number == 0
    assert model._engine.backend.host.used > 0
    assert_nothing_lost(model._engine.backend)


@pytest.mark.parametrize("name", ["mixtral", "qwen35moe", "deepseek3", "granitehybrid", "deepseek4"])
def test_host_memory_is_bounded_and_the_oldest_text_goes_first(name):
    model = open_model(
        tiny(name).gguf, "cpu", context=128, cache_tokens=128, sequences=1, host_cache_bytes=2**22
    )
    texts = [random_tokens(100, seed) for seed in range(24)]
    for text in texts:
        turn(model, name, text, 1)
        assert_nothing_lost(model._engine.backend)
    assert [turn(model, name, texts[index], 1)[1] for index in (-3, 0)] == [99, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_attention_resumes_at_any_token(device):
    model, text = open_model(tiny("qwen3").gguf, device), random_tokens(200)
    turn(model, "qwen3", text)
    for shared in (199, 1, 63, 64, 65, 128, 150):
        assert turn(model, "qwen3", text[:shared] + random_tokens(9, seed=shared))[1] == shared
    assert turn(model, "qwen3", text)[1] == 199


@pytest.mark.parametrize("device", DEVICES)
def test_a_recurrent_state_resumes_at_checkpoints(device, monkeypatch):
    monkeypatch.setitem(CHUNK, device, 100)
    model, text = open_model(tiny("qwen3next").gguf, device), random_tokens(400)

    def reused(prompt):
        return turn(model, "qwen3next", prompt)[1]

    reply = turn(model, "qwen3next", text, 20)[0]
    assert reused(text + reply + [5]) == 419  # the end of the reply
    assert reused(text) == reused([*text, 5, 6]) == 399  # the end of the prompt
    assert reused([*text[:350], 7, 8, 9]) == 300  # an interval
    assert reused(text[:100] + random_tokens(40, 1)) == 0
    assert reused(text[:100] + random_tokens(40, 2)) == 100  # where two prompts have parted


def test_a_window_keeps_only_the_ends_of_texts_in_host_memory(monkeypatch):
    monkeypatch.setitem(CHUNK, "cpu", 64)
    model = open_model(tiny("mistral-window").gguf, "cpu", sequences=1)
    backend, texts = model._engine.backend, [random_tokens(480, seed) for seed in range(6)]
    assert backend.sizes.pages == (4,)
    for text in texts:
        turn(model, "mistral-window", text)
    assert 0 < backend.host.used <= 6 * backend.pools[0].page_bytes
    assert [turn(model, "mistral-window", text)[1] for text in texts] == [479] * 6
