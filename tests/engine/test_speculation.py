"""Generation with a draft. Tiny models are too quick to gain, so the tests dictate a draft's length."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import helper

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from onnxruntime_ep_spillway.engine.drafters import Lookup, SmallModel, _Draft
from onnxruntime_ep_spillway.engine.pacing import Offer
from support.engine import GREEDY, assert_drawn_from, open_model, similar, tokens_of, watch_runs
from support.genai_export import edit, export
from support.harness import DEVICES, F16, F32
from support.pacing import dictate_drafts
from support.tiny_models import VOCABULARY, as_tensor, load_gguf, random_tokens, save_gguf, tiny
from support.tools import KEY, command, small_model

PROMPT = random_tokens(14, seed=3)
SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1, "seed": 7}


pytestmark = pytest.mark.usefixtures("every_length")


def check_reply(model, name, settings=GREEDY, count=60, prompt=PROMPT):
    assert_drawn_from(name, model.device.kind, prompt, tokens_of(model, prompt, count, settings), settings)
    assert 5 < model.usage.accepted_tokens < model.usage.drafted_tokens - 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["mixtral", "gpt-oss", "qwen3next", "qwen35moe", "deepseek3", "nemotron", "deepseek4", "glm5"]
)
def test_a_draft_model_does_not_change_the_text(name, device, tmp_path):
    """Both models have a plain cache, sliding windows, or recurrent states."""
    model = open_model(tiny(name).gguf, device, draft=similar(name, tmp_path, 0.35))
    for settings in (GREEDY, SAMPLED, SAMPLED | {"presence_penalty": 1, "repetition_penalty": 1.2}):
        check_reply(model, name, settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mixtral", "qwen3next"])
def test_sequences_of_a_batch_each_have_their_draft(name, device, tmp_path, monkeypatch):
    """The drafter errs so often that each reply has rejected guesses, in whatever order the threads come."""
    model = open_model(tiny(name).gguf, device, draft=similar(name, tmp_path, 0.35))
    runs = watch_runs(monkeypatch)
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda n: check_reply(model, name, count=90, prompt=random_tokens(9 + n, n)), range(5)))
    assert any(sum(1 < count <= 8 and position > 20 for position, count in run.pieces) >= 3 for run in runs)


@pytest.mark.parametrize("name", ["mixtral", "qwen3next"])
def test_a_draft_model_that_is_left_out_of_steps_guesses_as_before(name, tmp_path, monkeypatch):
    """Its guesses depend on the text alone, so a wrong token in its cache would show."""
    draft, guess, guessed = similar(name, tmp_path, 0.35), SmallModel.guess, {}

    def compare_guesses(self, counts):
        guesses = guess(self, counts)
        for request, tokens in guesses.items():
            assert not tokens or guessed.setdefault(len(request.tokens), tokens[0]) == tokens[0]
        return guesses

    monkeypatch.setattr(SmallModel, "guess", compare_guesses)
    for count, spent in [(1, [False]), (7, [False, True, True, True, True, True])]:
        lengths = lambda offers, _, count=count: [min(offers[0].tokens, count)]  # noqa: E731
        dictate_drafts(monkeypatch, lengths, itertools.cycle(spent).__next__)
        check_reply(open_model(tiny(name).gguf, "cpu", draft=draft), name, count=150)


def test_a_guess_that_follows_a_wrong_one_is_not_kept():
    """After plain steps, the text may agree with such a guess by chance."""
    drafter, draft = Mock(), _Draft(None, guesses=[5, 6, 7, 8], start=2)
    SmallModel._settle(drafter, draft, [1, 2, 5, 9, 7, 8, 3])
    assert (drafter.backend.commit.call_args.args[1], draft.streak) == (1, 0)


def test_a_hybrid_model_runs_no_accepted_token_again(monkeypatch):
    text = PROMPT + tokens_of(open_model(tiny("qwen3next").gguf, "cpu"), PROMPT, 90)
    guess_from(text, monkeypatch)
    model, runs = open_model(tiny("qwen3next").gguf, "cpu", draft="ngram"), watch_runs(monkeypatch)
    check_reply(model, "qwen3next", count=90)
    usage = model.usage
    assert (
        sum(run.pieces[0][1] for run in runs) == len(text) - 1 + usage.drafted_tokens - usage.accepted_tokens
    )


def guess_from(text, monkeypatch):
    """Makes the n-gram drafter guess this text, with a quarter of it wrong."""
    guesses = ((text + (np.random.default_rng(0).random(len(text)) < 0.25)) % VOCABULARY).tolist()
    monkeypatch.setattr(Lookup, "offer", lambda _, request, most: Offer(most))
    monkeypatch.setattr(
        Lookup,
        "guess",
        lambda _, counts: {each: guesses[len(each.tokens) :][:count] for each, count in counts.items()},
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mistral-window", "qwen35"])
def test_a_rejection_at_any_row_of_an_export_is_undone(name, device, tmp_path, monkeypatch):
    def slide(graph):
        for node in graph.node:
            if any(each.name == "local_window_size" and each.i > 0 for each in node.attribute):
                node.attribute.append(helper.make_attribute("sliding_window_cache", 1))

    edit(export(tmp_path, name, F32 if device == "cpu" else F16), slide)
    guess_from(PROMPT + tokens_of(open_model(tmp_path, device), PROMPT, 90, SAMPLED), monkeypatch)
    check_reply(open_model(tmp_path, device, draft="ngram"), name, SAMPLED, count=90)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_an_export_may_be_the_draft(name, tmp_path):
    model = open_model(tiny(name).gguf, "cpu", draft=export(tmp_path, name))
    assert_drawn_from(name, "cpu", PROMPT, tokens_of(model, PROMPT, 60, SAMPLED), SAMPLED)
    assert model.usage.accepted_tokens == model.usage.drafted_tokens > 40


@pytest.mark.gpu
@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
@pytest.mark.parametrize("longest", ["64", "3"])
def test_offloaded(cpu_execution, longest, tmp_path):
    extra = {KEY + "async_max_tokens": longest}
    offload = OffloadOptions(device_expert_bytes="25%", cpu_execution=cpu_execution, extra=extra)
    model = open_model(tiny("mixtral").gguf, "gpu", offload=offload, draft=similar("mixtral", tmp_path, 0.2))
    check_reply(model, "mixtral", count=90)
    assert model.statistics().misses > 0


@pytest.mark.gpu
def test_both_models_are_in_one_budget_group():
    sizes = {"gpu_device_mem_limit": 2**30, "device_working_bytes": 2**25, "reserve_device_bytes": 2**26}
    extra = {KEY + key: str(size) for key, size in sizes.items()}
    model = open_model(small_model(), "gpu", offload=OffloadOptions(extra=extra), draft=small_model())
    backends = model._engine.backend, model._engine.scheduler.speculator.drafter.backend
    for key in ("budget_group", "gpu_device_mem_limit"):
        assert len({each.session.options.get_session_config_entry(KEY + key) for each in backends}) == 1
    assert len(tokens_of(model, PROMPT, 20)) == 20


def test_sampling_keeps_the_distribution_of_the_target(tmp_path, monkeypatch):
    """The joint law of three tokens, against transformers. The draft has a law of its own."""
    dictate_drafts(monkeypatch, lambda offers, most: [offers[0].tokens])
    model, draws = open_model(tiny("llama").gguf, "cpu", draft=similar("llama", tmp_path, 0.3)), 300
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
        seen[
            tuple(tokens_of(model, PROMPT, 3, {"temperature": 0.5, "top_k": 2, "top_p": 1, "seed": seed}))
        ] += 1
        accepted += model.usage.accepted_tokens
    assert seen.keys() <= chances.keys() and 0.2 < accepted / draws < 0.8
    chi_square = sum(
        (seen[text] - draws * chance) ** 2 / (draws * chance) for text, chance in chances.items()
    )
    assert chi_square < 24.3  # which 7 degrees of freedom pass once in 1,000


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "qwen3next"])
def test_a_model_that_drafts_for_itself_draws_the_same_tokens(name):
    model = open_model(tiny(name).gguf, "cpu", draft=tiny(name).gguf)
    tokens_of(model, PROMPT, 160, SAMPLED)
    assert model.usage.accepted_tokens == model.usage.drafted_tokens > 100


@pytest.mark.parametrize("device", DEVICES)
def test_a_reply_ends_where_a_plain_one_would(device):
    model = open_model(tiny("llama").gguf, device, context=40, draft=tiny("llama").gguf)
    text = tokens_of(model, PROMPT, 60)
    assert (len(text), model.usage.stop, model.usage.decode_tokens) == (26, "context", 25)
    assert (len(tokens_of(model, PROMPT, 5)), model.usage.stop) == (5, "max_tokens")
    model._tokenizer.stops.add(text[3])
    assert (tokens_of(model, PROMPT, None), model.usage.stop) == (text[: text.index(text[3])], "end")


@pytest.mark.parametrize("device", DEVICES)
def test_a_hybrid_model_resumes_after_a_reply_that_ends_within_a_draft(device, tmp_path):
    model, text = open_model(tiny("qwen3next").gguf, device, draft=tiny("qwen3next").gguf), PROMPT
    for count in (5, 9, 12, 7):
        reply = tokens_of(model, text, count)
        assert_drawn_from("qwen3next", device, text, reply)
        assert model.usage.prefill_tokens == 4 or text == PROMPT
        text = text + reply + random_tokens(3)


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
        plain, drafted = (open_model(target, "cpu", draft=each) for each in (None, draft))
        assert tokens_of(drafted, prompt, 60) == tokens_of(plain, prompt, 60)


@pytest.mark.parametrize("draft", ["ngram", "NGram", "model"])
def test_the_command(draft, monkeypatch):
    notes = []
    monkeypatch.setattr("onnxruntime_ep_spillway.cli.notes.note", notes.append)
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
