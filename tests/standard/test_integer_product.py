"""MatMulInteger on the GPU, against NumPy in int64."""

import numpy as np
import pytest

from support.dense import on_gpu

pytestmark = pytest.mark.gpu

SHAPES = [
    ((1, 1), (1, 1)),
    ((37, 300), (300, 53)),
    ((3, 5, 64), (64, 32)),
    ((2, 1, 7, 20), (3, 20, 9)),
    ((20,), (2, 20, 9)),
    ((7, 20), (20,)),
    ((4, 0), (0, 3)),
    ((0, 5), (5, 3)),
]


def draw(rng, shape, dtype):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def multiply(*inputs):
    return on_gpu("MatMulInteger", list(inputs), [np.int32])[0]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("types", ["BB", "Bb", "bB", "bb"])
def test_shapes_and_signs(shapes, types, rng):
    a, b = (draw(rng, shape, dtype) for shape, dtype in zip(shapes, types, strict=True))
    p, q = (draw(rng, (), dtype) for dtype in types)
    np.testing.assert_array_equal(multiply(a, b), np.int64(a) @ np.int64(b))
    np.testing.assert_array_equal(multiply(a, b, p, q), (np.int64(a) - p) @ (np.int64(b) - q))


def test_zero_points_by_row_and_column(rng):
    a, b = draw(rng, (2, 7, 40), "B"), draw(rng, (2, 40, 9), "b")
    p, q = draw(rng, (2, 7, 1), "B"), draw(rng, (2, 1, 9), "b")
    expected = (np.int64(a) - p) @ (np.int64(b) - q)
    np.testing.assert_array_equal(multiply(a, b, p, q), expected)
    np.testing.assert_array_equal(multiply(a[0], b[0], p[0, :, 0], q[0, 0]), expected[0])
    with pytest.raises(Exception, match="the zero point of"):
        multiply(a, b, p[0, :3, 0])
