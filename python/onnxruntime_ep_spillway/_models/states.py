"""Tensors at fixed addresses on a device, and the recurrent states among them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper

from ..provider import Device
from .architectures import Shape

Layout = tuple[Shape, np.dtype[Any]]

_NVIDIA = 0x10DE


def _host_zeros(shape: Shape, dtype: np.dtype[Any]) -> ort.OrtValue:
    raw = np.zeros(shape, f"u{dtype.itemsize}")  # the runtime takes no array of bfloat16
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(raw, helper.np_dtype_to_tensor_dtype(dtype))


def allocate(device: Device, shape: Shape, dtype: np.dtype[Any]) -> ort.OrtValue:
    if device.kind == "cpu":
        return ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype))
    element_type = helper.np_dtype_to_tensor_dtype(dtype)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type, "gpu", device.index, _NVIDIA)
    if not value.data_ptr():  # a plugin's allocator can only fail by returning null
        raise MemoryError("out of device memory")
    return value


class States:
    """Runs update these in place and cannot be undone, so one earlier copy is kept to return to.

    A position counts the tokens that a state has taken in. It is None while the contents are unknown.
    """

    def __init__(self, device: Device, layouts: Mapping[tuple[str, str], Layout]) -> None:
        self._device, self._layouts = device, list(layouts.values())
        self.values = {names: allocate(device, *layout) for names, layout in layouts.items()}
        self._saved = [allocate(device, *layout) for layout in self._layouts]
        self.position: int | None = None
        self._saved_position: int | None = None

    def reachable(self, limit: int) -> int:
        """The latest position up to `limit` from which a run can continue."""
        if not self.values:
            return limit
        return max(
            each for each in (0, self.position, self._saved_position) if each is not None and each <= limit
        )

    def rewind(self, position: int) -> None:
        """`position` must be reachable."""
        if not self.values or position == self.position:
            return
        self.position = None
        if position != self._saved_position:
            self._saved_position = None
            self._copy([_host_zeros(*layout) for layout in self._layouts], self._saved)
            self._saved_position = 0
        self._copy(self._saved, list(self.values.values()))
        self.position = position

    def save(self) -> None:
        self._saved_position = None
        self._copy(list(self.values.values()), self._saved)
        self._saved_position = self.position

    def _copy(self, sources: list[ort.OrtValue], targets: list[ort.OrtValue]) -> None:
        if self._device.kind == "gpu":
            ort.copy_tensors(sources, targets)
        else:  # the runtime's own copy does not serve the host
            for source, target in zip(sources, targets, strict=True):
                target.update_inplace(source.numpy())
