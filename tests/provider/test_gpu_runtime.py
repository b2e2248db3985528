"""Memory, copies and streams of the GPU device."""

import ctypes
import gc
import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import onnxruntime_ep_spillway as spillway
from support import driver
from support.harness import F32, ep_devices, make_model, open_session, run
from support.runtime_models import chain, division, since

pytestmark = pytest.mark.gpu

X = np.arange(1000, dtype=F32)


def outer_sum(*tail):
    """y [n, m] from a [n, 1] and b [m]: small inputs, any size of output."""
    names = [*(f"t{i}" for i in range(len(tail))), "y"]
    nodes = [helper.make_node("Add", ["a", "b"], names[:1])]
    nodes += [helper.make_node(op, [names[i], "b"], [names[i + 1]]) for i, op in enumerate(tail)]
    return make_model(nodes, {"a": (F32, ["n", 1]), "b": (F32, ["m"])}, {"y": (F32, ["n", "m"])})


def on_device(session, feeds):
    """The output of a run, left on the GPU."""
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    driver.bind_new_output(binding, "y")
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


def test_gpus_are_described():
    gpu = spillway.devices()[0]
    name = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), 0)
    assert (gpu.kind, gpu.index, gpu.name) == ("gpu", 0, name.value.decode())
    assert 0 < gpu.free_bytes < gpu.total_bytes == driver.create("cuDeviceTotalMem_v2", 0)
    assert gpu.ep_device.device.vendor_id == 0x10DE
    assert spillway.OffloadOptions().apply(ort.SessionOptions()).device.kind == "gpu"


def test_hidden_gpus_are_not_offered():
    code = "import onnxruntime_ep_spillway as s; print([d.kind for d in s.devices()])"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "['cpu']\n"


def test_host_tensors():
    session = open_session(chain("Add"), "gpu")
    assert_array_equal(session.run(None, {"x": X})[0], X + 1)
    assert session.run(None, {"x": X[:0]})[0].shape == (0,)


def test_host_tensors_bound():
    session = open_session(chain("Add"), "gpu")
    binding, y = session.io_binding(), np.zeros_like(X)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert_array_equal(y, X + 1)


def test_raw_device_pointers():
    session = open_session(chain("Add", "Add"), "gpu")
    x, y = driver.Buffer(X), driver.Buffer(X * 0)
    session.run_with_iobinding(driver.bind(session, {"x": x}, {"y": y}))
    assert_array_equal(y.read(), X + 2)


def test_values_made_on_the_gpu():
    session = open_session(chain("Add"), "gpu")
    x, y = (ort.OrtValue.ortvalue_from_shape_and_type(X.shape, F32, "gpu", 0, 0x10DE) for _ in range(2))
    result = np.zeros_like(X)
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(X)], [x])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    ort.copy_tensors([y], [ort.OrtValue.ortvalue_from_numpy(result)])
    assert_array_equal(result, X + 1)


@pytest.mark.parametrize("mode", [ort.ExecutionMode.ORT_SEQUENTIAL, ort.ExecutionMode.ORT_PARALLEL])
def test_gpu_and_cpu_nodes_feed_each_other(mode):
    options = ort.SessionOptions()
    options.execution_mode = mode
    options.add_provider_for_devices(ep_devices("gpu")[:1], {})
    session = ort.InferenceSession(
        chain("Add", "Hardmax", "Add", "Hardmax", "Add").SerializeToString(), options
    )
    for peak in (5, 4_000_000):  # large enough that a missing wait would show
        x = np.zeros(1 << 22, F32)
        x[peak] = 1
        assert_array_equal(session.run(None, {"x": x})[0], x + 1)


def test_error_found_on_the_device_fails_that_run_alone():
    session = open_session(division(), "gpu")
    x = np.array([6, 8], np.int32)
    with pytest.raises(Exception, match="zero"):
        run(session, {"x": x, "d": np.array([2, 0], np.int32)})
    assert_array_equal(run(session, {"x": x, "d": np.array([2], np.int32)})[0], [3, 4])


def test_run_follows_earlier_work_on_the_users_stream():
    stream = driver.create("cuStreamCreate", 1)
    session = open_session(chain("Add"), "gpu", provider_options={"user_compute_stream": str(stream)})
    x, y, source = driver.Buffer(X * 0), driver.Buffer(X * 0), driver.Buffer(X)
    binding = driver.bind(session, {"x": x}, {"y": y})
    session.run_with_iobinding(binding)  # loads the kernel, which would wait for every stream
    pause = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: time.sleep(0.2))
    driver.call("cuLaunchHostFunc", stream, pause, 0)
    driver.call("cuMemcpyDtoDAsync_v2", x.address, source.address, X.nbytes, stream)
    session.run_with_iobinding(binding)
    assert_array_equal(y.read(), X + 1)
    del session, binding
    driver.call("cuStreamDestroy_v2", stream)  # it is still the user's


@pytest.mark.parametrize("tail", [(), ("Sub",)], ids=["output", "intermediate"])
def test_out_of_memory_leaves_the_session_usable(tail):
    session = open_session(outer_sum(*tail), "gpu")
    side = np.zeros(1 << 20, F32)
    with pytest.raises(Exception, match=r"Add.*out of device memory: 4398046511104 bytes"):
        on_device(session, {"a": side[:, None], "b": side})
    assert_array_equal(run(session, {"a": X[:, None], "b": X[:1]})[0], X[:, None])


def test_growing_runs_fit_where_the_sum_of_their_sizes_would_not():
    session = open_session(outer_sum(), "gpu")
    row, free = np.zeros(1 << 16, F32), spillway.devices()[0].free_bytes
    for share in (0.3, 0.4, 0.5):
        rows = int(free * share) // row.nbytes
        assert on_device(session, {"a": np.zeros((rows, 1), F32), "b": row}).shape() == [rows, len(row)]


@since(30)  # 1.24 crashes when it frees the last tensor of a plugin's session that has ended
def test_output_outlives_its_session():
    session = open_session(chain("Add", "Add"), "gpu")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    driver.bind_new_output(binding, "y")
    session.run_with_iobinding(binding)
    x = ort.OrtValue.ortvalue_from_numpy(X)
    outputs = [*session.run_with_ort_values(None, {"x": x}), *binding.get_outputs()]
    del session, binding
    gc.collect()
    run(open_session(chain("Sub"), "gpu"), {"x": X})
    for output in outputs:
        assert_array_equal(output.numpy(), X + 2)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_sessions_end_in_any_order(order):
    sessions = {i: open_session(chain(*["Add"] * (i + 1)), "gpu") for i in range(3)}
    for ended in order:
        for i in sessions:
            assert_array_equal(run(sessions[i], {"x": X})[0], X + i + 1)
        del sessions[ended]


def test_sessions_in_threads():
    shared = open_session(chain("Add", "Add", "Add"), "gpu")

    def work(offset):
        x = np.arange(1000 * offset + 1, dtype=F32)
        assert_array_equal(run(open_session(chain("Add"), "gpu"), {"x": x})[0], x + 1)
        assert_array_equal(run(shared, {"x": x})[0], x + 3)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
