"""DynamicSparseAttention and SparsePagedAttention."""

import numpy as np
import pytest

from support import driver
from support.golden import golden_cases
from support.harness import BF16, F16, F32, assert_close, open_session
from support.single_node import HALVES, ROUNDING, normal, wide
from support.sparse_nodes import DYNAMIC, PAGED, Node, check_golden
from support.stateful import starts_of

gpu = pytest.mark.gpu
I8, I32 = np.dtype(np.int8), np.dtype(np.int32)
AUXILIARY = {
    "attention_mode": "local_plus_selected",
    "selected_kv_source": "auxiliary",
    "local_window_size": 70,
}


def selection(limits, width, seed=0):
    """Distinct indices under each limit. Every third row is not full."""
    rng, chosen = np.random.default_rng(seed), np.full((len(limits), width), -1, I32)
    for i, limit in enumerate(limits):
        count = min(limit, width if i % 3 < 2 else rng.integers(width + 1))
        chosen[i, :count] = rng.choice(limit, count, replace=False)
    return {"chosen": chosen, "counts": np.int32((chosen >= 0).sum(1))}


def common(
    outer,
    length,
    *,
    dtype=F16,
    heads=8,
    kv_heads=2,
    size=128,
    pairs=0,
    norm=False,
    sink=False,
    fused=False,
    **attributes,
):
    shapes = {"q": (*outer, (heads + 2 * kv_heads * fused) * size)}
    shapes |= dict.fromkeys("" if fused else "kv", (*outer, kv_heads * size))
    shapes |= dict.fromkeys(["q_norm", "k_norm"] * norm, size) | dict.fromkeys(["sink"] * sink, heads)
    x = {name: normal(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}
    if pairs:
        angles = 3 * normal((length, pairs), np.float64)
        x |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    return (
        x,
        attributes | {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": int(pairs > 0)},
        (kv_heads, size),
    )


def caches(names, shape, dtype, scale_shape):
    if dtype != I8:
        return {name: normal(shape, dtype, 20 + i) for i, name in enumerate(names)}
    rng = np.random.default_rng(5)
    scales = {name: np.float32(rng.uniform(0.01, 0.03, scale_shape)) for name in ("k_scale", "v_scale")}
    return {name: rng.integers(-128, 128, shape, I8) for name in names} | scales


def auxiliary_keys(attributes, shape, dtype):
    if attributes.get("selected_kv_source") != "auxiliary":
        return {}
    return caches(
        ["aux_k"] if attributes.get("auxiliary_kv_shared") else ["aux_k", "aux_v"], shape, dtype, None
    )


def dynamic(tokens, totals, *, width=200, cache=None, **rest):
    """Rows of the cache that hold no token are NaN."""
    batch, capacity = len(totals), max(totals) + 3
    x, attributes, (kv_heads, size) = common([batch, tokens], capacity, **rest)
    dtype = x["q"].dtype
    x |= caches(["past_k", "past_v"], (batch, kv_heads, capacity, size), cache or dtype, kv_heads * size)
    for b, total in enumerate(() if cache == I8 else totals):
        x["past_k"][b, :, total - tokens :] = x["past_v"][b, :, total - tokens :] = np.nan
    x |= auxiliary_keys(attributes, (batch, kv_heads, 300, size), dtype)
    x |= selection(
        [300 if "aux_k" in x else total - s for total in totals for s in range(tokens)[::-1]], width
    )
    x |= {"last": np.int32(totals) - 1, "total": np.int32([max(totals)])}
    types = {"y": dtype, "present_k": cache or dtype, "present_v": cache or dtype, "validation": I32}
    return Node(DYNAMIC, x, attributes, types)


def paged(lengths, pasts, *, width=200, cache=None, page=16, **rest):
    batch, longest = len(pasts), max(np.add(pasts, lengths))
    x, attributes, (kv_heads, size) = common([sum(lengths)], longest, **rest)
    dtype, pages = x["q"].dtype, -(-longest // page)
    x |= caches(
        ["k_cache", "v_cache"], (batch * pages, page, kv_heads, size), cache or dtype, (kv_heads, 1, size)
    )
    if cache == I8:
        attributes |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL"}
    x |= auxiliary_keys(
        attributes, (batch, 300, 1 if attributes.get("auxiliary_kv_shared") else kv_heads, size), dtype
    )
    if "aux_k" in x:
        x["aux_lengths"] = np.int32(300 - 50 * np.arange(batch))
    # Some indices lie past a token's own place, or the auxiliary length, and do not count.
    x |= selection(
        [300 if "aux_k" in x else past + n for past, n in zip(pasts, lengths, strict=True) for _ in range(n)],
        width,
    )
    table = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
    x |= {"starts": starts_of(lengths), "past": np.int32(pasts), "pages": np.int32(table)}
    return Node(
        PAGED, x, attributes, {"y": dtype, "k_cache_out": cache or dtype, "v_cache_out": cache or dtype}
    )


def both(tokens, **rest):
    return dynamic(tokens, (700, tokens + 1), **rest), paged((tokens, 0, 2), (700, 9, 0), **rest)


@pytest.mark.parametrize("device", ["formula", pytest.param("gpu", marks=gpu)])
@pytest.mark.parametrize("name", golden_cases("sparse"))
def test_golden(name, device):
    check_golden("sparse", name, device)


@gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("cache", [None, I8], ids=str)
@pytest.mark.parametrize("mode", [{}, AUXILIARY], ids=["selected", "auxiliary"])
@pytest.mark.parametrize("tokens", [1, 7, 110])
def test_every_path_has_the_sink_norm_and_rotation(dtype, cache, mode, tokens):
    for node in both(tokens, dtype=dtype, cache=cache, sink=True, norm=True, pairs=32, **mode):
        node.check()


@gpu
@pytest.mark.parametrize(
    ("size", "heads", "kv_heads"), [(16, 3, 3), (64, 34, 2), (144, 4, 1), (256, 24, 2), (512, 64, 1)]
)
@pytest.mark.parametrize("cache", [None, I8], ids=str)
@pytest.mark.parametrize("tokens", [1, 3])
def test_head_shapes(size, heads, kv_heads, cache, tokens):
    for node in both(tokens, size=size, heads=heads, kv_heads=kv_heads, cache=cache, sink=True):
        node.check()


@gpu
@pytest.mark.parametrize(
    "options",
    [
        {"fused": True, "pairs": 16, "rotary_interleaved": 1, "rotary_offset": 96, "scale": 0.05},
        {"norm": True, "qk_norm_epsilon": 0.5, "pairs": 24, "rotary_offset": 8},
        {"size": 512, "kv_heads": 1, "auxiliary_kv_shared": 1, **AUXILIARY},
        {"width": 0, **AUXILIARY},
        {"width": 0},
    ],
    ids=["fused", "epsilon", "shared", "only-local", "nothing"],
)
def test_options(options):
    for node in both(5, **options):
        node.check()


@gpu
def test_lists_longer_than_one_lookup():
    dynamic(210, (1500,), width=1100, size=16, heads=2).check()


@gpu
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 0.5},
        {"is_causal": 0},
        {"attention_mode": "local_plus_selected", "local_window_size": 33},
        {"attention_mode": "local_plus_selected", "local_window_size": 33, "is_causal": 0},
        {"attention_mode": "local_plus_selected", "page": 5},
        {"selected_kv_source": "auxiliary"},
    ],
    ids=lambda options: "-".join(options),
)
def test_paged_options(options):
    paged((9, 2), (600, 40), **options).check()


@gpu
def test_paged_attention_skips_what_is_unmapped_or_out_of_range():
    node = paged((3, 2), (100, 40), cache=I8)
    node.x["pages"][0, 2], node.x["chosen"][:, :3] = -1, [-7, 2**31 - 1, 103]
    node.x |= {"slots": np.int32([5, -1, 70, 71, 0]), "k_scale": np.float32([0.02])}
    node.attributes["k_quant_type"] = "PER_TENSOR"
    node.check()


@gpu
@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("counts", 1, 201),
        ("counts", 1, -1),
        ("past", 0, 2**31 - 1),
        ("past", 1, -1),
        ("starts", 1, 9),
        ("pages", (0, 6), 99),
        ("aux_lengths", 1, 301),
    ],
)
def test_bad_paged_metadata_fails_the_run(name, at, value):
    node = paged((3, 2), (100, 40), **AUXILIARY)
    like = node.like()
    node.x[name][at] = value
    with pytest.raises(Exception, match=f" {value}[ ,]"):
        node.run(like)


@gpu
def test_positions_and_smooth_softmax():
    node = dynamic(1, (90, 40), pairs=64, smooth_softmax=1)
    node.x["positions"] = np.int64([[3], [77]])
    node.check()


@gpu
@pytest.mark.parametrize("held", [None, 30])
def test_a_cache_that_grows(held):
    node = dynamic(10, (10 + (held or 0),))
    for name in ("past_k", "past_v"):
        past = node.x.pop(name)
        node.x |= {name: past[:, :, :held]} if held else {}
    with_present = node.check()["y"]
    node.types = {"y": F16}
    assert node.run()["y"].tobytes() == with_present.tobytes()


@gpu
@pytest.mark.parametrize(("halves", "cache"), [("", F16), ("qk", F16), ("qkv", F16), ("qk", I8)], ids=str)
def test_float16_inside_a_bfloat16_model(halves, cache):
    node = dynamic(3, (300,), dtype=BF16, cache=cache, pairs=32, norm=True, sink=True)
    node.x |= {name: normal(node.x[name].shape, F16, ord(name)) for name in halves}
    node.attributes |= {"output_bf16": 1} if halves == "qkv" else {}
    node.check()


@gpu
def test_large_scores_stay_finite():
    node = dynamic(2, (100,), size=512, scale=1.0)
    node.x["q"][:], node.x["k"][:], node.x["past_k"][:, :, :98] = 12, 12, 12
    node.x["past_k"][0, :, :98, 0] += normal(98, F16) / 8
    node.check(roundings=4)  # float32 holds these scores to a hundredth


@gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("leader", [0, 600, 1199])
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_large_value_scale_loses_no_tile(dtype, leader, tokens):
    """One key is 21 nats above the rest and has a value of zero, so the output is that of the faint ones."""
    node = dynamic(tokens, (1200 + tokens,), width=1200, dtype=dtype, cache=I8, size=16, heads=2, scale=1.0)
    x = node.x
    x["q"][:], x["k_scale"][:], x["v_scale"][:], x["past_k"][:] = 2.0**-14, 2.0**14, 2.0**20, 0
    x["past_k"][:, :, leader, 0], x["past_v"][:, :, leader] = 21, 0
    x["chosen"][:], x["counts"][:] = np.arange(1200), 1200
    assert abs(wide(node.check()["y"])).mean() > 0.1


STATUSES = [
    (1, "counts", 1, 41),
    (1, "counts", 1, -1),
    (2, "counts", 1, 39),
    (3, "chosen", (1, 5), -1),
    (4, "chosen", (1, 5), 100),
    (4, "chosen", (4, 5), 2**31 - 1),
    (5, "chosen", (4, slice(0, 40, 39)), 7),
    (6, "chosen", (1, 5), 99),
    (7, "last", 1, 103),
    (7, "last", 1, 1),
    (7, "last", 1, 2**31 - 1),
    (8, "positions", (1, 2), 103),
    (8, "positions", (1, 2), -1),
    (9, "committed", 1, 56),
    (10, "k_scale", 200, 0),
    (10, "v_scale", 3, np.inf),
]


@gpu
@pytest.mark.parametrize(("status", "name", "at", "value"), STATUSES, ids=str)
def test_validation(status, name, at, value):
    node = dynamic(3, (100, 60), width=40, cache=I8, pairs=8)
    node.x |= {"committed": np.int32([97, 57]), "positions": np.zeros((2, 3), np.int64)}
    like, first_entry = node.like(), node.formula()["y"][0]
    node.x[name][at] = value
    actual = node.run(like)
    assert actual["validation"] == status
    if status in (7, 9):
        assert_close(actual["y"][0], first_entry, 0.02)
        assert not actual["y"][1].any()
        assert all((actual[f"present_{each}"][1] == node.x[f"past_{each}"][1]).all() for each in "kv")
    if status not in (2, 10):
        del node.types["validation"], like["validation"]
        with pytest.raises(Exception, match=f" {value}[ ,]"):
            node.run(like)


@gpu
def test_repeats_are_found_in_a_long_context():
    node = dynamic(1, (2**18 + 500,), size=16, heads=1, kv_heads=1, cache=I8)
    node.x["chosen"][0, :2] = 300, 2**18 + 300
    like = node.check()
    node.x["chosen"][0, 0] = 2**18 + 300
    assert node.run(like)["validation"] == 5


@gpu
def test_a_graph_serves_every_length():
    node = dynamic(2, (5000,), width=600, cache=I8, pairs=16)
    node.x["committed"] = np.int32([0])
    steps = [
        selection([n + 1, n + 2], 600) | {"last": np.int32([n + 1]), "committed": np.int32([n])}
        for n in (8, 10, 700, 4998)
    ]
    node.check_replays(steps)
    node = paged((1, 1), (5000, 5000), width=600, pairs=16)
    node.check_replays([selection([n + 1, 6], 600) | {"past": np.int32([n, 5])} for n in (8, 9, 700, 5000)])


@gpu
def test_a_cache_past_4_gib():
    """The pages in use are the last ones."""
    node = paged((2,), (100,), page=256)
    small, expected, skipped = node.x["k_cache"], node.formula()["y"], 2**32 // node.x["k_cache"].nbytes
    node.x["pages"] += skipped
    buffers = {name: driver.Buffer(value) for name, value in node.x.items()}
    for name in ("k_cache", "v_cache"):
        filled, node.x[name] = node.x[name], np.broadcast_to(small, (skipped + 1, *small.shape[1:]))
        buffers[name] = driver.Buffer(node.x[name], copy=False)
        driver.call("cuMemcpyHtoD_v2", buffers[name].address + 2**32, filled.ctypes.data, filled.nbytes)
    driver.call("cuStreamSynchronize", 0)
    outputs = {"y": driver.Buffer(np.zeros(expected.shape, F16))}
    outputs |= {f"{name}_out": buffers[name] for name in ("k_cache", "v_cache")}
    session = open_session(node.model(), "gpu")
    session.run_with_iobinding(driver.bind(session, buffers, outputs))
    assert_close(outputs["y"].read(), expected, 2 * ROUNDING[F16])


@gpu
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": F32}, "no GPU kernel for float32"),
        ({"size": 20}, "multiple of 8"),
        ({"dtype": BF16, "cache": F16, **AUXILIARY}, "auxiliary keys of"),
    ],
)
def test_declined_with_the_reason(options, message, capfd):
    with pytest.raises(Exception, match=r"fallback|Provider type"):
        open_session(dynamic(1, (9,), **options).model(), "gpu")
    assert message in capfd.readouterr().err
