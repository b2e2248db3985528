"""The GPU's elementwise operators and RMS norms, against float64 formulas."""

import itertools

import numpy as np
import pytest

from support.golden import check_golden, golden_cases
from support.harness import BF16, F16, F32, assert_close
from support.single_node import FLOATS, ROUNDING, normal, run_node, wide
from support.targets import sigmoid

pytestmark = pytest.mark.gpu

I32, I64 = np.dtype(np.int32), np.dtype(np.int64)
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
SKIP_NORM = "com.microsoft::SkipSimplifiedLayerNormalization"


def assert_rounded(actual, expected, dtype):
    """Every element is within one rounding."""
    assert (actual.dtype, actual.shape) == (dtype, np.shape(expected))
    floor = 2.0**-24 if dtype == F16 else 1e-37
    np.testing.assert_allclose(wide(actual), expected, ROUNDING[dtype] * 1.01, floor, equal_nan=False)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((2049,), (2049,)),
        ((3, 683), ()),
        ((), (3, 683)),
        ((), ()),
        ((5, 64), (64,)),
        ((5, 1), (5, 64)),
        ((5, 7), (7,)),
        ((2, 1, 3, 1, 8), (4, 1, 5, 8)),
        ((3, 1, 5), (1, 4, 1)),
        ((0, 4), (4,)),
    ],
    ids=str,
)
def test_arithmetic_broadcasts(dtype, shapes):
    a, b = normal(shapes[0], dtype, 1), normal(shapes[1], dtype, 2)
    for name, formula in ARITHMETIC.items():
        assert_rounded(run_node(name, [a, b])[0], formula(wide(a), wide(b)), dtype)


@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
def test_integer_arithmetic_is_exact(dtype):
    a = np.arange(-33, 33, dtype=dtype).reshape(6, 11) * (np.iinfo(dtype).max // 4001)
    b = np.arange(-15, 16, 3, dtype=dtype) + 1
    formulas = ARITHMETIC | {"Div": lambda x, y: abs(x) // abs(y) * np.sign(x) * np.sign(y)}
    for name, formula in formulas.items():
        np.testing.assert_array_equal(run_node(name, [a, b])[0], formula(a, b), strict=True)


def test_integer_division_by_zero_is_an_error():
    with pytest.raises(Exception, match="7 is divided by zero"):
        run_node("Div", [np.array([6, 7]), np.array([3, 0])])


def test_shapes_that_do_not_broadcast_are_an_error():
    with pytest.raises(Exception, match=r"\[2, 3\] and \[4\] do not broadcast"):
        run_node("Add", [normal((2, 3), F16), normal(4, F16)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sigmoid_keeps_its_tails(dtype):
    x = np.concatenate([np.linspace(-80, 80, 1001), [-np.inf, -6e4, 6e4, np.inf]]).astype(dtype)
    assert_rounded(run_node("Sigmoid", [x])[0], sigmoid(wide(x)), dtype)


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product([*FLOATS, I32, I64], repeat=2)), ids=str
)
def test_cast(source, target):
    x = (normal((3, 343), F32) * 300).astype(source)
    (y,) = run_node("Cast", [x], [target], to={F32: 1, I32: 6, I64: 7, F16: 10, BF16: 16}[target])
    assert y.dtype == target
    np.testing.assert_array_equal(wide(y), wide(wide(x).astype(target)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("attributes", [{}, {"alpha": 1.0}], ids=str)
def test_quick_gelu(dtype, attributes):
    x = normal(1001, dtype)
    (y,) = run_node("com.microsoft::QuickGelu", [x], **attributes)
    assert_rounded(y, wide(x) * sigmoid(attributes.get("alpha", 1.702) * wide(x)), dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [64, 13])
@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize(("alpha", "beta", "limit"), [(1.0, 0.0, 0.0), (1.702, 1.0, 1.5)])
def test_swiglu(dtype, width, halves, alpha, beta, limit):
    gate, up = normal((2, 3, width), dtype, 1), normal((2, 3, width), dtype, 2)
    gate[0, 0, 0] = 10
    inputs = [np.concatenate([gate, up], -1)] if halves else [gate, up]
    (y,) = run_node(
        "com.microsoft::SwiGLU", inputs, activation_alpha=alpha, activation_beta=beta, limit=limit
    )
    bound = limit or np.inf
    g = np.minimum(wide(gate), bound)
    assert_rounded(y, g * sigmoid(alpha * g) * (wide(up).clip(-bound, bound) + beta), dtype)


def test_swiglu_can_round_like_the_graph_it_replaces():
    gate, up = normal(999, F16, 1), normal(999, F16, 2)
    (active,) = run_node("com.microsoft::QuickGelu", [gate], alpha=1.0)
    (y,) = run_node("com.microsoft::SwiGLU", [gate, up], round_activation=1)
    np.testing.assert_array_equal(y, active * up)


def test_standard_swiglu():
    gate, up = normal(99, F16, 1), normal(99, F16, 2)
    (y,) = run_node("SwiGLU", [gate, up], opset=28, alpha=2.0)
    assert_rounded(y, wide(gate) * sigmoid(2 * wide(gate)) * wide(up), F16)


@pytest.mark.parametrize("name", golden_cases("fused"))
def test_recorded_outputs_of_the_fused_operators(name):
    check_golden("fused", name, bound=ROUNDING[BF16])


def rms_norm(x, scale, epsilon):
    axes = tuple(range(-scale.ndim, 0))
    return wide(x) / np.sqrt(np.mean(wide(x) ** 2, axes, keepdims=True) + epsilon) * wide(scale)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 31, 128, 264, 1025, 2048, 8200])
def test_norms(dtype, width):
    x, scale = normal((1, 5, width), dtype, 1), normal(width, dtype, 2)
    for name in ("SimplifiedLayerNormalization", "RMSNormalization"):
        (y,) = run_node(name, [x, scale], opset=23, epsilon=0.25)
        assert_rounded(y, rms_norm(x, scale, 0.25), dtype)


def test_norm_over_several_axes_sums_in_float32():
    x, scale = (normal((3, 4, 64), F32) * 5000).astype(F16), normal((4, 64), F16)
    (y,) = run_node("RMSNormalization", [x, scale], opset=23, axis=1)
    assert_rounded(y, rms_norm(x, scale, 1e-5), F16)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [33, 2048, 8200])
@pytest.mark.parametrize(
    ("skip_rows", "biased"), [((2, 3), False), ((2, 3), True), ((1, 3), True), ((3,), False)]
)
def test_skip_norm(dtype, width, skip_rows, biased):
    x, skip = normal((2, 3, width), dtype, 1), normal((*skip_rows, width), dtype, 2)
    scale, bias = normal(width, dtype, 3), normal(width, dtype, 4) if biased else None
    total = wide(x) + wide(skip) + (wide(bias) if biased else 0)
    y, summed = run_node(SKIP_NORM, [x, skip, scale, bias], [dtype, None, None, dtype], epsilon=0.25)
    assert_close(y, rms_norm(total, scale, 0.25), ROUNDING[dtype])
    assert_close(summed, total, ROUNDING[dtype])
    np.testing.assert_array_equal(run_node(SKIP_NORM, [x, skip, scale, bias], epsilon=0.25)[0], y)


def test_norm_inputs_of_the_wrong_size_are_errors():
    x = normal((2, 16), F16)
    with pytest.raises(Exception, match=r"scale is \[8\]"):
        run_node("SimplifiedLayerNormalization", [x, normal(8, F16)])
    with pytest.raises(Exception, match=r"skip is \[3, 16\]"):
        run_node(SKIP_NORM, [x, normal((3, 16), F16), normal(16, F16)])
