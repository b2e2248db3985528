"""CachedAttention with `cache_bits` against a float64 formula, and `kv_cache` in whole models."""

import numpy as np
import pytest
from onnx import helper

from onnxruntime_ep_spillway import Model, SpillwayError
from support import driver
from support.harness import (
    BF16,
    DEVICES,
    F16,
    F32,
    assert_close,
    make_model,
    open_session,
    relative_error,
    run,
)
from support.tiny_models import random_tokens, teacher_forced, tiny

HEADS, KV_HEADS, PAGES = 4, 2, 6
TABLE = np.array([[4, 1, 5], [0, 3, 2]], np.int32)
TARGETS = [("cpu", F32, 1e-5)] + [
    pytest.param("gpu", dtype, bound, marks=pytest.mark.gpu) for dtype, bound in ((F16, 2e-3), (BF16, 1e-2))
]


def quantized(x, bits):
    groups, largest = x.astype(F32).reshape(-1, 32), F32.type(2**bits - 1)
    least = groups.min(1, keepdims=True).astype(F16).astype(F32)
    step = (np.maximum(groups.max(1, keepdims=True) - least, 0) / largest).astype(F16).astype(F32)
    codes = np.clip(np.rint((groups - least) / np.where(step > 0, step, np.inf)), 0, largest)
    return (least + codes * step.astype(np.float64)).reshape(x.shape)


def attention(q, k, v, window):
    """Of [tokens, heads, size]."""
    k, v = (np.repeat(each, HEADS // KV_HEADS, axis=1) for each in (k, v))
    scores = np.einsum("qhd,khd->hqk", q.astype(np.float64), k) * q.shape[-1] ** -0.5
    ahead = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    weights = np.exp(np.where((ahead >= 0) & (ahead < (window or len(q))), scores, -np.inf))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize(("device", "dtype", "bound"), TARGETS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("size", "window"), [(32, 0), (96, 0), (128, 50), (256, 0), (512, 0)])
def test_prompts_and_steps_match_the_formula(device, dtype, bound, bits, size, window, rng):
    row = -(-size * (bits + 1) // 64) * 8 // dtype.itemsize
    pool = np.full((2, PAGES, KV_HEADS, 64, row), np.nan, dtype)
    heads = {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}
    texts = [
        {name: rng.normal(0.3, 1, (150, n, size)).astype(dtype) for name, n in heads.items()} for _ in TABLE
    ]
    texts[0]["v"][3] = 1.5  # a group without a range
    columns = {f"{name}_columns": [0, heads[name[0]], size, size] for name in ("query", "key", "value")}
    node = helper.make_node(
        "CachedAttention",
        [*heads, "pool", "table", "starts", "pasts"],
        ["y"],
        domain="ai.spillway",
        scale=size**-0.5,
        local_window_size=window or -1,
        cache_bits=bits,
        **columns,
    )
    inputs = {name: (dtype, ["tokens", n * size]) for name, n in heads.items()} | {
        "pool": (dtype, pool.shape)
    }
    inputs |= {"table": (np.int32, TABLE.shape), "starts": (np.int32, [3]), "pasts": (np.int32, [2])}
    session = open_session(make_model([node], inputs, {"y": inputs["q"]}), device)
    held = driver.Buffer(pool) if device == "gpu" else pool
    expected = [attention(x["q"], quantized(x["k"], bits), quantized(x["v"], bits), window) for x in texts]

    pasts = np.zeros(2, np.int32)
    for counts in [(70, 5), (1, 1), (3, 120), (1, 0), (1, 4)]:
        parts = [slice(past, past + count) for past, count in zip(pasts, counts, strict=True)]
        feeds = {
            name: np.concatenate([x[name][part] for x, part in zip(texts, parts, strict=True)]).reshape(
                -1, n * size
            )
            for name, n in heads.items()
        }
        feeds |= {"table": TABLE, "starts": np.cumsum([0, *counts], dtype=np.int32), "pasts": pasts.copy()}
        if device == "cpu":
            (actual,) = run(session, feeds | {"pool": held})
        else:
            buffers, output = {name: driver.Buffer(x) for name, x in feeds.items()}, driver.Buffer(feeds["q"])
            session.run_with_iobinding(driver.bind(session, buffers | {"pool": held}, {"y": output}))
            actual = output.read()
        wanted = np.concatenate([y[part] for y, part in zip(expected, parts, strict=True)])
        assert_close(actual, wanted.reshape(actual.shape), bound)
        pasts += np.int32(counts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_a_model_loses_little_and_saves_memory(name, device):
    tokens, errors, sizes = random_tokens(140), [], []
    for kind in ("auto", "INT8", "int4"):
        model = Model(tiny(name).gguf, device=device, kv_cache=kind)
        errors.append(relative_error(teacher_forced(model, tokens, 130), tiny(name).expected(tokens)))
        sizes.append(model._engine.backend.sizes.page_bytes())
    assert errors[1] < 0.05 and errors[1] < errors[2] < 0.4
    assert sizes[0] > 1.7 * sizes[1] > 2.7 * sizes[2]


def test_what_cannot_be_quantized_says_so(caplog):
    Model(tiny("deepseek3").gguf, device="cpu", kv_cache="int8")
    assert "kv_cache has no effect on latent" in caplog.text
    with pytest.raises(SpillwayError, match="kv_cache is 'q8_0'; it takes auto, int8, int4"):
        Model(tiny("qwen3").gguf, device="cpu", kv_cache="q8_0")
