"""Mamba2Verify and a model's SlotMamba2, against a float64 formula that transformers confirms."""

import numpy as np
import pytest

from support import driver
from support.golden import run_in_place, run_on_buffers
from support.harness import BF16, F16, F32, assert_close, open_session, run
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
    padded = np.concatenate([history[inputs[9][0]].T, projection[:, -heads - len(bias) : -heads]])
    sums = bias + sum(taps.reshape(-1, 4)[:, j] * padded[j : j + len(projection)] for j in range(4))
    return sums * sigmoid(sums), padded


def scan(state, convolved, steps, rate, skip):
    """Yields each token's readout, and the state after it, which is [heads, state size, head size]."""
    heads, state_size, head_size = state.shape
    for row, step in zip(wide(convolved), steps, strict=True):
        x = row[: heads * head_size].reshape(heads, -1)
        keys = row[heads * head_size :].reshape(2, -1, state_size)
        b, c = keys.repeat(heads // keys.shape[1], 1)
        state = np.exp(rate * step)[:, None, None] * state + np.einsum("h,hp,hn->hnp", step, x, b)
        yield (skip[:, None] * x + np.einsum("hn,hnp->hp", c, state)).ravel(), state


def mamba2(inputs, heads, n_groups, time_step_min=1e-3, epsilon=1e-5, convolved=None):
    """All five outputs. The recurrence takes `convolved`, if given, as the convolution's rounded result."""
    projection, histories, states, _, _, step_bias, rate, skip, scale = map(wide, inputs[:9])
    tokens, inner, (exact, padded) = len(projection), len(scale), convolve(inputs, heads)
    steps = np.maximum(np.logaddexp(0, projection[:, -heads:] + step_bias), time_step_min)
    readout = np.empty((tokens, inner))
    scanned = scan(states[inputs[9][0]].copy(), exact if convolved is None else convolved, steps, rate, skip)
    for t, (readout[t], state) in enumerate(scanned):
        if (slot := t - max(tokens - len(states), 0)) >= 0:
            histories[slot], states[slot] = padded[t + 1 : t + 4].T, state
    gate = projection[:, :inner]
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


# For each run, each sequence's tokens, how many of the last run's guesses were right, and whether these
# are guesses.
RUNS = [
    [(1, 0, False), (70, 0, False), (0, 0, False), (33, 0, False)],
    [(8, 0, True), (3, 0, True), (5, 0, False), (1, 0, False)],
    [(2, 8, True), (41, 1, False), (0, 0, False), (4, 0, True)],
    [(1, 0, False), (1, 0, False), (1, 0, False), (1, 3, False)],
]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", F32), *(pytest.param("gpu", half, marks=gpu) for half in (F16, BF16))],
    ids=str,
)
@pytest.mark.parametrize(
    ("heads", "groups", "head_size", "state_size"),
    [(8, 2, 64, 128), (6, 1, 24, 40), (3, 3, 13, 7), (2, 1, 130, 256)],
)
def test_slots_carry_ragged_sequences_and_their_guesses(device, dtype, heads, groups, head_size, state_size):
    inner, slot_of = heads * head_size, np.int32([2, 0, 4, 1])
    floats = inner * state_size + 8 * (heads + groups * state_size + inner)
    slots = np.zeros((5, 8 + floats + -floats % 4), F32)
    rate, bias, skip = -np.exp(2 * normal(heads, F32, 1)), normal(heads, F32, 2) - 2, normal(heads, F32, 3)
    # For each sequence, the state after each number of its guesses.
    states = [[np.zeros((heads, state_size, head_size))] for _ in slot_of]
    for seed, batch in enumerate(RUNS):
        counts, replays, guesses = np.int32(batch).T.copy()
        starts = np.int32([0, *counts.cumsum()])
        x = normal((starts[-1], inner + 2 * groups * state_size), dtype, seed)
        raw_steps = normal((starts[-1], 3 + heads), dtype, 10 + seed)
        model, feeds = node_model(
            "ai.spillway::SlotMamba2",
            [x, slots, starts, slot_of, counts * guesses, replays, raw_steps, rate, bias, skip],
            offset=8,
            step_columns=[3, 1, heads, heads],
            groups=groups,
            head_size=head_size,
            state_size=state_size,
        )
        output, slots = run_in_place(open_session(model, device), device, feeds, "in1", x[:, :inner])
        steps = np.logaddexp(0, wide(raw_steps[:, 3:]) + bias)
        for n in np.flatnonzero(counts):
            rows, state = slice(*starts[n : n + 2]), states[n][replays[n]]
            readouts, later = zip(*scan(state, x[rows], steps[rows], rate, skip), strict=True)
            # Tensor Cores read the state with float16's precision.
            assert_close(output[rows], readouts, 2 * ROUNDING[dtype])
            states[n] = [state, *later] if guesses[n] else [later[-1]]
    assert not slots[3].any() and not slots[:, :8].any()
