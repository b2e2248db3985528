"""Importing the package, registering the plugin and listing its devices."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_spillway as spillway
from provider.test_abi import ABI
from support.harness import F32, ep_devices, open_session, run
from support.runtime_models import packed_product, since


def in_new_process(code):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    return subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, text=True
    )


def identity_works():
    x = np.arange(32, dtype=F32)[None]
    return np.array_equal(run(open_session(packed_product(np.eye(32, dtype=F32)), "cpu"), {"x": x})[0], x)


def test_import_loads_nothing_heavy():
    modules = in_new_process("import sys, onnxruntime_ep_spillway; print(*sys.modules)").split()
    assert not {"numpy", "onnx", "onnxruntime"} & set(modules)


def test_missing_runtime_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(spillway.SpillwayError, match=r"`cpu`.*`gpu`"):
        spillway.register()


def test_library_needs_no_cuda_library():
    needed = subprocess.check_output(["readelf", "-d", spillway.get_library_path()], text=True)
    assert "libc.so" in needed
    assert "libcu" not in needed


def test_registering_twice_offers_each_device_once():
    spillway.register()
    spillway.register()
    *gpus, cpu = spillway.devices()
    assert [(gpu.kind, gpu.index) for gpu in gpus] == [("gpu", i) for i in range(len(ep_devices("gpu")))]
    assert (cpu.kind, cpu.index, cpu.ep_device.ep_name) == ("cpu", 0, "SpillwayExecutionProvider")
    assert 0 < cpu.free_bytes <= cpu.total_bytes <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def test_plugin_can_be_registered_by_hand_and_again():
    code = """
import onnxruntime as ort, onnxruntime_ep_spillway as spillway
from provider import test_loading
ort.register_execution_provider_library("mine", spillway.get_library_path())
print(test_loading.identity_works(), len(test_loading.ep_devices("cpu")))
ort.unregister_execution_provider_library("mine")
print(test_loading.identity_works())
"""
    assert in_new_process(code).split() == ["True", "1", "True"]


class SecondRuntime:
    """The wheel's C library, whose state is apart from that of the Python module."""

    def __init__(self):
        library = ctypes.CDLL(str(next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so*"))))
        library.OrtGetApiBase.restype = ctypes.POINTER(ctypes.c_void_p)
        get_api = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_uint32)(
            library.OrtGetApiBase()[0]
        )
        self._table = get_api(int(ort.__version__.split(".")[1]))
        self.environment = ctypes.c_void_p()
        assert not self.call("CreateEnv", 3, b"second", ctypes.byref(self.environment))
        path = spillway.get_library_path().encode()
        assert not self.call("RegisterExecutionProviderLibrary", self.environment, b"spillway", path)

    def call(self, name, *arguments):
        index = next(int(row["index"]) for row in ABI if (row["struct"], row["member"]) == ("OrtApi", name))
        return ctypes.CFUNCTYPE(ctypes.c_void_p)(self._table[index])(*arguments)

    def ep_devices(self):
        devices, count = ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
        assert not self.call("GetEpDevices", self.environment, ctypes.byref(devices), ctypes.byref(count))
        every = map(ctypes.c_void_p, devices[: count.value])
        return [d for d in every if b"Spillway" in ctypes.string_at(self.call("EpDevice_EpName", d))]


@pytest.fixture
def second_runtime():
    spillway.register()
    runtime = SecondRuntime()
    yield runtime
    runtime.call("ReleaseEnv", runtime.environment)


def test_two_runtimes_share_the_library(second_runtime):
    assert len(second_runtime.ep_devices()) == len(spillway.devices())
    assert identity_works()
    assert not second_runtime.call(
        "UnregisterExecutionProviderLibrary", second_runtime.environment, b"spillway"
    )
    assert identity_works()


@since(32)
def test_runtime_reports_memory_capacity(second_runtime):
    for ep_device, device in zip(second_runtime.ep_devices(), spillway.devices(), strict=True):
        total, free = ctypes.c_uint64(), ctypes.c_uint64()
        assert not second_runtime.call(
            "EpDevice_GetMemoryCapacity", ep_device, 0, ctypes.byref(total), ctypes.byref(free)
        )
        assert 0 < free.value <= total.value == device.total_bytes
