"""The Model class."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from support.harness import DEVICES, assert_close
from support.tiny_models import TEXT, as_tensor, load_gguf, random_tokens, save_gguf, tiny


def reply(model, prompt="the water", **settings):
    return "".join(model.generate(prompt, **{"max_tokens": 12, "temperature": 0} | settings))


@pytest.fixture(params=DEVICES)
def model(request):
    return Model(tiny("mixtral").gguf, device=request.param, context=128)


def test_greedy_text_is_that_of_transformers(tmp_path):
    import tokenizers

    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    model = Model(
        save_gguf(tmp_path / "base.gguf", metadata | {"tokenizer.chat_template": None}, tensors), device="cpu"
    )
    original = tokenizers.Tokenizer.from_file(str(tiny("mixtral").folder / "tokenizer.json"))
    tokens = original.encode("the water").ids
    for _ in range(12):
        tokens.append(int(tiny("mixtral").expected(tokens)[-1].argmax()))
    assert reply(model) == original.decode(tokens[-12:]) != ""
    assert (model.usage.stop, model.usage.decode_tokens) == ("max_tokens", 11)
    with pytest.raises(SpillwayError, match="no chat template"):
        reply(model, system="Be brief.")
    with pytest.raises(SpillwayError, match="the prompt is empty"):
        reply(model, "")


def test_raw_text_is_continued_without_the_template(tmp_path):
    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    base = save_gguf(tmp_path / "base.gguf", metadata | {"tokenizer.chat_template": None}, tensors)
    model = Model(tiny("mixtral").gguf, device="cpu")
    assert reply(model, raw=True) == reply(Model(base, device="cpu")) != reply(model)


def test_a_model_is_freed_with_its_last_reference():
    threads, model = threading.active_count(), Model(tiny("mixtral").gguf, device="cpu", draft="ngram")
    unfinished, attachment = (
        model.generate("the dam", temperature=0),
        model._engine.backend.session.attachment,
    )
    next(unfinished)
    kv_cache = weakref.ref(model._engine.backend.stores[0].buffer)
    gc.disable()
    try:
        del model, unfinished
        assert threading.active_count() <= threads and kv_cache() is None
        with pytest.raises(SpillwayError, match="no live session"):
            attachment.statistics()
    finally:
        gc.enable()


def test_a_reply_ends_at_the_end_token(tmp_path):
    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    tokens = Model(tiny("mixtral").gguf, device="cpu").encode("the water")
    changes = {"tokenizer.chat_template": None}
    changes["tokenizer.ggml.eot_token_id"] = int(tiny("mixtral").expected(tokens)[-1].argmax())
    model = Model(save_gguf(tmp_path / "terse.gguf", metadata | changes, tensors), device="cpu")
    assert (reply(model), model.usage.stop) == ("", "end")


def test_a_seed_repeats_a_reply():
    model = Model(tiny("mixtral").gguf, device="cpu")
    first, again, other = (reply(model, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_later_turn_reuses_the_cache(model):
    messages = [{"role": "user", "content": "the water"}]
    messages += [
        {"role": "assistant", "content": reply(model, messages)},
        {"role": "user", "content": "the dam"},
    ]
    first_prompt = model.usage.prefill_tokens
    second = reply(model, messages)
    assert model.usage.reused_tokens >= first_prompt
    if model.device.kind == "cpu":  # in half precision, rounding decides near ties
        assert second == reply(Model(tiny("mixtral").gguf, device="cpu"), messages)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "draft"), [("mixtral", None), ("qwen3next", "ngram")])
def test_threads_share_a_model(device, name, draft):
    model = Model(
        tiny(name).gguf, device=device, context=64, draft=draft, offload=OffloadOptions(cpu_threads=1)
    )

    def work(seed):
        text = reply(model, "the water " * (seed + 1), max_tokens=3 + seed)
        logits = [model.logits(random_tokens(9 + n, seed)) for n in range(6)]
        usage, figure = model.usage, model.perplexity(TEXT[seed:], 1)
        return text, logits, figure, (usage.reused_tokens + usage.prefill_tokens, usage.decode_tokens)

    alone = list(map(work, range(4)))
    with ThreadPoolExecutor(4) as pool:
        for together, expected in zip(pool.map(work, [0, 1, 2, 3] * 2), alone * 2, strict=True):
            assert_close(np.array(together[1]), np.array(expected[1]), 1e-4 if device == "cpu" else 0.03)
            assert together[2] == pytest.approx(expected[2], rel=1e-4 if device == "cpu" else 0.03)
            assert together[3] == expected[3]
            if device == "cpu":  # in half precision, rounding decides near ties
                assert together[0] == expected[0]


def test_replies_may_take_turns_in_one_thread():
    model, prompts = Model(tiny("mixtral").gguf, device="cpu"), ("the water", "the dam that can't hold")
    first, second = (model.generate(prompt, max_tokens=12, temperature=0) for prompt in prompts)
    start, other = next(first), "".join(second)
    text, usage = start + "".join(first), model.usage
    assert (other, text) == (reply(model, prompts[1]), reply(model, prompts[0]))
    assert usage.prefill_tokens == model.usage.reused_tokens + model.usage.prefill_tokens


def test_a_reply_stops_at_the_context(model):
    model._tokenizer.stops.clear()
    reply(model, max_tokens=None)
    assert model.usage.stop == "context"
    assert model.usage.prefill_tokens + model.usage.decode_tokens + 1 == 128


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.generate(TEXT * 3), r"the prompt has \d+ tokens.*context of 128"),
        (lambda model: model.generate([]), "conversation is empty"),
        (lambda model: model.generate([{"role": "user"}]), "needs a role and a content"),
        (lambda model: model.generate("a", temperature=float("nan")), "temperature is nan"),
        (lambda model: model.generate("a", top_p=0), "top_p is 0"),
        (lambda model: model.generate("a", top_k=-1), "top_k is -1"),
        (lambda model: model.generate("a", max_tokens=0), "max_tokens is 0"),
        (lambda model: model.generate("a", presence_penalty=float("inf")), "presence_penalty is inf"),
        (lambda model: model.generate("a", logit_bias={601: 1}), "logit_bias has the token 601"),
        (lambda model: model.generate("a", logit_bias={6: float("nan")}), "logit_bias is nan"),
        (lambda model: model.generate("a", stop=["b", ""]), "a stop string must have 1 to"),
        (lambda model: model.generate("a", system="b", raw=True), "raw text has no messages"),
        (lambda model: model.chat("a", logprobs=65), "logprobs is 65"),
        (lambda model: model.complete([5, -1]), "token ids must be 0 to 600"),
        (lambda model: model.logits([5] * 129), "129 tokens do not fit the context of 128"),
        (lambda model: model.logits([5, 601]), "token ids must be 0 to 600"),
        (lambda model: model.logits([5], 2), "2 rows"),
        (lambda model: model.perplexity(TEXT, 4), "4 x 128 are needed"),
    ],
)
def test_a_bad_request_leaves_the_model_usable(call, cause):
    model = Model(tiny("mixtral").gguf, device="cpu", context=128)
    before = reply(model)
    with pytest.raises(SpillwayError, match=cause):
        call(model)
    assert reply(model) == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context": 0}, "context is 0"),
        ({"context": 513}, "context is 513, but must be 2 to 512"),
        ({"sequences": 65}, "sequences is 65, but must be 1 to 64"),
        ({"cache_tokens": 100, "context": 512}, "cache_tokens is 100, but must hold the context of 512"),
        ({"host_cache_bytes": -1}, "host_cache_bytes is -1"),
        ({"dtype": "bf16"}, "the CPU runs fp32"),
        ({"offload": OffloadOptions(extra={"session.moe.offload.pinned_bytes": "lots"})}, "pinned_bytes"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(SpillwayError, match=cause):
        Model(tiny("mixtral").gguf, device="cpu", **settings)


@pytest.mark.parametrize("device", DEVICES)
def test_damaged_weights_give_an_error_and_not_text(device, tmp_path):
    metadata, tensors = load_gguf(tiny("llama").gguf)
    tensors["blk.1.attn_v.weight"] = as_tensor(np.full((128, 256), np.inf))
    with pytest.raises(SpillwayError, match="not finite"):
        reply(Model(save_gguf(tmp_path / "bad.gguf", metadata, tensors), device=device))


@pytest.mark.gpu
def test_a_cache_larger_than_the_gpu_leaves_the_process_usable():
    with pytest.raises(SpillwayError, match="out of device memory: the KV cache for 1,073,741,824 tokens"):
        Model(tiny("llama").gguf, device="gpu", cache_tokens=2**30)
    tokens = random_tokens(9)
    assert_close(
        Model(tiny("llama").gguf, device="gpu").logits(tokens, 9), tiny("llama").expected(tokens), 0.03
    )


def test_perplexity_scores_the_second_half_of_each_chunk():
    model = Model(tiny("llama").gguf, device="cpu", context=32)
    tokens, losses = model.encode(TEXT * 2), []
    for chunk in (tokens[:32], tokens[32:64]):
        logits = tiny("llama").expected(chunk).astype(np.float64)
        losses += [np.log(np.exp(logits[n]).sum()) - logits[n, chunk[n + 1]] for n in range(16, 31)]
    assert model.perplexity(TEXT * 2, 2) == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_perplexity_tokenizes_only_what_it_scores():
    model = Model(tiny("llama").gguf, device="cpu", context=32)
    # A lone surrogate cannot be tokenized.
    assert model.perplexity(TEXT * 100 + "\udce9", 2) == model.perplexity(TEXT * 2, 2)
