"""The layer, gated and Lp norms, against float64 formulas."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support import driver
from support.harness import F16, F32, assert_close, open_session, run
from support.single_node import ROUNDING, node_model, normal, run_node, wide
from support.targets import RUNTIME, everywhere, far_table, on_gpu, sigmoid

I32 = np.dtype(np.int32)
SKIP, EMBED = "com.microsoft::SkipLayerNormalization", "com.microsoft::EmbedLayerNormalization"
GATED = "com.microsoft::GatedRMSNorm"
# Part of a warp, a warp, several warps, and more than a block holds.
widths = pytest.mark.parametrize("width", [3, 24, 256, 1025, 8200])
without_bfloat16 = pytest.mark.parametrize("target", [RUNTIME, *on_gpu([F32, F16])])


def layer_norm(x, scale, shift, epsilon):
    axes = tuple(range(-scale.ndim, 0))
    centered = wide(x) - wide(x).mean(axes, keepdims=True)
    y = centered / np.sqrt(np.mean(centered**2, axes, keepdims=True) + epsilon) * wide(scale)
    return y if shift is None else y + wide(shift)


@everywhere
@widths
def test_layer_norm(target, width):
    x, scale, shift = target.normal((3, 13, width), 1), target.normal(width, 2), target.normal(width, 3)
    for bias in (shift, None):
        (y,) = target.run("LayerNormalization", [x, scale, bias], epsilon=0.25)
        target.check(y, layer_norm(x, scale, bias, 0.25))


@everywhere
def test_layer_norm_over_several_axes(target):
    x, scale, shift = target.normal((3, 5, 8), 1), target.normal((5, 8), 2), target.normal((5, 8), 3)
    target.check(
        target.run("LayerNormalization", [x, scale, shift], axis=1)[0], layer_norm(x, scale, shift, 1e-5)
    )


@everywhere
@widths
@pytest.mark.parametrize(
    ("skip_rows", "shifted", "biased"), [((2, 3), True, True), ((1, 3), False, True), ((3,), True, False)]
)
def test_skip_layer_norm(target, width, skip_rows, shifted, biased):
    x, skip, scale = (
        target.normal((2, 3, width), 1),
        target.normal((*skip_rows, width), 2),
        target.normal(width, 3),
    )
    shift, bias = target.normal(width, 4) if shifted else None, target.normal(width, 5) if biased else None
    total = wide(x) + wide(skip) + (wide(bias) if biased else 0)
    y, summed = target.run(SKIP, [x, skip, scale, shift, bias], [x.dtype, None, None, x.dtype], epsilon=0.25)
    target.check(y, layer_norm(total, scale, shift, 0.25))
    target.check(summed, total)


def embedding_inputs(dtype, width, position_rows=None):
    random = np.random.default_rng(0)
    words, positions, segments = (normal((rows, width), dtype, rows) for rows in (11, 7, 2))
    ids, segment_ids = random.integers(11, size=(2, 5), dtype=I32), random.integers(2, size=(2, 5), dtype=I32)
    mask = (np.arange(5) < np.array([[5], [2]])).astype(I32)
    position_ids = random.integers(7, size=(position_rows, 5), dtype=I32) if position_rows else None
    scale, shift = normal(width, dtype, 3), normal(width, dtype, 4)
    return [ids, segment_ids, words, positions, segments, scale, shift, mask, position_ids]


@without_bfloat16
@pytest.mark.parametrize("width", [30, 768])
@pytest.mark.parametrize(("position_rows", "full"), [(None, True), (None, False), (1, True), (2, False)])
def test_embed_layer_norm(target, width, position_rows, full):
    inputs = embedding_inputs(target.dtype, width, position_rows)
    ids, segment_ids, words, positions, segments, scale, shift, _, position_ids = inputs
    total = wide(words)[ids] + wide(positions)[position_ids if position_rows else np.arange(5)]
    if full:
        total += wide(segments)[segment_ids]
    else:
        inputs[1] = inputs[4] = inputs[7] = None
    types = [target.dtype, I32, target.dtype]
    y, lengths, summed = target.run(EMBED, inputs, types, declare_shapes=True, epsilon=0.25)
    target.check(y, layer_norm(total, scale, shift, 0.25))
    target.check(summed, total)
    assert_array_equal(lengths, [5, 2] if full else [0, 0])


@pytest.mark.gpu
@pytest.mark.parametrize(("index", "value"), [(0, 11), (0, -1), (1, 2), (8, 7), (8, -(2**31))])
def test_an_id_outside_its_table_is_an_error(index, value):
    model, feeds = node_model(EMBED, embedding_inputs(F16, 64, 2), [F16, I32], declare_shapes=True)
    session, wrong = open_session(model, "gpu"), feeds[f"in{index}"].copy()
    before, _ = run(session, feeds)
    wrong[1, 3] = value
    with pytest.raises(Exception, match=f"index {value} is out of range"):
        run(session, feeds | {f"in{index}": wrong})
    assert_array_equal(run(session, feeds)[0], before)


@pytest.mark.gpu
def test_a_sequence_longer_than_the_position_table_is_an_error():
    inputs = embedding_inputs(F16, 64)
    inputs[3] = inputs[3][:4]
    with pytest.raises(Exception, match="index 4 is out of range"):
        run_node(EMBED, inputs, [F16, I32], declare_shapes=True)


@pytest.mark.gpu
def test_an_embedding_table_past_4_gib():
    inputs, rows = embedding_inputs(F16, 1024), (1 << 21) + 11
    model, feeds = node_model(EMBED, inputs, [F16, I32], declare_shapes=True)
    expected, lengths = run(open_session(model, "gpu"), feeds)
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_value = rows
    session, y = open_session(model, "gpu"), driver.Buffer(np.zeros_like(expected))
    buffers = {name: driver.Buffer(array) for name, array in feeds.items()}
    buffers |= {"in0": driver.Buffer(inputs[0] + rows - 11), "in2": far_table(inputs[2], rows)}
    outputs = {"out0": y, "out1": driver.Buffer(lengths)}
    session.run_with_iobinding(driver.bind(session, buffers, outputs))
    assert_array_equal(y.read(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 768, 8200])
@pytest.mark.parametrize(("dtype", "mean"), [(F32, 1e4), (F16, 1e3)], ids=str)
def test_a_large_mean_does_not_cancel_the_variance(dtype, mean, width):
    """In float32, mean(x^2) - mean(x)^2 would be off by 6% or more. The mean's own rounding remains."""
    x, zeros = (normal((1, 4, width), F32) + mean).astype(dtype), np.zeros((4, width), dtype)
    scale, shift, ids = np.ones(width, dtype), zeros[0], np.arange(4, dtype=I32)[None]
    for operator, inputs in {
        "LayerNormalization": [x, scale, shift],
        SKIP: [x, zeros, scale, shift],
        EMBED: [ids, None, x[0], zeros, None, scale, shift],
    }.items():
        types = [dtype, I32] if operator == EMBED else [dtype]
        y = run_node(operator, inputs, types, declare_shapes=True, epsilon=1e-5)[0]
        assert_close(y, layer_norm(x, scale, shift, 1e-5), ROUNDING[dtype] + mean * 2.0**-22)


@everywhere
@pytest.mark.parametrize(("heads", "width"), [(3, 5), (4, 128), (1, 8200)])
@pytest.mark.parametrize("activation", [None, "swish", "sigmoid"])
def test_gated_norm(target, heads, width, activation):
    x, gate = (target.normal((2, 3, heads * width), seed) for seed in (1, 2))
    scale = target.normal(width, 3)
    (y,) = target.run(GATED, [x, scale, gate], epsilon=0.25, activation=activation)
    rows = wide(x).reshape(-1, width)
    normalized = (rows / np.sqrt(np.mean(rows**2, 1, keepdims=True) + 0.25) * wide(scale)).reshape(x.shape)
    target.check(y, normalized * sigmoid(wide(gate)) * (1 if activation == "sigmoid" else wide(gate)))


@everywhere
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3, 128), -1), ((3, 8200), 1), ((4, 5, 6), 1), ((40, 3), 0), ((3, 1, 8), 1)]
)
def test_lp_norm(target, p, shape, axis):
    x = (normal(shape, F32) * 1000).astype(target.dtype)  # its squares overflow float16
    np.moveaxis(x, axis, -1)[0] = 0
    (y,) = target.run("LpNormalization", [x], opset=22, p=p, axis=axis)
    target.check(y, wide(x) / np.maximum(np.linalg.norm(wide(x), p, axis, keepdims=True), 1e-30))


@pytest.mark.gpu
def test_a_row_of_nan_stays_alone():
    x, scale = normal((9, 16), F16), normal(16, F16)
    (clean,) = run_node("LayerNormalization", [x, scale])
    x[4, 0] = np.nan
    (y,) = run_node("LayerNormalization", [x, scale])
    assert np.isnan(y[4]).all()
    assert_array_equal(np.delete(y, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "shapes", "attributes", "cause"),
    [
        ("LayerNormalization", [(2, 16), 16, 8], {}, r"bias is \[8\]"),
        (SKIP, [(1, 2, 16), (1, 2, 16), 16, 8], {}, r"beta is \[8\]"),
        (GATED, [(2, 16), 5, (2, 16)], {}, r"scale is \[5\]"),
        (GATED, [(2, 16), 8, (1, 16)], {}, r"gate is \[1, 16\]"),
        (GATED, [(2, 16), 8, (2, 16)], {"activation": "relu"}, "activation must be"),
        ("LpNormalization", [(2, 16)], {"p": 3}, "p must be from 1 to 2, got 3"),
    ],
)
def test_invalid_norms_are_errors(operator, shapes, attributes, cause):
    with pytest.raises(Exception, match=cause):
        run_node(operator, [normal(shape, F16) for shape in shapes], **attributes)
