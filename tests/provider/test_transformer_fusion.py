"""ep.spillway.fuse_transformer: attention and GELU that standard nodes spell out."""

import math

import numpy as np
import onnxruntime as ort
import pytest

from onnxruntime_ep_spillway import OffloadOptions
from provider.test_fusion import fused, node
from support.harness import AS_WRITTEN, DEVICES, F16, F32, assert_close, make_model, open_session, run
from support.single_node import FLOATS, ROUNDING, normal, wide


def attention_model(dtype=F32, mask=True, axis=-1, outputs=("y",), rank=4, divisor=4):
    """Of [batch, tokens, heads, size], as exporters write it."""
    nodes = [
        node("Transpose", "q", "queries", perm=[0, 2, 1, 3]),
        node("Transpose", "k", "keys", perm=[0, 2, 3, 1]),
        node("Transpose", "v", "values", perm=[0, 2, 1, 3]),
        node("Mul", "half queries", "scaled"),
        node("MatMul", "scaled keys", "product"),
        node("Div", "product divisor", "scores"),
        *[node("Add", "mask scores", "masked")] * mask,
        node("Softmax", "masked" if mask else "scores", "weights", axis=axis),
        node("MatMul", "weights values", "y"),
    ]
    inputs = dict.fromkeys("qkv", (dtype, [None] * 4)) | ({"mask": (dtype, [None] * rank)} if mask else {})
    constants = {"half": np.array(0.5, dtype), "divisor": np.array(divisor, dtype)}
    return make_model(nodes, inputs, dict.fromkeys(outputs, (dtype, None)), constants)


def gelu_model(dtype=F32, order=0, bias=(40,), root=2**0.5):
    pair, last = [("x sum", "half"), ("half x", "sum"), ("sum half", "x")][order]
    nodes = [
        node("Add", "bias input", "x") if bias else node("Neg", "input", "x"),
        node("Div", "x root", "scaled"),
        node("Erf", "scaled", "erf"),
        node("Add", "erf one", "sum"),
        node("Mul", pair, "pair"),
        node("Mul", f"{last} pair", "y"),
    ]
    constants = {name: np.array(x, dtype) for name, x in {"root": root, "one": 1, "half": 0.5}.items()}
    constants |= {"bias": normal(bias, dtype, 1)} if bias else {}
    return make_model(nodes, {"input": (dtype, ["rows", 40])}, {"y": (dtype, None)}, constants)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (attention_model(), [("Attention", "9")]),
        (attention_model(mask=False, axis=3), [("Attention", "8")]),
        (attention_model(outputs=("y", "values")), [("Attention", "5")]),
        (attention_model(outputs=("y", "weights")), []),
        (attention_model(axis=2), []),
        (attention_model(rank=5), []),
        *((gelu_model(F16, order), [("BiasGelu", "6")]) for order in range(3)),
        (gelu_model(bias=None), [("Gelu", "5")]),
        (gelu_model(bias=(3, 1)), [("Gelu", "5")]),
        (gelu_model(root=1.414), []),
    ],
)
def test_only_equal_computations_are_fused(model, expected):
    assert fused(model, {}) == expected
    assert fused(model, {"ep.spillway.fuse_transformer": "0"}) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("outputs", [("y",), ("y", "values")], ids=len)
@pytest.mark.parametrize("divisor", [4, -4])
def test_attention(dtype, outputs, divisor, capfd):
    model = attention_model(dtype, outputs=outputs, divisor=divisor)
    session = open_session(model, "gpu", None, {"use_tf32": "0"}, severity=1)
    assert "nodes into Attention" in capfd.readouterr().err
    for shapes in [
        [(2, 150, 3, 64), (2, 200, 3, 64), (2, 200, 3, 64), (2, 1, 1, 200)],
        [(1, 1, 4, 32), (1, 700, 4, 32), (1, 700, 4, 32), (1, 4, 1, 700)],
        [(2, 9, 2, 160), (2, 9, 2, 160), (2, 9, 2, 160), (1, 1, 9, 9)],
        [(2, 5, 3, 20), (2, 7, 1, 20), (1, 7, 3, 6), (2, 1, 5, 1)],
        [(1, 5, 1, 16), (1, 7, 1, 16), (1, 7, 1, 16), (3, 2, 5, 7)],
        [(0, 5, 3, 16), (0, 7, 3, 16), (0, 7, 3, 16), (1, 1, 1, 7)],
    ]:
        q, k, v, mask = arrays = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
        weights = np.exp(
            wide(q).transpose(0, 2, 1, 3) @ wide(k).transpose(0, 2, 3, 1) / (2 * divisor) + wide(mask)
        )
        expected = weights / weights.sum(-1, keepdims=True) @ wide(v).transpose(0, 2, 1, 3)
        actual = run(session, dict(zip([*"qkv", "mask"], arrays, strict=True)))[0]
        assert_close(actual, expected, 4 * ROUNDING[dtype])  # scores, their sum, weights and the output


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("bias", [None, (40,)], ids=str)
def test_gelu(dtype, bias, capfd):
    session = open_session(gelu_model(dtype, bias=bias), "gpu", severity=1, level=AS_WRITTEN)
    assert "Gelu 'y'" in capfd.readouterr().err
    given = normal((7, 40), dtype)
    x = wide(given) + wide(normal(bias, dtype, 1)) if bias else -wide(given)
    expected = x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
    assert_close(run(session, {"input": given})[0], expected, 2 * ROUNDING[dtype])


@pytest.mark.parametrize("device", DEVICES)
def test_the_optimized_model_can_be_saved_with_default_options(device, tmp_path):
    options, model = ort.SessionOptions(), attention_model(mask=False)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    OffloadOptions().apply(options, device)
    feeds = {name: normal((2, 5, 3, 16), F32, seed) for seed, name in enumerate("qkv")}
    (expected,) = run(ort.InferenceSession(model.SerializeToString(), options), feeds)
    assert_close(run(ort.InferenceSession(tmp_path / "optimized.onnx"), feeds)[0], expected, 2e-3)
