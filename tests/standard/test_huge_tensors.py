"""Each family of kernels on more than 2^32 elements. The tensors are made and sampled on the GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from support import driver
from support.harness import make_model, open_session, run

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 65_539, 65_541
ROW, COLUMN = (np.random.default_rng(size).integers(0, 120, size, np.uint8) for size in (WIDTH, ROWS))
LAST = COLUMN[-3:, None] + ROW  # of the huge tensor, whose elements are COLUMN[i] + ROW[j]


def last_rows(operator, more_inputs, dtype, **attributes):
    constants = {f"c{i}": np.asarray(x) for i, x in enumerate(more_inputs)}
    nodes = [
        helper.make_node("Add", ["column", "row"], ["huge"]),
        helper.make_node(operator, ["huge", *constants], ["result"], **attributes),
        helper.make_node("Slice", ["result", "start", "end"], ["y"]),
    ]
    feeds = {"column": COLUMN[:, None], "row": ROW}
    inputs = {name: (x.dtype, [None] * x.ndim) for name, x in feeds.items()}
    bounds = {"start": np.int64([-3]), "end": np.int64([1 << 40])}
    model = make_model(nodes, inputs, {"y": (dtype, None)}, constants | bounds)
    return run(open_session(model, "gpu"), feeds)[0]


def test_every_family_reaches_the_last_element():
    if driver.free_bytes() < 4 * ROWS * WIDTH:
        pytest.skip("needs 17 GB of free GPU memory")
    for operator, more_inputs, expected, attributes in [
        ("Cast", [], LAST > 0, {"to": TensorProto.BOOL}),
        ("Transpose", [], ROW[-3:, None] + COLUMN, {}),
        ("Slice", [[-1], [0], [1], [-1]], LAST[:, :0:-1], {}),
        ("Pad", [[1, 2, 0, 0]], np.pad(LAST, [(0, 0), (2, 0)]), {}),
        ("GatherND", [[[-1, -1], [-3, 5], [-2, 0]]], LAST[[-1, -3, -2], [-1, 5, 0]], {}),
        ("ScatterND", [[[-2]], ROW[None]], np.stack([LAST[0], ROW, LAST[2]]), {}),
        ("ReduceMax", [[1]], LAST.max(1, keepdims=True), {}),
        ("ReduceMin", [[0]], COLUMN.min() + ROW[None], {}),
        ("ArgMax", [], LAST.argmax(1, keepdims=True), {"axis": 1}),
    ]:
        actual = last_rows(operator, more_inputs, expected.dtype, **attributes)
        assert_array_equal(actual, expected, operator, strict=True)


def test_an_index_past_32_bits():
    if driver.free_bytes() < 2 * ROWS * WIDTH:
        pytest.skip("needs 9 GB of free GPU memory")
    place = ROWS * WIDTH - 5
    nodes = [
        helper.make_node("OneHot", ["place", "depth", "values"], ["huge"]),
        helper.make_node("ArgMax", ["huge"], ["y"], axis=1, keepdims=0),
    ]
    constants = {"depth": np.array(ROWS * WIDTH), "values": np.uint8([3, 4])}
    model = make_model(nodes, {"place": (np.int64, [1])}, {"y": (np.int64, None)}, constants)
    assert run(open_session(model, "gpu"), {"place": np.array([place])})[0].item() == place
