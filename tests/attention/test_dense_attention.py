"""The GPU's attention operators without a persistent cache, against ONNX Runtime's CPU kernels in float32
or ONNX's reference."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

from support.harness import BF16, F16, F32, assert_close, open_plain_session, open_session, run
from support.single_node import ROUNDING, node_model, normal

pytestmark = pytest.mark.gpu

BATCH, HEADS, SIZE, WIDTH = 2, 3, 40, 120
every_length = pytest.mark.parametrize("tokens", [1, 5, 150])


def widened(inputs):
    return [x if x is None or x.dtype not in (F16, BF16) else x.astype(F32) for x in inputs]


def on_cpu(operator, inputs, outputs=1, **attributes):
    model, feeds = node_model(operator, widened(inputs), [F32] * outputs, **attributes)
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(
        None, feeds
    )


def on_gpu(operator, inputs, outputs=1, tf32="0", **attributes):
    types = [inputs[0].dtype] * outputs if isinstance(outputs, int) else outputs
    model, feeds = node_model(operator, inputs, types, declare_shapes=True, **attributes)
    return run(open_session(model, "gpu", provider_options={"use_tf32": tf32}), feeds)


def compare(actual, expected, roundings=4):
    """Queries, keys, weights and the output are each rounded at most once, and a projection adds two more."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, roundings * ROUNDING[ours.dtype])


def padding_mask(kind, tokens, keys):
    """Every query sees a key, also under a causal mask."""
    flags = np.int32(np.random.default_rng(0).random((BATCH, tokens, keys)) < 0.6)
    flags[..., 0] = 1
    ends = [keys, (keys + 1) // 2]
    return {
        "none": None,
        "ends": np.int32(ends),
        "ranges": np.int32([*ends, keys // 3, 0]),
        "keys": flags[:, 0],
        "pairs": flags,
    }[kind]


@every_length
@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
@pytest.mark.parametrize("biased", [False, True])
def test_cross_attention(tokens, mask, biased):
    q, k, v = (normal((BATCH, length, WIDTH), F16, seed) for seed, length in enumerate([tokens, 333, 333]))
    biases = [normal(3 * WIDTH, F16), normal((1, HEADS, tokens, 333), F16)] if biased else [None, None]
    case = (
        "com.microsoft::MultiHeadAttention",
        [q, k, v, biases[0], padding_mask(mask, tokens, 333), biases[1]],
    )
    compare(on_gpu(*case, num_heads=HEADS, scale=0.2), on_cpu(*case, num_heads=HEADS, scale=0.2))


@every_length
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_self_attention_with_a_past(tokens, dtype):
    inputs = [normal((BATCH, tokens, WIDTH), dtype, seed) for seed in range(3)] + [
        normal(3 * WIDTH, dtype),
        None,
        None,
    ]
    inputs += [normal((BATCH, HEADS, 70, SIZE), dtype, seed) for seed in (3, 4)]
    case, attributes = (
        ("com.microsoft::MultiHeadAttention", inputs, 3),
        {"num_heads": HEADS, "unidirectional": 1},
    )
    compare(on_gpu(*case, **attributes), on_cpu(*case, **attributes))


@every_length
def test_other_layouts_give_the_same(tokens):
    heads = [normal((BATCH, tokens, HEADS, SIZE), F16, seed) for seed in range(3)]
    flat = [each.reshape(BATCH, tokens, WIDTH) for each in heads]
    operator = "com.microsoft::MultiHeadAttention"
    expected = on_cpu(operator, flat, num_heads=HEADS)
    for inputs in (
        [np.stack(heads, 3)],
        [flat[0], np.stack(heads[1:], 3)],
        [flat[0], *(each.swapaxes(1, 2) for each in heads[1:])],
    ):
        compare(on_gpu(operator, inputs, num_heads=HEADS), expected)


def test_an_entry_that_is_all_padding_keeps_its_weights():
    inputs = [normal((BATCH, 9, WIDTH), F16, seed) for seed in range(3)]
    unmasked = on_cpu("com.microsoft::MultiHeadAttention", inputs, num_heads=HEADS)
    masked = on_gpu(
        "com.microsoft::MultiHeadAttention",
        [*inputs, None, np.int32([9, 0])],
        num_heads=HEADS,
        mask_filter_value=-100.0,
    )
    compare(masked, unmasked)


@pytest.mark.parametrize("size", [8, 64, 72, 128])
@pytest.mark.parametrize(("tf32", "rounding"), [("0", F32), ("1", F16)])
def test_float32_with_and_without_tf32(size, tf32, rounding):
    case = (
        "com.microsoft::MultiHeadAttention",
        [normal((BATCH, 200, HEADS * size), F32, seed) for seed in range(3)],
    )
    (actual,), (expected,) = on_gpu(*case, tf32=tf32, num_heads=HEADS), on_cpu(*case, num_heads=HEADS)
    assert_close(actual, expected, 4 * ROUNDING[rounding])


def projection(dtype=F16):
    return [(normal((56, 3 * WIDTH), F32, 1) / 56**0.5).astype(dtype), normal(3 * WIDTH, dtype, 2)]


@every_length
@pytest.mark.parametrize(
    ("mask", "causal", "past"),
    [("none", 0, 0), ("ends", 0, 0), ("ranges", 0, 0), ("keys", 1, 20), ("pairs", 0, 20)],
)
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_attention_with_its_projection(tokens, mask, causal, past, dtype):
    inputs = [
        normal((BATCH, tokens, 56), dtype),
        *projection(dtype),
        padding_mask(mask, tokens, past + tokens),
    ]
    inputs.append(normal((2, BATCH, HEADS, past, SIZE), dtype) if past else None)
    inputs.append(None if past else normal((BATCH, 1, tokens, tokens), dtype))
    case, attributes = (
        ("com.microsoft::Attention", inputs, 2 if past else 1),
        {"num_heads": HEADS, "unidirectional": causal},
    )
    compare(on_gpu(*case, **attributes), on_cpu(*case, **attributes), 6)


STANDARD = {
    "plain": {},
    "causal": {"is_causal": 1, "scale": 0.3},
    "past": {"is_causal": 1, "past": 33},
    "mask": {"mask": float, "softcap": 2.0},
    "short-mask": {"mask": float, "width": 100},
    "flags": {"mask": bool, "is_causal": 1},
    "lengths": {"lengths": [170, 3], "is_causal": 1},
    "window": {"left_window_size": 10, "right_window_size": 4, "past": 33},
    "left-window": {"left_window_size": 0, "lengths": [0, 90]},
}


@every_length
@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("feature", STANDARD.values(), ids=STANDARD)
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_the_standard_operator(tokens, by_head, feature, dtype):
    attributes = dict(feature)
    past, mask, lengths = (attributes.pop(name, None) for name in ("past", "mask", "lengths"))
    inputs = [
        normal((BATCH, *shape, SIZE), dtype, seed)
        for seed, shape in enumerate([(6, tokens), (2, 170), (2, 170)])
    ]
    if not by_head:
        inputs = [x.swapaxes(1, 2).reshape(BATCH, x.shape[2], -1) for x in inputs]
        attributes |= {"q_num_heads": 6, "kv_num_heads": 2}
    noise = normal((6, tokens, attributes.pop("width", 170)), dtype)
    inputs.append(None if mask is None else noise > 0 if mask is bool else noise)
    inputs += [normal((BATCH, 2, past, SIZE), dtype, seed) if past else None for seed in (3, 4)]
    inputs.append(np.int64(lengths) if lengths else None)
    outputs, opset = 3 if past else 1, 25 if "left_window_size" in attributes else 24
    model, feeds = node_model("Attention", widened(inputs), [F32] * outputs, opset, **attributes)
    compare(
        on_gpu("Attention", inputs, outputs, opset=opset, **attributes),
        ReferenceEvaluator(model).run(None, feeds),
    )


def packing(counts):
    real = np.arange(max(counts)) < np.array(counts)[:, None]
    offsets = np.concatenate([np.flatnonzero(real), np.flatnonzero(~real)]).reshape(real.shape)
    return real, np.int32(offsets), np.int32([0, *np.cumsum(counts)])


every_batch = pytest.mark.parametrize("counts", [[1, 2, 4], [150, 1, 70, 129]], ids=str)


@every_batch
@pytest.mark.parametrize("biased", [False, True])
def test_packed_attention(counts, biased):
    real, offsets, starts = packing(counts)
    x, bias = (
        normal((*real.shape, 56), F16),
        normal((len(counts), HEADS, max(counts), max(counts)), F16) if biased else None,
    )
    (padded,) = on_cpu(
        "com.microsoft::Attention", [x, *projection(), np.int32(counts), None, bias], num_heads=HEADS
    )
    actual = on_gpu(
        "com.microsoft::PackedAttention", [x[real], *projection(), offsets, starts, bias], num_heads=HEADS
    )
    compare(actual, [padded[real]], 6)


@every_batch
@pytest.mark.parametrize("biased", [False, True])
def test_packed_multi_head_attention(counts, biased):
    real, offsets, starts = packing(counts)
    parts, bias = (
        [normal((*real.shape, WIDTH), F16, seed) for seed in range(3)],
        normal(3 * WIDTH, F16) if biased else None,
    )
    (padded,) = on_cpu("com.microsoft::MultiHeadAttention", [*parts, bias, np.int32(counts)], num_heads=HEADS)
    apart = [each[real] for each in parts]
    together = [np.stack([each.reshape(-1, HEADS, SIZE) for each in apart], 2), None, None]
    for inputs in (apart, together):
        compare(
            on_gpu(
                "com.microsoft::PackedMultiHeadAttention", [*inputs, bias, offsets, starts], num_heads=HEADS
            ),
            [padded[real]],
        )


@pytest.mark.parametrize("counts", [[1, 2, 4], [0, 9, 0]], ids=str)
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_padding_is_removed_and_restored(counts, dtype):
    real, offsets, starts = packing(counts)
    x = normal((*real.shape, 7), dtype)
    removed = on_gpu("com.microsoft::RemovePadding", [x, np.int32(counts)], [dtype, *[np.int32] * 3])
    for actual, expected in zip(removed, [x[real], offsets, starts, [max(counts)]], strict=True):
        np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        on_gpu("com.microsoft::RestorePadding", removed[:2])[0], x * real[..., None]
    )


def test_bad_offsets_are_errors():
    _, offsets, _ = packing([1, 2, 4])
    x = normal((7, WIDTH), F16)
    for starts, culprit in [([0, 1, 3, 8], 8), ([0, -1, 3, 7], -1), ([0, 1, 2, 7], 5)]:
        with pytest.raises(Exception, match=f"sequence is {culprit},"):
            on_gpu(
                "com.microsoft::PackedMultiHeadAttention",
                [x, x, x, None, offsets, np.int32(starts)],
                num_heads=HEADS,
            )
    with pytest.raises(Exception, match="index 12 is out of range"):
        on_gpu("com.microsoft::RestorePadding", [x, offsets + 1])
    with pytest.raises(Exception, match="token count must be from 0 to 7, got 8"):
        on_gpu("com.microsoft::RemovePadding", [x[None], np.int32([8])], [F16, *[np.int32] * 3])
    with pytest.raises(Exception, match="sequence is 8,"):
        on_gpu("Attention", [*[x[None, None]] * 3, None, None, None, np.int64([8])], opset=24)
    with pytest.raises(Exception, match="a mask of"):
        on_gpu(
            "com.microsoft::MultiHeadAttention",
            [*[x[None]] * 3, None, np.ones((1, 6), np.int32)],
            num_heads=HEADS,
        )


@every_length
@pytest.mark.parametrize("value_size", [16, 96])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_values_of_another_size(tokens, value_size, dtype):
    widths, attributes = [WIDTH, WIDTH, HEADS * value_size], {"num_heads": HEADS}
    parts = [normal((BATCH, tokens, width), dtype, seed) for seed, width in enumerate(widths)]
    bias = normal(sum(widths), dtype)
    for inputs in (parts, [*parts, bias]):
        case = ("com.microsoft::MultiHeadAttention", inputs)
        compare(on_gpu(*case, **attributes), on_cpu(*case, **attributes))

    weights = (normal((56, sum(widths)), F32, 1) / 56**0.5).astype(dtype)
    case = ("com.microsoft::Attention", [normal((BATCH, tokens, 56), dtype), weights, bias])
    attributes["qkv_hidden_sizes"] = widths
    compare(on_gpu(*case, **attributes), on_cpu(*case, **attributes), 6)

    heads = [part.reshape(BATCH, tokens, HEADS, -1).swapaxes(1, 2) for part in parts]
    inputs = [*heads, None, *(normal((BATCH, HEADS, 300, size), dtype) for size in (SIZE, value_size))]
    model, feeds = node_model("Attention", widened(inputs), [F32] * 3, 24, is_causal=1)
    compare(on_gpu("Attention", inputs, 3, opset=24, is_causal=1), ReferenceEvaluator(model).run(None, feeds))


@every_batch
def test_packed_values_of_another_size(counts):
    real, offsets, starts = packing(counts)
    widths = [WIDTH, WIDTH, HEADS * 16]
    parts = [normal((*real.shape, width), F16, seed) for seed, width in enumerate(widths)]
    bias = normal(sum(widths), F16)
    (padded,) = on_cpu("com.microsoft::MultiHeadAttention", [*parts, bias, np.int32(counts)], num_heads=HEADS)
    inputs = [*(each[real] for each in parts), bias, offsets, starts]
    compare(on_gpu("com.microsoft::PackedMultiHeadAttention", inputs, num_heads=HEADS), [padded[real]])


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("size", [1, 12, 26])
def test_heads_that_are_no_multiple_of_8(size, dtype):
    width = HEADS * size
    inputs = [
        *(normal((BATCH, 7, width), dtype, seed) for seed in range(3)),
        normal(3 * width, dtype),
        None,
        None,
    ]
    inputs += [normal((BATCH, HEADS, 5, size), dtype, seed) for seed in (3, 4)]
    case, attributes = (
        ("com.microsoft::MultiHeadAttention", inputs, 3),
        {"num_heads": HEADS, "unidirectional": 1},
    )
    compare(on_gpu(*case, **attributes), on_cpu(*case, **attributes))


@pytest.mark.parametrize("mode", range(4))
def test_scores_of_several_tiles(mode):
    inputs = [
        normal((BATCH, heads, length, SIZE), F32, length) for heads, length in [(4, 70), (2, 130), (2, 130)]
    ]
    inputs += [normal((70, 130), F32)]
    model, feeds = node_model(
        "Attention", inputs, [F32] * 4, 23, declare_shapes=True, softcap=2.0, qk_matmul_output_mode=mode
    )
    expected = ReferenceEvaluator(model).run(None, feeds)
    if mode == 0:  # the reference caps these too, against the operator's text
        expected[3] = np.arctanh(expected[3] / 2) * 2
    for ours, theirs in zip(run(open_session(model, "gpu"), feeds), expected, strict=True):
        assert_close(ours, theirs, 2e-3)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("hidden_by", ["causality", "a mask"])
def test_the_scores_of_hidden_keys_are_onnxruntimes(hidden_by, dtype, rng):
    inputs = [normal((BATCH, HEADS, 70, SIZE), dtype, seed) for seed in range(3)]
    inputs += [rng.random((70, 70)) < 0.7] if hidden_by == "a mask" else []
    attributes = {"is_causal": int(hidden_by == "causality"), "qk_matmul_output_mode": 2}
    model, feeds = node_model("Attention", inputs, [dtype] * 4, 23, declare_shapes=True, **attributes)
    ours, theirs = (run(each, feeds)[3] for each in (open_session(model, "gpu"), open_plain_session(model)))
    hidden = theirs < -1000
    assert hidden.any()
    np.testing.assert_array_equal(ours[hidden], theirs[hidden])
    assert_close(ours[~hidden], theirs[~hidden], 4e-3)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize(("tokens", "beams"), [(1, 0), (3, 0), (1, 2)])
def test_a_shared_buffer_and_beams(tokens, beams, dtype, rng):
    """They give what a past of just the right tokens does. The rest of the buffer is never read."""
    held, capacity, operator = 9, 20, "com.microsoft::MultiHeadAttention"
    new = [
        *(normal((BATCH, tokens, WIDTH), dtype, seed) for seed in range(3)),
        normal(3 * WIDTH, dtype),
        None,
        None,
    ]
    buffers = [normal((BATCH, HEADS, capacity, SIZE), dtype, seed) for seed in (3, 4)]
    for buffer in buffers:
        buffer[:, :, held:] = np.nan
    origins = rng.integers(0, beams, (1, beams, capacity), np.int32) if beams else None
    index = (origins[0] if beams else np.arange(BATCH).repeat(capacity).reshape(BATCH, -1))[
        :, None, :held, None
    ]
    pasts = [np.take_along_axis(each[:, :, :held], index, 0) for each in buffers]
    expected = on_cpu(operator, new + pasts, 4, num_heads=HEADS)
    actual = on_gpu(
        operator, [*new, *buffers, np.int32([held]), origins][: 9 + bool(beams)], 4, num_heads=HEADS
    )
    compare([actual[0], actual[3]], [expected[0], expected[3]])
    for ours, before, theirs in zip(actual[1:3], buffers, expected[1:3], strict=True):
        np.testing.assert_array_equal(ours[:, :, :held], before[:, :, :held])
        compare([ours[:, :, held : held + tokens]], [theirs[:, :, held:]])
