"""Memory at fixed addresses on a device."""

import ctypes
import math
import mmap
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _binding
from ..errors import SpillwayError
from ..provider import Device


def copy(
    device: Device, to: int, source: int, size: int, rows: int = 1, pitches: tuple[int, int] = (0, 0)
) -> None:
    """`rows` runs of `size` bytes, on the device or between it and the host.

    `pitches` lead from run to run.
    """
    if device.kind == "gpu":
        _binding.copy(device.index, to, pitches[0], source, pitches[1], size, rows)
    else:
        for row in range(rows):
            ctypes.memmove(to + row * pitches[0], source + row * pitches[1], size)


def clear(device: Device, address: int, size: int) -> None:
    if device.kind == "gpu":
        _binding.clear(device.index, address, size)
    else:
        ctypes.memset(address, 0, size)


class Buffer:
    """An array whose contents start out unknown.

    A `shared` one is host memory that the device can write too.
    """

    def __init__(
        self, device: Device, shape: tuple[int, ...], dtype: DTypeLike, purpose: str, shared: bool = False
    ) -> None:
        self.device, self.shape, self.dtype = device, shape, np.dtype(dtype)
        self.size = math.prod(shape) * self.dtype.itemsize
        self._bytes: NDArray[np.uint8] | None = None  # if the host can reach them
        if device.kind == "gpu":
            owner, self.address = _binding.allocate(device.index, max(self.size, 1), shared, purpose)
            weakref.finalize(self, _binding.free, owner).atexit = False
            if shared:
                self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.address))
            return
        try:  # the system provides each page when it is first used
            self._bytes = np.frombuffer(mmap.mmap(-1, max(self.size, 1), mmap.MAP_PRIVATE), np.uint8)
        except OSError as error:
            raise SpillwayError(f"out of memory: {self.size} bytes are needed for {purpose}") from error
        self.address = self._bytes.ctypes.data

    @classmethod
    def holding(cls, device: Device, values: NDArray[Any], purpose: str) -> "Buffer":
        buffer = cls(device, values.shape, values.dtype, purpose)
        buffer.write(values)
        return buffer

    def write(self, values: NDArray[Any], start: int = 0) -> None:
        """From the element `start` on. `values` must be contiguous, and of this type."""
        copy(self.device, self.address + start * self.dtype.itemsize, values.ctypes.data, values.nbytes)

    def read(self, first: int, count: int) -> NDArray[Any]:
        """A copy of these rows."""
        rows = np.empty((count, *self.shape[1:]), self.dtype)
        copy(self.device, rows.ctypes.data, self.address + first * rows.strides[0], rows.nbytes)
        return rows

    def view(self) -> NDArray[Any]:
        """Of memory that the host can reach. It must not outlive the buffer."""
        assert self._bytes is not None
        return self._bytes[: self.size].view(self.dtype).reshape(self.shape)
