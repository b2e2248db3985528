"""Compress, SelectEntries and attention over entries, at the published sizes, against float64 formulas."""

import numpy as np
import pytest

from support.golden import run_in_place
from support.harness import DEVICES, F16, F32, assert_close, open_session, run
from support.single_node import ROUNDING, node_model, normal, wide

PAGES, PAIRS, EPSILON = 12, 32, 0.25
TABLE = np.int32(np.random.default_rng(0).permutation(2 * PAGES).reshape(2, PAGES))
SPEEDS = 100.0 ** -np.linspace(0, 1, PAIRS)


def type_on(device):
    return F32 if device == "cpu" else F16


def rotations(positions, dtype):
    angles = np.multiply.outer(positions, SPEEDS)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(dtype)


def turned(heads, positions):
    """[tokens, ..., size], of which the last neighbours rotate."""
    pairs = np.ascontiguousarray(heads[..., -2 * PAIRS :]).view(np.complex128)
    angles = np.multiply.outer(positions, SPEEDS).reshape(len(heads), *[1] * (heads.ndim - 2), PAIRS)
    return np.concatenate([heads[..., : -2 * PAIRS], (pairs * np.exp(1j * angles)).view(np.float64)], axis=-1)


def rms(x):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + EPSILON)


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def batch(step):
    """From each sequence's (past, new tokens): starts, pasts, and the positions of all."""
    pasts, counts = np.int32(step).T
    positions = np.concatenate([np.arange(past, past + count) for past, count in step])
    return np.int32([0, *counts.cumsum()]), pasts.copy(), positions


class Texts:
    """Two sequences, whose keys and gates are compressed step by step."""

    def __init__(self, device, size, ratio, overlaps, for_scoring=False):
        self.device, self.dtype, self.size, self.ratio, self.overlaps = (
            device,
            type_on(device),
            size,
            ratio,
            overlaps,
        )
        self.width, self.for_scoring = size << overlaps, for_scoring
        self.rows = normal((2, 64 * PAGES, 2 * self.width), self.dtype)
        self.bias, self.norm = normal((ratio, self.width), F32, 1), 1 + normal(size, F32, 2) / 4
        self.pool = np.full((2, 2 * PAGES, 1, -(-64 // ratio), size), np.nan, self.dtype)
        self.states = np.full((3, 64 + ((ratio << overlaps) + 8) * 2 * self.width), np.nan, F32)
        self.turning = {"rotary_interleaved": 1, "rotary_offset": size - 2 * PAIRS}

    def cache(self, step):
        return [self.pool, TABLE, *batch(step)[:2]]

    def compress(self, step, wrong=False):
        positions = batch(step)[2]
        rows = np.concatenate(
            [own[past : past + count] for own, (past, count) in zip(self.rows, step, strict=True)]
        )
        rows = -rows if wrong else rows
        turn, slots = rotations(positions + 1 - self.ratio, self.dtype), np.int32([2, 0])
        model, feeds = node_model(
            "ai.spillway::Compress",
            [rows, *self.cache(step), turn, self.norm, self.states, slots, rows, self.bias],
            [np.dtype(np.int32)],
            key_columns=[0, 1, self.width, self.width],
            gate_columns=[self.width, 1, self.width, self.width],
            **{"entry_layer": 1, "ratio": self.ratio, "offset": 64, "k_norm_epsilon": EPSILON},
            **{"overlaps": int(self.overlaps), "for_scoring": int(self.for_scoring)} | self.turning,
        )
        session, like = open_session(model, self.device), np.int32(positions)
        counts, self.pool, self.states = run_in_place(session, self.device, feeds, "in1 in7", like)
        np.testing.assert_array_equal(counts, (positions + 1) // self.ratio)

    def entries(self, sequence, count):
        rows = wide(self.rows[sequence, : count * self.ratio]).reshape(count, self.ratio, 2 * self.width)
        keys, gates = rows[..., : self.width], rows[..., self.width :] + self.bias
        if self.overlaps:
            keys, gates = (
                np.hstack([np.roll(x[..., : self.size], 1, axis=0), x[..., self.size :]])
                for x in (keys, gates)
            )
            gates[:1, : self.ratio] = -np.inf
        return turned(rms((keys * softmax(gates, 1)).sum(1)) * self.norm, np.arange(count) * self.ratio)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ratio", "overlaps"), [(4, True), (128, False), (12, False), (64, True)])
def test_entries_do_not_depend_on_the_steps_or_on_rejected_guesses(ratio, overlaps, device):
    texts = Texts(device, 512, ratio, overlaps)
    texts.compress([(0, 3), (0, 251)])
    texts.compress([(3, 8), (251, 8)], wrong=True)
    for step in [(3, 1), (251, 0)], [(4, 300), (251, 4)], [(304, 0), (255, 1)], [(304, 90), (256, 138)]:
        texts.compress(step)
    last_tokens = np.arange(ratio - 1, 394, ratio)
    for sequence in range(2):
        stored = texts.pool[1, TABLE[sequence, last_tokens // 64], 0, last_tokens % 64 // ratio]
        assert_close(stored, texts.entries(sequence, len(last_tokens)), 4 * ROUNDING[texts.dtype])
    assert np.isfinite(texts.pool).sum() == 2 * len(last_tokens) * 512
    assert np.isnan(texts.states[1]).all() and np.isnan(texts.states[:, :64]).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lists_tokens", [False, True])
def test_the_best_entries_are_selected(lists_tokens, device):
    texts, heads, kept, step = Texts(device, 128, 4, True, for_scoring=True), 64, 50, [(760, 5), (190, 30)]
    texts.compress([(0, 765), (0, 220)])
    positions, dtype = batch(step)[2], texts.dtype
    query, weights = normal((35, heads * 128), dtype, 3), normal((35, heads), dtype, 4)
    model, feeds = node_model(
        "ai.spillway::SelectEntries",
        [query, *texts.cache(step), rotations(positions, dtype), None, np.int32(positions), weights],
        [np.dtype(np.int32)] * 2,
        query_columns=[0, heads, 128, 128],
        weight_columns=[0, 1, heads, heads],
        **{"entry_layer": 1, "ratio": 4, "kept": kept, "lists_tokens": int(lists_tokens)} | texts.turning,
    )
    indices, counts = run(open_session(model, device), feeds)
    queries = turned(wide(query).reshape(35, heads, 128), positions)
    for token, position in enumerate(positions):
        entries, chosen = texts.entries(int(token >= 5), (position + 1) // 4), indices[token, : counts[token]]
        if lists_tokens:
            chosen, rest = np.split(chosen, [4 * min(kept, len(entries))])
            assert rest.tolist() == list(range(4 * len(entries), position + 1))
            assert (chosen.reshape(-1, 4) == chosen[::4, None] + np.arange(4)).all()
            chosen = chosen[::4] // 4
        scores = wide(weights[token]) @ np.maximum(queries[token] @ entries.T, 0)
        assert len(set(chosen)) == len(chosen) == min(kept, len(entries))
        slack = 8 * ROUNDING[dtype] * np.abs(scores).max()
        assert scores[chosen].min() >= np.delete(scores, chosen).max(initial=-np.inf) - slack


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ratio", "selects"), [(4, True), (128, False)])
def test_attention_sees_its_window_and_its_entries(ratio, selects, device):
    texts, heads, window, step = Texts(device, 512, ratio, False), 20, 70, [(700, 2), (124, 6)]
    texts.compress([(0, 702), (0, 130)])
    positions, dtype, random = batch(step)[2], texts.dtype, np.random.default_rng(0)
    query, key, sinks = (
        normal((8, heads * 512), dtype, 3),
        normal((8, 512), dtype, 4),
        normal(heads, dtype, 5),
    )
    keys, ones = normal((1, 2 * PAGES, 1, 64, 512), dtype, 6), np.ones(512, dtype)
    counts, indices = np.int32((positions + 1) // ratio), None
    if selects:
        indices, counts = (
            np.int32([random.permutation(count)[:30] for count in counts]),
            np.int32([30, 0] * 4),
        )
    own = [keys, TABLE, *batch(step)[:2], rotations(positions, dtype), ones, ones, sinks]
    model, feeds = node_model(
        "ai.spillway::CachedAttention",
        [query, key, None, *own, indices, counts, *texts.cache(step)],
        query_columns=[0, heads, 512, 512],
        key_columns=[0, 1, 512, 512],
        **{"entry_layer": 1, "ratio": ratio, "local_window_size": window} | texts.turning,
        **{"scale": 0.1, "qk_norm_epsilon": EPSILON},
    )
    output, keys = run_in_place(open_session(model, device), device, feeds, "in3", query)

    queries, fresh = (
        turned(rms(wide(query).reshape(8, heads, 512)), positions),
        turned(rms(wide(key)), positions),
    )
    for token, position in enumerate(positions):
        sequence, near = int(token >= 2), np.arange(position + 1 - window, position + 1)
        seen = wide(keys[0, TABLE[sequence, near // 64], 0, near % 64])
        assert_close(seen[-1], fresh[token], 2 * ROUNDING[dtype])
        far = indices[token, : counts[token]] if selects else np.arange(counts[token])
        seen = np.vstack([seen, texts.entries(sequence, 700 // ratio)[far]])
        shares = softmax(np.hstack([0.1 * queries[token] @ seen.T, wide(sinks)[:, None]]), 1)
        expected = turned((shares[:, :-1] @ seen)[None], [-position])
        assert_close(output[token], expected.ravel(), 8 * ROUNDING[dtype])
