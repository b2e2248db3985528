"""The GPU's MatMul, against float64."""

import pytest

from harness import F16, assert_close
from single_node import HALVES, ROUNDING, normal, run_node, wide

pytestmark = pytest.mark.gpu


def check(left, right, dtype):
    a, b = normal(left, dtype, 1), normal(right, dtype, 2)
    assert_close(run_node("MatMul", [a, b])[0], wide(a) @ wide(b), ROUNDING[dtype])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rows", [1, 17, 48, 49, 129])
@pytest.mark.parametrize(
    ("depth", "columns"), [(8, 8), (136, 136), (2056, 72), (129, 64), (520, 129), (1031, 3)]
)
def test_tiles_and_splits(dtype, rows, depth, columns):
    check((rows, depth), (depth, columns), dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 40), (40, 24)),
        ((2, 3, 40), (1, 1, 40, 24)),
        ((3, 40), (4, 40, 24)),
        ((2, 1, 50, 600), (3, 600, 9)),
        ((40,), (2, 40, 24)),
        ((2, 3, 40), (40,)),
        ((40,), (40,)),
        ((1, 1200), (1200, 9000)),
        ((1600, 300), (300, 1400)),
        ((3, 0), (0, 8)),
        ((0, 8), (8, 8)),
    ],
    ids=str,
)
def test_shapes(left, right):
    check(left, right, F16)


def test_different_inner_dimensions_are_an_error():
    with pytest.raises(Exception, match=r"\[2, 8\] and \[9, 2\] differ"):
        check((2, 8), (9, 2), F16)
