"""`spillway profile`, and the use of what it writes."""

import json
import struct
from xml.etree import ElementTree

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from onnxruntime_ep_spillway._opening import read_header
from onnxruntime_ep_spillway.engine.offloading import gpu_options
from onnxruntime_ep_spillway.graph.footprint import ExpertLayers
from onnxruntime_ep_spillway.tools import profile
from onnxruntime_ep_spillway.tools.traces import hit_rate, read_trace
from support.harness import DEVICES
from support.tiny_models import tiny
from support.tools import KEY, PROSE, command, small_model

TEXT = "a <text> & more.TXT"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / TEXT).write_text(PROSE, encoding="utf-8-sig", newline="\r\n")
    return tmp_path


def record(model, folder, *flags, device="cpu"):
    output = command("profile", model, TEXT, "--trace", "routes", "--device", device, *flags)
    return read_trace(folder / "routes")[0], output


@pytest.mark.parametrize("device", DEVICES)
def test_routes_are_those_of_transformers(device, folder):
    import torch

    model, context = tiny("mixtral"), 32
    trace, _ = record(model.gguf, folder, "--context", context, device=device)
    tokens, expected = Model(model.gguf, device="cpu").encode(PROSE), []
    assert len(tokens) > 2 * context
    for first in range(0, len(tokens), context):
        with torch.no_grad():
            result = model.reference(
                torch.tensor([tokens[first : first + context]]), output_router_logits=True
            )
        expected.append(torch.stack(result.router_logits, 1).topk(4).indices.numpy())
    assert trace.shape == (len(tokens), 2, 4)
    assert np.mean(trace == np.concatenate(expected)) >= {"cpu": 0.995, "gpu": 0.95}[device]


def test_the_profile_ranks_by_use_and_the_plugin_reads_it(folder):
    trace, output = record(small_model(), folder, "--max-tokens", 33, "--context", 32)
    assert "33 tokens" in output
    uses = np.array([[np.sum(trace[:, layer] == expert) for expert in range(16)] for layer in range(8)])
    data = (folder / "expert-profile.bin").read_bytes()
    assert struct.unpack_from("<6I", data) == (0x50525453, 1, 8, 16, 128, np.count_nonzero(uses))
    pairs = list(struct.iter_unpack("<2H", data[24:]))
    assert [uses[pair] for pair in pairs] == sorted(uses[uses > 0], reverse=True)

    layers = ExpertLayers(16, 8, 32, 32, [(0, 0, 0)] * 8)
    extra = {KEY + "popularity_file": "expert-profile.bin"}
    options = OffloadOptions(placement="static", device_expert_bytes="25%", extra=extra)
    assert layers.simulate(options.entries(), trace).hits == np.sort(uses, axis=None)[-32:].sum()


def test_the_picture_and_the_summary_show_the_simulated_rates(folder):
    trace, output = record(small_model(), folder, "--output", "mine.bin")
    options = OffloadOptions(device_expert_bytes="50%")
    rate = hit_rate(read_header(small_model()).experts.simulate(options.entries(), trace))
    assert f"{rate:.1%}" in next(line for line in output.splitlines() if line.startswith("  adaptive  "))

    svg = ElementTree.parse(folder / "mine.svg").getroot()
    assert {part.tag.split("}")[1] for part in svg} == {"rect", "text", "polyline"}  # nothing to fetch
    assert any(TEXT in text for text in svg.itertext())
    lines = [np.array([p.split(",") for p in part.get("points", "").split()], float) for part in svg]
    x, y = next(line for line in lines if len(line) > 2).T
    assert np.interp(0.5, (x - x[0]) / np.ptp(x), (y[0] - y) / np.ptp(y)) == pytest.approx(rate, abs=1e-3)
    assert {path.name for path in folder.iterdir()} == {TEXT, "mine.bin", "mine.svg", "routes"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.txt"], "absent.txt: No such file"),
        (["empty.txt"], "empty.txt: the text is empty"),
        (["wide.txt"], "wide.txt: 'utf-8' codec"),
        ([TEXT, "--trace", TEXT], "already exists"),
        ([TEXT, "--output", "."], "already exists"),
        ([TEXT, "--output", "both.svg"], "need different names"),
        ([TEXT, "--picture", "absent/use.svg"], "absent/use.svg: No such file"),
        ([TEXT, "--option", KEY + "pinned_bytes=lots"], "pinned_bytes"),
    ],
)
def test_bad_input_changes_no_file(arguments, cause, folder):
    (folder / "empty.txt").touch()
    (folder / "wide.txt").write_text(PROSE, encoding="utf-16")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SpillwayError, match=cause):
        command("profile", small_model(), *arguments, "--device", "cpu")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_an_interrupted_run_leaves_nothing(folder, monkeypatch):
    def interrupt(*_):
        raise MemoryError

    monkeypatch.setattr(profile, "draw", interrupt)
    with pytest.raises(MemoryError):
        record(small_model(), folder, "--max-tokens", 1)
    assert [path.name for path in folder.iterdir()] == [TEXT]


def test_a_dense_model_has_nothing_to_profile():
    with pytest.raises(SpillwayError, match="no experts"):
        command("profile", tiny("llama").gguf, TEXT, "--device", "cpu")


def test_a_profile_is_found_from_the_working_directory(folder):
    def path_for(**extra):
        options = OffloadOptions(extra={KEY + key: value for key, value in extra.items()})
        return gpu_options(options).extra[KEY + "popularity_file"]

    assert path_for(popularity_file="a.bin") == str(folder / "a.bin")
    assert path_for(popularity_file="a.bin", source_root="/models") == "a.bin"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("placement", "flags"),
    [
        ("static", ["--profile", "expert-profile.bin"]),
        ("static", ["--option", KEY + "popularity_file=expert-profile.bin"]),
        ("adaptive", []),
    ],
)
def test_a_session_hits_what_the_simulator_does(placement, flags, folder):
    trace, _ = record(small_model(), folder, device="gpu")
    settings = ["--device-expert-bytes", "40%", "--placement", placement, *flags]
    sizes = ["--text", TEXT, "--prompt-tokens", 1, "--tokens", len(trace) - 1]
    measured = json.loads(command("bench", small_model(), "--device", "gpu", "--json", *sizes, *settings))
    extra = {KEY + "popularity_file": "expert-profile.bin"} if flags else {}
    options = OffloadOptions(placement=placement, device_expert_bytes="40%", extra=extra)
    simulated = hit_rate(read_header(small_model()).experts.simulate(options.entries(), trace))
    print(placement, measured["experts"], simulated)
    assert measured["experts"]["hit_rate"] == pytest.approx(simulated, abs=0.01)
    assert simulated > 0.45  # the first fill alone has about 0.4
