"""`spillway plan`, and the sizes that `Model` gives to a GPU session."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_spillway import Device, Model, OffloadOptions, SpillwayError, _binding
from onnxruntime_ep_spillway._opening import read_header
from onnxruntime_ep_spillway.engine.offloading import gpu_options
from onnxruntime_ep_spillway.sources.gguf_file import read_gguf
from onnxruntime_ep_spillway.tools.machines import Rates, measured_rates
from onnxruntime_ep_spillway.tools.plan import forecast_session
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
    text = command("plan", model, "--gpu", "H100", "--gpu-memory", "8GiB", "--ram", "64GiB", *flags)
    rows = re.findall(r"^  (\S.*?) +([\d,.]+) (?:MiB|tokens/s)", text, re.MULTILINE)
    return {name: float(figure.replace(",", "")) for name, figure in rows}, text


def on_gpu(rows):
    held = ("CUDA", "dense weights", "cached experts", "left over")
    return sum(rows.get(name, 0) for name in held)


def test_the_rows_add_up(large):
    rows, text = plan(large, "--context", 8192, "--sequences", 1, "--ram", "64GiB")
    experts, everything = expert_bytes(large), sum(t.size for t in read_gguf(large).tensors.values())
    assert on_gpu(rows) == pytest.approx(8192, abs=0.5)
    assert rows["KV cache"] == 2 * 48 * 4 * 128 * (8192 + 64) * 2 / MIB  # and a page for the sequence
    assert rows["dense weights"] == pytest.approx((everything - experts) / MIB, rel=0.005)
    assert rows["cached experts"] + rows["offloaded experts"] == pytest.approx(experts / MIB, abs=0.2)
    assert (rows["in RAM"], rows["on disk alone"]) == (pytest.approx(experts / MIB, abs=0.1), 0)
    # One row's experts, the tables and the rounding to pages; and less than one more expert.
    assert 0 <= rows["left over"] - 8 * 2.92 - 7.75 < 3
    assert "a cautious guess" in text


def test_context_that_is_not_in_use_costs_no_experts(large):
    rows, text = plan(large)
    assert "a context of 40,960" in text and rows["KV cache"] > 3800
    assert rows["cached experts"] == plan(large, "--context", 4096)[0]["cached experts"] > 6400


def test_the_context_is_what_memory_allows(large):
    def context(*flags):
        return int(re.search(r"a context of ([\d,]+)", plan(large, *flags)[1])[1].replace(",", ""))

    small = ("--gpu-memory", "4GiB")
    assert 8192 < context(*small) < context(*small, "--kv-cache", "int8") / 1.6 < 40960 / 1.6
    assert 16384 <= context("--gpu-memory", "21.5GiB") < 40960  # rather than offload
    with pytest.raises(SpillwayError, match=r"KV cache for 40,960 tokens takes .* there is room for 1\d,\d+"):
        context(*small, "--context", 40960)


def test_a_prompt_of_a_model_with_wide_activations_takes_more(tmp_path):
    """A token has 4 streams of 4,096 floats and 64 heads of 512, before and after attention."""
    path, flags = (
        hollow("deepseek4", tmp_path),
        ("--gpu-memory", "24GiB", "--option", f"{KEY}device_working_bytes=256M"),
    )
    least = 4096 * (2 * 4 * 4096 * 4 + 2 * 64 * 512 * 2) / MIB
    assert least < plan(path, *flags)[0]["a prompt"] - 256 < 2 * least


def test_ram_holds_what_the_gpu_lacks_and_the_disk_the_rest(large):
    roomy, enough, short = (plan(large, "--ram", size)[0] for size in ("64GiB", "16GiB", "8GiB"))
    assert roomy["in RAM"] > enough["in RAM"] > enough["offloaded experts"] > short["in RAM"]
    assert enough["on disk alone"] == 0 and enough["decode"] == roomy["decode"] > short["decode"]
    assert short["in RAM"] + short["on disk alone"] == pytest.approx(short["offloaded experts"], abs=0.2)
    assert plan(large, "--ram", "8GiB", "--disk-rate", 0.5)[0]["decode"] < short["decode"]


def test_a_named_card_is_an_estimate_from_its_own_figures(large):
    text = command("plan", large, "--gpu", "GeForce rtx4070", "--ram", "32GiB")
    assert "GPU, 12,288 MiB" in text and "estimate from the published figures of the RTX 4070" in text
    assert "444 GB/s of device memory" in text


def test_this_machines_rates_are_measured_once(monkeypatch, tmp_path):
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "new folder"))
    found = iter([_binding.Ceilings(900e9, 24e9, 50e9, 55e9), _binding.Ceilings(1e9, 1e9, 1e9, 1e9)])
    monkeypatch.setattr(_binding, "ceilings", lambda _: next(found))
    device = Device("gpu", 0, "A card", 0, 0, None)
    assert measured_rates(device) == measured_rates(device) == Rates(900, 24, 55, 74)
    next(tmp_path.glob("*/rates-*.json")).write_text('{"version": 1, "device": -1')
    assert measured_rates(device).device == 1


def test_options_reach_the_planner(large):
    def option(key, value):
        return plan(large, "--option", f"{KEY}{key}={value}")[0]

    usual = plan(large)[0]
    assert plan(large, "--device-expert-bytes", "2GiB")[0]["cached experts"] == pytest.approx(2047, abs=2)
    assert option("reserve_device_bytes", 100 * MIB)["left over"] == pytest.approx(
        usual["left over"] + 100, abs=3
    )
    assert option("device_working_bytes", 100 * MIB)["a prompt"] < usual["a prompt"] - 200
    assert option("host_expert_bytes", 4096 * MIB)["in RAM"] == 4096
    overrides = "*:max_resident_slots=0;blk.7.experts:max_resident_slots=2"
    assert option("node_overrides", overrides)["cached experts"] < 6
    limited = option("gpu_device_mem_limit", 4096 * MIB)
    assert on_gpu(limited) - limited["CUDA"] == pytest.approx(4096, abs=0.5)
    assert "offloaded experts" not in plan(large, "--gpu-memory", "24 GB")[0]


def test_speeds_follow_the_rates(large):
    usual = plan(large, "--hit-rate", 0.5)[0]
    assert plan(large, "--hit-rate", 0.9)[0]["decode"] > 2 * usual["decode"]
    assert plan(large, "--hit-rate", 0.5, "--device-rate", 300)[0]["decode"] < usual["decode"]
    slow = plan(large, "--hit-rate", 0.5, "--combined-rate", 50)[0]["decode"]
    assert (
        plan(large, "--hit-rate", 0.5, "--cpu-execution", "disabled")[0]["decode"] == slow < usual["decode"]
    )
    streamed = 4096 / (usual["offloaded experts"] * MIB / 10e9)
    assert plan(large, "--upload-rate", 10, "--combined-rate", 10)[0]["prefill"] == pytest.approx(
        streamed, rel=0.01
    )
    assert plan(large, "--compute-rate", 10)[0]["prefill"] < usual["prefill"] / 2


@pytest.mark.parametrize(
    ("name", "budget", "decode", "prompt"),
    [
        ("qwen3", "4GiB", (505, 132), (46_500, 19_800)),
        ("qwen3", "10GiB", (505, 292), (None, None)),
        ("qwen3.5", "4GiB", (458, 202), (None, None)),
        ("gpt-oss", "4GiB", (568, 142), (None, None)),
        ("gemma4", "4GiB", (430, 145), (44_400, None)),
        ("glm-flash", "4GiB", (340, 123), (30_200, None)),
        ("nemotron", "4GiB", (548, 128), (45_000, None)),
        ("flash-next", "41%", (174, 116), (14_500, 11_000)),
        ("flash-next", "14%", (174, 77), (14_500, 7_270)),
    ],
)
def test_the_estimates_are_near_the_measured_figures(name, budget, decode, prompt, tmp_path):
    """Resident and within the budget, on the H200 of docs/performance.md. Prompts have 4,096 tokens."""
    flags = [hollow(name, tmp_path), "--gpu-memory", "140GiB"]
    flags += ["--device-rate", 4157, "--upload-rate", 49, "--combined-rate", 120]
    for i, more in enumerate([[], ["--device-expert-bytes", budget]]):
        rows = plan(*flags, *more)[0]
        assert rows["decode"] == pytest.approx(decode[i], rel=0.2)
        assert not prompt[i] or rows["prefill"] == pytest.approx(prompt[i], rel=0.2)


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
        (["--gpu", "RTX 9999"], "only these are known: .*RTX 4070"),
        (["--ram", "lots"], "--ram is 'lots'"),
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
    assert done.stderr.startswith("spillway: without --gpu or --gpu-memory: no GPU is usable")


def test_a_dense_model():
    rows, text = plan(tiny("llama").gguf)
    assert "no experts" in text
    assert on_gpu(rows) == pytest.approx(8192, abs=0.5)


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
    rows, text = plan(large, "--gpu-memory", "80GiB", "--context", 4096)
    assert rows["KV cache"] == 16 * (4096 + 64) * 48 * 2048 / MIB and "offloaded experts" not in rows
    assert "66,560 tokens, for up to 16 sequences" in text
    assert "8,256 tokens, for up to 3 sequences" in plan(large, "--sequences", 3, "--cache-tokens", 8192)[1]


def test_layers_with_a_window_keep_little_more_than_that():
    header = replace(read_header(tiny("gpt-oss").gguf), context=2**17, may_shorten=False)
    windowed, whole = forecast_session(header, OffloadOptions(), 2**30).sizes.pages
    assert windowed < 128 < 2**17 // 64 < whole


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"device_expert_bytes": "30%"}, {"extra": {KEY + "gpu_device_mem_limit": str(200 * MIB)}}]
)
def test_a_session_holds_what_was_planned(settings):
    path, offload = small_model(experts=256), OffloadOptions(**settings)
    model = Model(path, device="gpu", offload=offload)
    planned = forecast_session(read_header(path), offload, model.device.free_bytes).forecast
    assert planned.cache_bytes < planned.expert_bytes == model.statistics().expert_bytes
    # The arena rounds the dense weights up, to pages of 2 MiB.
    assert model.statistics().resident_bytes == pytest.approx(
        planned.cache_bytes, abs=4 * MIB * ("extra" in settings)
    )


@pytest.mark.gpu
def test_a_whole_chunk_streams_the_experts_once(rng):
    path = small_model(layers=2, hidden=4096)
    model = Model(path, device="gpu", offload=OffloadOptions(device_expert_bytes=0, cpu_execution="disabled"))
    model.logits(rng.integers(0, 2048, 4096))
    assert model.statistics().uploaded_bytes == pytest.approx(expert_bytes(path), rel=0.1)
