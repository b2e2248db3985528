"""`spillway plan`, and the sizes that `Model` gives to a GPU session."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from onnxruntime_ep_spillway._opening import read_header
from onnxruntime_ep_spillway.engine.sizes import gpu_options
from onnxruntime_ep_spillway.sources.gguf_file import read_gguf
from onnxruntime_ep_spillway.tools.plan import expert_step_seconds, forecast_session, typical_hit_rate
from onnxruntime_ep_spillway.tools.traces import write_trace
from support.tiny_models import spillway_command, tiny
from support.tools import KEY, benchmark_script, command, expert_bytes, small_model

MIB = 2**20


def hollow(name, folder):
    """A published model's header, before holes in place of its weights."""
    script, path = benchmark_script("random_gguf"), folder / "large.gguf"
    size = script["MODELS"][name][1]
    layout = {key: entry[:2] for key, entry in script["describe"](name, size)[1].items()}
    metadata, _ = script["describe"](name, size._replace(vocabulary=2048))
    metadata[f"{metadata['general.architecture']}.vocab_size"] = size.vocabulary
    script["start_gguf"](path, metadata, layout).close()
    with path.open("ab") as file:
        file.truncate(200 * 10**9)
    return path


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return hollow("qwen3", tmp_path_factory.mktemp("plan"))


def plan(model, *flags):
    """Each row's figure, and the text."""
    text = command("plan", model, "--gpu-memory", "8GiB", *flags)
    rows = re.findall(r"^  (\S.*?) +([\d,.]+) (?:MiB|tokens/s)", text, re.MULTILINE)
    return {name: float(figure.replace(",", "")) for name, figure in rows}, text


def test_the_rows_add_up(large):
    rows, text = plan(large, "--context", 8192)
    experts, everything = expert_bytes(large), sum(t.size for t in read_gguf(large).tensors.values())
    assert sum(list(rows.values())[:7]) == pytest.approx(8192, abs=0.5)
    assert rows["KV cache"] == 2 * 48 * 4 * 128 * (8192 + 16 * 64) * 2 / MIB  # and a page for each sequence
    assert rows["dense weights"] == pytest.approx((everything - experts) / MIB, rel=0.005)
    assert rows["cached experts"] + rows["offloaded experts"] == pytest.approx(experts / MIB, abs=0.2)
    assert rows["host memory"] == pytest.approx(experts / MIB, abs=0.1)
    assert rows["reserve"] == 512  # the KV cache is not counted twice
    assert rows["left over"] < 3
    assert "a rough guess" in text


def test_a_model_with_wide_activations_reserves_room_for_a_chunk(tmp_path):
    """A token has 4 streams of 4,096 floats and 64 heads of 512, before and after attention."""
    path, card = hollow("deepseek4", tmp_path), ("--gpu-memory", "24GiB")
    least = 4096 * (2 * 4 * 4096 * 4 + 2 * 64 * 512 * 2) / MIB
    assert least < plan(path, *card)[0]["reserve"] < 2 * least
    assert plan(path, *card, "--context", 512)[0]["reserve"] == 512
    assert plan(path, *card, "--option", f"{KEY}reserve_device_bytes={100 * MIB}")[0]["reserve"] == 100


def test_options_reach_the_planner(large):
    def option(key, value):
        return plan(large, "--option", f"{KEY}{key}={value}")[0]

    assert plan(large, "--device-expert-bytes", "2GiB")[0]["cached experts"] == pytest.approx(2047, abs=2)
    assert option("reserve_device_bytes", 100 * MIB)["reserve"] == 100
    assert option("device_working_bytes", 100 * MIB)["working memory"] == 100
    assert option("host_expert_bytes", 4096 * MIB)["host memory"] == 4096
    assert (
        option("node_overrides", "*:max_resident_slots=0;blk.7.experts:max_resident_slots=2")[
            "cached experts"
        ]
        < 6
    )
    limited = option("gpu_device_mem_limit", 4096 * MIB)
    owned = ("dense weights", "cached experts", "working memory", "reserve", "left over")
    assert sum(limited[name] for name in owned) == pytest.approx(4096, abs=0.5)
    assert plan(large, "--gpu-memory", "24 GB")[0]["offloaded experts"] == 0


def test_speeds_follow_the_rates(large):
    usual = plan(large, "--hit-rate", 0.5)[0]
    assert plan(large, "--hit-rate", 0.9)[0]["decode"] > 2 * usual["decode"]
    assert plan(large, "--hit-rate", 0.5, "--device-rate", 300)[0]["decode"] < usual["decode"]
    slow = plan(large, "--hit-rate", 0.5, "--combined-rate", 39)[0]["decode"]
    assert (
        plan(large, "--hit-rate", 0.5, "--cpu-execution", "disabled")[0]["decode"] == slow < usual["decode"]
    )
    streamed = 4096 / (usual["offloaded experts"] * MIB / 10e9)
    assert plan(large, "--upload-rate", 10)[0]["prefill"] == pytest.approx(streamed, rel=0.01)
    assert plan(large, "--compute-rate", 10)[0]["prefill"] < usual["prefill"] / 2


@pytest.mark.parametrize(("resident", "hit_rate", "seconds"), [(0.25, 0.74, 3.1e-3), (0.5, 0.94, 1.46e-3)])
def test_the_estimate_matches_an_h100(resident, hit_rate, seconds):
    assert expert_step_seconds(24, 24 * 8 * 2.65e6, hit_rate, 3000, 89) == pytest.approx(seconds, rel=0.03)
    assert typical_hit_rate(resident, 128, 8) == pytest.approx(hit_rate, abs=0.03)


def test_a_trace_gives_the_hit_rate(tmp_path):
    write_trace(tmp_path / "t", np.tile(np.arange(2, 10), (5, 8, 1)), 16)
    flags = ["--trace", tmp_path / "t", "--placement", "static"]
    _, text = plan(small_model(), *flags, "--option", KEY + "node_overrides=*:max_resident_slots=4")
    assert "a hit rate of 25.0%: simulated" in text


def test_bad_traces(tmp_path):
    path, sound = (
        tmp_path / "t.npz",
        {"version": 1, "expert_count": 16, "experts": np.ones((2, 8, 8), np.uint8)},
    )
    for changes, cause in [
        ({"version": 2}, "its version is 2"),
        ({"expert_count": 32}, "8 of 32 experts, but the model has 8 layers that use 8 of 16"),
        ({"expert_count": 1}, "ids of 1 experts"),
        ({"experts": np.ones((2, 8, 8))}, "does not hold"),
        ({"experts": np.ones((0, 8, 8), np.uint8)}, "does not hold"),
    ]:
        np.savez(path, **sound | changes)
        with pytest.raises(SpillwayError, match=f"t.npz: .*{cause}"):
            plan(small_model(), "--trace", path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(SpillwayError, match=r"t\.npz: is not a trace"):
        plan(small_model(), "--trace", path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu-memory", "8"], "--gpu-memory is '8'"),
        (["--gpu-memory", "50%"], "--gpu-memory is '50%'"),
        (["--gpu-memory", "1GiB"], "out of device memory: the dense weights"),
        (["--offload", "disabled"], "set session.moe.offload.mode to auto"),
        (["--device-expert-bytes", "7GiB"], "do not fit"),
        (["--context", 10**7], "context is 10000000"),
        (["--upload-rate", 0], "--upload-rate is 0"),
        (["--hit-rate", "nan"], "--hit-rate is nan"),
        (["--hit-rate", 1, "--trace", "t"], "not both"),
        (["--profile", __file__], "not an expert profile"),
    ],
)
def test_bad_requests(large, flags, cause):
    with pytest.raises(SpillwayError, match=cause):
        plan(large, *flags)


def test_without_a_gpu_its_size_is_asked_for():
    done = spillway_command("plan", small_model(), CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("spillway: without --gpu-memory: no GPU is usable")


def test_a_dense_model():
    rows, text = plan(tiny("llama").gguf)
    assert "no experts" in text
    assert sum(list(rows.values())[:4]) == pytest.approx(8192, abs=0.5)


def test_working_memory_holds_a_chunk_or_a_step_where_there_is_room(large):
    layers, entries = read_header(large).experts, gpu_options(OffloadOptions()).entries()

    def working(free, **sizes):
        return replace(layers, **sizes).simulate(entries, None, free).working_bytes

    assert 1 <= working(2**34, width=8192, inner=256) * 0.75 / (4096 * 8 * (8192 + 256) * 2) < 1.02
    assert working(2**34) == max(
        replace(layers, formats=[each], names=()).simulate({}).expert_bytes for each in layers.formats
    )
    assert working(2**30) == 2**28


def test_spare_memory_goes_to_the_kv_cache(large):
    rows, text = plan(large, "--gpu-memory", "80GiB")
    assert (rows["KV cache"], rows["offloaded experts"]) == (16 * (4096 + 64) * 48 * 2048 / MIB, 0)
    assert "66,560 tokens, for up to 16 sequences" in text
    assert "8,256 tokens, for up to 3 sequences" in plan(large, "--sequences", 3, "--cache-tokens", 8192)[1]


def test_layers_with_a_window_keep_little_more_than_that():
    header = replace(read_header(tiny("gpt-oss").gguf), context=2**17)
    windowed, whole = forecast_session(header, OffloadOptions(), 2**30).sizes.pages
    assert windowed < 128 < 2**17 // 64 < whole


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"device_expert_bytes": "30%"}, {"extra": {KEY + "gpu_device_mem_limit": str(400 * MIB)}}]
)
def test_a_session_holds_what_was_planned(settings):
    path, offload = small_model(experts=256), OffloadOptions(**settings)
    model = Model(path, device="gpu", offload=offload)
    planned = forecast_session(read_header(path), offload, model.device.free_bytes).forecast
    print(planned.cache_bytes, model.statistics())
    assert planned.cache_bytes < planned.expert_bytes == model.statistics().expert_bytes
    # The arena rounds the dense weights up, to pages of 2 MiB.
    assert model.statistics().resident_bytes == pytest.approx(
        planned.cache_bytes, abs=2 * MIB * ("extra" in settings)
    )


@pytest.mark.gpu
def test_a_whole_chunk_streams_the_experts_once(rng):
    path = small_model(layers=2, hidden=4096)
    model = Model(path, device="gpu", offload=OffloadOptions(device_expert_bytes=0, cpu_execution="disabled"))
    model.logits(rng.integers(0, 2048, 4096))
    assert model.statistics().uploaded_bytes == pytest.approx(expert_bytes(path), rel=0.1)
