"""The GPU's shape operators, against NumPy's indexing."""

import itertools

import numpy as np
import pytest
from onnx import helper

from support.harness import F16, make_model, open_session, run
from support.single_node import run_node

pytestmark = pytest.mark.gpu

every_size = pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
LARGEST = np.iinfo(np.int64).max


def distinct(*shape, dtype="float16"):
    return (np.arange(np.prod(shape)) % 2039).reshape(shape).astype(dtype)


def check(operator, inputs, *expected, **attributes):
    outputs = run_node(operator, inputs, [np.asarray(e).dtype for e in expected], **attributes)
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize("opset", [13, 21, 25])
def test_views(opset):
    x = distinct(2, 1, 6, 1)
    check("Identity", [x], x, opset=opset)
    check("Reshape", [x, [0, -1, 3]], x.reshape(2, 2, 3), opset=opset)
    check("Squeeze", [x], x.reshape(2, 6), opset=opset)
    check("Squeeze", [x, [-1]], x.reshape(2, 1, 6), opset=opset)
    check("Unsqueeze", [x, [-2, 0]], x.reshape(1, 2, 1, 6, 1, 1), opset=opset)
    check("Shape", [x], np.array([2, 1, 6, 1]), opset=opset)


def test_views_between_kernels():
    """Here the runtime places a view in its input's buffer, and Shape's result never leaves the host."""
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Transpose", ["x"], ["transposed"]),
        helper.make_node("Reshape", ["transposed", "shape"], ["reshaped"]),
        helper.make_node("Identity", ["reshaped"], ["same"]),
        helper.make_node("Sub", ["same", "x"], ["y"]),
    ]
    x = distinct(30, 50)
    session = open_session(make_model(nodes, {"x": (F16, [None, None])}, {"y": (F16, None)}), "gpu")
    np.testing.assert_array_equal(run(session, {"x": x})[0], x.T.reshape(x.shape) - x)


def test_reshape_allows_zero():
    check("Reshape", [distinct(0, 3), [3, 0]], distinct(3, 0), allowzero=1)


@pytest.mark.parametrize(("start", "end"), [(1, 3), (-2, 99), (-99, -1), (2, 1)])
def test_part_of_a_shape(start, end):
    check("Shape", [distinct(2, 3, 4, 5)], np.array([2, 3, 4, 5])[start:end], start=start, end=end)


@every_size
def test_transpose(dtype):
    x = distinct(3, 5, 24, dtype=dtype)
    check("Transpose", [x], x.T)
    for order in itertools.permutations(range(3)):
        check("Transpose", [x], x.transpose(order), perm=order)


@every_size
def test_slice(dtype):
    x = distinct(4, 5, 32, dtype=dtype)
    check("Slice", [x, [1, 2], [3, LARGEST]], x[1:3, 2:])
    check("Slice", [x, [16], [32], [-1]], x[..., 16:])
    check("Slice", [x, np.int32([1]), np.int32([17]), np.int32([2])], x[..., 1:17])
    check("Slice", [x, [-1, 1], [-LARGEST - 1, 30], [0, 2], [-1, 3]], x[::-1, :, 1:30:3])
    check("Slice", [x, [99, 3], [0, -99], [2, 1], [-2, -LARGEST - 1]], x[:, 3:4, :0:-2])
    check("Slice", [x, [3], [1]], x[3:1])


@every_size
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_and_split(dtype, axis):
    x = distinct(10, 10, 10, dtype=dtype)
    parts = np.split(x, [1, 1, 9], axis)
    check("Concat", parts, x, axis=axis)
    check("Split", [x, [1, 0, 8, 1]], *parts, axis=axis)
    check("Split", [x], *np.split(x, 2, axis), axis=axis, opset=13)
    check("Split", [x], *np.split(x, [4, 8], axis), axis=axis, num_outputs=3)


@every_size
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather(dtype, axis):
    x = distinct(5, 7, 24, dtype=dtype)
    for indices in (np.int32([[4, 0, -5], [-1, 2, 2]]), np.int64(3), np.int64([])):
        check("Gather", [x, indices], x.take(indices, axis), axis=axis)


@pytest.mark.parametrize(
    ("operator", "more_inputs", "message"),
    [
        ("Gather", [[0, 4]], "index 4 is out of range"),
        ("Gather", [[-5]], "index -5 is out of range"),
        ("Gather", [[1 << 32]], "index 4294967296 is out of range"),
        ("Reshape", [[5, -1]], r"cannot reshape \[4, 6\]"),
        ("Reshape", [[-1, -1]], r"cannot reshape \[4, 6\]"),
        ("Squeeze", [[1]], "is not 1"),
        ("Unsqueeze", [[1, -3]], "axis 1 is given twice"),
        ("Slice", [[0], [1], [2]], "axis 2 is out of range"),
        ("Slice", [[0], [1], [0], [0]], "a step is 0"),
        ("Split", [[5]], "cannot split 4"),
    ],
)
def test_bad_arguments_are_errors(operator, more_inputs, message):
    with pytest.raises(Exception, match=message):
        run_node(operator, [distinct(4, 6), *more_inputs])
