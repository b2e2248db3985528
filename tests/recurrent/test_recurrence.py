"""GatedDeltaNet, LinearAttention and LinearAttentionGate."""

import numpy as np
import pytest

from support import recurrence_reference as reference
from support.golden import check_golden, golden_cases
from support.harness import BF16, F16, F32, assert_close, open_session, run
from support.single_node import FLOATS, HALVES, normal
from support.stateful import Call, check_formula_on_golden, starts_of

gpu = pytest.mark.gpu
GOLDEN = [name for name in golden_cases("recurrence") if name.startswith("delta_net")]
RULES = ["linear", "gated", "delta", "gated_delta"]
QWEN = {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1}
KIMI = QWEN | {"gate_activation": "kda", "by_key": True}
# In the half types, the long ones run in chunks.
STEP, PROMPT = (3, 0, 8), (70, 1, 0, 16, 33)


def operands(tokens, heads, sizes, dtype):
    """Query, key and value. Keys have length 1 and lean one way, so that tokens recall each other."""
    query, key, value = (
        normal((*tokens, count, size), F32, seed)
        for seed, (count, size) in enumerate(zip(heads, (sizes[0], *sizes), strict=True))
    )
    key = (key + 1) / np.linalg.norm(key + 1, axis=-1, keepdims=True)
    return [x.astype(dtype) for x in (query, key, value)]


def plain_gates(decay_shape, beta_shape, dtype):
    decay, beta = -abs(normal(decay_shape, F32, 3)) / 16, reference.sigmoid(normal(beta_shape, F32, 4))
    return decay.astype(dtype), beta.astype(dtype)


def delta_net(
    dtype, lengths, heads=(2, 4), sizes=(64, 40), *, form="ragged", packed=False, by_key=False,
    bias_shape=None, narrow_gates=False, state=True, counts=None, active=None, **attributes,
):  # fmt: skip
    tokens = (len(lengths), lengths[0]) if form == "batched" else (sum(lengths),)
    qkv = operands(tokens, (heads[0], *heads), sizes, dtype)
    if attributes.get("qk_l2_norm"):
        qkv[1] = (qkv[1] * 3).astype(dtype)
    if packed:
        qkv = [np.concatenate([x.reshape(*tokens, -1) for x in qkv], -1), None, None]
    gate_shape = (heads[1], sizes[0]) if by_key else (heads[1],)
    decay, beta = plain_gates(tokens + gate_shape, (*tokens, heads[1]), dtype if narrow_gates else F32)
    fused, rule = "gate_activation" in attributes, attributes.get("update_rule", "gated_delta")
    inputs = [
        *qkv,
        starts_of(lengths) if form == "ragged" else None,
        (normal(decay.shape, decay.dtype, 5) if fused else decay) if "gated" in rule else None,
        beta if "delta" in rule else None,
        normal((len(lengths), heads[1], sizes[1], sizes[0]), F32, 6) if state else None,
        normal(heads[1], F32, 7) / 4 if fused else None,
        normal(bias_shape or gate_shape, F32, 8) / 2 - 4 if fused else None,
        None if counts is None else np.array(counts, np.int32),
        None if active is None else np.array([active], np.int32),
    ]
    outputs = [dtype, F32] + [F32] * (counts is not None)
    return Call("GatedDeltaNet", reference.gated_delta_net, inputs, outputs, attributes, 6, ("in10",))


def linear_attention(
    dtype, length, heads=(2, 2, 4), sizes=(64, 40), *, state_type=None, by_key=False, one_beta=False,
    state=True, **attributes,
):  # fmt: skip
    tokens, window = (2, length), attributes.get("state_window", 0)
    inputs = [x.reshape(*tokens, -1) for x in operands(tokens, heads, sizes, dtype)]
    state_shape = (window,) * bool(window) + (2, heads[2], *sizes)
    inputs.append(normal(state_shape, state_type or dtype, 6) if state else None)
    inputs += plain_gates(
        (*tokens, heads[2] * (sizes[0] if by_key else 1)), (*tokens, 1 if one_beta else heads[2]), dtype
    )
    attributes |= {"q_num_heads": heads[0], "kv_num_heads": heads[2]}
    return Call(
        "LinearAttention", reference.linear_attention, inputs, [dtype, state_type or dtype], attributes, 3
    )


def gate(dtype, with_beta=True):
    a, b = ((normal((2, 37, 5), F32, seed) ** 5).astype(dtype) for seed in (0, 1))
    inputs = [a, normal(5, F32, 2), -np.exp(normal(5, F32, 3)), b if with_beta else None]
    return Call("LinearAttentionGate", reference.linear_attention_gate, inputs, [dtype] * (1 + with_beta), {})


DELTA_NET_FIELDS = [
    *({"update_rule": rule} for rule in RULES),
    QWEN,
    QWEN | {"gate_activation": "qwen", "packed": True, "narrow_gates": True, "scale": 0.5},
    KIMI,
    KIMI | {"gate_activation": "sigmoid", "gate_lower_bound": -2.0, "bias_shape": (4,), "narrow_gates": True},
    QWEN | {"by_key": True, "bias_shape": (4 * 64,)},
    QWEN | {"gate_activation": "kda"},
    {"by_key": True, "update_rule": "gated"},
    {"state": False},
    *({"sizes": sizes, **QWEN} for sizes in [(3, 5), (8, 8), (128, 128), (130, 33), (256, 64)]),
    {"heads": (3, 3)},
]
FORMS = [{"form": form, "packed": packed} for form in ("flat", "batched") for packed in (False, True)]
CAPTURES = [QWEN, KIMI, {"update_rule": "linear"}, {"active": 1}, {"active": 0}]
LINEAR_ATTENTION_FIELDS = [
    *({"update_rule": rule} for rule in RULES),
    *({"heads": heads} for heads in [(3, 3, 3), (6, 2, 2), (4, 1, 2), (2, 4, 4)]),
    *({"sizes": sizes} for sizes in [(3, 5), (128, 128), (256, 33)]),
    {"by_key": True, "one_beta": True, "scale": 2.0},
    {"one_beta": True, "state_type": F32},
    {"state": False},
]


def capture(dtype, lengths, fields):
    return delta_net(
        dtype, lengths, counts=[9, 2, 3, -1, 3][: len(lengths)], state_update_capacity=5, **fields
    )


@pytest.mark.parametrize(
    "call",
    [
        *(lambda f=f: delta_net(F32, STEP, **f) for f in DELTA_NET_FIELDS),
        *(lambda f=f: delta_net(F32, (5, 5), **f) for f in FORMS),
        *(lambda f=f: capture(F32, PROMPT, f) for f in CAPTURES),
        *(lambda f=f: linear_attention(F32, 5, **f) for f in LINEAR_ATTENTION_FIELDS),
        lambda: gate(F32),
    ],
)
def test_the_formulas_match_the_runtimes_cpu_kernels(call):
    call().check_formula()


@pytest.mark.parametrize("name", GOLDEN)
def test_the_formula_matches_the_recorded_outputs(name):
    check_formula_on_golden(reference.gated_delta_net, name)


@gpu
@pytest.mark.parametrize("name", GOLDEN)
def test_recorded_outputs(name):
    check_golden("recurrence", name)


@gpu
@pytest.mark.parametrize("fields", DELTA_NET_FIELDS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gated_delta_net(dtype, fields):
    for lengths in (STEP, PROMPT):
        delta_net(dtype, lengths, **fields).check()


@gpu
@pytest.mark.parametrize("fields", FORMS, ids=str)
@pytest.mark.parametrize("length", [1, 9, 49])
def test_sequences_of_one_length(length, fields):
    delta_net(BF16, (length,) * 3, **fields).check()


@gpu
def test_no_tokens_leave_the_state_as_it_is():
    call = delta_net(F16, (0, 0))
    np.testing.assert_array_equal(call.run()[1], call.inputs[6])


@gpu
def test_final_state_is_optional():
    call = delta_net(F16, PROMPT)
    call.output_types.pop()
    call.check()


@gpu
@pytest.mark.parametrize("fields", CAPTURES, ids=str)
@pytest.mark.parametrize("lengths", [STEP, PROMPT])
def test_captured_updates(lengths, fields):
    capture(F16, lengths, fields).check()


@gpu
@pytest.mark.parametrize("rule", ["delta", "gated_delta"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_long_prompt_keeps_the_state_in_float32(dtype, rule):
    delta_net(dtype, (2050,), (1, 2), (128, 32), update_rule=rule, qk_l2_norm=1).check()


@gpu
@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_a_state_outside_the_range_of_float16(size):
    call = delta_net(F16, (40,), scale=1 / size)
    call.inputs[2] *= 0
    call.inputs[6] *= size
    call.check()


@gpu
@pytest.mark.parametrize("decay", [-3000, -np.inf])
def test_a_decay_that_erases_the_state(decay):
    call = delta_net(F16, (45,))
    call.inputs[4][[18, 35]] = decay
    call.check()


@gpu
@pytest.mark.parametrize("fields", LINEAR_ATTENTION_FIELDS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_linear_attention(dtype, fields):
    for length in (1, 37):
        linear_attention(dtype, length, **fields).check()


@gpu
@pytest.mark.parametrize("fields", [{"state_type": F32}, {"heads": (4, 2, 2)}, {"state": False}], ids=str)
@pytest.mark.parametrize(("length", "window"), [(1, 1), (2, 5), (8, 8), (11, 4), (35, 8)])
def test_state_window(length, window, fields):
    linear_attention(F16, length, state_window=window, **fields).check()


@gpu
@pytest.mark.parametrize("with_beta", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_linear_attention_gate(dtype, with_beta):
    gate(dtype, with_beta).check()


@gpu
@pytest.mark.parametrize("tokens", [6, 60])
def test_a_graph_replays_with_new_lengths(tokens):
    changes = [{3: starts_of((first, tokens - first))} for first in (1, 0, tokens - 1, tokens // 2)]
    delta_net(F16, (1, tokens - 1), **QWEN).check_replays(changes)


@gpu
@pytest.mark.parametrize("lengths", [STEP, (30, 30, 30)])
@pytest.mark.parametrize(
    ("index", "offset"), [(0, 1), (1, -(2**31)), (1, -77), (2, 2**31 - 1), (2, 2), (3, 10)]
)
def test_bad_offsets_fail_the_run_alone(index, offset, lengths):
    call = delta_net(F16, lengths)
    model, feeds = call.model()
    session, starts = open_session(model, "gpu"), feeds["in3"].copy()
    starts[index] = offset
    with pytest.raises(Exception, match=f" {offset}\\b"):
        run(session, feeds | {"in3": starts})
    assert_close(run(session, feeds)[1], call.expected()[1], 1e-5)


@gpu
@pytest.mark.parametrize(
    ("call", "index", "message"),
    [
        (lambda: delta_net(F16, STEP), 1, "key must be"),
        (lambda: delta_net(F16, STEP), 4, "decay must be"),
        (lambda: delta_net(F16, STEP), 5, "beta must be"),
        (lambda: delta_net(F16, STEP), 6, "initial_state must be"),
        (lambda: delta_net(F16, STEP, packed=True), 0, "does not fit a state"),
        (lambda: delta_net(F16, STEP, **QWEN), 7, "a_log must be"),
        (lambda: delta_net(F16, STEP, **KIMI), 8, "dt_bias must be"),
        (lambda: capture(F16, STEP, {}), 9, "capture_count must be"),
        (lambda: linear_attention(F16, 2), 1, "key must be"),
        (lambda: linear_attention(F16, 2), 3, "past_state must be"),
        (lambda: linear_attention(F16, 2), 5, "beta must be"),
        (lambda: gate(F16), 1, "dt_bias must be"),
    ],
)
def test_a_short_input_is_an_error(call, index, message):
    call = call()
    call.inputs[index] = call.inputs[index][..., 1:]
    with pytest.raises(Exception, match=message):
        call.run()


@gpu
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"update_rule": "hebbian"}, "update_rule must be one of .*; got hebbian"),
        ({"update_rule": "delta"}, "takes no decay"),
        ({"gate_activation": "softplus"}, "needs decay, a_log and dt_bias"),
        ({"state_update_capacity": 2}, "capture_count"),
    ],
)
def test_contradicting_attributes_are_an_error(attributes, message):
    call = delta_net(F16, STEP)
    call.attributes |= attributes
    with pytest.raises(Exception, match=message):
        call.run()


@gpu
def test_large_heads_are_declined(capfd):
    model, _ = delta_net(F16, STEP, sizes=(264, 8)).model(declare_shapes=True)
    with pytest.raises(Exception, match="fallback"):
        open_session(model, "gpu")
    assert "at most 256 elements, got 264" in capfd.readouterr().err


@gpu
def test_chunk_size_is_logged_as_having_no_effect(capfd):
    delta_net(F16, PROMPT, chunk_size=32).check()
    assert "chunk_size has no effect" in capfd.readouterr().err
