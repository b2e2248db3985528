"""The GELUs and the other functions of one input, against float64 formulas."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.harness import F16, F32
from support.single_node import normal, run_node, wide
from support.targets import everywhere, sigmoid


def gelu(x):
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FUNCTIONS = {
    "Neg": np.negative,
    "Relu": lambda x: np.maximum(x, 0),
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Softplus": lambda x: np.logaddexp(0, x),
}


@everywhere
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(target, name):
    x = abs(target.normal(1001)) if name == "Sqrt" else target.normal(1001)
    target.check(target.run(name, [x], opset=22)[0], FUNCTIONS[name](wide(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_their_tails_and_nan(name):
    x = np.array([-np.inf, -1e30, -80, -20, -1e-20, 0, 1e-20, 20, 80, 1e30, np.inf, np.nan], F32)
    with np.errstate(all="ignore"):
        assert_allclose(run_node(name, [x])[0], FUNCTIONS[name](wide(x)), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Neg", "Relu"])
def test_integer_functions(name):
    x = np.arange(-9, 10) * (2**58 + 1)
    assert_array_equal(run_node(name, [x])[0], FUNCTIONS[name](x), strict=True)


@everywhere
@pytest.mark.parametrize("width", [13, 64])
@pytest.mark.parametrize(
    ("operator", "biased", "attributes", "formula"),
    [
        ("Gelu", False, {}, gelu),
        ("Gelu", False, {"approximate": "tanh"}, tanh_gelu),
        ("com.microsoft::Gelu", False, {}, gelu),
        ("com.microsoft::BiasGelu", True, {}, gelu),
        ("com.microsoft::FastGelu", False, {}, tanh_gelu),
        ("com.microsoft::FastGelu", True, {}, tanh_gelu),
    ],
)
def test_gelu(target, width, operator, biased, attributes, formula):
    inputs = [target.normal((2, 9, width), 1), target.normal(width, 2)][: 1 + biased]
    target.check(target.run(operator, inputs, **attributes)[0], formula(sum(map(wide, inputs))))


@pytest.mark.gpu
def test_gelu_keeps_its_negative_tail():
    x = np.array([-8, -6, -4, 6e4, 1e30], F32)
    inner = 2 * math.sqrt(2 / math.pi) * (wide(x) + 0.044715 * wide(x) ** 3)
    assert_allclose(run_node("Gelu", [x])[0], gelu(wide(x)), 2e-5)
    assert_allclose(run_node("Gelu", [x], approximate="tanh")[0], wide(x) * sigmoid(inner), 2e-5)


@pytest.mark.gpu
def test_invalid_gelus_are_errors():
    with pytest.raises(Exception, match=r"bias is \[1\] but the input is \[2, 8\]"):
        run_node("com.microsoft::BiasGelu", [normal((2, 8), F16), normal(1, F16)])
    with pytest.raises(Exception, match="approximate must be none or tanh, got fast"):
        run_node("Gelu", [normal(8, F16)], approximate="fast")
