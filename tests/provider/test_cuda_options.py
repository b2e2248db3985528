"""The CUDA provider's usual options, the loading of weights, and the runtime's profiler."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

from provider.test_loading import in_new_process
from support import driver
from support.harness import F32, ep_devices, make_model, open_session, run
from support.runtime_models import chain, since

pytestmark = pytest.mark.gpu

MIB = 1 << 20
LOADER = "session.external_data_loader."
SIZES = [1, 70_001, 3 * MIB + 5, 2 * MIB]  # elements


def test_device_id_must_be_the_sessions_gpu():
    open_session(chain("Add"), "gpu", provider_options={"device_id": "0"})
    with pytest.raises(Exception, match="device_id is 7, but the session was given GPU 0"):
        open_session(chain("Add"), "gpu", provider_options={"device_id": "7"})


def test_gpu_mem_limit_fails_only_the_run_that_passes_it():
    session = open_session(chain("Add"), "gpu", provider_options={"gpu_mem_limit": str(16 * MIB)})
    with pytest.raises(Exception, match="gpu_mem_limit leaves"):
        run(session, {"x": np.zeros(3 * MIB, F32)})
    assert_array_equal(run(session, {"x": np.zeros(9, F32)})[0], 1)
    run(
        open_session(chain("Add"), "gpu", None, {"gpu_mem_limit": str(2**64 - 1)}),
        {"x": np.zeros(3 * MIB, F32)},
    )


def test_an_exact_arena_takes_only_what_is_asked():
    """After 32 MiB, the other strategy takes 4 MiB for a tensor of 2."""
    nodes = [helper.make_node("Relu", [name], [name.upper()]) for name in "ab"]
    model = make_model(nodes, dict.fromkeys("ab", (F32, [None])), dict.fromkeys("AB", (F32, None)))
    feeds = {"a": np.ones(8 * MIB, F32), "b": np.ones(MIB // 2, F32)}

    def run_with(strategy):
        options = {"gpu_mem_limit": str(68 * MIB), "arena_extend_strategy": strategy}
        return run(open_session(model, "gpu", provider_options=options), feeds)

    assert_array_equal(run_with("kSameAsRequested")[1], 1)
    with pytest.raises(Exception, match="gpu_mem_limit leaves"):
        run_with("kNextPowerOfTwo")


def weights():
    return {f"w{i}": np.random.default_rng(i).random(size, F32) for i, size in enumerate(SIZES)}


@pytest.fixture(scope="module")
def external(tmp_path_factory):
    nodes = [helper.make_node("Add", [name, "x"], [f"{name}x"]) for name in weights()]
    model = make_model(nodes, {"x": (F32, [1])}, {f"{name}x": (F32, None) for name in weights()}, weights())
    path = tmp_path_factory.mktemp("external weights") / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def check_weights(session):
    for loaded, expected in zip(run(session, {"x": np.zeros(1, F32)}), weights().values(), strict=True):
        assert_array_equal(loaded, expected)


@pytest.mark.parametrize(
    ("config", "provider_options", "expected"),
    [
        ({}, {}, r"\d+ threads"),
        ({"threads": 1}, {}, "1 threads, in chunks of at most 2097152"),
        ({"threads": 3, "chunk_bytes": 8192}, {}, "3 threads, in chunks of at most 8192"),
        ({"pinned_memory_bytes": MIB}, {"external_data_loader_reading_threads": "4"}, "4 threads, .* 131072"),
        ({"threads": 0}, {}, None),
        ({"min_size_bytes": 64 * MIB}, {}, None),
    ],
)
def test_weights_arrive_intact(external, config, provider_options, expected, capfd):
    config = {LOADER + key: value for key, value in config.items()}
    session = open_session(external, "gpu", config, provider_options, severity=1)
    log = capfd.readouterr().err
    assert (
        re.search(f"loaded {4 * sum(SIZES[1:])} bytes with {expected}", log)
        if expected
        else "] loaded" not in log
    )
    check_weights(session)


def test_weights_arrive_intact_under_the_cuda_name(external):
    in_new_process(
        "import onnxruntime as o, onnxruntime_ep_spillway as s, provider.test_cuda_options as t;"
        "s.register_as_cuda();"
        f"t.check_weights(o.InferenceSession({str(external)!r}, providers=['CUDAExecutionProvider']))"
    )


def profiled(folder, **provider_options):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.add_provider_for_devices(ep_devices("gpu")[:1], provider_options)
    return ort.InferenceSession(chain("Add", "Tanh").SerializeToString(), options, enable_fallback=0)


def events(session):
    return json.loads(Path(session.end_profiling()).read_text())


@since(25)
def test_the_profile_has_each_nodes_device_time(tmp_path):
    session, other = profiled(tmp_path), open_session(chain("Relu"), "gpu")
    for size in (1, 1, 32 * MIB):
        x = driver.Buffer(np.zeros(size, F32))
        session.run_with_iobinding(driver.bind(session, {"x": x}, {"y": x}))
        run(other, {"x": np.zeros(1, F32)})
    found = events(session)
    kernels = [event for event in found if event["cat"] == "Kernel"]
    assert [event["name"] for event in kernels] == ["Add 't1'", "Tanh 'y'"] * 3
    last_run = [event for event in found if event["name"] == "model_run"][-1]
    for event in kernels[-2:]:
        assert event["dur"] >= 25  # 256 MiB at 10 TB/s
        assert last_run["ts"] - 100 <= event["ts"] <= last_run["ts"] + last_run["dur"]


@since(26)
def test_the_profile_times_a_cuda_graph_as_a_whole(tmp_path):
    session, x = profiled(tmp_path, enable_cuda_graph="1"), driver.Buffer(np.zeros(9, F32))
    binding = driver.bind(session, {"x": x}, {"y": x})
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert [event["name"] for event in events(session) if event["cat"] == "Kernel"] == ["CUDA graph"] * 3
