"""Builds small ONNX models, runs them on one of the provider's devices and compares results."""

import ctypes

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import onnxruntime_ep_spillway as spillway

F32, F16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
MINOR_VERSION = int(ort.__version__.split(".")[1])
DEFAULT_LEVEL = ort.SessionOptions().graph_optimization_level
AS_WRITTEN = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # for tests of what we do with certain nodes
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(nodes, inputs, outputs, constants=None, opset=21):
    """`inputs` and `outputs` map names to (dtype, shape); a shape may be None or hold names."""

    def declare(values):
        return [helper.make_tensor_value_info(n, onnx_type(t), shape) for n, (t, shape) in values.items()]

    initializers = [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", declare(inputs), declare(outputs), initializers)
    domains = {"": opset, "com.microsoft": 1, "pkg.nxrt": 1, "ai.spillway": 1}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*entry) for entry in domains.items()], ir_version=10
    )


def ep_devices(device):
    spillway.register()
    kind = {"cpu": ort.OrtHardwareDeviceType.CPU, "gpu": ort.OrtHardwareDeviceType.GPU}[device]
    return [d for d in ort.get_ep_devices() if d.ep_name == spillway.get_ep_name() and d.device.type == kind]


def open_session(
    model, device, config=None, provider_options=None, fallback=False, severity=-1, level=DEFAULT_LEVEL
):
    """`model` is a proto or a path. Without `fallback`, every node runs on our provider or this raises."""
    options = ort.SessionOptions()
    options.log_severity_level = severity
    options.graph_optimization_level = level
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if fallback else "1")
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, str(value))
    options.add_provider_for_devices(ep_devices(device)[:1], provider_options or {})
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
    return ort.InferenceSession(source, options, enable_fallback=0)


def open_plain_session(model):
    """Without Spillway. An older runtime may have an operator's schema, but no kernel for the CPU."""
    try:
        return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except ort.capi.onnxruntime_pybind11_state.NotImplemented:
        if MINOR_VERSION < 32:
            pytest.skip(f"ONNX Runtime 1.{MINOR_VERSION} has no kernel of its own for this")
        raise


def to_value(array):
    """Wraps a host array, bfloat16 included."""
    array = np.require(array, requirements="C")
    if array.dtype == BF16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx_type(BF16))
    return ort.OrtValue.ortvalue_from_numpy(array)


def to_array(value):
    """Copies a host OrtValue, bfloat16 included."""
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if all(value.shape()) else b""
    return np.frombuffer(data, dtype).reshape(value.shape())


def run(session, feeds, options=None):
    """All outputs as arrays, from host inputs."""
    values = {name: to_value(array) for name, array in feeds.items()}
    return [to_array(value) for value in session.run_with_ort_values(None, values, options)]


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(actual, expected, bound):
    """Relative L2 error within `bound`. NaN fails."""
    error = relative_error(actual, expected)
    assert error <= bound, f"relative error {error:.3g} is above {bound:.3g}"
