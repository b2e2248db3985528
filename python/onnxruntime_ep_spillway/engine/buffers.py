"""Memory at fixed addresses on a device."""

import ctypes
import math
import mmap
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _binding
from ..errors import SpillwayError
from ..provider import Device


def copy(
    device: Device, to: int, source: int, size: int, rows: int = 1, pitches: tuple[int, int] = (0, 0)
) -> None:
    """`rows` runs of `size` bytes, on the device or between it and the host.

    `pitches` lead from run to run. With several runs, the host's side must be a `shared` buffer.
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


class Budget(NamedTuple):
    """The sessions' `budget_group` and `gpu_device_mem_limit`. Their experts make room for its buffers."""

    group: str = ""
    limit: int = 0


_NO_BUDGET = Budget()


class Buffer:
    """An array whose contents start out unknown.

    A `shared` one is host memory that the device can write too. A `sparse` one has memory only where `hold`
    says.
    """

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        purpose: str,
        budget: Budget = _NO_BUDGET,
        *,
        shared: bool = False,
        sparse: bool = False,
    ) -> None:
        self.device, self.shape, self.dtype = device, shape, np.dtype(dtype)
        self.size = math.prod(shape) * self.dtype.itemsize
        self._bytes: NDArray[np.uint8] | None = None  # if the host can reach them
        if device.kind == "gpu":
            self._owner, self.address = _binding.allocate(
                device.index, max(self.size, 1), budget, purpose, pinned=shared, sparse=sparse
            )
            weakref.finalize(self, _binding.free, self._owner).atexit = False
            if shared:
                self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.address))
            return
        try:  # the system provides each page when it is first used
            self._mapping = mmap.mmap(-1, max(self.size, 1), mmap.MAP_PRIVATE)
        except OSError as error:
            raise SpillwayError(f"out of memory: {self.size} bytes are needed for {purpose}") from error
        self._bytes = np.frombuffer(self._mapping, np.uint8)
        self.address = self._bytes.ctypes.data

    @classmethod
    def holding(
        cls, device: Device, values: NDArray[Any], purpose: str, budget: Budget = _NO_BUDGET
    ) -> "Buffer":
        buffer = cls(device, values.shape, values.dtype, purpose, budget)
        buffer.write(values)
        return buffer

    def hold(self, size: int) -> None:
        """The first `size` bytes of each row have memory from now on, and the rest loses its contents."""
        rows = self.shape[0]
        pitch = self.size // rows
        if self.device.kind == "gpu":
            _binding.hold(self.device.index, self._owner, pitch, size, rows)
            return
        for start in range(0, self.size, pitch):
            first, end = -(-(start + size) // mmap.PAGESIZE), (start + pitch) // mmap.PAGESIZE
            if first < end:
                self._mapping.madvise(
                    mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE
                )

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
