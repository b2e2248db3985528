"""Mamba2Verify, against a float64 formula that transformers' Nemotron-H mixer confirms."""

import numpy as np
import pytest

from support import driver
from support.golden import run_on_buffers
from support.harness import BF16, F32, assert_close, open_session, run
from support.recurrence_reference import sigmoid
from support.single_node import ROUNDING, node_model, normal, wide

gpu = pytest.mark.gpu
INPUTS = ["projection", "conv_state", "ssm_state", "conv_weight", "conv_bias"]
INPUTS += ["dt_bias", "A_negative", "D", "norm_weight", "state_row"]
TYPES = [BF16, BF16, F32, BF16, F32]
IN_PLACE = {"out1": "in1", "out2": "in2"}


def convolve(inputs, heads):
    """The channels after the SiLU, and their inputs from the three before the first token on."""
    projection, history, _, taps, bias = map(wide, inputs[:5])
    padded = np.concatenate([history[inputs[9][0]].T, projection[:, 64 * heads : -heads]])
    sums = bias + sum(taps.reshape(-1, 4)[:, j] * padded[j : j + len(projection)] for j in range(4))
    return sums * sigmoid(sums), padded


def mamba2(inputs, heads, n_groups, time_step_min=1e-3, epsilon=1e-5, convolved=None):
    """All five outputs. The recurrence takes `convolved`, if given, as the convolution's rounded result."""
    projection, histories, states, _, _, step_bias, rate, skip, scale = map(wide, inputs[:9])
    (tokens, _), inner, (exact, padded) = projection.shape, 64 * heads, convolve(inputs, heads)
    x, b, c = np.split(exact if convolved is None else wide(convolved), [inner, inner + 128 * n_groups], 1)
    x = x.reshape(tokens, heads, 64)
    b, c = (each.reshape(tokens, n_groups, 128).repeat(heads // n_groups, 1) for each in (b, c))
    steps = np.maximum(np.logaddexp(0, projection[:, -heads:] + step_bias), time_step_min)
    state, readout = states[inputs[9][0]].copy(), skip[:, None] * x
    for t, step in enumerate(steps):
        state = np.exp(rate * step)[:, None, None] * state + np.einsum("h,hp,hn->hnp", step, x[t], b[t])
        readout[t] += np.einsum("hn,hnp->hp", c[t], state)
        if (slot := t - max(tokens - len(states), 0)) >= 0:
            histories[slot], states[slot] = padded[t + 1 : t + 4].T, state
    readout, gate = readout.reshape(tokens, inner), projection[:, :inner]
    gated = (readout * gate * sigmoid(gate)).reshape(tokens, n_groups, -1)
    normalized = gated / np.sqrt((gated**2).mean(-1, keepdims=True) + epsilon)
    return [normalized.reshape(tokens, inner) * scale, histories, states, exact, readout]


def draw(tokens, slots, slot, heads=4, n_groups=2):
    channels = 64 * heads + 256 * n_groups
    return [
        normal((tokens, 64 * heads + channels + heads), BF16, 0),
        normal((slots, channels, 3), BF16, 1),
        normal((slots, heads, 128, 64), F32, 2),
        normal((channels, 1, 4) if tokens % 2 else (channels, 4), BF16, 3) / BF16.type(2),
        normal(channels, BF16, 4),
        normal(heads, F32, 5) - 2,
        -np.exp(normal(heads, F32, 6)),
        normal(heads, F32, 7),
        normal(64 * heads, F32, 8),
        np.array([slot], np.int32),
    ]


def model_of(inputs, types=TYPES, **attributes):
    return node_model(
        "com.microsoft::Mamba2Verify", inputs, types, **{"heads": 4, "n_groups": 2} | attributes
    )


def run_mamba2(inputs, types=TYPES, aliases=None, **attributes):
    model, feeds = model_of(inputs, types, **attributes)
    tokens, channels, inner = len(inputs[0]), len(inputs[4]), len(inputs[8])
    shapes = [(tokens, inner), inputs[1].shape, inputs[2].shape, (tokens, channels), (tokens, inner)]
    like = {f"out{i}": np.zeros(shapes[i], kind) for i, kind in enumerate(types) if kind is not None}
    return list(run_on_buffers(open_session(model, "gpu"), feeds, like, aliases).values())


def assert_formula(outputs, inputs, **attributes):
    expected = mamba2(inputs, convolved=outputs[3], **{"heads": 4, "n_groups": 2} | attributes)
    for actual, wanted, bound in zip(
        outputs, expected, [ROUNDING[BF16], 0, 2e-6, ROUNDING[BF16], 2e-6], strict=True
    ):
        assert_close(actual, wanted, bound)


def assert_same_bits(actual, expected):
    assert [each.tobytes() for each in actual] == [each.tobytes() for each in expected]


def test_the_formula_is_the_mixer_of_transformers():
    import torch
    from transformers.models.nemotron_h import modeling_nemotron_h as nemotron

    inputs = draw(11, 1, 0)
    inputs[1][:], inputs[2][:] = 0, 0
    config = nemotron.NemotronHConfig(
        hidden_size=8, mamba_num_heads=4, n_groups=2, chunk_size=4, time_step_limit=(0.1, float("inf"))
    )
    mixer = nemotron.NemotronHMamba2Mixer(config, 0).eval()
    mixer.in_proj = mixer.out_proj = torch.nn.Identity()
    mixer.time_step_limit = config.time_step_limit
    projection, _, _, taps, bias, step_bias, rate, skip, scale = (
        torch.tensor(x.astype(F32)) for x in inputs[:9]
    )
    weights = {"conv1d.weight": taps, "conv1d.bias": bias, "dt_bias": step_bias, "A_log": (-rate).log()}
    mixer.load_state_dict(weights | {"D": skip, "norm.weight": scale})
    with torch.no_grad():
        expected = mixer(projection[None])[0].numpy()
    assert_close(mamba2(inputs, 4, 2, time_step_min=0.1)[0], expected, 1e-5)

    # From a snapshot, it continues as if it had never stopped.
    _, histories, states, *_ = mamba2(
        [inputs[0][:9], *(x.repeat(4, 0) for x in inputs[1:3]), *inputs[3:]], 4, 2, 0.1
    )
    assert_close(
        mamba2([inputs[0][7:], histories, states, *inputs[3:9], [1]], 4, 2, 0.1)[0], expected[7:], 1e-5
    )


@gpu
@pytest.mark.parametrize(
    ("tokens", "slots", "slot"),
    [(1, 1, 0), (1, 8, 5), (2, 1, 0), (3, 8, 1), (8, 8, 7), (9, 8, 0), (17, 20, 19), (70, 3, 1)],
)
def test_snapshots(tokens, slots, slot):
    inputs = draw(tokens, slots, slot)
    separate = run_mamba2(inputs)
    assert_formula(separate, inputs)
    assert_same_bits(run_mamba2(inputs, TYPES[:3], IN_PLACE), separate[:3])


@gpu
@pytest.mark.parametrize(("heads", "n_groups"), [(1, 1), (3, 3), (18, 1), (128, 8)])
def test_heads_and_attributes(heads, n_groups):
    inputs = draw(3, 2, 1, heads, n_groups)
    inputs[0][:, -1] = [-30, 100, 21]  # under the least step, and past where the softplus overflows
    attributes = {"heads": heads, "n_groups": n_groups, "time_step_min": 0.125, "epsilon": 4.0}
    outputs = run_mamba2(inputs, **attributes)
    assert_formula(outputs, inputs, **attributes)
    assert_same_bits(run_mamba2(inputs, [*TYPES[:3], None, F32], **attributes)[3:], outputs[4:])


@gpu
@pytest.mark.parametrize(("slots", "parts"), [(1, 2), (2, 4)])
def test_the_readout_is_summed_in_the_stated_order(slots, parts):
    inputs = draw(1, slots, 0, 1, 1)
    _, _, states, (convolved,), (readout,) = run_mamba2(inputs, heads=1, n_groups=1)
    total = inputs[7] * convolved[:64].astype(F32)
    for part in np.split(wide(convolved[-128:, None]) * states[0, 0], parts):
        partial = np.zeros(64, F32)
        for product in part:  # exact in float64, as in a fused multiply-add
            partial = (product + partial).astype(F32)
        total += partial
    assert_same_bits([readout], [total])


@gpu
def test_a_replayed_graph_verifies_from_any_snapshot_as_single_steps_would():
    inputs = draw(4, 4, 0)
    model, feeds = model_of(inputs, TYPES[:3])
    session = open_session(model, "gpu", provider_options={"enable_cuda_graph": "1"})
    buffers = {name: driver.Buffer(value) for name, value in feeds.items()}
    output = driver.Buffer(np.zeros((4, 256), BF16))
    binding = driver.bind(
        session, buffers, {"out0": output} | {to: buffers[name] for to, name in IN_PLACE.items()}
    )
    single = open_session(model, "gpu")
    for turn, accepted in enumerate([2, 0, 3, 1]):
        projection = normal(inputs[0].shape, BF16, 10 + turn)
        buffers["in0"].write(projection)
        session.run_with_iobinding(binding)
        for token in range(accepted + 1):
            alone, feeds["in1"], feeds["in2"] = run(single, feeds | {"in0": projection[token : token + 1]})
            assert_same_bits([output.read()[token]], [alone])
        buffers["in9"].write(accepted)


@gpu
@pytest.mark.parametrize("slot", [-1, 12, 2**31 - 1])
def test_a_slot_that_does_not_exist_gives_nan(slot):
    inputs = draw(10, 12, slot)
    outputs = run_mamba2(inputs)
    assert all(np.isnan(wide(each[:10])).all() for each in outputs)
    assert_same_bits([each[10:] for each in outputs[1:3]], [each[10:] for each in inputs[1:3]])


@gpu
def test_the_least_time_step_does_not_hide_nan():
    inputs = draw(2, 2, 0)
    inputs[0][1, -1] = np.nan
    spoiled = np.isnan(run_mamba2(inputs)[4])
    assert spoiled[1, -64:].all() and spoiled.sum() == 64


@gpu
@pytest.mark.parametrize(("index", "name"), list(enumerate(INPUTS)))
def test_a_short_input_is_refused(index, name):
    inputs = draw(2, 2, 0)
    inputs[index] = inputs[index][..., :-1]
    model, feeds = model_of(inputs)
    with pytest.raises(Exception, match=f"{name} must be"):
        run(open_session(model, "gpu"), feeds)
