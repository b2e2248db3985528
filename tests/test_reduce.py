"""ReduceSum, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import F16, F32
from single_node import FLOATS, normal, run_node, wide
from targets import RUNTIME, Target, on_gpu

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
