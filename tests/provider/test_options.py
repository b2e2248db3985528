"""Option keys, the Python options object, and statistics."""

import gc
import runpy
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import onnxruntime_ep_spillway as spillway
from support.harness import DEVICES, F32, assert_close, make_model, open_session, run
from support.packed import random_packed
from support.runtime_models import packed_product, run_options

OFFLOAD = "session.moe.offload."
MODEL = packed_product(np.eye(32, dtype=F32))
X = np.arange(32, dtype=F32)[None]


def entry(options, key):
    options.apply(session_options := ort.SessionOptions(), "cpu")
    return session_options.get_session_config_entry(key)


FREE_TEXT = ("text", "a path", "a name")


def test_docs_hold_the_current_table():
    script = runpy.run_path(str(Path(__file__).parents[2] / "ci" / "option_table.py"))
    page = script["PAGE"].read_text()
    assert page == script["with_current_table"](page), "run ci/option_table.py"
    assert all(f"`{option.key}`" in page for option in spillway.option_table())


def test_every_default_is_accepted(capfd):
    defaults = {row.key: row.default for row in spillway.option_table() if row.default}
    if "CUDAExecutionProvider" in ort.get_available_providers():  # that wheel's core refuses the key
        del defaults[OFFLOAD + "gpu_budget_bytes"]
    session = open_session(MODEL, "cpu", defaults)
    assert_array_equal(run(session, {"x": X})[0], X)
    assert "no effect" not in capfd.readouterr().err


@pytest.mark.parametrize("key", [row.key for row in spillway.option_table() if row.values not in FREE_TEXT])
def test_bad_value_names_the_key(key):
    provider_option = "." not in key
    with pytest.raises(Exception, match=key.removeprefix(OFFLOAD)):
        open_session(MODEL, "cpu", *(({}, {key: "-7x"}) if provider_option else ({key: "-7x"},)))


def test_bad_option_does_not_fall_back_to_another_provider():
    options = ort.SessionOptions()
    spillway.OffloadOptions(extra={"ep.spillway.typo": "1"}).apply(options, "cpu")
    with pytest.raises(Exception, match=r"unknown option ep\.spillway\.typo"):
        ort.InferenceSession(MODEL.SerializeToString(), options)


@pytest.mark.parametrize(
    ("key", "is_provider_option"),
    [
        (OFFLOAD + "skip_zero_cold_doorbell", False),
        (OFFLOAD + "prefill_wave_experts", False),
        ("ep.cuda.disable_moe_gemv_tc", False),
        ("prefer_nhwc", True),
        ("enable_cuda_graph", True),
    ],
)
def test_inert_key_warns(key, is_provider_option, capfd):
    open_session(MODEL, "cpu", *(({}, {key: "1"}) if is_provider_option else ({key: "1"},)))
    assert f"option {key} has no effect" in capfd.readouterr().err


def test_sessions_on_the_cpu_device_share_the_threads_that_they_ask_for(rng, capfd):
    def open_counting_threads(config):
        before = psutil.Process().num_threads()
        return open_session(model, "cpu", config), psutil.Process().num_threads() - before

    model, feeds = packed_product(rng.standard_normal((2048, 32), F32)), {"x": np.tile(X, (9, 1))}
    open_session(model, "cpu")  # the process's first session starts threads that stay
    gc.collect()  # or an earlier session's threads might end meanwhile
    (usual, of_runtime), (first, with_ours), (second, with_shared) = (
        open_counting_threads(config) for config in ({}, *[{OFFLOAD + "cpu_threads": 7}] * 2)
    )
    assert (with_ours - of_runtime, with_shared - of_runtime) == (6, 0)
    for session in (first, second):
        assert_array_equal(run(session, feeds)[0], run(usual, feeds)[0])
    assert "no effect" not in capfd.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_run_entries_are_checked_and_warn_once_on_the_cpu(device, capfd):
    session, key = open_session(MODEL, device), "ep.cuda.qmoe_in_warmup"
    with pytest.raises(Exception, match=f"{key} is 'yes'"):
        session.run(None, {"x": X}, run_options(**{key: "yes"}))
    for _ in range(2):
        assert_array_equal(session.run(None, {"x": X}, run_options(**{key: 1}))[0], X)
    assert capfd.readouterr().err.count(f"{key} has no effect") == (device == "cpu")


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (0, 0),
        (4096, 4096),
        ("4096", 4096),
        ("6GiB", 6 << 30),
        (" 6 GB", 6 * 10**9),
        ("1.5gib", 3 << 29),
        ("1.1kB", 1100),
    ],
)
def test_sizes(size, expected):
    options = spillway.OffloadOptions(device_expert_bytes=size)
    assert entry(options, OFFLOAD + "device_expert_bytes") == str(expected)


def test_share():
    assert (
        entry(spillway.OffloadOptions(device_expert_bytes="25%"), "ep.spillway.device_expert_share") == "0.25"
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("device_expert_bytes", v) for v in (-1, True, 0.25, "", "6X", "six", "101%", "1e9", 2**63)),
        *(("cpu_threads", v) for v in (-1, 1025, "4")),
        ("mode", "sometimes"),
        ("placement", None),
        ("cpu_execution", "yes"),
        ("extra", {"key": 1}),
    ],
)
def test_bad_field_is_named(field, value):
    with pytest.raises(ValueError, match=f"^{field} is"):
        spillway.OffloadOptions(**{field: value})


def test_bad_device_is_named():
    with pytest.raises(ValueError, match="device is 'cuda'"):
        spillway.OffloadOptions().apply(ort.SessionOptions(), "cuda")


def expert_model(rng):
    weights = {name: random_packed(rng, "Q8_0", (4, 64, 64)).reshape(4, 64, 2, 34) for name in "ab"}
    formats = {"fc1_format": "q8_0", "fc2_format": "q8_0"}
    node = helper.make_node(
        "BlockQuantizedMoE", ["x", "r", "a", "", "b"], ["y"], domain="pkg.nxrt", k=2, **formats
    )
    model = make_model([node], {"x": (F32, [1, 64]), "r": (F32, [1, 4])}, {"y": (F32, [1, 64])}, weights)
    return model, sum(bank.nbytes for bank in weights.values())


def test_three_lines_give_each_session_its_statistics(tmp_path):
    rng = np.random.default_rng(0)
    model, size = expert_model(rng)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def attach():
        options = ort.SessionOptions()
        attachment = spillway.OffloadOptions(device_expert_bytes="25%").apply(options, "cpu")
        return ort.InferenceSession(path, options), attachment

    (session, attachment), (_idle, idle_attachment) = attach(), attach()
    assert session.get_providers()[0] == spillway.get_ep_name()
    session.run(None, {"x": rng.standard_normal((1, 64), F32), "r": rng.standard_normal((1, 4), F32)})
    used, idle = attachment.statistics(), idle_attachment.statistics()
    assert (used.expert_bytes, used.routed_bytes, used.hits, used.hit_rate) == (size, size // 2, 2, 1)
    assert (idle.expert_bytes, idle.routed_bytes, idle.hit_rate) == (size, 0, None)
    del session
    with pytest.raises(spillway.SpillwayError, match="no live session"):
        attachment.statistics()


@pytest.mark.gpu
def test_three_lines_offload_on_the_gpu():
    rng = np.random.default_rng(0)
    model, size = expert_model(rng)
    options = ort.SessionOptions()
    attachment = spillway.OffloadOptions(device_expert_bytes="25%").apply(options)
    session = ort.InferenceSession(model.SerializeToString(), options)
    feeds = {"x": rng.standard_normal((1, 64), F32), "r": rng.standard_normal((1, 4), F32)}
    assert_close(session.run(None, feeds)[0], run(open_session(model, "gpu"), feeds)[0], 0.03)
    counters = attachment.statistics()
    assert 0 < counters.resident_bytes <= size // 4
    assert counters.hits + counters.misses == 2
    assert counters.misses > 0
