"""The context that a model gets, and the memory that its pages take and give back."""

from dataclasses import replace

import numpy as np
import pytest

from engine.test_scheduler import Client, drain
from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError, _binding
from onnxruntime_ep_spillway.engine import cache, sizes, stores
from onnxruntime_ep_spillway.engine.buffers import Buffer
from onnxruntime_ep_spillway.engine.runner import Runner
from support.engine import assert_drawn_from, assert_nothing_lost, open_model, tokens_of, watch_runs
from support.harness import DEVICES, assert_close
from support.tiny_models import CONTEXT, load_gguf, random_tokens, save_gguf, tiny
from support.tools import KEY, small_model

MIB = 2**20


@pytest.fixture
def eager_returns(monkeypatch):
    """Pages come one at a time, and all but two go back at once."""
    choose = sizes.choose_sizes
    monkeypatch.setattr(sizes, "_DEVICE_PAGE_BYTES", 1)
    monkeypatch.setattr(
        "onnxruntime_ep_spillway.engine.paged.choose_sizes",
        lambda *arguments: replace(choose(*arguments), first_pages=0, kept_pages=2),
    )
    monkeypatch.setattr(cache, "_RUNS_BETWEEN_RETURNS", 1)
    monkeypatch.setattr(stores, "_IDLE", 2)
    monkeypatch.setattr(stores, "_LONG_IDLE", 6)


def with_context(folder, length):
    metadata, tensors = load_gguf(tiny("qwen3").gguf)
    return save_gguf(folder / "long.gguf", metadata | {"qwen3.context_length": length}, tensors)


def test_the_context_is_the_models_own_or_what_memory_allows(tmp_path, monkeypatch):
    path = with_context(tmp_path, 50_000)
    assert Model(path, device="cpu").context == 50_000
    assert Model(path, device="cpu", cache_tokens=7000).context == 7000
    monkeypatch.setattr(_binding, "memory", lambda _: _binding.Memory(2**30, 64 * MIB))
    short = Model(path, device="cpu")
    assert 4096 < short.context < 50_000 and short._engine.backend.sizes.page_bytes() <= 32 * MIB
    assert Model(path, device="cpu", context=50_000).context == 50_000


def test_perplexity_keeps_its_chunks_under_a_longer_context(tmp_path):
    with pytest.raises(SpillwayError, match="1 x 4096 are needed"):
        Model(with_context(tmp_path, 50_000), device="cpu").perplexity("The river rises.")


@pytest.mark.usefixtures("eager_returns")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "host_bytes"), [("mixtral", 2**30), ("gpt-oss", 0), ("qwen3next", 2**20)])
def test_pages_move_and_go_back_under_running_replies(name, host_bytes, device):
    model, rng = open_model(tiny(name).gguf, device, host_cache_bytes=host_bytes), np.random.default_rng(0)
    backend, clients, most = model._engine.backend, [], 0
    for _ in range(10):
        start = random_tokens(int(rng.integers(1, CONTEXT - 80)), int(rng.integers(3)))
        clients.append(Client(model, start + random_tokens(9, len(clients)), int(rng.integers(2, 25))))
        for _ in range(rng.integers(1, 12)):
            model._engine.scheduler.step()
            most = max(most, backend.stores[-1].backed)
    clients.append(Client(model, [1, 2, 3], 40))
    drain(model)
    assert backend.moves > 0 and backend.stores[-1].backed <= 3 < most
    assert_nothing_lost(backend)
    for client in clients:
        assert len(client.tokens) == client.count
        assert_drawn_from(name, device, client.prompt, client.tokens)


@pytest.mark.usefixtures("eager_returns")
def test_memory_that_another_program_takes_ends_only_the_request_that_needs_it(monkeypatch):
    model, hold = open_model(tiny("mixtral").gguf, "cpu"), Buffer.hold

    def three_pages(buffer, size):
        if size * buffer.shape[0] > 3 * model._engine.backend.pools[0].page_bytes:
            raise SpillwayError("out of device memory: taken")
        hold(buffer, size)

    monkeypatch.setattr(Buffer, "hold", three_pages)
    first, long, last = (Client(model, random_tokens(n, n), 12) for n in (20, 300, 30))
    drain(model)
    assert "taken" in str(*long.answers)
    for client in (first, last):
        assert len(client.tokens) == 12
        assert_drawn_from("mixtral", "cpu", client.prompt, client.tokens)
    monkeypatch.setattr(Buffer, "hold", hold)
    assert_drawn_from("mixtral", "cpu", long.prompt, tokens_of(model, long.prompt, 5))


@pytest.mark.parametrize("name", ["mixtral", "qwen3next"])
def test_a_prompt_that_lacks_memory_runs_in_smaller_chunks(name, monkeypatch):
    model, run = open_model(tiny(name).gguf, "cpu"), Runner.run

    def cramped(runner, pieces, new_turn=False):
        results = run(runner, pieces, new_turn)
        if sum(len(piece.tokens) for piece in pieces) > 40:
            raise SpillwayError("a run failed: out of device memory")
        return results

    monkeypatch.setattr(Runner, "run", cramped)
    runs, tokens = watch_runs(monkeypatch), random_tokens(300)
    assert_close(model.logits(tokens, 256), tiny(name).expected(tokens)[-256:], 1e-4)
    assert len(runs) < 15
    assert_drawn_from(name, "cpu", tokens[::-1], tokens_of(model, tokens[::-1], 5))


def limited(mebibytes, **more):
    extra = {KEY + "gpu_device_mem_limit": f"{mebibytes}MiB", "ep.spillway.deterministic": "1"}
    return OffloadOptions(extra=extra | {KEY + key: str(value) for key, value in more.items()})


@pytest.mark.gpu
@pytest.mark.usefixtures("eager_returns")
@pytest.mark.parametrize("host", [{}, {"host_expert_bytes": 200 * MIB}], ids=["mapped", "read"])
def test_pages_and_prompts_borrow_from_the_experts_and_give_back(host):
    path = small_model(experts=256)
    model = Model(path, device="gpu", offload=limited(160, **host), host_cache_bytes=0)
    resident = Model(path, device="gpu")
    statistics = model.statistics()
    assert 130 * MIB < statistics.resident_bytes < statistics.expert_bytes
    assert model.context > 2048

    long, short = random_tokens(600, 0, 2048), random_tokens(70, 1, 2048)
    assert_close(model.logits(long), resident.logits(long), 1e-2)
    before = model.statistics().promotions
    for end in range(1, len(short)):
        assert_close(model.logits(short[:end]), resident.logits(short[:end]), 1e-2)
    working = 160 * MIB // 4
    assert model.statistics().promotions - before > working / (statistics.expert_bytes / 8 / 256) / 2


@pytest.mark.gpu
def test_the_limit_bounds_the_kv_cache():
    path = small_model(experts=256)
    with pytest.raises(SpillwayError, match=r"KV cache for 40,000 tokens takes .* there is room for"):
        Model(path, device="gpu", context=40_000, offload=limited(100))
    with pytest.raises(SpillwayError, match=r"the dense weights take .* This file needs \d+ MiB"):
        Model(path, device="gpu", offload=limited(8))

    model = Model(path, device="gpu", offload=limited(100))
    backend = model._engine.backend
    backend.stores[0].prepare(backend.stores[0].count)
    with pytest.raises(SpillwayError, match="gpu_device_mem_limit leaves"):
        Buffer(
            model.device,
            (100 * MIB - backend.sizes.page_bytes(),),
            np.uint8,
            "a test",
            backend._runner._budget,
        )
    assert np.isfinite(model.logits(random_tokens(300, 0, 2048), 256)).all()
