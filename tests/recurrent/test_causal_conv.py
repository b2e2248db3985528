"""CausalConvWithState and VarlenCausalConvWithState."""

import numpy as np
import pytest

from support import recurrence_reference as reference
from support.golden import check_golden, golden_cases
from support.harness import BF16, F16, F32, assert_close, open_session, run
from support.single_node import FLOATS, ROUNDING, normal
from support.stateful import Call, check_formula_on_golden, starts_of

gpu = pytest.mark.gpu
GOLDEN = [name for name in golden_cases("recurrence") if name.startswith("varlen_conv")]
CHANNELS = 42
STEP, PROMPT = (2, 1, 5), (1, 300, 8, 9, 137)


def conv(dtype, length, taps=4, axes=(CHANNELS,), *, bias=True, state=True, **attributes):
    last, window = attributes.get("channels_last", 0), attributes.get("state_window", 0)
    channels = attributes.get("input_channels", np.prod(axes))
    history = attributes.get("state_length", (taps - 1) * attributes.get("dilation", 1))
    state_shape = (2, history, *(axes if len(axes) > 1 else [channels]))
    if not attributes.get("state_channels_last", last):
        state_shape = (2, channels, history)
    inputs = [
        normal((2, length, *axes) if last else (2, *axes, length), dtype),
        normal((channels, 1, taps), dtype, 1),
        normal(channels, dtype, 2) if bias else None,
        normal((window,) * bool(window) + state_shape, dtype, 3) if state else None,
    ]
    outputs = [dtype] * (2 + ("state_update_capacity" in attributes))
    return Call("CausalConvWithState", reference.causal_conv, inputs, outputs, attributes, 3)


def varlen(dtype, lengths, taps=4, *, bias=True, **attributes):
    tokens, captures = sum(lengths), "state_update_capacity" in attributes
    inputs = [
        normal((tokens, CHANNELS), dtype),
        normal((CHANNELS, 1, taps), dtype, 1),
        starts_of(lengths),
        normal(CHANNELS, dtype, 2) if bias else None,
        normal((len(lengths), CHANNELS, (taps - 1) * attributes.get("dilation", 1)), dtype, 3),
        np.array([9, 9, 2, -1, 0][: len(lengths)], np.int32) if captures else None,
    ]
    if group_size := attributes.get("group_size"):
        inputs += [normal((tokens, 4, CHANNELS // group_size), dtype, 4), normal((tokens, 1), dtype, 5)]
    outputs = [dtype] * (2 + captures)
    return Call("VarlenCausalConvWithState", reference.varlen_causal_conv, inputs, outputs, attributes, 4)


TAPS = [
    {"activation": "silu"},
    {"taps": 1},
    {"taps": 2, "bias": False, "activation": "none"},
    {"taps": 7, "dilation": 3, "activation": "swish"},
]
CONV_FIELDS = [
    *(fields | {"channels_last": last} for fields in [*TAPS, {"state": False}] for last in (0, 1)),
    {"channels_last": 1, "axes": (3, 14)},
]
VARLEN_FIELDS = [*TAPS, {"state_update_capacity": 4}]


@pytest.mark.parametrize(
    "call",
    [
        *(lambda f=f: conv(F32, 5, **f) for f in CONV_FIELDS),
        *(lambda f=f: varlen(F32, PROMPT, **f) for f in VARLEN_FIELDS),
    ],
)
def test_the_formulas_match_the_runtimes_cpu_kernels(call):
    call().check_formula()


@pytest.mark.parametrize("name", GOLDEN)
def test_the_formula_matches_the_recorded_outputs(name):
    check_formula_on_golden(reference.varlen_causal_conv, name)


@gpu
@pytest.mark.parametrize("name", GOLDEN)
def test_recorded_outputs(name):
    check_golden("recurrence", name)


@gpu
@pytest.mark.parametrize("fields", CONV_FIELDS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_causal_conv(dtype, fields):
    for length in (1, 9, 1045):
        conv(dtype, length, **fields).check()


@gpu
@pytest.mark.parametrize("fields", [{}, {"channels_last": 1, "dilation": 4}, {"state": False}], ids=str)
@pytest.mark.parametrize(("length", "window"), [(1, 1), (2, 5), (8, 8), (30, 4)])
def test_state_window(length, window, fields):
    conv(F16, length, state_window=window, **fields).check()


@gpu
@pytest.mark.parametrize(
    "fields",
    [
        {"input_channel_offset": 5, "input_channels": 35},
        {"state_channels_last": 0, "state_length": 4},
        {"state_channels_last": 1, "state_length": 19, "dilation": 2},
        {"input_channel_offset": 2, "input_channels": 40, "state_update_capacity": 8},
    ],
    ids=str,
)
def test_extended_attributes(fields):
    for length in (3, 150):
        conv(BF16, length, channels_last=1, **fields).check()


@gpu
@pytest.mark.parametrize("fields", VARLEN_FIELDS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_varlen_causal_conv(dtype, fields):
    for lengths in (STEP, PROMPT, (0, 20, 0)):
        varlen(dtype, lengths, **fields).check()


@gpu
@pytest.mark.parametrize("fields", [{"group_size": 1}, {"group_size": 6, "delta_offset": 2}], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dynamic_taps_round_every_step(dtype, fields):
    call = varlen(dtype, PROMPT, taps=2, bias=False, **fields)
    np.testing.assert_array_equal(call.check()[0].astype(np.float64), call.expected()[0])


@gpu
def test_no_tokens_leave_the_state_as_it_is():
    call = conv(F16, 0)
    np.testing.assert_array_equal(call.run()[1], call.inputs[3])


@gpu
def test_a_graph_replays_with_new_lengths():
    varlen(F16, (1, 29)).check_replays([{2: starts_of((first, 30 - first))} for first in (1, 29, 2, 15)])


@gpu
@pytest.mark.parametrize(
    ("index", "offset"), [(0, 1), (1, -(2**31)), (1, -777), (2, 2**31 - 1), (3, 2), (5, 9)]
)
def test_bad_offsets_fail_the_run_alone(index, offset):
    call = varlen(F16, PROMPT)
    model, feeds = call.model()
    session, starts = open_session(model, "gpu"), feeds["in2"].copy()
    starts[index] = offset
    with pytest.raises(Exception, match=f" {offset}\\b"):
        run(session, feeds | {"in2": starts})
    assert_close(run(session, feeds)[0], call.expected()[0], ROUNDING[F16])


@gpu
@pytest.mark.parametrize(
    ("call", "index", "message"),
    [
        (lambda: conv(F16, 2), 2, "bias must be"),
        (lambda: conv(F16, 2), 3, "past_state must be"),
        (lambda: conv(F16, 2, channels_last=1), 0, "weight must be"),
        (lambda: conv(F16, 2, channels_last=1, input_channel_offset=2, input_channels=40), 0, "do not fit"),
        (lambda: varlen(F16, STEP), 4, "initial_state must be"),
        (lambda: varlen(F16, STEP, state_update_capacity=2), 5, "capture_count must be"),
        (lambda: varlen(F16, STEP, taps=2, bias=False, group_size=6), 6, "kernel_delta must be"),
        (lambda: varlen(F16, STEP, taps=2, bias=False, group_size=6), 7, "previous_mask must be"),
    ],
)
def test_a_short_input_is_an_error(call, index, message):
    call = call()
    call.inputs[index] = call.inputs[index][..., 1:]
    with pytest.raises(Exception, match=message):
        call.run()


@gpu
def test_a_state_shorter_than_the_taps_is_an_error():
    with pytest.raises(Exception, match="state_length is 2 but the taps reach back 3"):
        conv(F16, 2, channels_last=1, state_length=2).run()


@gpu
def test_more_dimensions_are_declined(capfd):
    inputs = [normal((1, 4, 5, 6), F32), normal((4, 1, 2, 2), F32)]
    model, _ = Call("CausalConvWithState", None, inputs, [F32, F32], {"ndim": 2}).model()
    with pytest.raises(Exception, match="fallback"):
        open_session(model, "gpu")
    assert "ndim is 2" in capfd.readouterr().err
