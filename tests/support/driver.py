"""Device buffers and streams straight from the CUDA driver, so that no allocator under test is involved."""

import ctypes
import functools
import os

import numpy as np
import onnxruntime as ort

from support.harness import MINOR_VERSION, onnx_type


@functools.cache
def _primary_context():
    library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    return library, context


def call(name, *arguments):
    library, context = _primary_context()
    library.cuCtxSetCurrent(context)
    status = getattr(library, name)(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments))
    assert status == 0, f"{name} failed with CUDA error {status}"


def create(name, *arguments):
    """Calls a function that returns a handle or an address through its first parameter."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def imitates(machine):
    return machine in os.environ.get("SPILLWAY_IMITATE", "")


def has_little_shared_memory():
    """As consumer cards do, and their imitation."""
    most_for_a_block = 97  # the number of the device's attribute
    return imitates("small") or create("cuDeviceGetAttribute", most_for_a_block, 0) < 200 << 10


def has_unified_memory():
    integrated = 18  # the number of the device's attribute
    return imitates("unified") or bool(create("cuDeviceGetAttribute", integrated, 0))


def free_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


class Buffer:
    """An array on GPU 0, in an allocation of exactly its size."""

    def __init__(self, array, copy=True):
        self.dtype, self.shape = array.dtype, array.shape
        self.address = create("cuMemAlloc_v2", max(array.nbytes, 1))
        if copy:
            self.write(array)

    def __del__(self):
        call("cuMemFree_v2", self.address)

    def write(self, array):
        array = np.ascontiguousarray(np.broadcast_to(array, self.shape), self.dtype)
        call("cuMemcpyHtoD_v2", self.address, array.ctypes.data, array.nbytes)
        call("cuStreamSynchronize", 0)

    def read(self):
        array = np.empty(self.shape, self.dtype)
        call("cuMemcpyDtoH_v2", array.ctypes.data, self.address, array.nbytes)
        return array


class Guarded:
    """An array aligned to no more than its element, with NaN on both sides that must stay as it is."""

    GUARD = 1025

    def __init__(self, array):
        self.dtype, self.shape = array.dtype, array.shape
        self.whole = Buffer(np.pad(array.ravel(), self.GUARD, constant_values=np.nan))
        self.address = self.whole.address + self.GUARD * array.itemsize

    def read(self):
        before, array, after = np.split(self.whole.read(), [self.GUARD, -self.GUARD])
        assert np.isnan([before, after]).all(), "a guard was overwritten"
        return array.reshape(self.shape)


def _bind(binding, method, name, *tensor, ordinal=0):
    if MINOR_VERSION >= 30:
        getattr(binding, method)(name, "cuda", ordinal, *tensor)
    else:  # an old CPU wheel does not know that "cuda" is NVIDIA's, and takes no vendor here
        device = ort.OrtDevice.make("gpu", ordinal, 0x10DE)._get_c_device()
        getattr(binding._iobinding, method)(name, device, *tensor)


def bind(session, inputs, outputs, binding=None):
    """An IOBinding, new unless one is given, of buffers by name. They must outlive it."""
    binding = binding or session.io_binding()
    for method, buffers in (("bind_input", inputs), ("bind_output", outputs)):
        for name, buffer in buffers.items():
            _bind(binding, method, name, onnx_type(buffer.dtype), buffer.shape, buffer.address)
    return binding


def bind_new_output(binding, name, ordinal=0):
    """Has the session allocate this output on the GPU."""
    _bind(binding, "bind_output", name, ordinal=ordinal)
