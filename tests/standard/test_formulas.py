"""The table of elementwise operators in every type, against NumPy."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

from support import driver
from support.harness import BF16, F16, F32, make_model, onnx_type, open_session
from support.single_node import FLOATS, ROUNDING, normal, run_node, wide
from support.targets import everywhere, sigmoid

gpu = pytest.mark.gpu
F64, BOOL = np.dtype(np.float64), np.dtype(bool)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NUMBERS = [*FLOATS, F64, *INTEGERS]

UNARY = {
    "Abs": np.abs,
    "Sign": np.sign,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.round,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Selu": lambda x: 1.0507009873554805 * np.where(x < 0, 1.6732632423543772 * np.expm1(x), x),
    "LeakyRelu": lambda x: np.where(x < 0, 0.01 * x, x),
    "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Shrink": lambda x: np.where(abs(x) > 0.5, x, 0),
    "Swish": lambda x: x * sigmoid(x),
}
COMPARISONS = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


def integers(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def numbers(shape, dtype, seed=0):
    return integers(shape, dtype, seed) if dtype in INTEGERS else normal(shape, dtype, seed)


def check(operator, inputs, expected, opset=28, **attributes):
    """Exactly, NaN included."""
    (actual,) = run_node(operator, inputs, [expected.dtype], opset=opset, **attributes)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_array_equal(*(wide(x) if x.dtype == BF16 else x for x in (actual, expected)), operator)


@everywhere
def test_unary_formulas(target):
    x = (normal((7, 293), F32) * 3).astype(target.dtype)
    for name, formula in UNARY.items():
        if name == "Shrink" and target.dtype == BF16:  # its schema lacks the type
            continue
        if name == "Swish" and target.place == "runtime":  # whose sigmoid is an approximation
            continue
        (y,) = target.run(name, [x], opset=24)
        assert_allclose(wide(y), formula(wide(x)), ROUNDING[target.dtype] * 1.01, 3e-7, False, name)
    target.check(target.run("Log", [abs(x)])[0], np.log(abs(wide(x))))


@gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softplus_is_stable(dtype):
    x = np.array([-6e4, -80, -8, 0, 20, 100, 6e4]).astype(dtype)
    floor = 2.0**-24 if dtype == F16 else 0
    assert_allclose(
        wide(run_node("Softplus", [x], opset=22)[0]), np.logaddexp(0, wide(x)), ROUNDING[dtype], floor, False
    )


@gpu
@pytest.mark.parametrize("dtype", [F16, F32, np.dtype(np.int8), np.dtype(np.int64)], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((2049,), ()),
        ((5, 64), (64,)),
        ((3, 5, 49), (5, 1)),  # vectors cross the end of a row
        ((2, 3, 197), (2, 1, 197)),
        ((99, 3), (3,)),  # and several ends
        ((2, 1, 3, 1, 5), (4, 1, 7, 5)),
        ((9, 1), (1, 11)),
        ((37, 151, 49), (151, 1)),  # too many for an element a thread
        ((), ()),
        ((0, 4), (4,)),
    ],
    ids=str,
)
def test_broadcasting(dtype, shapes):
    a, b = numbers(shapes[0], dtype, 1), numbers(shapes[1], dtype, 2)
    check("Max", [a, b], np.maximum(a, b))
    check("Sub", [b, a], np.subtract(b, a))
    check("Where", [np.asarray(b > 0), a, b], np.where(b > 0, a, b))


@gpu
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_order(dtype):
    a, b = numbers((6, 35), dtype, 1), numbers(35, dtype, 2)
    a[0] = b
    for name, formula in COMPARISONS.items():
        check(name, [a, b], formula(a, b))
    check("Min", [b, b[:1], a], np.minimum(np.minimum(b, b[:1]), a))
    check("Max", [a], a)
    least, most = np.sort(b[:2])
    check("Clip", [a, least, most], np.minimum(np.maximum(a, least), most))
    check("Clip", [a, None, most], np.minimum(a, most))


@gpu
@pytest.mark.parametrize("dtype", [*FLOATS, F64], ids=str)
def test_nan_and_infinity(dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0, -1.5]).astype(dtype)
    with np.errstate(invalid="ignore"):
        check("IsNaN", [x], np.isnan(x))
        check("IsInf", [x], x == -np.inf, detect_positive=0)
        check("Max", [x, x[:, None]], np.maximum(x, x[:, None]))
        check("Less", [x, x[:, None]], x < x[:, None])


@gpu
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    a, b = integers((6, 35), dtype, 1), integers(35, dtype, 2) >> dtype.itemsize * 4 | 1
    for name, expected in {
        "Add": a + b,
        "Mul": a * b,
        "Div": (a - np.fmod(a, b)) // b,
        "Mod": a % b,
        "BitwiseAnd": a & b,
        "BitwiseOr": a | b,
        "BitwiseXor": a ^ b,
    }.items():
        check(name, [a, b], expected)
    check("Mod", [a, b], np.fmod(a, b), fmod=1)
    check("BitwiseNot", [a], ~a)
    check("Abs", [a], abs(a))
    places = np.arange(-3, 102, 3).astype(dtype)
    check("BitShift", [a, places], a << places, direction="LEFT")
    check("BitShift", [a, places], a >> places, direction="RIGHT")


@gpu
@pytest.mark.parametrize("dtype", [*FLOATS, F64], ids=str)
def test_real_mod(dtype):
    a, b = normal((6, 35), dtype, 1), normal(35, dtype, 2)
    check("Mod", [a, b], np.mod(wide(a), wide(b)).astype(dtype))
    check("Mod", [a, b], np.fmod(wide(a), wide(b)).astype(dtype), fmod=1)


@gpu
@pytest.mark.parametrize("graphs", ["0", "1"])
@pytest.mark.parametrize("fmod", [0, 1])
def test_integer_mod_by_zero_is_an_error(graphs, fmod):
    kind = (np.int32, [3])
    model = make_model(
        [helper.make_node("Mod", ["a", "b"], ["y"], fmod=fmod)], {"a": kind, "b": kind}, {"y": kind}
    )
    session = open_session(model, "gpu", provider_options={"enable_cuda_graph": graphs})
    a, b, y = (driver.Buffer(np.int32(values)) for values in ([7, 8, 9], [2, 3, 5], [0, 0, 0]))
    binding = driver.bind(session, {"a": a, "b": b}, {"y": y})
    for _ in range(2):
        b.write([2, 3, 5])
        session.run_with_iobinding(binding)
        assert y.read().tolist() == [1, 2, 4]
        b.write([2, 0, 5])
        with pytest.raises(Exception, match="8 is divided by zero"):
            session.run_with_iobinding(binding)


@everywhere
@pytest.mark.parametrize("exponent", [-0.5, 2, 3, 1.25])
def test_pow(target, exponent):
    x = abs(target.normal(999)) + target.dtype.type(0.125)
    for kind in {target.dtype, F32}:
        target.check(target.run("Pow", [x, np.array(exponent, kind)])[0], wide(x) ** exponent)


@gpu
def test_pow_at_the_edges():
    check(
        "Pow",
        [np.float32([0, -0.0, np.inf, -np.inf, -1]), np.float32(-0.5)],
        np.float32([np.inf, np.inf, 0, 0, np.nan]),
    )
    check("Pow", [np.int64([3, -1, 2, -7]), np.int64([39, -3, -1, 0])], np.int64([3**39, -1, 0, 1]))
    check("Pow", [np.int32([46339]), np.float32([2])], np.int32([46339**2]))


@gpu
@pytest.mark.parametrize("source", [*NUMBERS, BOOL], ids=str)
def test_cast(source):
    x = integers(203, source) if source in INTEGERS else (np.arange(203) % 100 * 1.27).astype(source)
    for target in [*NUMBERS, BOOL]:
        with np.errstate(over="ignore"):
            check("Cast", [x], x.astype(target), to=onnx_type(target))


@gpu
def test_logic():
    a, b = normal((5, 33), F32, 1) > 0, normal(33, F32, 2) > 0
    for name, expected in {"And": a & b, "Or": a | b, "Xor": a ^ b, "Equal": a == b}.items():
        check(name, [a, b], expected)
    check("Not", [a], ~a)


@gpu
def test_old_clip_has_attributes():
    x = normal(99, F32)
    check("Clip", [x], x.clip(-0.25, None), opset=9, min=-0.25)


@gpu
@pytest.mark.parametrize(
    ("dtype", "codes"), list(zip(FLOATS * 2, ["u1", "i1", "i1", "i2", "u2", "u1"], strict=True)), ids=str
)
def test_quantization(dtype, codes):
    x, limits = (normal((3, 20, 7), F32) * 9).astype(dtype), np.iinfo(codes)
    forms = [((), 0), ((20,), 0), ((3, 4, 7), 5), ((3, 3, 7), 8), ((3, 1, 7), 32)]
    for (shape, block), has_zero in itertools.product(forms, [False, True]):
        scale = np.asarray(abs(normal(shape, F32, 1)) / 8 + 0.01).astype(dtype)
        zero = np.asarray(abs(normal(shape, F32, 2)) * 9 * has_zero).astype(codes)
        each_scale, each_zero = (
            part.repeat(block, 1)[:, :20] if block else part.reshape(-1, 1) for part in (scale, zero)
        )
        rest = {"opset": 25, "block_size": block}
        q = (np.rint(wide(x / each_scale)) + each_zero).clip(limits.min, limits.max).astype(codes)
        parts = [scale, zero] if has_zero else [scale]
        check("QuantizeLinear", [x, *parts], q, output_dtype=onnx_type(codes), **rest)
        y = ((q.astype(F32) - each_zero) * each_scale.astype(F32)).astype(dtype)
        check("DequantizeLinear", [q, *parts], y, **rest)


@gpu
@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("BitShift", [np.uint8([1]), np.uint8([1])], {"direction": "UP"}, "one of RIGHT, LEFT; got UP"),
        ("Clip", [np.float32([1]), np.float32([1, 2])], {}, "a bound must be one number"),
        ("Where", [np.ones(2, bool), np.ones(2), np.ones(3)], {}, "do not broadcast"),
        ("QuantizeLinear", [np.ones((2, 3), F32), np.ones(2, F32)], {}, r"scale must be \[3\]"),
    ],
)
def test_bad_arguments_are_errors(operator, inputs, attributes, message):
    result = np.uint8 if operator == "QuantizeLinear" else inputs[-1].dtype
    with pytest.raises(Exception, match=message):
        run_node(operator, inputs, [result], **attributes)
