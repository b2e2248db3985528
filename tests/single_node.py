"""Runs one node on the GPU, from host arrays or from device buffers that the driver allocates."""

import ctypes
import functools

import numpy as np
from onnx import helper

from harness import BF16, F16, F32, make_model, onnx_type, open_session, run

FLOATS, HALVES = [F32, F16, BF16], [F16, BF16]
# The relative error of one rounding to each type; float32 also allows for approximate exp and rsqrt.
ROUNDING = {F32: 1e-6, F16: 2.0**-11, BF16: 2.0**-8}


def normal(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def node_model(operator, inputs, output_types=None, opset=21, declare_shapes=False, **attributes):
    """`operator` may be "domain::name". None leaves an input or output out. Returns model and feeds."""
    domain, _, name = operator.rpartition("::")
    feeds = {f"in{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    output_types = output_types or [feeds["in0"].dtype]
    outputs = {f"out{i}": (t, None) for i, t in enumerate(output_types) if t is not None}
    node = helper.make_node(
        name,
        ["" if x is None else f"in{i}" for i, x in enumerate(inputs)],
        ["" if t is None else f"out{i}" for i, t in enumerate(output_types)],
        domain=domain,
        **attributes,
    )
    declared = {n: (x.dtype, x.shape if declare_shapes else [None] * x.ndim) for n, x in feeds.items()}
    return make_model([node], declared, outputs, opset=opset), feeds


def run_node(*arguments, **keywords):
    model, feeds = node_model(*arguments, **keywords)
    return run(open_session(model, "gpu"), feeds)


@functools.cache
def _driver():
    library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert library.cuCtxSetCurrent(context) == 0
    return library


def _call(name, *arguments):
    words = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    assert getattr(_driver(), name)(*words) == 0, name


def free_device_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


class Buffer:
    """Device memory of exactly an array's size, so that compute-sanitizer sees any access past it."""

    def __init__(self, array, copy=True):
        self.dtype, self.shape, self.address = array.dtype, array.shape, 0
        address = ctypes.c_uint64()
        _call("cuMemAlloc_v2", ctypes.byref(address), array.nbytes)
        self.address = address.value
        if copy:
            self.write(array)

    def __del__(self):
        _call("cuMemFree_v2", self.address)

    def write(self, array):
        array = np.ascontiguousarray(array)
        assert (array.dtype, array.shape) == (self.dtype, self.shape)
        _call("cuMemcpyHtoD_v2", self.address, array.ctypes.data, array.nbytes)
        _call("cuCtxSynchronize")

    def read(self):
        array = np.empty(self.shape, self.dtype)
        _call("cuCtxSynchronize")
        _call("cuMemcpyDtoH_v2", array.ctypes.data, self.address, array.nbytes)
        return array

    def bind(self, method, name):
        """`method` is an IOBinding's bind_input or bind_output."""
        method(name, "cuda", 0, onnx_type(self.dtype), self.shape, self.address)
