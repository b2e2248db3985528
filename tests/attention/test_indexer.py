"""The indexers of sparse attention, and the merge of their selections."""

import numpy as np
import pytest

from support.golden import golden_cases
from support.harness import BF16, F16, F32, open_session
from support.single_node import FLOATS
from support.sparse_nodes import DENSE, MERGE, PACKED, Node, check_golden
from support.stateful import starts_of

gpu = pytest.mark.gpu
POLICIES = pytest.mark.parametrize("policy", ["qsa", "csa"])
I32 = np.dtype(np.int32)


def random_inputs(shapes, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32).astype(dtype) for name, shape in shapes.items()}


def common(policy, outer, length, *, dtype, heads, size, ratio, kept, fused=False, tables=()):
    """The inputs and attributes that both indexers have."""
    gated = policy == "csa"
    shapes = {"q": (*outer, (heads + fused) * size), "q_norm": size, "k_norm": size}
    shapes |= {} if fused else {"k": (*outer, size << gated)}
    shapes |= {"gate": shapes["k"], "bias": (ratio, 2 * size), "mixing": (*outer, heads)} if gated else {}
    angles = np.random.default_rng(1).uniform(0, 7, (*tables, length, size // 4 if gated else 6)).astype(F32)
    x = random_inputs(shapes, dtype) | {
        "cos": np.cos(angles).astype(dtype),
        "sin": np.sin(angles).astype(dtype),
    }
    budget = {"index_topk": kept} if gated else {"token_budget": kept * ratio}
    return x, {"policy_mode": policy, "compress_ratio": ratio, **budget}


def packed(
    policy,
    pasts,
    lengths,
    *,
    dtype=F16,
    state_type=None,
    heads=4,
    size=128,
    ratio=4,
    kept=5,
    capacity=None,
    **rest,
):
    """Entries that hold nothing are NaN."""
    gated, pasts, batch = policy == "csa", np.int32(pasts), len(pasts)
    longest = int(max(pasts + lengths))
    capacity = capacity or longest // ratio + 3
    x, attributes = common(
        policy,
        [sum(lengths)],
        longest + 1,
        dtype=dtype,
        heads=heads,
        size=size,
        ratio=ratio,
        kept=kept,
        **rest,
    )
    x |= random_inputs(
        dict.fromkeys(["buffer", "gate_buffer"][: 1 + gated], (batch, 2 * ratio - 1, size << gated)), dtype, 2
    )
    x |= random_inputs({"state": (batch, capacity, size)}, state_type or dtype, 3)
    x["state"][np.arange(capacity) >= pasts[:, None] // ratio] = np.nan
    pending = pasts % ratio + ratio * (gated & (pasts >= ratio))
    x |= {
        "starts": starts_of(lengths),
        "past": pasts,
        "lengths": np.int32([pasts // ratio, pending]).T.copy(),
    }
    if gated:
        x["positions"] = np.concatenate([past + np.arange(n) for past, n in zip(pasts, lengths, strict=True)])
    types = {
        f"{name}_out": x[name].dtype for name in ("state", "buffer", "gate_buffer", "lengths") if name in x
    }
    types |= dict.fromkeys(["chosen", "counts", "state_status"], I32)
    return Node(PACKED, x, attributes | {"state_capacity": capacity}, types)


def dense(policy, past, tokens, *, batch=2, room=None, dtype=F16, heads=4, size=128, ratio=4, kept=5, **rest):
    """With `room`, past_key has so many more rows than it holds."""
    gated = policy == "csa"
    x, attributes = common(
        policy,
        [batch, tokens],
        past + tokens,
        dtype=dtype,
        heads=heads,
        size=size,
        ratio=ratio,
        kept=kept,
        **rest,
    )
    held = past // ratio if gated else past
    shapes = {"past_key": (batch, held + (room or 0), size)}
    if gated:
        shapes["buffer"] = (2, batch, past % ratio + ratio * (past >= ratio), 2 * size)
        x["positions"] = np.tile(past + np.arange(tokens), (batch, 1))
    x |= random_inputs(shapes, dtype, 2) | ({} if room is None else {"past_length": np.int32([held])})
    types = {"chosen": I32, "present_key": dtype} | ({"buffer_out": dtype} if gated else {})
    return Node(DENSE, x, attributes, types)


@pytest.mark.parametrize("device", ["formula", pytest.param("gpu", marks=gpu)])
@pytest.mark.parametrize("name", golden_cases("indexer"))
def test_golden(name, device):
    check_golden("indexer", name, device)


@gpu
@POLICIES
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "lengths", [(1, 1, 1, 1), (8, 0, 3, 5), (70, 1, 0, 133)], ids=["decode", "steps", "prefill"]
)
def test_packed(policy, dtype, lengths):
    packed(policy, (0, 7, 1203, 62), lengths, dtype=dtype, kept=40).check()


SHAPES = [
    {"heads": 1, "size": 8, "ratio": 1},
    {"heads": 5, "size": 72, "ratio": 3, "tables": [2]},
    {"heads": 64, "size": 128, "ratio": 16, "dtype": BF16},
    {"heads": 3, "size": 256, "ratio": 2},
    {"heads": 2, "size": 136, "dtype": F32},
]


@gpu
@POLICIES
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: str(shape["size"]))
def test_shapes(policy, shape):
    packed(policy, (301, 2), (5, 37), **shape).check()
    dense(policy, 301, 37, **shape).check()


@gpu
@POLICIES
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("past", "tokens", "room"), [(0, 2, None), (0, 45, None), (402, 1, None), (403, 6, 9)]
)
def test_dense(policy, dtype, past, tokens, room):
    dense(policy, past, tokens, room=room, dtype=dtype).check()


@gpu
@pytest.mark.parametrize("room", [None, 20])
def test_a_mask_with_holes(room, rng):
    node = dense("qsa", 2500, 9, batch=3, room=room, fused=True)
    node.x["mask"] = np.int64(rng.random((3, 2500 + (room or 9))) < [[0.7], [1], [0]]) << 40
    node.check()


@gpu
@POLICIES
def test_scales_and_epsilon(policy):
    node = packed(policy, (200,), (3,))
    node.attributes |= {"scale": -0.5, "epsilon": 0.75} | (
        {"head_weight_scale": -2.0} if policy == "csa" else {}
    )
    node.check()


@gpu
def test_positions_are_honoured_and_gates_may_be_infinite():
    node = packed("csa", (200,), (6,))
    node.x["positions"] = np.int64([-1, 3, 50, 2**63 - 1, -(2**63), 204])
    node.x["gate"][:, 130], node.x["gate_buffer"][..., 2], node.x["gate"][0, 140] = -np.inf, -np.inf, np.inf
    assert list(node.check()["counts"]) == [0, 1, 5, 5, 0, 5]


@gpu
@pytest.mark.parametrize(
    ("policy", "kept", "state_type"),
    [("qsa", 512, BF16), ("qsa", 512, F32), ("csa", 1024, BF16), ("csa", 4096, BF16)],
    ids=str,
)
def test_a_context_of_256k(policy, kept, state_type):
    packed(policy, (2**18 - 3,), (3,), dtype=BF16, state_type=state_type, kept=kept).check()


@gpu
def test_tokens_are_scored_in_rounds():
    packed("qsa", (0, 900), (301, 20), size=8, capacity=2**18).check()


@gpu
@pytest.mark.parametrize("distinct", [1, 3, 400])
def test_ties_go_to_the_earlier_entry(distinct):
    """Runs of equal entries also put all of the best into a few groups."""
    node = packed("qsa", (4 * 20_000,), (1,), size=32, kept=512)
    node.x["state"][0, :20_000] = np.repeat(node.x["state"][0, :distinct], -(-20_000 // distinct), 0)[:20_000]
    scores = node.formula()["scores"][0][:-1:4].round(9)
    np.testing.assert_array_equal(
        node.run()["chosen"][0, :2048:4] // 4, np.argsort(-scores, kind="stable")[:512]
    )


@gpu
@pytest.mark.parametrize("active", [0, 1])
def test_capture(active):
    node = packed("qsa", (22, 8, 31, 3), (5, 30, 3, 2), dtype=BF16, state_type=F32, fused=True)
    node.x |= {"capture": np.int32([3, 99, 8, -1]), "active": np.int32([active])}
    node.attributes["state_update_capacity"] = 8
    node.types["state_update"] = BF16
    assert node.check()["state_update"].any() == active


REJECTIONS = {
    "overflow": ({}, [0, 2, 0]),
    "entries": ({"lengths": [[-5, 0], [17, 0], [0, 2]]}, [1, 1, 0]),
    "pending": ({"lengths": [[5, 2**31 - 1], [15, -1], [0, 2]]}, [1, 1, 0]),
    "past": ({"past": [-2, 62, -(2**31)]}, [1, 2, 1]),
    "descending": ({"starts": [0, 9, 3, 12]}, [1, 1, 1]),
    "far": ({"starts": [0, 2**31 - 1, -(2**31), 12]}, [1, 1, 1]),
    "short": ({"starts": [0, 3, 9, 11]}, [1, 1, 1]),
}


@gpu
@POLICIES
@pytest.mark.parametrize("name", REJECTIONS)
def test_a_rejected_request_keeps_its_state(policy, name):
    changes, statuses = REJECTIONS[name]
    node = packed(policy, (22, 62, 2), (3, 6, 3), capacity=16)
    node.x |= {key: np.int32(value) for key, value in changes.items()}
    actual = node.check()
    assert list(actual["state_status"]) == statuses
    for state in node.x.keys() & {"state", "buffer", "gate_buffer"}:
        rejected = np.flatnonzero(statuses)
        assert actual[f"{state}_out"][rejected].tobytes() == node.x[state][rejected].tobytes()
    del node.types["state_status"]
    with pytest.raises(Exception, match="does not fit"):
        node.run()


@gpu
@POLICIES
@pytest.mark.parametrize("held", [-1, 60, 2**31 - 1])
def test_a_bad_past_length_fails_the_run(policy, held):
    node = dense(policy, 40, 8, room=8)
    like = node.like()
    node.x["past_length"] = np.int32([held])
    with pytest.raises(Exception, match="does not fit"):
        node.run(like)


@gpu
@pytest.mark.parametrize(("policy", "state"), [("qsa", "default"), ("csa", "hold"), ("csa", "advance")])
def test_reuse_passes_on_a_selection(policy, state):
    node = packed(policy, (22, 67, 3, 9), (1, 1, 1, 1), capacity=16)
    emptied = ["q", "mixing"] if state == "advance" else ["q", "mixing", "k", "gate", "positions"]
    node.x |= {name: node.x[name][:0] for name in emptied if name in node.x}
    node.x |= {"mode": np.int32([1]), "merged": np.arange(120, dtype=I32).reshape(4, 30)}
    node.x |= {"merged_counts": np.int32([7, 30, 31, 4]), "merged_status": np.int32([0, 0, 0, 2])}
    node.attributes |= {"max_output_entries": 30, "indexshare_state_policy": state}
    node.types["share_status"] = I32
    assert list(node.check()["share_status"]) == [0, 2 * (state == "advance"), 1, 2]


def new_tokens(node, seed):
    return random_inputs(
        {name: node.x[name].shape for name in ("q", "k", "gate") if name in node.x}, F16, seed
    )


@gpu
@POLICIES
def test_a_packed_graph_replays_until_the_state_is_full(policy):
    node = packed(policy, (0, 41), (3, 3), capacity=16)
    steps = [new_tokens(node, 9 + i) | {"past": np.int32([3 * i, 41 + 3 * i])} for i in range(9)]
    for step in steps if policy == "csa" else ():
        step["positions"] = np.int64(step["past"][:, None] + np.arange(3)).ravel()
    actual = node.check_replays(steps)
    assert list(actual["state_status"]) == [0, 2] and list(actual["lengths_out"][:, 0]) == [6, 16]


@gpu
def test_a_dense_graph_serves_every_length():
    node = dense("qsa", 5000, 2, room=2)
    node.check_replays(
        [new_tokens(node, held) | {"past_length": np.int32([held])} for held in (10, 12, 777, 5000)]
    )


@gpu
@pytest.mark.parametrize(
    ("change", "message"),
    [({"size": 12}, "multiple of 8"), ({"size": 264}, "up to 256"), ({"kept": 4097}, "up to 4096")],
)
def test_declined_with_the_reason(change, message, capfd):
    with pytest.raises(Exception, match="fallback"):
        open_session(packed("qsa", (5,), (1,), **change).model(), "gpu")
    assert message in capfd.readouterr().err


def merge_node(policy, width, rng):
    """Row 0 has an invalid count, and row 1 a negative index."""
    x = {"base": rng.integers(0, 2 * width, (5, width)), "base_counts": [width + 1, 9, 0, width, width // 2]}
    x["base"][1, 4], x["base"][3, 0] = -1, 2**31 - 2
    x["rows"] = [0, 1, 2, 3, 4, 5, -1, 3, 3, 4, 4]
    if policy == "append_range":
        x["first"] = [0, 0, 7, 5, width, 0, 0, 2**31 - 4, 0, 3, 0]
        x["end"] = [1, 1, 7, 25, width + width // 3, 1, 1, 2**31 - 1, width, 2, 2**31 - 1]
    else:
        x["more"] = rng.integers(0, 2 * width, (11, width))
        x["more_counts"] = [1, 1, 0, 20, width // 3, 1, 1, 3, width, -1, width + 1]
    x = {name: np.int32(value) for name, value in x.items()}
    return Node(
        MERGE,
        x,
        {"policy_mode": policy, "max_output_entries": width},
        dict.fromkeys(["chosen", "counts", "status"], I32),
    )


@gpu
@pytest.mark.parametrize("policy", ["append_range", "append_indices"])
@pytest.mark.parametrize("width", [300, 2051, 9000])
def test_merge(policy, width, rng):
    node = merge_node(policy, width, rng)
    assert list(node.check()["status"][:10]) == [1, 1, 0, 0, 0, 1, 1, 0, 2, 1]
    node.check_replays([{"rows": rng.integers(0, 5, 11, I32)} for _ in range(3)])
