"""The GPU device beside what the rest of a program does: its streams, threads, contexts and signals."""

import contextlib
import ctypes
import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

from onnxruntime_ep_spillway import Model, OffloadOptions
from support import driver
from support.expert_stack import OFFLOAD_BOUND, Runner, Stack, check
from support.harness import F32, assert_close, make_model, open_session, run
from support.packed_cases import MatMul
from support.runtime_models import chain, since
from support.tiny_models import tiny

pytestmark = pytest.mark.gpu

X = np.arange(1000, dtype=F32)
NON_BLOCKING, CAPTURING = 1, 1


def test_synchronize_inputs_waits_for_every_stream():
    session, x, y = open_session(chain("Add"), "gpu"), driver.Buffer(X), driver.Buffer(X)
    binding = driver.bind(session, {"x": x}, {"y": y})
    session.run_with_iobinding(binding)
    stream, ballast = (
        driver.create("cuStreamCreate", NON_BLOCKING),
        driver.Buffer(np.empty(2**28, F32), False),
    )
    for _ in range(200):
        driver.call("cuMemsetD32Async", ballast.address, 0, 2**28, stream)
    driver.call("cuMemsetD32Async", x.address, int(np.float32(7).view(np.uint32)), len(X), stream)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert_array_equal(y.read(), np.full_like(X, 8))


@contextlib.contextmanager
def another_thread_repeating(action):
    done = threading.Event()

    def repeat():
        driver.call("cuStreamSynchronize", 0)  # makes the context current
        while not done.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()


def wait_for_the_device():
    """CUDA refuses this during a capture, and breaks the capture."""
    ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()


def counter(operator):
    """Adds 1 to its input, in so many nodes that its capture takes a while."""
    names = ["x", *map(str, range(2000)), "y"]
    nodes = [helper.make_node(operator, [a, "other"], [b]) for a, b in itertools.pairwise(names[:-1])]
    nodes.append(helper.make_node("Add", [names[-2], "one"], ["y"]))
    other = np.eye(16, dtype=F32) if operator == "MatMul" else np.zeros(16, F32)
    sides = [{name: (F32, [16, 16])} for name in "xy"]
    return make_model(nodes, *sides, {"other": other, "one": np.ones(1, F32)})


def counting(model, **options):
    session = open_session(model, "gpu", provider_options={"enable_cuda_graph": "1", **options}, severity=1)
    state = driver.Buffer(np.zeros((16, 16), F32))
    return session, state, driver.bind(session, {"x": state}, {"y": state})


@since(26)
@pytest.mark.parametrize("operator", ["Add", "MatMul"])
def test_a_broken_capture_still_runs_once_and_is_tried_again(operator, capfd):
    model, stream = counter(operator), driver.create("cuStreamCreate", NON_BLOCKING)

    def break_a_capture():
        driver.call("cuStreamIsCapturing", stream, ctypes.byref(status := ctypes.c_int()))
        if status.value == CAPTURING:
            wait_for_the_device()

    with another_thread_repeating(break_a_capture):
        for _ in range(50):  # on a busy machine, that thread can sleep through a capture
            session, state, binding = counting(model, user_compute_stream=str(stream))
            for _ in range(10):
                session.run_with_iobinding(binding)
            if "broke the capture" in capfd.readouterr().err:
                break
        else:
            pytest.fail("no capture was broken")
    for _ in range(40):
        session.run_with_iobinding(binding)
    assert "Replaying" in capfd.readouterr().err
    assert (state.read() == 50).all()


@since(26)
def test_synchronizing_the_inputs_of_another_session_breaks_no_capture(capfd):
    model, bystander = counter("Add"), open_session(chain("Add"), "gpu")
    waiting = driver.bind(bystander, {"x": (x := driver.Buffer(X))}, {"y": x})
    with another_thread_repeating(waiting.synchronize_inputs):
        for _ in range(3):
            session, state, binding = counting(model)
            for _ in range(3):
                session.run_with_iobinding(binding)
            assert (state.read() == 3).all()
    log = capfd.readouterr().err
    assert "Replaying" in log
    assert "broke the capture" not in log


@pytest.mark.parametrize("budget", [None, "25%"])
@pytest.mark.parametrize("name", ["mixtral", "qwen35moe"])
def test_a_first_reply_beside_a_thread_that_synchronizes(name, budget):
    offload = OffloadOptions(device_expert_bytes=budget, cpu_execution="disabled")
    quiet, disturbed = (Model(tiny(name).gguf, device="gpu", offload=offload) for _ in range(2))
    expected = "".join(quiet.generate("the dam", temperature=0, max_tokens=20))
    with another_thread_repeating(wait_for_the_device):
        assert "".join(disturbed.generate("the dam", temperature=0, max_tokens=20)) == expected


def test_threads_launch_one_kernel_with_different_shared_memory():
    def work(k):
        case = MatMul("Q8_0", n=4096, k=k).open("gpu")
        case.check(feeds := case.feeds(1))
        start.wait()
        for _ in range(3000):
            case.run(feeds)

    sizes = [1024, 2048, 4096, 8192, 14336, 28672]
    start = threading.Barrier(len(sizes), timeout=120)
    with ThreadPoolExecutor(len(sizes)) as pool:
        list(pool.map(work, sizes))


def test_a_thread_is_left_without_a_context(stack, stack_path, rng):
    """With several GPUs, the one that CUDA would give it is that of GPU 0, whichever the session has."""

    def current_context():
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        return context.value

    def work():
        check(Runner(stack, stack_path, 0.25), rng, [1, 30], OFFLOAD_BOUND)
        split = open_session(chain("Add", "Acos", "Sub", "Shrink", "Add"), "gpu", fallback=True)
        run(split, {"x": -X / 1000})
        del split
        gc.collect()
        return current_context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is None


STOPPED = """
import sys
from onnxruntime_ep_spillway import Model, OffloadOptions
extra = {"ep.spillway.doorbell_deadline_ms": "1000", "ep.spillway.host_source": "staged"}
model = Model(sys.argv[1], device="gpu", offload=OffloadOptions(device_expert_bytes="0%", extra=extra))
for step in range(10**9):
    model.logits([1 + step % 7])
    if step % 100 == 0:
        print(step, flush=True)
"""


def test_a_stopped_process_goes_on():
    command = [sys.executable, "-c", STOPPED, tiny("mixtral").gguf]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(8):  # not every stop finds the GPU waiting
                for _ in range(3):
                    assert process.stdout.readline(), process.stderr.read()
                time.sleep(0.003)
                process.send_signal(signal.SIGSTOP)
                time.sleep(1.3)
                process.send_signal(signal.SIGCONT)
            time.sleep(0.5)
            assert process.poll() is None, process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("share", [None, 0.25])
def test_a_run_of_very_many_parts_is_counted_whole(tmp_path, rng, share, graphs):
    layers, rows = 1100, 2
    stack = Stack([("Q8_0",) * 3] * layers, experts=4, top_k=1, width=32, inner=32, dtype=F32)
    runner = Runner(stack, stack.save(tmp_path), share, graphs)
    feeds = stack.feeds(rng, rows)
    feeds["x0"] *= 0
    for _ in range(3):
        assert_close(runner(feeds), feeds["x0"], 0)
    statistics = runner.statistics()
    assert statistics.hits + statistics.misses == 3 * layers * rows


def test_a_step_in_parts_ages_the_cache_by_all_its_rows(stack, stack_path, rng):
    """Counts halve every 64 rows, so a new topic wins after some 100, however long the old one lasted."""
    runner = Runner(stack, stack_path, 0.3, async_max_tokens=64, cpu_execution="disabled")
    for favourites, steps in (([12, 13, 14, 15], 40), ([8, 9, 10, 11], 5)):
        for _ in range(steps):
            runner(stack.feeds(rng, 64, favourites))
    before = runner.statistics()
    runner(stack.feeds(rng, 64, favourites))
    assert runner.statistics().misses == before.misses
