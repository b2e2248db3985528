"""The GPU's convolutions and pools, against ONNX Runtime's CPU provider."""

import numpy as np
import pytest

from support.dense import EXACT, check, check_replay, every_float, on_cpu, on_gpu
from support.harness import F16, F32, assert_close, open_session, run
from support.single_node import ROUNDING, node_model, normal

pytestmark = pytest.mark.gpu


def layer(x, w, dtype, channels=None):
    return [normal(x, dtype, 1), normal(w, dtype, 2), normal(channels or w[0], dtype, 3)]


@every_float
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 16, 14, 14), (32, 16, 3, 3), {"pads": [1] * 4}),
        ((1, 3, 31, 29), (7, 3, 7, 5), {"pads": [3, 2, 3, 2], "strides": [2, 3]}),
        ((2, 8, 10, 10), (8, 1, 3, 3), {"group": 8, "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((2, 8, 10, 9), (6, 4, 2, 4), {"group": 2, "auto_pad": "SAME_LOWER"}),
        ((1, 4, 9, 9), (4, 4, 3, 3), {"dilations": [2, 3], "pads": [0, 7, 4, 1]}),
        ((1, 4, 3, 3), (4, 4, 1, 1), {"pads": [2] * 4}),
        ((2, 80, 50), (24, 80, 3), {"pads": [1, 1], "strides": [2]}),
        ((1, 4, 5, 6, 7), (3, 4, 2, 3, 3), {"pads": [1, 0, 1, 0, 0, 1]}),
    ],
    ids=str,
)
def test_conv(dtype, x, w, attributes):
    check("Conv", layer(x, w, dtype), **attributes)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 8, 7, 6), (8, 16, 3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 0]}),
        ((2, 8, 7, 6), (8, 3, 3, 2), {"group": 2, "pads": [2, 0, 0, 1], "dilations": [2, 1]}),
        ((1, 4, 5, 5), (4, 2, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 4, 5, 5), (4, 2, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ((1, 4, 3, 3), (4, 2, 3, 3), {"strides": [3, 2], "output_shape": [10, 6]}),
        ((2, 16, 20), (16, 8, 16), {"strides": [8], "pads": [4, 4]}),
        ((1, 2, 3, 4, 5), (2, 3, 2, 2, 2), {"strides": [2, 2, 2]}),
    ],
    ids=str,
)
def test_conv_transpose(dtype, x, w, attributes):
    check("ConvTranspose", layer(x, w, dtype, w[1] * attributes.get("group", 1)), **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.1]), ("Clip", [-1.0, 6.0]), ("HardSigmoid", [0.1, 0.4])],
)
def test_fused_conv(activation, parameters):
    inputs = [*layer((2, 4, 7, 7), (6, 4, 1, 1), F32), normal((2, 6, 7, 7), F32, 4)]
    extra = {"activation_params": parameters} if parameters else {}
    check("com.microsoft::FusedConv", inputs, activation=activation, **extra)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cudnn_conv_algo_search": "EXHAUSTIVE"},
        {"cudnn_conv_algo_search": "DEFAULT"},
        {"cudnn_conv_use_max_workspace": "0", "cudnn_conv1d_pad_to_nc1d": "1"},
    ],
    ids=str,
)
def test_cudnn_options_with_and_without_a_graph(dtype, options):
    for way in (check, check_replay):
        way("Conv", layer((2, 16, 40), (24, 16, 3), dtype), options=EXACT | options, pads=[1, 1])


def test_use_tf32_decides_the_precision():
    inputs = layer((4, 64, 28, 28), (64, 64, 3, 3), F32)
    check("Conv", inputs)
    (fast,) = on_gpu("Conv", inputs, options={})
    assert_close(fast, on_cpu("Conv", inputs)[0], 2 * ROUNDING[F16])
    assert not np.array_equal(fast, on_gpu("Conv", inputs)[0])


def test_more_shapes_than_the_cache_holds():
    weights = np.ones((1, 1, 1), F32)
    session = open_session(node_model("Conv", [weights, weights])[0], "gpu", provider_options=EXACT)
    for length in [*range(1, 270), 1]:
        x = normal((1, 1, length), F32)
        np.testing.assert_array_equal(run(session, {"in0": x, "in1": weights})[0], x)


def test_empty_and_unfit_inputs():
    assert on_gpu("Conv", layer((0, 4, 5, 5), (6, 4, 3, 3), F32))[0].shape == (0, 6, 3, 3)
    assert on_gpu("MaxPool", [normal((0, 4, 5, 5), F32)], kernel_shape=[2, 2])[0].shape == (0, 4, 4, 4)
    with pytest.raises(Exception, match="do not fit an input"):
        on_gpu("Conv", layer((1, 4, 5, 5), (6, 3, 3, 3), F32))
    with pytest.raises(Exception, match="does not fit the padded input"):
        on_gpu("Conv", layer((1, 4, 2, 5), (6, 4, 3, 3), F32))


WINDOWS = [
    ((2, 3, 17, 16), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    ((2, 3, 12, 11), {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1}),
    ((1, 2, 9, 9), {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 2, 1, 0]}),
    ((1, 2, 9, 8), {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((3, 2, 30), {"kernel_shape": [5], "strides": [3]}),
    ((1, 2, 5, 6, 7), {"kernel_shape": [2, 3, 2], "strides": [2, 1, 3], "pads": [1, 1, 0, 0, 1, 1]}),
    ((2, 3, 7, 7), {"kernel_shape": [7, 7]}),
]


@every_float
@pytest.mark.parametrize(("shape", "window"), WINDOWS, ids=str)
def test_pools(dtype, shape, window):
    x = [normal(shape, dtype)]
    check("MaxPool", x, roundings=0, **window)
    check("MaxPool", x, [dtype, np.int64], roundings=0, storage_order=int(dtype == F32), **window)
    check("AveragePool", x, count_include_pad=int(dtype == F32), **window)
    check("LpPool", x, p=2 + (dtype == F32), **window)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_max_pool_of_bytes(dtype):
    check(
        "MaxPool", [np.random.default_rng(0).integers(256, size=(2, 3, 9, 9)).astype(dtype)], **WINDOWS[0][1]
    )


@every_float
@pytest.mark.parametrize("operator", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize("shape", [(3, 50, 7, 7), (1, 2, 130, 100), (2, 3, 1)], ids=str)
def test_global_pools(dtype, operator, shape):
    check(operator, [normal(shape, dtype) + dtype.type(1)])


def test_a_maximum_keeps_nan():
    x = np.float32([[[1, np.nan, 3, -np.inf, -np.inf]]])
    (y,) = on_gpu("MaxPool", [x], kernel_shape=[2])
    np.testing.assert_array_equal(y, [[[np.nan, np.nan, 3, -np.inf]]])
    assert np.isnan(on_gpu("GlobalMaxPool", [x])[0])
