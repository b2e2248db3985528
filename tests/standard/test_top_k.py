"""The GPU's TopK against a stable sort."""

import numpy as np
import pytest
from onnx import helper

from support.harness import F32, make_model, open_session, run
from support.single_node import FLOATS, normal, wide

pytestmark = pytest.mark.gpu


def top_k(x, count, **attributes):
    node = helper.make_node("TopK", ["x", "k"], ["values", "indices"], **attributes)
    outputs = {"values": (x.dtype, None), "indices": (np.int64, None)}
    model = make_model([node], {"x": (x.dtype, x.shape)}, outputs, {"k": np.int64([count])}, opset=24)
    return run(open_session(model, "gpu"), {"x": x})


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("width", "count"), [(1, 1), (40, 40), (999, 3), (8192, 256), (8193, 7), (151_936, 64), (300_001, 256)]
)
def test_the_best_come_in_order_and_ties_go_to_the_lower_index(dtype, largest, width, count):
    rows = [
        normal(width, F32),
        np.zeros(width),
        np.arange(width) % 1024 // 4,
        np.linspace(-9, 9, width),
        np.full(width, -np.inf),
    ]
    x = np.stack(rows).astype(dtype)[None]
    expected = np.argsort(-wide(x) if largest else wide(x), kind="stable")[..., :count]
    values, indices = top_k(x, count, largest=largest)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, -1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("width", "count"), [(8, 8), (40, 1), (256, 5)])
def test_very_many_short_rows(dtype, largest, width, count, rng):
    numbers = np.concatenate([normal(300, F32), [0, -0.0, np.inf, -np.inf, np.nan]]).astype(dtype)
    x = rng.choice(numbers, (25_001, width))
    order = np.nan_to_num(wide(x), nan=2e300, posinf=1e300, neginf=-1e300)
    expected = np.argsort(-order if largest else order, kind="stable")[:, :count]
    values, indices = top_k(x, count, largest=largest)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(wide(values), wide(np.take_along_axis(x, expected, -1)))


def test_nan_is_the_largest():
    x = normal(5000, F32)
    x[[4321, 17]] = np.nan, np.inf
    for count in (2, 300):
        assert top_k(x, count)[1][:2].tolist() == [4321, 17]


@pytest.mark.parametrize("dtype", [*FLOATS, *map(np.dtype, ["f8", "i1", "u2", "i8"])], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [
        ((3, 300), 1, 257),
        ((301, 5), 1, 2),
        ((2, 70, 9), 1, 70),
        ((2, 11_000), 1, 11_000),
        ((9000, 2), 0, 3),
        ((4, 2), 0, 0),
    ],
    ids=str,
)
def test_any_count_axis_and_type(dtype, shape, axis, count):
    x = np.round(normal(shape, F32) * 20 + 99 * (dtype.kind == "u")).astype(dtype)
    for largest in (0, 1):
        expected = np.argsort(-wide(x) if largest else wide(x), axis, kind="stable").take(
            np.arange(count), axis
        )
        values, indices = top_k(x, count, largest=largest, axis=axis)
        np.testing.assert_array_equal(indices, expected)
        np.testing.assert_array_equal(values, np.take_along_axis(x, expected, axis))
