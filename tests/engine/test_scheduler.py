"""Continuous batching. These tests take the steps themselves, so that each run is the same."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxruntime_ep_spillway import OffloadOptions, SpillwayError
from onnxruntime_ep_spillway.engine import chunking, engine
from onnxruntime_ep_spillway.engine.requests import Drawn, Generation
from onnxruntime_ep_spillway.engine.runner import Runner
from onnxruntime_ep_spillway.engine.sampling import Sampler, Sampling
from onnxruntime_ep_spillway.engine.sizes import CHUNK
from support.engine import (
    GREEDY,
    assert_drawn_from,
    assert_nothing_lost,
    open_model,
    similar,
    tokens_in,
    tokens_of,
    watch_runs,
)
from support.harness import DEVICES
from support.pacing import dictate_drafts
from support.tiny_models import VOCABULARY, as_tensor, load_gguf, random_tokens, save_gguf, tiny

ONE_THREAD = OffloadOptions(cpu_threads=1)
# No window, some, and all; recurrent states; and those beside a window.
KINDS = ["mixtral", "gpt-oss", "mistral-window", "qwen3next", "deepseek4"]


class Client:
    def __init__(self, model, prompt, count, settings=GREEDY, marks=()):
        sampling = Sampling(**{key: value for key, value in settings.items() if key != "seed"})
        sampler = Sampler(sampling, settings.get("seed"), prompt, VOCABULARY)
        self.prompt, self.count, self.settings, self._answers = prompt, count, settings, []
        self.request = Generation(prompt, sampler, len(prompt) + count, marks=marks)
        model._engine.scheduler.add(self.request)

    @property
    def answers(self):
        while not self.request.outbox.empty():
            self._answers.append(self.request.outbox.get())
        return self._answers

    @property
    def tokens(self):
        return [each.token for each in self.answers if isinstance(each, Drawn)]


def drain(model):
    for _ in range(5000):
        if not model._engine.scheduler.step():
            return
    raise AssertionError("the scheduler does not come to an end")


def random_prompt(rng, clients):
    """A new text, or an earlier one that is repeated, continued, cut short or edited."""
    fresh = rng.integers(0, VOCABULARY, rng.choice([1, 5, 64, 70, 150])).tolist()
    if not clients or rng.random() < 0.25:
        return fresh
    other = clients[rng.integers(len(clients))]
    text = other.prompt + other.tokens
    start = text[: rng.choice([len(text), len(other.prompt), 64, rng.integers(1, len(text) + 1)])]
    return (start + fresh[: rng.choice([0, 1, 30, 150])])[:230]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", KINDS)
def test_random_traffic_in_scarce_memory(name, seed, device, monkeypatch, tmp_path):
    """Every reply is what the request gives alone, and no page is lost. Odd seeds speculate."""
    rng = np.random.default_rng(seed)
    monkeypatch.setitem(CHUNK, device, 48)
    monkeypatch.setattr(chunking.ChunkSizer, "size", lambda _: int(rng.choice([1, 7, 48])))
    dictate_drafts(monkeypatch, lambda offers, most: [int(rng.integers(each.tokens + 1)) for each in offers])
    draft = [None, similar(name, tmp_path), None, "ngram"][seed % 4]
    memory = {
        "cache_tokens": [256, 320, 512, 256][seed % 4],
        "host_cache_bytes": [0, 2**20, 2**22, 2**30][seed % 4],
    }
    model = open_model(
        tiny(name).gguf, device, context=256, sequences=4, draft=draft, offload=ONE_THREAD, **memory
    )
    runs, clients, cancelled = watch_runs(monkeypatch), [], set()
    while len(clients) < 40:
        if rng.random() < 0.2:
            prompt = random_prompt(rng, clients)
            settings = (
                GREEDY
                if rng.random() < 0.5
                else {"seed": len(clients), "top_k": 0, "top_p": 1, "frequency_penalty": 0.2}
            )
            count = min(int(rng.choice([1, 10, 70])), 256 - len(prompt))
            clients.append(Client(model, prompt, count, settings, marks=[len(prompt) - 8]))
        if clients and rng.random() < 0.15:
            request, action = clients[-min(len(clients), rng.integers(1, 6))].request, rng.random()
            request.allowed = (
                len(request.tokens) if action < 0.4 else request.end
            )  # its reader stalls, or reads on
            if action > 0.8:
                request.cancelled = True
                cancelled.add(request)
        model._engine.scheduler.step()
    for client in clients:
        client.request.allowed = client.request.end
    drain(model)

    assert max(len(run.pieces) for run in runs) > 2 and sum(client.request.reused for client in clients) > 0
    assert_nothing_lost(model._engine.backend)
    if draft and draft != "ngram":
        assert_nothing_lost(model._engine.scheduler.speculator.drafter.backend)
    alone = open_model(tiny(name).gguf, device, offload=ONE_THREAD)
    for client in clients:
        assert client.answers[-1] is None
        assert len(client.tokens) == client.count or client.request in cancelled
        if client.tokens:
            alone._engine.forget()
            if client.tokens != tokens_of(alone, client.prompt, len(client.tokens), client.settings):
                assert_drawn_from(name, device, client.prompt, client.tokens, client.settings)  # a tie


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", KINDS)
def test_a_sequence_is_set_aside_when_pages_run_out(name, device, monkeypatch):
    model = open_model(tiny(name).gguf, device, context=256, cache_tokens=256, host_cache_bytes=0)
    runs, clients = (
        watch_runs(monkeypatch),
        [Client(model, random_tokens(20, seed), 200) for seed in range(3)],
    )
    drain(model)
    assert {1, 2} <= {len(run.pieces) for run in runs[1:]} or name == "mistral-window"
    for client in clients:
        assert len(client.tokens) == 200
        assert_drawn_from(name, device, client.prompt, client.tokens)
    assert_nothing_lost(model._engine.backend)


def test_a_long_prompt_runs_between_the_steps_of_others(monkeypatch):
    monkeypatch.setitem(CHUNK, "cpu", 64)
    model, runs = open_model(tiny("llama").gguf, "cpu"), watch_runs(monkeypatch)
    talker = Client(model, random_tokens(5), 40)
    model._engine.scheduler.step()
    long, short = Client(model, random_tokens(400, 1), 1), Client(model, random_tokens(10, 2), 1)
    model._engine.scheduler.step()
    assert (len(short.tokens), len(long.tokens)) == (1, 0)
    while not long.tokens:
        model._engine.scheduler.step()
    assert len(talker.tokens) == len(runs) >= 8
    assert [run.new_turn for run in runs] == [True] + [False] * (len(runs) - 1)  # only a lone request's is


@pytest.mark.parametrize(
    ("fixed", "each", "size"), [(0.002, 2e-5, 4096), (0.01, 1e-3, 64), (0.2, 2e-5, 4096), (0.05, 0.02, 32)]
)
def test_a_chunk_is_as_long_as_the_pause_or_a_fixed_cost_allows(fixed, each, size):
    sizer, sizes = chunking.ChunkSizer(4096), []
    for _ in range(40):
        sizes.append(sizer.size())
        sizer.observe(sizes[-1], fixed + each * sizes[-1])
    assert np.median(sizes) == size


@pytest.mark.parametrize("name", ["llama", "qwen3next"])
def test_prompts_that_begin_alike_compute_that_once(name, monkeypatch):
    model, runs = open_model(tiny(name).gguf, "cpu"), watch_runs(monkeypatch)
    clients = [Client(model, random_tokens(260) + random_tokens(9, seed), 3) for seed in range(1, 6)]
    drain(model)
    assert sum(count for run in runs for _, count in run.pieces) == 256 + 5 * (13 + 2)
    for client in clients:
        assert_drawn_from(name, "cpu", client.prompt, client.tokens)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mixtral", "qwen3next"])
def test_a_sequence_that_overflows_leaves_the_others_running(name, device, tmp_path):
    metadata, tensors = load_gguf(tiny(name).gguf)
    table = tensors["token_embd.weight"][2].copy()
    table[600] = np.inf
    model = open_model(
        save_gguf(tmp_path / "bad.gguf", metadata, tensors | {"token_embd.weight": as_tensor(table)}), device
    )
    settings = GREEDY | {"logit_bias": {600: -99}}
    prompts = [random_tokens(20, seed, 600) for seed in range(3)]
    for _ in range(2):  # the second time, its pages are in the cache or have new owners
        first, bad, last = (
            Client(model, prompt, 9, settings) for prompt in (prompts[0], [*prompts[1], 600, 5], prompts[2])
        )
        drain(model)
        assert "not finite" in str(*bad.answers)
        for client in (first, last):
            assert_drawn_from(name, device, client.prompt, client.tokens, settings)
    assert_nothing_lost(model._engine.backend)


@pytest.mark.parametrize("name", ["mixtral", "qwen3next"])
def test_a_run_that_fails_ends_only_the_sequence_that_causes_it(name, monkeypatch):
    model, run = open_model(tiny(name).gguf, "cpu"), Runner.run
    first, bad, last = (Client(model, random_tokens(70, seed), 20) for seed in range(3))

    def fails_late(runner, pieces, new_turn=False):
        results = run(runner, pieces, new_turn)  # so the states have changed
        if any(
            piece.place is bad.request.place and piece.place.length + len(piece.tokens) > 75
            for piece in pieces
        ):
            raise SpillwayError("broken")
        return results

    monkeypatch.setattr(Runner, "run", fails_late)
    drain(model)
    assert (len(bad.tokens), str(bad.answers[-1])) == (6, "broken")
    for client in (first, last):
        assert len(client.tokens) == 20
        assert_drawn_from(name, "cpu", client.prompt, client.tokens)
    assert_nothing_lost(model._engine.backend)


@pytest.mark.parametrize("device", DEVICES)
def test_threads_run_as_one_batch(device, monkeypatch):
    model, runs = open_model(tiny("qwen35moe").gguf, device, offload=ONE_THREAD), watch_runs(monkeypatch)
    jobs = [(random_tokens(5 + 9 * n, n), {"seed": n, "top_k": 0, "top_p": 1}) for n in range(24)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        replies = list(pool.map(lambda job: tokens_of(model, job[0], 60, job[1]), jobs))
    assert max(len(run.pieces) for run in runs) == 16
    for (prompt, settings), tokens in zip(jobs, replies, strict=True):
        assert_drawn_from("qwen35moe", device, prompt, tokens, settings)


def test_a_reader_that_stalls_or_leaves_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(engine, "_AHEAD", 4)
    model, prompt = open_model(tiny("qwen3next").gguf, "cpu", sequences=1), random_tokens(9)
    stalled, dropped = (model.complete(prompt, max_tokens=60, logprobs=0, **GREEDY) for _ in range(2))
    start = list(itertools.islice(stalled, 3))
    next(dropped)
    dropped.close()
    assert len(tokens_of(model, random_tokens(9, 1), 20)) == 20
    tokens = tokens_in([*start, *stalled])
    assert len(tokens) == 60
    assert_drawn_from("qwen3next", "cpu", prompt, tokens)
    model._engine.between_steps(lambda: assert_nothing_lost(model._engine.backend))


@pytest.mark.gpu
@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
def test_64_sequences_decode_in_one_offloaded_cuda_graph(cpu_execution):
    offload = OffloadOptions(device_expert_bytes=0, cpu_execution=cpu_execution)
    model = open_model(tiny("qwen3next").gguf, "gpu", sequences=64, offload=offload)
    clients = [Client(model, random_tokens(3, seed), 12) for seed in range(64)]
    model._engine.scheduler.step()
    before = model.statistics()
    drain(model)
    after, backend = model.statistics(), model._engine.backend
    assert (64, 64) in backend._runner._steps and after.misses - before.misses == 64 * 11 * 3 * 10
    assert (
        after.uploaded_bytes - before.uploaded_bytes
        <= after.distinct_bytes - before.distinct_bytes
        <= 11 * after.expert_bytes
    )
    for client in clients:
        assert_drawn_from("qwen3next", "gpu", client.prompt, client.tokens)
