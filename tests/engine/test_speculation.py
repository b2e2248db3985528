"""Generation with a draft. Tiny models are too quick to gain, so the tests dictate a draft's length."""

import itertools
from collections import Counter

import numpy as np
import pytest
from onnx import helper

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from onnxruntime_ep_spillway._model import Usage
from onnxruntime_ep_spillway.engine import decoder
from onnxruntime_ep_spillway.engine.drafters import Lookup
from onnxruntime_ep_spillway.engine.pacing import Offer, Pacer
from onnxruntime_ep_spillway.engine.sampling import Sampler
from sources.test_exports import edit, export
from support.harness import DEVICES, F16, F32
from support.tiny_models import VOCABULARY, as_tensor, load_gguf, random_tokens, save_gguf, tiny
from support.tools import KEY, command, small_model

PROMPT = random_tokens(14, seed=3)
GREEDY, SAMPLED = (0, 0, 1, 0), (1, 5, 0.9, 7)


@pytest.fixture(autouse=True)
def every_length(monkeypatch):
    lengths = itertools.cycle([7, 2, 0, 5, 1, 3, 7, 4, 6])
    monkeypatch.setattr(Pacer, "choose", lambda self, offer, certain: min(offer.tokens, next(lengths)))


def tokens_of(model, settings=GREEDY, count=60, prompt=PROMPT, keep=0):
    model._tokenizer.stops.clear()
    model.usage = Usage()
    return list(model._continue(list(prompt), Sampler(*settings), count, model.usage, keep))


def assert_drawn_from(name, device, tokens, settings=GREEDY, prompt=PROMPT):
    """Each is what the sampler draws from transformers' logits; on the GPU, but for rounding."""
    logits, sampler = tiny(name).expected(prompt + tokens)[len(prompt) - 1 : -1], Sampler(*settings)
    margin = 0.01 * logits.std() * (device == "gpu")
    for position, (row, token) in enumerate(zip(logits, tokens, strict=True), len(prompt)):
        row[token] += 10 * margin
        assert sampler(row, position) == token


def similar(name, folder, noise=0.1):
    """A model that often agrees with this one."""
    metadata, tensors = load_gguf(tiny(name).gguf)
    weights = tensors["output.weight"][2]
    tensors["output.weight"] = as_tensor(
        weights + np.random.default_rng(0).normal(0, noise * weights.std(), weights.shape)
    )
    return save_gguf(folder / "similar.gguf", metadata, tensors)


def open_model(source, device, **settings):
    return Model(source, device=device, dtype="fp16" if device == "gpu" else "auto", **settings)


def assert_some_accepted(model):
    assert 5 < model.usage.accepted_tokens < model.usage.drafted_tokens - 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mixtral", "gpt-oss", "qwen3next"])
def test_a_draft_model_does_not_change_the_text(name, device, tmp_path):
    """Both models have a plain cache, sliding windows, or recurrent states."""
    model = open_model(tiny(name).gguf, device, draft=similar(name, tmp_path))
    for settings in (GREEDY, (1, 0, 1, 7)):
        assert_drawn_from(name, device, tokens_of(model, settings), settings)
        assert_some_accepted(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mistral-window", "qwen35moe"])
def test_a_rejection_at_any_row_of_an_export_is_undone(name, device, tmp_path, monkeypatch):
    def slide(graph):
        for node in graph.node:
            if any(attribute.name == "local_window_size" for attribute in node.attribute):
                node.attribute.append(helper.make_attribute("sliding_window_cache", 1))

    edit(export(tmp_path, name, F32 if device == "cpu" else F16), slide)
    text = PROMPT + tokens_of(Model(tmp_path, device=device), count=90)
    wrong = np.random.default_rng(0).random(len(text)) < 0.25
    guesses = ((text + wrong) % VOCABULARY).tolist()
    monkeypatch.setattr(Lookup, "offer", lambda self, most: Offer(most))
    monkeypatch.setattr(Lookup, "guess", lambda self, count, _: guesses[len(self._tokens) :][:count])
    model = Model(tmp_path, device=device, draft="ngram")
    assert_drawn_from(name, device, tokens_of(model, count=90))
    assert_some_accepted(model)


@pytest.mark.gpu
@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
@pytest.mark.parametrize("longest", ["8", "3"])
def test_offloaded(cpu_execution, longest, tmp_path):
    extra = {KEY + "async_max_tokens": longest}
    offload = OffloadOptions(device_expert_bytes="25%", cpu_execution=cpu_execution, extra=extra)
    model = open_model(tiny("mixtral").gguf, "gpu", offload=offload, draft=similar("mixtral", tmp_path, 0.2))
    assert_drawn_from("mixtral", "gpu", tokens_of(model, count=90))
    assert_some_accepted(model)
    assert model.statistics().misses > 0


@pytest.mark.gpu
def test_both_models_are_in_one_budget_group():
    sizes = {"gpu_device_mem_limit": 2**30, "device_working_bytes": 2**25, "reserve_device_bytes": 2**26}
    extra = {KEY + key: str(size) for key, size in sizes.items()}
    model = Model(small_model(), device="gpu", offload=OffloadOptions(extra=extra), draft=small_model())
    options = [
        each.session.get_session_options() for each in (model._decoder, model._speculator._drafter._decoder)
    ]
    for key in ("budget_group", "gpu_device_mem_limit"):
        assert len({each.get_session_config_entry(KEY + key) for each in options}) == 1
    assert len(tokens_of(model, count=20)) == 20


def test_sampling_keeps_the_distribution_of_the_target(tmp_path, monkeypatch):
    """The joint law of three tokens, against transformers. The draft has a law of its own."""
    monkeypatch.setattr(Pacer, "choose", lambda self, offer, certain: offer.tokens)
    model, draws = Model(tiny("llama").gguf, device="cpu", draft=similar("llama", tmp_path, 0.3)), 300
    chances = {(): 1.0}
    for _ in range(3):
        longer = {}
        for start, chance in chances.items():
            logits = tiny("llama").expected([*PROMPT, *start])[-1]
            best = logits.argsort()[-2:]
            weights = np.exp(logits[best] / 0.5)
            longer |= {
                (*start, token): chance * w / weights.sum() for token, w in zip(best, weights, strict=True)
            }
        chances = longer
    seen, accepted = Counter(), 0
    for seed in range(draws):
        seen[tuple(tokens_of(model, (0.5, 2, 1, seed), count=3))] += 1
        accepted += model.usage.accepted_tokens
    assert seen.keys() <= chances.keys() and 0.2 < accepted / draws < 0.8
    chi_square = sum(
        (seen[text] - draws * chance) ** 2 / (draws * chance) for text, chance in chances.items()
    )
    assert chi_square < 24.3  # which 7 degrees of freedom pass once in 1,000


def test_a_model_that_drafts_for_itself_draws_the_same_tokens():
    model = Model(tiny("llama").gguf, device="cpu", draft=tiny("llama").gguf)
    tokens_of(model, SAMPLED)
    assert model.usage.accepted_tokens == model.usage.drafted_tokens > 40


@pytest.mark.parametrize("device", DEVICES)
def test_a_reply_ends_where_a_plain_one_would(device):
    model = open_model(tiny("llama").gguf, device, context=40, draft=tiny("llama").gguf)
    text = tokens_of(model)
    assert (len(text), model.usage.stop, model.usage.decode_tokens) == (26, "context", 25)
    assert (len(tokens_of(model, count=5)), model.usage.stop) == (5, "max_tokens")
    model._tokenizer.stops.add(text[3])
    usage = Usage()
    assert (
        list(model._continue(list(PROMPT), Sampler(*GREEDY), None, usage, 0)) == text[: text.index(text[3])]
    )
    assert usage.stop == "end"


@pytest.mark.parametrize("device", DEVICES)
def test_a_hybrid_model_keeps_its_place_for_the_next_turn(device, tmp_path):
    model = open_model(tiny("qwen3next").gguf, device, draft=similar("qwen3next", tmp_path))
    tokens_of(model, count=30, keep=6)
    later = PROMPT[:9] + random_tokens(9)
    assert_drawn_from("qwen3next", device, tokens_of(model, count=30, prompt=later, keep=10), prompt=later)
    assert model.usage.reused_tokens == 6


def test_replies_may_be_interleaved_or_interrupted(tmp_path, monkeypatch):
    model = Model(tiny("qwen3next").gguf, device="cpu", draft=similar("qwen3next", tmp_path))
    model._tokenizer.stops.clear()
    prompts = [PROMPT, PROMPT[:1]]
    replies = [model._continue(list(prompt), Sampler(*GREEDY), 20, Usage(), 0) for prompt in prompts]
    for prompt, tokens in zip(prompts, zip(*zip(*replies, strict=True), strict=True), strict=True):
        assert_drawn_from("qwen3next", "cpu", list(tokens), prompt=prompt)

    run, runs = decoder._Step.run, itertools.count()

    def interrupted(*arguments):
        run(*arguments)
        if next(runs) == 10:
            raise KeyboardInterrupt

    monkeypatch.setattr(decoder._Step, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tokens_of(model)
    assert_drawn_from("qwen3next", "cpu", tokens_of(model, count=20))


def test_another_vocabulary_is_refused_by_name(tmp_path):
    metadata, tensors = load_gguf(tiny("llama").gguf)
    types = metadata["tokenizer.ggml.token_type"]
    renamed = {"tokenizer.ggml.tokens": ["<other>", *metadata["tokenizer.ggml.tokens"][1:]]}
    for changes, cause in [
        (renamed, "its token 0 is '<other>', not '<unk>'"),
        ({"tokenizer.ggml.token_type": [*types[:-1], 1]}, r"it has 601 tokens, not \d+"),
    ]:
        other = save_gguf(tmp_path / "other.gguf", metadata | changes, tensors)
        with pytest.raises(
            SpillwayError, match=f"other.gguf: its vocabulary is not that of .*llama.gguf: {cause}"
        ):
            Model(tiny("llama").gguf, device="cpu", draft=other)
    with pytest.raises(SpillwayError, match="the draft model: ngrams: no such file"):
        Model(tiny("llama").gguf, device="cpu", draft="ngrams")


def test_padding_may_differ(tmp_path):
    metadata, tensors = load_gguf(tiny("llama").gguf)
    metadata |= {key: metadata[key][:500] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")}
    tensors |= {name: as_tensor(tensors[name][2][:500]) for name in ("token_embd.weight", "output.weight")}
    short = save_gguf(tmp_path / "short.gguf", metadata | {"llama.vocab_size": None}, tensors)
    prompt = [token % 500 for token in PROMPT]
    for target, draft in itertools.permutations([short, tiny("llama").gguf]):
        plain, drafted = (Model(target, device="cpu", draft=each) for each in (None, draft))
        assert tokens_of(drafted, prompt=prompt) == tokens_of(plain, prompt=prompt)


@pytest.mark.parametrize("draft", ["ngram", "NGram", "model"])
def test_the_command(draft, monkeypatch):
    notes = []
    monkeypatch.setattr("onnxruntime_ep_spillway.cli.commands._note", notes.append)
    flags = [
        "run",
        tiny("llama").gguf,
        "--device",
        "cpu",
        "--prompt",
        "the dam",
        "--seed",
        1,
        "--max-tokens",
        90,
    ]
    assert command(*flags, "--draft", tiny("mixtral").gguf if draft == "model" else draft) == command(*flags)
    assert "accepted" in notes[0] and "accepted" not in notes[1]
