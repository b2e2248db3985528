"""Looks inside a model's engine, and asks it for tokens."""

from typing import NamedTuple

import numpy as np

from onnxruntime_ep_spillway import Logprob, Model
from onnxruntime_ep_spillway.engine.batch import Scores
from onnxruntime_ep_spillway.engine.runner import Runner
from onnxruntime_ep_spillway.engine.sampling import Sampler, Sampling
from support.tiny_models import VOCABULARY, as_tensor, load_gguf, save_gguf, tiny

GREEDY = {"temperature": 0}


def open_model(source, device, **settings):
    """Without end tokens. On the GPU it is in FP16, which rounds the least."""
    model = Model(source, device=device, dtype="fp16" if device == "gpu" else "auto", **settings)
    model._tokenizer.stops.clear()
    return model


def tokens_in(events):
    return [event.token for event in events if isinstance(event, Logprob)]


def tokens_of(model, prompt, count, settings=GREEDY):
    return tokens_in(model.complete(prompt, max_tokens=count, logprobs=0, **settings))


def assert_drawn_from(name, device, prompt, tokens, settings=GREEDY):
    """Each is what the sampler draws from transformers' logits, but for rounding."""
    logits = tiny(name).expected(prompt + tokens)[len(prompt) - 1 : -1]
    sampling = Sampling(**{key: value for key, value in settings.items() if key != "seed"})
    sampler = Sampler(sampling, settings.get("seed"), prompt, VOCABULARY)
    margin = logits.std() * (0.1 if device == "gpu" else 1e-4)
    for position, (row, token) in enumerate(zip(logits, tokens, strict=True), len(prompt)):
        row[token] += margin
        assert sampler.choose(Scores(row.copy), position) == token, f"at position {position}"
        sampler.accept(token)


def similar(name, folder, noise=0.1):
    """A model that often agrees with this one."""
    metadata, tensors = load_gguf(tiny(name).gguf)
    weights = tensors["output.weight"][2]
    tensors["output.weight"] = as_tensor(
        weights + np.random.default_rng(0).normal(0, noise * weights.std(), weights.shape)
    )
    return save_gguf(folder / "similar.gguf", metadata, tensors)


class Run(NamedTuple):
    pieces: list  # of (position, number of tokens)
    new_turn: bool


def watch_runs(monkeypatch):
    """A list to which every run of a GGUF model is added."""
    seen, run = [], Runner.run

    def spy(runner, pieces, new_turn=False):
        seen.append(Run([(piece.place.length, len(piece.tokens)) for piece in pieces], new_turn))
        return run(runner, pieces, new_turn)

    monkeypatch.setattr(Runner, "run", spy)
    return seen


def assert_nothing_lost(cache):
    """With no sequence running, every block is free or belongs to one node, and the host's bytes add up."""
    nodes = list(cache._root.descendants())
    blocks = [
        block
        for node in nodes
        for block in (*node.blocks, *(each.block for each in node.checkpoints.values()))
    ]
    assert not any(node.users for node in nodes) and not any(block.pins for block in blocks)
    assert all(node.children or node.intact for node in nodes)
    for store in filter(None, [*cache.stores, cache.states]):
        held = [block.index for block in blocks if block.store is store and block.index is not None]
        assert sorted(held + store._free) == list(range(store.backed)) and store.available == store.count
    on_host = [block for block in blocks if block.on_host is not None]
    assert set(on_host) == set(cache.host.unpinned)
    assert sum(block.on_host.nbytes for block in on_host) == cache.host.used <= cache.host.limit
