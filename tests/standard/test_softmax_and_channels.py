"""The GPU's softmax and its normalizations of channels."""

import numpy as np
import pytest

from support.dense import check, check_replay, every_float, on_gpu
from support.harness import F16, F32, assert_close
from support.single_node import ROUNDING, normal, wide

pytestmark = pytest.mark.gpu


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@every_float
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((37, 2), 1),
        ((37, 128), 1),
        ((5, 77), 1),
        ((3, 1500), 1),
        ((2, 51865), 1),
        ((2, 40000), 1),
        ((3, 700, 5), 1),
        ((2, 21, 20000), 1),
    ],
    ids=str,
)
def test_softmax(dtype, shape, axis):
    x = normal(shape, dtype) + dtype.type(100)
    expected = log_softmax(wide(x), axis)
    assert_close(on_gpu("LogSoftmax", [x], axis=axis)[0], expected, ROUNDING[dtype])
    # Small probabilities are subnormal in float16.
    bound = ROUNDING[dtype] * (4 if dtype == F16 and shape[axis] > 10000 else 1)
    assert_close(on_gpu("Softmax", [x], axis=axis)[0], np.exp(expected), bound)


def test_softmax_of_masked_and_empty_rows_and_before_opset_13():
    (y,) = on_gpu("Softmax", [np.float32([[0, -np.inf, 0, -np.inf]])])
    np.testing.assert_array_equal(y, [[0.5, 0, 0.5, 0]])
    assert on_gpu("Softmax", [np.zeros((3, 0), F32)])[0].shape == (3, 0)
    check("Softmax", [normal((2, 3, 4), F32)], opset=11)
    check_replay("Softmax", [normal((9, 64), F16)])


@pytest.mark.parametrize(("bias", "inner"), [((2, 1, 1, 12), 1), ((1, 1, 5, 12), 0), ((2, 3, 5, 12), 0)])
def test_bias_softmax(bias, inner):
    x, b = normal((2, 3, 5, 12), F16, 1), normal(bias, F16, 2)
    (y,) = on_gpu("com.microsoft::BiasSoftmax", [x, b], axis=3, is_inner_broadcast=inner)
    assert_close(y, np.exp(log_softmax(wide(x) + wide(b), -1)), ROUNDING[F16])


@every_float
@pytest.mark.parametrize("shape", [(2, 6, 7, 7), (1, 3, 5), (8, 6), (2, 4, 100, 90)], ids=str)
def test_batch_normalization(dtype, shape):
    scale, bias, mean, root = (normal(shape[1], dtype, seed) for seed in range(1, 5))
    inputs = [normal(shape, dtype), scale, bias, mean, root * root]
    check("BatchNormalization", inputs, epsilon=0.01)
    check_replay("BatchNormalization", inputs, epsilon=0.01)


@every_float
@pytest.mark.parametrize("shape", [(2, 6, 7, 7), (1, 4, 3), (2, 4, 100, 90)], ids=str)
@pytest.mark.parametrize("groups", [None, 2])
def test_instance_and_group_normalization(dtype, shape, groups):
    x, scale, bias = (
        normal(shape, dtype) + dtype.type(3),
        normal(shape[1], dtype, 1),
        normal(shape[1], dtype, 2),
    )
    rows = wide(x).reshape(shape[0], groups or shape[1], -1)
    rows = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    expected = (rows.reshape(*shape[:2], -1) * wide(scale)[:, None] + wide(bias)[:, None]).reshape(shape)
    name, attributes = (
        ("GroupNormalization", {"num_groups": groups}) if groups else ("InstanceNormalization", {})
    )
    assert_close(on_gpu(name, [x, scale, bias], **attributes)[0], expected, 2 * ROUNDING[dtype])


@every_float
def test_local_response_normalization(dtype):
    check("LRN", [normal((2, 9, 5, 4), dtype)], size=5, alpha=0.5, beta=0.6, bias=2.0)
