"""The GPU's Resize and its relatives, against ONNX Runtime's CPU provider."""

import numpy as np
import pytest

from support.dense import check, every_float, on_gpu
from support.harness import F32
from support.single_node import normal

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


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_scales_that_give_no_whole_size(mapping, mode):
    x = normal((2, 3, 9, 14), F32)
    resize(x, scales=(1, 1, 1.5, 0.6), mode=mode, coordinate_transformation_mode=mapping)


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


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    inputs = [normal((2, 5, 9, 14), F32), normal((2, 11, 6, 2), F32, 1)]
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check("GridSample", inputs, roundings=ROUNDINGS, **attributes)


@every_float
def test_grid_sample_of_a_volume(dtype):
    check(
        "GridSample", [normal((2, 3, 4, 5, 6), dtype), normal((2, 3, 7, 2, 3), dtype, 1)], roundings=ROUNDINGS
    )


def test_a_wild_grid_reads_nothing():
    grid = np.float32([1e30, -1e30, 3e9, 0]).reshape(1, 1, 2, 2)
    assert not on_gpu("GridSample", [normal((1, 2, 4, 4), F32), grid])[0].any()


@every_float
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align(dtype, sampling_ratio):
    boxes = np.array([[0, 0, 9, 9], [2.5, 1, 20, 7], [-4, 3, 5, 30]], dtype)
    inputs = [normal((2, 3, 10, 12), dtype), boxes, np.int64([1, 0, 1])]
    attributes = {
        "output_height": 3,
        "output_width": 4,
        "sampling_ratio": sampling_ratio,
        "spatial_scale": 0.5,
    }
    check("RoiAlign", inputs, roundings=ROUNDINGS, **attributes)
    with pytest.raises(Exception, match="index 2 is out of range"):
        on_gpu("RoiAlign", [*inputs[:2], np.int64([0, 2, 1])], **attributes)


@every_float
def test_deformable_convolution(dtype):
    shapes = [(2, 4, 9, 8), (6, 2, 3, 2), (2, 24, 5, 7), (6,), (2, 12, 5, 7)]
    inputs = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    check(
        "DeformConv", inputs, roundings=ROUNDINGS, group=2, offset_group=2, pads=[1, 0, 1, 0], strides=[2, 1]
    )
