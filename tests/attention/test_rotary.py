"""Rotary embeddings outside attention, against float64 formulas."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

from support import driver
from support.golden import load_golden
from support.harness import BF16, F16, F32, assert_close, open_session, run
from support.single_node import ROUNDING, node_model, normal, run_node, wide
from support.targets import Target, everywhere, far_table, rounded

ROTARY, MULTIMODAL, NORM = (
    f"com.microsoft::{name}" for name in ("RotaryEmbedding", "MRotaryEmbedding", "RMSNormRotary")
)
BATCH, TOKENS, HEADS, TABLE = 2, 5, 3, 40
layouts = pytest.mark.parametrize(
    ("heads_first", "interleaved"), [(False, 0), (True, 0), (False, 1), (True, 1)]
)


def tables(rotated, dtype):
    angles = np.arange(TABLE)[:, None] * 100.0 ** -np.linspace(0, 1, rotated // 2)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def random_positions(*shape):
    return np.random.default_rng(1).integers(TABLE, size=shape)


def rotate(x, cosines, sines, interleaved=0, by_sine=np.asarray):
    """`x` is [batch, tokens, heads, width] and the others [batch, tokens, pairs]."""
    y, pairs = wide(x), cosines.shape[-1]
    columns = np.arange(2 * pairs).reshape((pairs, 2) if interleaved else (2, pairs))
    real, imaginary = columns.T if interleaved else columns
    a, b, cos, sin = y[..., real], y[..., imaginary], wide(cosines)[:, :, None], wide(sines)[:, :, None]
    y[..., real], y[..., imaginary] = a * cos - by_sine(b * sin), b * cos + by_sine(a * sin)
    return y


def laid_out(x, heads_first=False):
    return x.transpose(0, 2, 1, 3).copy() if heads_first else x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


@everywhere
@layouts
@pytest.mark.parametrize(("width", "rotated"), [(128, 128), (80, 32), (10, 6), (640, 512)])
def test_rotary(target, heads_first, interleaved, width, rotated):
    x, (cos, sin) = target.normal((BATCH, TOKENS, HEADS, width)), tables(rotated, target.dtype)
    given, positions = laid_out(x, heads_first), random_positions(BATCH, TOKENS)
    attributes = {"interleaved": interleaved, "num_heads": HEADS, "rotary_embedding_dim": rotated % width}
    expected = laid_out(rotate(x, cos[positions], sin[positions], interleaved), heads_first)
    for operator, inputs in [
        (ROTARY, [given, positions, cos, sin]),
        ("RotaryEmbedding", [given, cos, sin, positions]),
        ("RotaryEmbedding", [given, cos[positions], sin[positions]]),
    ]:
        target.check(target.run(operator, inputs, opset=23, **attributes)[0], expected)


@everywhere
@pytest.mark.parametrize("heads_first", [False, True])
def test_one_position_starts_every_sequence_and_the_tables_give_the_head_size(target, heads_first):
    x, (cos, sin) = target.normal((BATCH, TOKENS, HEADS, 16)), tables(16, target.dtype)
    (y,) = target.run(ROTARY, [laid_out(x, heads_first), np.array([TABLE - TOKENS]), cos, sin])
    target.check(y, laid_out(rotate(x, cos[None, -TOKENS:], sin[None, -TOKENS:]), heads_first))


@everywhere
def test_a_packed_batch_may_be_longer_than_the_tables(target):
    x, (cos, sin), positions = (
        target.normal((1, 99, 2, 16)),
        tables(16, target.dtype),
        random_positions(1, 99),
    )
    (y,) = target.run(ROTARY, [laid_out(x), positions, cos, sin], is_packed_batching=1)
    target.check(y, laid_out(rotate(x, cos[positions], sin[positions])))


@everywhere
@layouts
@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(("width", "sections"), [(256, [11, 11, 10]), (14, [4, 0, 3]), (32, [10, 4, 2])])
def test_multimodal_rotary(target, heads_first, interleaved, layout, width, sections):
    pairs, positions = sum(sections), random_positions(3, BATCH, TOKENS)
    x, (cos, sin) = target.normal((BATCH, TOKENS, HEADS, width)), tables(2 * pairs, target.dtype)
    follows = np.repeat([0, 1, 2], sections)
    if layout == 1:
        follows[:] = 0
        follows[1 : 3 * sections[1] : 3], follows[2 : 3 * sections[2] : 3] = 1, 2
    chosen = np.moveaxis(positions[follows], 0, -1), np.arange(pairs)
    (y,) = target.run(
        MULTIMODAL,
        [laid_out(x, heads_first), positions, cos, sin],
        mrope_section=sections,
        mrope_layout=layout,
        interleaved=interleaved,
        num_heads=HEADS,
        rotary_embedding_dim=2 * pairs,
        scale=1.5,
    )
    expected = rotate(x, 1.5 * wide(cos[chosen]), 1.5 * wide(sin[chosen]), interleaved)
    target.check(y, laid_out(expected, heads_first))


def norm_rotary(x, scale, positions, cos, sin, prefill=0, **attributes):
    """Both outputs, the first before its last rounding."""
    option, start = attributes.get, attributes.get("input_start", 0)
    narrow = x.dtype == cos.dtype == BF16 and not option("output_fp16")
    x = wide(x)[..., start : start + len(scale)]
    normalized = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + option("epsilon", 1e-6)) * wide(scale)
    if narrow:
        normalized = rounded(normalized, BF16)
    heads = normalized.reshape(1, -1, *x.shape[2:]) if option("flatten_batch") else normalized
    if positions.ndim < 2:
        positions = positions + np.arange(heads.shape[1])[None]
    product = BF16 if narrow and (prefill or not option("use_fp32_arithmetic", 1)) else np.float64
    y = rotate(heads, cos[positions], sin[positions], by_sine=lambda values: rounded(values, product))
    return laid_out(y), normalized


def check_norm_rotary(actual, expected):
    """Against the rounded formula, a tenth of a rounding tells apart where intermediates are rounded."""
    dtype = actual[0].dtype
    assert_close(actual[0], rounded(expected[0], dtype), ROUNDING[dtype] / 10)
    assert_close(actual[1], expected[1], ROUNDING[BF16] / 20)


@pytest.mark.parametrize("name", ["rms_norm_rotary_bf16", "rms_norm_rotary_fp16_slice"])
def test_the_norm_rotary_formula_rounds_like_the_recorded_outputs(name):
    model, _, steps = load_golden("fused", name)
    (node,) = model.graph.node
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    for feeds, outputs, _ in steps:
        expected = norm_rotary(*((constants | feeds)[key] for key in node.input), **attributes)
        check_norm_rotary([outputs[key] for key in node.output], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "table_type", "prefill", "attributes"),
    [
        (BF16, BF16, None, {}),
        (BF16, BF16, 1, {"flatten_batch": 1}),
        (BF16, BF16, 0, {"use_fp32_arithmetic": 0}),
        (BF16, BF16, 1, {"output_fp16": 1}),
        (BF16, F32, 1, {"epsilon": 0.25}),
        (F16, BF16, 0, {"use_fp32_arithmetic": 0}),
        (F16, F32, None, {"output_fp16": 1, "flatten_batch": 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("pitch", "start", "width", "rotated"), [(256, 0, 256, 64), (640, 64, 512, 512), (50, 3, 45, 6)]
)
def test_norm_rotary(dtype, table_type, prefill, attributes, pitch, start, width, rotated):
    x, scale = normal((BATCH, 16, 8, pitch), dtype, 1), normal(width, F32, 2)
    attributes = attributes | {
        "input_start": start,
        "input_width": width % pitch,
        "rotary_embedding_dim": rotated,
    }
    control = None if prefill is None else np.int32(prefill)
    types = [F16 if attributes.get("output_fp16") else BF16, F32]
    explicit = random_positions(*((1, BATCH * 16) if attributes.get("flatten_batch") else (BATCH, 16)))
    for positions in (explicit, np.array([8])):
        inputs = [x, scale, positions, *tables(rotated, table_type)]
        actual = run_node(NORM, [*inputs, control], types, **attributes)
        check_norm_rotary(actual, norm_rotary(*inputs, prefill, **attributes))
    assert_array_equal(run_node(NORM, [*inputs, control], types[:1], **attributes)[0], actual[0])


@pytest.mark.gpu
def test_norm_rotary_of_an_odd_width_stays_inside_its_tensors():
    inputs = [normal((2, 16, 8, 45), F16), normal(45, F32), np.array([0]), *tables(44, F32)]
    attributes = {"rotary_embedding_dim": 44, "output_fp16": 1}
    actual = Target("unaligned", F16).run(NORM, inputs, [F16, F32], **attributes)
    check_norm_rotary(actual, norm_rotary(*inputs, **attributes))


@pytest.mark.gpu
def test_a_replayed_decode_step_reads_and_checks_its_positions():
    x, (cos, sin) = normal((2, 1, HEADS, 64), F16), tables(64, F16)
    model, feeds = node_model(ROTARY, [laid_out(x), np.zeros((2, 1), np.int64), cos, sin])
    session = open_session(model, "gpu", provider_options={"enable_cuda_graph": "1"})
    inputs, y = {name: driver.Buffer(array) for name, array in feeds.items()}, driver.Buffer(laid_out(x))
    binding = driver.bind(session, inputs, {"out0": y})
    for first in (0, 7, TABLE, 3, -1, 1 << 32, TABLE - 1):
        inputs["in1"].write(positions := np.array([[first], [20]]))
        if 0 <= first < TABLE:
            session.run_with_iobinding(binding)
            assert_close(y.read(), laid_out(rotate(x, cos[positions], sin[positions])), ROUNDING[F16])
        else:
            with pytest.raises(Exception, match=f"position {first} is outside"):
                session.run_with_iobinding(binding)


@pytest.mark.gpu
def test_tables_past_4_gib():
    x, (cos, _), rows = normal((1, 4, 1, 2048), F16), tables(2048, F16), (1 << 21) + TABLE
    positions = random_positions(1, 4)
    model, _ = node_model(ROTARY, [laid_out(x), positions, cos, cos])
    session, table, y = open_session(model, "gpu"), far_table(cos, rows), driver.Buffer(laid_out(x))
    inputs = {"in0": y, "in1": driver.Buffer(positions + rows - TABLE), "in2": table, "in3": table}
    session.run_with_iobinding(driver.bind(session, inputs, {"out0": y}))
    assert_close(y.read(), laid_out(rotate(x, cos[positions], cos[positions])), ROUNDING[F16])


@pytest.mark.gpu
def test_no_tokens():
    model, feeds = node_model(ROTARY, [normal((2, 0, 16), F16), np.array([0]), *tables(16, F16)])
    assert run(open_session(model, "gpu"), feeds)[0].shape == (2, 0, 16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "positions", "attributes", "cause"),
    [
        (ROTARY, [TABLE - 1], {}, f"position {TABLE} is outside"),
        (ROTARY, [[0, 1, 2]], {}, r"position_ids must be \[1, 2\]"),
        (ROTARY, [0], {"num_heads": 3}, "num_heads must divide"),
        (ROTARY, [0], {"num_heads": 1}, r"sines must be \[40, 16\]"),
        (ROTARY, [0], {"num_heads": 4, "rotary_embedding_dim": 16}, "at most the head size of 8"),
        (MULTIMODAL, [[[0, 0]], [[0, 0]], [[0, -3]]], {"mrope_section": [4, 2, 2]}, "position -3 is outside"),
        (MULTIMODAL, [[[0, 0]]] * 3, {"mrope_section": [4, 2, 3]}, "must add up to 8, got 9"),
        (MULTIMODAL, [[[0, 0]]] * 2, {"mrope_section": [4, 2, 2]}, "position_ids"),
    ],
)
def test_invalid_rotations_are_errors(operator, positions, attributes, cause):
    with pytest.raises(Exception, match=cause):
        run_node(operator, [normal((1, 2, 32), F16), np.array(positions), *tables(16, F16)], **attributes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "position", "prefill", "attributes", "cause"),
    [
        (32, TABLE - 1, 0, {}, f"position {TABLE} is outside"),
        (16, 0, 0, {}, r"scale must be \[32\]"),
        (16, 0, 0, {"input_start": 17, "input_width": 16}, "do not fit"),
        (32, 0, 2, {}, "prefill_numerics must be"),
        (32, 0, 0, {"epsilon": -1.0}, "epsilon must be"),
    ],
)
def test_invalid_norm_rotations_are_errors(width, position, prefill, attributes, cause):
    inputs = [normal((1, 2, 1, 32), BF16), normal(width, F32), np.array([position]), *tables(16, BF16)]
    with pytest.raises(Exception, match=cause):
        run_node(NORM, [*inputs, np.int32(prefill)], rotary_embedding_dim=16, **attributes)


@pytest.mark.gpu
def test_a_scale_that_the_runtime_would_ignore_is_declined(capfd):
    model, _ = node_model(ROTARY, [normal((1, 2, 16), F32), np.array([0]), *tables(16, F32)], scale=2.0)
    open_session(model, "gpu", fallback=True)
    assert "scale has no defined effect and must be 1, got 2" in capfd.readouterr().err
