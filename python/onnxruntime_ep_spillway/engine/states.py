"""Tensors at fixed addresses on a device, and the recurrent states among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper

from ..families.architectures import Shape
from ..provider import Device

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


@dataclass
class _Copy:
    values: list[ort.OrtValue]
    position: int | None = None


class States:
    """Runs update these in place and cannot be undone, so earlier copies are kept to return to.

    One is for the next turn of a chat. If `speculative`, a second is for a draft that may be rejected.
    A position counts the tokens that a state has taken in. It is None while the contents are unknown.
    """

    def __init__(self, device: Device, layouts: Mapping[tuple[str, str], Layout], speculative: bool) -> None:
        self._device, self._layouts = device, list(layouts.values())
        self.values = {names: allocate(device, *layout) for names, layout in layouts.items()}
        self._copies = [
            _Copy([allocate(device, *layout) for layout in self._layouts]) for _ in range(1 + speculative)
        ]
        self.position: int | None = None

    def reachable(self, limit: int) -> int:
        """The latest position up to `limit` from which a run can continue."""
        if not self.values:
            return limit
        known = (0, self.position, *(copy.position for copy in self._copies))
        return max(each for each in known if each is not None and each <= limit)

    def rewind(self, position: int) -> None:
        """`position` must be reachable."""
        if not self.values or position == self.position:
            return
        self.position = None
        for copy in self._copies:
            if (copy.position or 0) > position:  # other tokens will come before it
                copy.position = None
        source = next((copy for copy in self._copies if copy.position == position), self._copies[0])
        if source.position != position:
            self._copy([_host_zeros(*layout) for layout in self._layouts], source.values)
            source.position = 0
        self._copy(source.values, list(self.values.values()))
        self.position = position

    def save(self, for_draft: bool = False) -> None:
        copy = self._copies[for_draft]
        if self.values and copy.position != self.position:
            copy.position = None
            self._copy(list(self.values.values()), copy.values)
            copy.position = self.position

    def _copy(self, sources: list[ort.OrtValue], targets: list[ort.OrtValue]) -> None:
        if self._device.kind == "gpu":
            ort.copy_tensors(sources, targets)
        else:  # the runtime's own copy does not serve the host
            for source, target in zip(sources, targets, strict=True):
                target.update_inplace(source.numpy())
