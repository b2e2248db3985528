"""Capture and replay."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support import driver
from support.harness import F32, MINOR_VERSION, open_session, run
from support.runtime_models import chain, division, into_pairs, run_options, since

pytestmark = pytest.mark.gpu

X = np.arange(1000, dtype=F32)


def with_graphs(model, fallback=False, **options):
    return open_session(
        model, "gpu", provider_options={"enable_cuda_graph": "1", **options}, fallback=fallback
    )


@pytest.mark.parametrize("users_stream", [False, True])
def test_state_advances_once_a_run(users_stream, capfd):
    stream = driver.create("cuStreamCreate", 1) if users_stream else 0
    session, state = (
        with_graphs(chain("Add"), user_compute_stream=str(stream)),
        driver.Buffer(np.zeros(1, F32)),
    )
    binding = driver.bind(session, {"x": state}, {"y": state})
    for expected in range(1, 6):
        session.run_with_iobinding(binding)
        assert state.read() == expected
    assert ("enable_cuda_graph has no effect" in capfd.readouterr().err) == (MINOR_VERSION < 26)


@since(27)
def test_each_id_replays_its_own_buffers_until_released():
    session = with_graphs(chain("Add", "Add"))
    states = [driver.Buffer(np.zeros(size, F32)) for size in (1, 2, 3)]
    bindings = [driver.bind(session, {"x": state}, {"y": state}) for state in states]

    def step(binding, graph):
        session.run_with_iobinding(bindings[binding], run_options(gpu_graph_id=graph))
        return [state.read()[-1] for state in states]

    assert step(0, graph=0) == [2, 0, 0]
    assert step(1, graph=7) == [2, 2, 0]
    assert step(2, graph=0) == [4, 2, 0]  # a replay ignores the binding
    assert step(2, graph=7) == [4, 4, 0]
    assert step(2, graph=-1) == [4, 4, 2]
    assert step(1, graph=-1) == [4, 6, 2]
    if hasattr(session, "release_captured_graph"):
        session.release_captured_graph(7)
        assert step(2, graph=7) == [4, 6, 4]


@since(26)
def test_replay_overwrites_no_later_output():
    session = with_graphs(chain("Add", "Add", "Add"))
    x, y = driver.Buffer(X), driver.Buffer(X)
    captured = driver.bind(session, {"x": x}, {"y": y})
    session.run_with_iobinding(captured)
    later = []
    for graph in (-1, -1, 1, 2):
        later.append(driver.bind(session, {"x": x}, {}))
        driver.bind_new_output(later[-1], "y")
        session.run_with_iobinding(later[-1], run_options(gpu_graph_id=graph))
    x.write(-X)
    session.run_with_iobinding(captured)
    assert_array_equal(y.read(), 3 - X)
    for binding in later:
        assert_array_equal(binding.copy_outputs_to_cpu()[0], X + 3)


@since(26)
def test_host_tensors_are_refused_unless_the_run_opts_out():
    session = with_graphs(chain("Add"))
    for _ in range(2):
        with pytest.raises(Exception, match="bind inputs and outputs to GPU memory"):
            session.run(None, {"x": X})
    x = driver.Buffer(X)
    binding = driver.bind(session, {"x": x}, {})
    binding.bind_output("y", "cpu")
    for _ in range(2):
        with pytest.raises(Exception, match="bind inputs and outputs to GPU memory"):
            session.run_with_iobinding(binding)
    assert_array_equal(session.run(None, {"x": X}, run_options(gpu_graph_id=-1))[0], X + 1)


@since(26)
def test_failed_capture_leaves_no_graph():
    session = with_graphs(division())
    x, d, misfit, y = (driver.Buffer(np.array(v, np.int32)) for v in ([6, 8], [2, 4], [1, 1, 1], [0, 0]))
    with pytest.raises(Exception, match="Div"):
        session.run_with_iobinding(driver.bind(session, {"x": x, "d": misfit}, {"y": y}))
    binding = driver.bind(session, {"x": x, "d": d}, {"y": y})
    stopped = run_options()
    stopped.terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run_with_iobinding(binding, stopped)
    session.run_with_iobinding(binding)
    assert_array_equal(y.read(), [3, 2])


@since(26)
def test_run_in_which_the_runtime_throws_blocks_nothing():
    session, state, x = with_graphs(chain("Add")), driver.Buffer(np.zeros(1, F32)), driver.Buffer(X)
    binding, broken = driver.bind(session, {"x": state}, {"y": state}), driver.bind(session, {"x": x}, {})
    driver.bind_new_output(broken, "y", ordinal=99)  # there is no such GPU
    with ThreadPoolExecutor(1) as pool:
        steps = [  # a capture, a replay, and a replay in another thread
            lambda: session.run_with_iobinding(binding),
            lambda: session.run_with_iobinding(binding),
            lambda: pool.submit(session.run_with_iobinding, binding).result(),
        ]
        for expected, step in enumerate(steps, 1):
            with pytest.raises(Exception, match="allocator"):
                session.run_with_iobinding(broken, run_options(gpu_graph_id=-1))
            step()
            assert state.read() == expected


@since(26)
def test_error_found_on_the_device_fails_that_replay_alone():
    session = with_graphs(division())
    x, d, y = (driver.Buffer(np.array([value], np.int32)) for value in (6, 0, 0))
    binding = driver.bind(session, {"x": x, "d": d}, {"y": y})
    for divisor in (2, 3):
        d.write(0)
        with pytest.raises(Exception, match="zero"):
            session.run_with_iobinding(binding)
        d.write(divisor)
        session.run_with_iobinding(binding)
        assert y.read() == 6 // divisor


@since(26)
def test_shape_arithmetic_stays_on_the_host():
    session = with_graphs(into_pairs(), fallback=True)
    x, y = driver.Buffer(X), driver.Buffer(X.reshape(-1, 2))
    binding = driver.bind(session, {"x": x}, {"y": y})
    for sign in (1, -1):
        x.write(sign * X)
        session.run_with_iobinding(binding)
        assert_array_equal(y.read().ravel(), 2 * sign * X)


@since(26)
def test_replays_and_ordinary_runs_take_turns():
    session, state = with_graphs(chain("Add", "Add")), driver.Buffer(np.zeros(1, F32))

    def work(graph):
        binding = driver.bind(session, {"x": state}, {"y": state})
        for _ in range(100):
            session.run_with_iobinding(binding, run_options(gpu_graph_id=graph))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [0, 0, 1, -1]))
    assert state.read() == 800


@since(26)
def test_other_threads_use_cuda_during_a_capture():
    session, state = with_graphs(chain(*["Add"] * 200)), driver.Buffer(np.zeros(1, F32))
    binding, done = driver.bind(session, {"x": state}, {"y": state}), threading.Event()

    def disturb():
        while not done.is_set():
            assert_array_equal(driver.Buffer(X).read(), X)
            assert_array_equal(run(open_session(chain("Add"), "gpu"), {"x": X})[0], X + 1)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(disturb)
        try:
            for graph in range(50):
                session.run_with_iobinding(binding, run_options(gpu_graph_id=graph))
        finally:
            done.set()
        other.result()
    assert state.read() == 50 * 200
