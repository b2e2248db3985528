"""The GPU's Resize and its relatives, against ONNX Runtime's CPU provider."""

import numpy as np
import pytest

from dense import check, every_float, on_gpu
from harness import F32
from single_node import normal

pytestmark = pytest.mark.gpu

MAPPINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
# A coordinate of up to 16 is rounded too, which weighs as much as several roundings of the values.
ROUNDINGS = 4


def resize(x, sizes=None, scales=None, roi=None, **attributes):
    inputs = [x, roi and np.float32(roi), scales and np.float32(scales)] + (
        [np.int64(sizes)] if sizes else []
    )
    check("Resize", inputs, roundings=ROUNDINGS, declare_shapes=True, **attributes)


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("sizes", [(18, 7), (4, 31)], ids=str)
def test_modes(mapping, mode, sizes):
    resize(normal((2, 3, 9, 14), F32), (2, 3, *sizes), mode=mode, coordinate_transformation_mode=mapping)


@every_float
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("shape", "scales"),
    [((2, 5, 6, 3), (1, 2, 1.5, 1)), ((1, 2, 3, 4, 5), (1, 1, 2, 2, 0.6)), ((1, 5, 4, 4), (1, 1, 1, 1))],
    ids=str,
)
def test_layouts(dtype, mode, shape, scales):
    resize(normal(shape, dtype), scales=scales, mode=mode)


@pytest.mark.parametrize(
    "attributes",
    [
        {"nearest_mode": "ceil"},
        {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"},
        {"nearest_mode": "round_prefer_ceil"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_smaller"},
    ],
    ids=str,
)
def test_attributes(attributes):
    resize(normal((1, 2, 16, 12), F32), (8, 4), axes=[2, 3], **attributes)


def test_crop_with_extrapolation():
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    roi = (0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8)
    resize(normal((1, 2, 8, 8), F32), (1, 2, 5, 6), roi=roi, mode="linear", **attributes)


@pytest.mark.parametrize(("operator", "opset", "scale"), [("Upsample", 9, 2.5), ("Resize", 10, 0.6)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_forms(operator, opset, scale, mode):
    inputs = [normal((1, 2, 7, 9), F32), np.float32([1, 1, 2, scale])]
    check(operator, inputs, roundings=ROUNDINGS, opset=opset, mode=mode)


def test_bytes_and_bad_scales():
    x = np.arange(24, dtype=np.uint8).reshape(1, 2, 3, 4)
    resize(x, scales=(1, 1, 2, 2))
    for scale in (np.nan, -1, 1e30):
        with pytest.raises(Exception, match="cannot be resized to"):
            on_gpu("Resize", [x, None, np.float32([1, 1, 1, scale])])
