"""Reductions and running sums, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.harness import BF16, F16, F32, assert_close
from support.single_node import FLOATS, ROUNDING, normal, run_node, wide
from support.targets import RUNTIME, Target, on_gpu

shapes = pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 5, 7), [1]),
        ((3, 5, 7), [-1, 0]),
        ((2, 3, 4, 5), [0, 2]),
        ((3, 5, 7), None),
        ((70, 1), [1]),
        ((2, 32768), [1]),
        ((3, 100_001), [1]),  # this and the next are split among blocks
        ((5000, 9), [0]),
        ((3, 700, 520), [1]),
        ((33, 21, 49), [0, 2]),
        ((9001, 3), [1]),
        ((2, 0), [1]),
        ((0, 2), [1]),
        ((), None),
    ],
    ids=str,
)


def reduce(target, x, axes, **attributes):
    return target.run("ReduceSum", [x, axes and np.array(axes)], **attributes)[0]


@pytest.mark.parametrize("target", [RUNTIME, *on_gpu(FLOATS, unaligned=False)])
@shapes
def test_sum(target, shape, axes):
    x = np.asarray(np.round(normal(shape, F32) * 64) / 64).astype(target.dtype)  # float32 adds these exactly
    for keep in (0, 1):
        expected = wide(x).sum(axes and tuple(axes), keepdims=bool(keep)).astype(target.dtype)
        assert_array_equal(reduce(target, x, axes, keepdims=keep), expected, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@shapes
def test_integer_sums_are_exact(dtype, shape, axes):
    bound = np.iinfo(dtype).max // 2000
    x = np.random.default_rng(0).integers(-bound, bound, shape, dtype)
    expected = x.sum(axes and tuple(axes), dtype, keepdims=True)
    assert_array_equal(reduce(Target("gpu", x.dtype), x, axes), expected, strict=True)


@pytest.mark.gpu
def test_no_axes_can_mean_no_sum():
    x = normal((3, 50), F16)
    assert_array_equal(run_node("ReduceSum", [x], noop_with_empty_axes=1)[0], x, strict=True)


@pytest.mark.gpu
def test_an_axis_out_of_range_is_an_error():
    with pytest.raises(Exception, match="axis 2 is out of range"):
        run_node("ReduceSum", [normal((3, 5), F16), np.array([2])])


FORMULAS = {
    "ReduceMean": np.mean,
    "ReduceL1": lambda x, axes: abs(x).sum(axes),
    "ReduceL2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceLogSum": lambda x, axes: np.log(x.sum(axes)),
    "ReduceLogSumExp": lambda x, axes: np.log(np.exp(x).sum(axes)),
    "ReduceMax": np.max,
    "ReduceMin": np.min,
}
LAYOUTS = [((37, 384), 1), ((3, 40_001), 1), ((5000, 9), 0), ((3, 70, 52), 1), ((901, 3), 1)]
EVERY_TYPE = [*FLOATS, *map(np.dtype, ["f8", "i1", "u1", "i4", "u4", "i8", "u8"])]


def spanning(shape, dtype):
    """With ties, and for integers the ends of their range."""
    if dtype.kind not in "iu":
        return np.round(normal(shape, F32) * 4).astype(dtype)
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    return rng.choice(
        np.array([limits.min, limits.max, *rng.integers(limits.min, limits.max, 30, dtype)], dtype), shape
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_formulas(dtype, shape, axis):
    x = (normal(shape, F32) / 4 + 0.75).clip(-0.01, None).astype(dtype)
    for name, formula in FORMULAS.items():
        (y,) = run_node(name, [x, [axis]], keepdims=0)
        assert_close(y, formula(wide(x), axis), ROUNDING[dtype])
    near_one = (1 + normal(shape, F32) / 256).astype(dtype)
    (y,) = run_node("ReduceProd", [near_one, [axis]], keepdims=0)
    assert_close(
        y, wide(near_one).prod(axis), ROUNDING[dtype] + shape[axis] * 2.0**-24
    )  # a rounding a factor


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", EVERY_TYPE, ids=str)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_extremes_and_their_places(dtype, shape, axis):
    x = spanning(shape, dtype)
    exact = wide(x) if dtype == BF16 else x
    for name, value, place in [("Max", np.max, np.argmax), ("Min", np.min, np.argmin)]:
        assert_array_equal(
            run_node("Reduce" + name, [x, [axis]], keepdims=0)[0].astype(exact.dtype), value(exact, axis)
        )
        for last, expected in enumerate(
            [place(exact, axis), shape[axis] - 1 - place(np.flip(exact, axis), axis)]
        ):
            (y,) = run_node("Arg" + name, [x], [np.int64], axis=axis, keepdims=0, select_last_index=last)
            assert_array_equal(y, expected, strict=True)


@pytest.mark.gpu
def test_nan_and_infinities():
    x = np.float32([[-np.inf] * 3, [1, np.nan, np.nan], [np.inf, 0, np.inf], [900, 900, -np.inf]])
    assert_array_equal(run_node("ReduceMax", [x, [1]], keepdims=0)[0], x.max(1))
    assert_array_equal(run_node("ArgMin", [x], [np.int64], axis=1, keepdims=0)[0], x.argmin(1))
    (y,) = run_node("ReduceLogSumExp", [x, [1]], keepdims=0)
    np.testing.assert_allclose(y, [-np.inf, np.nan, np.inf, 900 + np.log(2)], 1e-6)


@pytest.mark.gpu
def test_extremes_of_nothing():
    assert run_node("ReduceMax", [np.int8([])])[0] == -128
    assert run_node("ReduceMin", [np.uint64([])])[0] == 2**64 - 1
    with pytest.raises(Exception, match="is empty"):
        run_node("ArgMax", [np.float32([])], [np.int64])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*FLOATS, *map(np.dtype, ["f8", "i4", "u8"])], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"), [*LAYOUTS, ((2, 5000, 33), 1), ((4_200_001,), 0), ((5, 1), 1)], ids=str
)
def test_running_sums(dtype, shape, axis):
    x = np.random.default_rng(0).integers(0, 3, shape) - (dtype.kind != "u")
    for exclusive, reverse in itertools.product([0, 1], repeat=2):
        expected = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
        (y,) = run_node("CumSum", [x.astype(dtype), np.int32(axis)], exclusive=exclusive, reverse=reverse)
        assert_array_equal(wide(y), wide((expected - exclusive * x).astype(dtype)), strict=True)
