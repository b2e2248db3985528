"""Gathers, scatters and other copies in every size of element, against ONNX Runtime's CPU provider."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.harness import BF16, F16, F32
from support.single_node import normal, run_node, wide
from support.targets import Target

pytestmark = pytest.mark.gpu

every_size = pytest.mark.parametrize("dtype", [np.dtype(np.uint8), BF16, F32, np.dtype(np.int64)], ids=str)
HUGE = 1 << 62


def data(*shape, most=251):
    """Float32 inputs stand for the type under test, which holds them exactly."""
    return np.random.default_rng(len(shape)).integers(0, most, shape).astype(F32)


def indices(bound, *shape):
    return np.random.default_rng(bound).integers(-bound, bound, shape)


def check(dtype, operator, inputs, opset=24, result=None, **attributes):
    (expected,) = Target("runtime", F32).run(operator, inputs, [result or F32], opset=opset, **attributes)
    typed = [x.astype(dtype) if getattr(x, "dtype", 0) == F32 else x for x in inputs]
    (actual,) = run_node(operator, typed, [result or dtype], opset=opset, **attributes)
    assert_array_equal(wide(actual), wide(expected), f"{operator} {attributes}", strict=True)


@every_size
def test_large_transposes(dtype):
    x = data(3, 131, 5, 67)
    for order in [(0, 2, 3, 1), (3, 2, 1, 0), (0, 2, 1, 3), (1, 3, 0, 2)]:
        check(dtype, "Transpose", [x], perm=order)
    check(dtype, "Slice", [x, [-1, 1], [-999, 66], [1, 3], [-1, 1]])


@every_size
def test_repeating(dtype):
    for shape in ([3, 1, 4, 1], [1], [0, 1, 1, 1]):
        check(dtype, "Expand", [data(5, 1, 24), shape])
    check(dtype, "Expand", [data(5, 1), [5, 33]])
    for repeats in ([2, 3, 2], [1, 1, 1], [4, 1, 0]):
        check(dtype, "Tile", [data(5, 1, 24), repeats])


@every_size
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks(dtype, mode):
    x = data(2, 18, 5, 7)
    check(dtype, "DepthToSpace", [x], blocksize=3, mode=mode)
    (spread,) = run_node("DepthToSpace", [x.astype(dtype)], opset=28, blocksize=3, mode=mode)
    assert_array_equal(wide(run_node("SpaceToDepth", [spread], opset=28, blocksize=3, mode=mode)[0]), x)


@every_size
def test_gathers(dtype):
    x = data(5, 7, 24)
    for axis in range(3):
        check(dtype, "GatherElements", [x, indices(x.shape[axis], 4, 7, 9).astype(np.int32)], axis=axis)
    for batch, shape in [(0, (9, 1)), (0, (2, 3, 3)), (1, (5, 4, 1)), (2, (5, 7, 1)), (0, (0, 2))]:
        check(dtype, "GatherND", [x, indices(5, *shape)], batch_dims=batch)
    check(dtype, "Gather", [data(301, 999), indices(999, 701)], axis=1)


@every_size
def test_scatters(dtype):
    x = data(5, 7, 24)
    rows = np.argsort(normal((4, 7, 9), F32), 1)[:, :3] - 3
    check(dtype, "ScatterElements", [x, rows, data(4, 3, 9)], axis=1)
    check(dtype, "ScatterND", [x, np.array([[4, -1], [0, 2]]), data(2, 24)])
    check(dtype, "TensorScatter", [data(2, 3, 9, 8), data(2, 3, 4, 8) // 2, np.array([5, 0])])
    check(dtype, "TensorScatter", [x, data(5, 3, 24), np.array([0, 5, 6, 7, 99])], mode="circular")


@pytest.mark.parametrize("dtype", [F16, BF16, F32, *map(np.dtype, ["i1", "u2", "i4", "i8", "f8"])], ids=str)
@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_that_meet(dtype, reduction):
    x = data(5, 33, most=3)
    check(dtype, "ScatterElements", [x, indices(33, 5, 25), data(5, 25, most=3)], axis=1, reduction=reduction)
    check(dtype, "ScatterND", [x, indices(5, 8, 1), data(8, 33, most=3)], reduction=reduction)


@every_size
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(dtype, mode):
    x = data(5, 7, 24)
    for pads in ([1, 2, 3, 4, 0, 5], [0, 3, 0, 0, 1, 0], [0] * 6):
        check(dtype, "Pad", [x, pads, np.float32(7)], mode=mode)
    cropped = run_node("Pad", [x.astype(dtype), [-2, 3, 1, -20], None, [1, -1]], mode=mode)[0]
    assert_array_equal(wide(cropped), np.pad(x[:, 2:, :4], [(0, 0), (0, 1), (3, 0)], mode))
    beyond = run_node("Pad", [x.astype(dtype), [13, 11], None, [0]], mode=mode)[0]
    assert_array_equal(wide(beyond), np.pad(x, [(13, 11), (0, 0), (0, 0)], mode))


@every_size
def test_masks_and_reversals(dtype):
    x = data(5, 7, 24)
    for upper, k in itertools.product([0, 1], [-99, -2, 0, 3]):
        check(dtype, "Trilu", [x, np.int64(k)], upper=upper)
    check(dtype, "ReverseSequence", [x, [1, 7, 2, 4, 6]], opset=28, batch_axis=0, time_axis=1)
    check(dtype, "ReverseSequence", [x, [1, 5, 2, 4, 3, 5, 1]], opset=28)


@every_size
def test_selection_by_value(dtype):
    x = data(5, 71, 240, most=2)
    check(dtype, "NonZero", [x], result=np.int64)
    check(dtype, "NonZero", [x * 0], result=np.int64)
    for axis, length in [(0, 3), (1, 71), (-1, 240), (None, 9999)]:
        check(dtype, "Compress", [data(5, 71, 240), normal(length, F32) > 0], opset=28, axis=axis)


@every_size
def test_one_hot(dtype):
    chosen = indices(12, 5, 7)
    for axis in (0, 1, -1):
        (y,) = run_node(
            "OneHot", [chosen, np.int32(9), np.array([3, 5], dtype)], [dtype], opset=28, axis=axis
        )
        hot = np.where(chosen < 0, chosen + 9, chosen)[..., None] == np.arange(9)
        assert_array_equal(wide(y), np.moveaxis(np.where(hot, 5.0, 3.0), -1, axis), strict=True)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, *map(np.dtype, ["i2", "i4", "i8", "f8"])], ids=str)
def test_range(dtype):
    for bounds in [(3, 250, 7), (10, -9, -2), (5, 5, 1), (5, 9, -1)]:
        (y,) = run_node("Range", [np.array(number, dtype) for number in bounds], opset=27)
        assert_array_equal(wide(y), wide(np.arange(*bounds)), strict=True)


def test_old_opsets_have_attributes():
    x = data(4, 1, 6)
    check(F16, "Squeeze", [x], opset=11, axes=[1])
    check(F16, "Unsqueeze", [x], opset=11, axes=[0, -1])
    check(F16, "Slice", [x], opset=9, starts=[1], ends=[5], axes=[2])
    check(F32, "Pad", [x], opset=10, pads=[1, 0, 2, 0, 0, 1], value=1.5)
    check(F32, "ReduceMean", [x], opset=11, axes=[0])
    assert [y.shape[2] for y in run_node("Split", [x], [F32] * 2, opset=11, axis=2, split=[1, 5])] == [1, 5]


def test_split_by_number_takes_an_empty_split():
    for x, split in [(data(7), None), (data(7), np.int64([])), (data(0), None)]:
        parts = run_node("Split", [x, split], [F32] * 3, num_outputs=3)
        for actual, expected in zip(parts, np.split(x, [3, 6]), strict=True):
            assert_array_equal(actual, expected)


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize(("most", "floor"), [(9999, None), (300, 0.5), (3, -9), (0, 0)])
def test_non_max_suppression(centered, most, floor):
    corners = normal((2, 2500, 2), F32, 1) * 9
    sizes = abs(normal((2, 2500, 2), F32, 2)) + 1
    boxes = np.concatenate([corners, sizes if centered else corners - sizes], -1)
    limits = [np.int64([most]), np.float32([0.3]), None if floor is None else np.float32([floor])]
    inputs = [boxes, normal((2, 3, 2500), F32, 3), *limits]
    check(F32, "NonMaxSuppression", inputs, result=np.int64, center_point_box=centered)


@pytest.mark.parametrize(
    ("operator", "more_inputs", "attributes"),
    [
        ("Abs", [], {}),
        ("Transpose", [], {}),
        ("Flatten", [], {}),
        ("Trilu", [], {}),
        ("Tile", [[2, 2, 2]], {}),
        ("Pad", [[1, 1, 1, 1, 1, 1]], {}),
        ("Gather", [[1]], {}),
        ("GatherElements", [np.zeros((2, 0, 3), int)], {}),
        ("ScatterND", [[[1]], data(1, 0, 3)], {}),
        ("CumSum", [np.int64(1)], {}),
        ("ReduceSum", [[1]], {}),
        ("ReduceMax", [[0]], {}),
        ("Compress", [np.ones(2, bool)], {"axis": 0}),
        ("ReverseSequence", [np.int64([])], {}),
    ],
)
def test_empty_tensors(operator, more_inputs, attributes):
    check(F16, operator, [data(2, 0, 3), *more_inputs], **attributes)


@pytest.mark.parametrize(
    ("operator", "more_inputs", "attributes", "message"),
    [
        ("GatherElements", [[[0, -5]]], {}, "index -5 is out of range"),
        ("GatherElements", [np.zeros((1, 7), int)], {}, "reaches past"),
        ("GatherND", [[[1, HUGE]]], {}, f"index {HUGE} is out of range"),
        ("GatherND", [[[0, 0, 0]]], {}, "do not suit|must not be larger"),
        ("ScatterElements", [[[4]], data(1, 1)], {}, "index 4 is out of range"),
        ("ScatterElements", [[[1]], data(1, 2)], {}, r"updates must be \[1, 1\]"),
        ("ScatterND", [[[-HUGE]], data(1, 6)], {"reduction": "add"}, "is out of range"),
        ("ScatterND", [[[0]], data(1, 6)], {"reduction": "mean"}, "reduction must be one of"),
        ("TensorScatter", [data(4, 2), [0, 0, 5, 0]], {"axis": 1}, "sequence is 5"),
        ("TensorScatter", [data(4, 2), [0, -1, 0, 0]], {"axis": 1, "mode": "circular"}, "sequence is -1"),
        ("TensorScatter", [data(4, 7)], {"axis": 1}, "does not fit"),
        ("ReverseSequence", [[1, 1, 1, 5, 1, 1]], {}, "sequence is 5"),
        ("Pad", [[0, 0, 0]], {}, "pads must be 4 numbers"),
        ("Pad", [[-5, 0, 0, 0]], {}, "output is -1"),
        ("Pad", [[-4, 0, 1, 0]], {"mode": "edge"}, "empty tensor"),
        ("Pad", [[HUGE, 0, HUGE, 0]], {}, "overflows"),
        ("Tile", [[HUGE, 1]], {}, "overflows"),
        ("Tile", [[1 << 31, 1 << 31]], {}, "overflows"),
        ("Tile", [[-1, 1]], {}, "repeats is -1"),
        ("Expand", [[HUGE, 4, 6]], {}, "overflows"),
        ("Expand", [[-2, 4, 6]], {}, "output is -2"),
        ("Expand", [[1 << 40, 4, 6]], {}, "memory"),
        ("Reshape", [[HUGE, 4, 6]], {}, "overflows"),
        ("CumSum", [np.int64(2)], {}, "axis 2 is out of range"),
    ],
)
def test_bad_arguments_are_errors(operator, more_inputs, attributes, message):
    with pytest.raises(Exception, match=message):
        run_node(operator, [data(4, 6), *more_inputs], opset=24, **attributes)


@pytest.mark.parametrize(
    ("operator", "inputs", "message"),
    [
        ("ConstantOfShape", [[HUGE, 4]], "overflows"),
        ("Range", [np.float32(0), np.float32(1), np.float32(0)], "delta is 0"),
        ("Range", [np.float32(0), np.float32(np.inf), np.float32(1)], "too long"),
        ("OneHot", [[0], np.int64(0), data(2)], "depth must be positive"),
        ("OneHot", [[0, 1], np.int64(HUGE), data(2)], "overflows"),
    ],
)
def test_impossible_sizes_are_errors(operator, inputs, message):
    with pytest.raises(Exception, match=message):
        run_node(operator, inputs, [F32])
