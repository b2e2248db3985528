"""The kernels that Pad, the block operators and TopK take for large tensors with short rows."""

import numpy as np
import pytest

from support.harness import F16, F32, open_session, run
from support.single_node import node_model

pytestmark = pytest.mark.gpu

TYPES = [np.dtype(np.uint8), F16, np.dtype(np.int64)]


def on_gpu(operator, inputs, types, **attributes):
    model, feeds = node_model(operator, inputs, types, **attributes)
    return run(open_session(model, "gpu"), feeds)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("width", [30, 300])
def test_padding_the_last_axis(width, mode, dtype, rng):
    x = rng.integers(1, 200, (3, 9, width)).astype(dtype)
    (actual,) = on_gpu("Pad", [x, np.array([0, 2, 45, 1, 0, -3]), dtype.type(7)], [dtype], mode=mode)
    filler = {"constant_values": 7} if mode == "constant" else {}
    np.testing.assert_array_equal(actual, np.pad(x[..., :-3], [(0, 1), (2, 0), (45, 0)], mode, **filler))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("side", "width"), [(2, 32), (4, 12), (3, 16), (2, 15)])
def test_blocks(side, width, dtype, rng):
    x = rng.integers(0, 200, (2, 8 * side * side, 75, width)).astype(dtype)
    expected = x.reshape(2, side, side, 8, 75, width).transpose(0, 3, 4, 1, 5, 2).reshape(2, 8, 75 * side, -1)
    np.testing.assert_array_equal(on_gpu("DepthToSpace", [x], [dtype], blocksize=side)[0], expected)
    np.testing.assert_array_equal(on_gpu("SpaceToDepth", [expected], [dtype], blocksize=side)[0], x)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("width", "count"), [(1, 1), (32, 32), (100, 8), (129, 32), (256, 5)])
def test_top_k_of_short_rows(width, count, largest, rng):
    x = rng.choice(np.array([*range(-20, 20), np.inf, -np.inf], F32), (301, width))  # with many ties
    values, indices = on_gpu("TopK", [x, np.array([count])], [F32, np.dtype(np.int64)], largest=largest)
    expected = np.argsort(-x if largest else x, kind="stable")[:, :count]
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))
