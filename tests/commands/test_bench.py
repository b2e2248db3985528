"""`spillway bench`."""

import json
import re

import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError, _binding
from support.engine import watch_runs
from support.harness import DEVICES
from support.tools import command, small_model

SIZES = ["--prompt-tokens", 20, "--tokens", 6]


def flags_for(device):
    return ["--device", device, *SIZES, *(["--device-expert-bytes", "50%"] if device == "gpu" else [])]


@pytest.mark.parametrize("device", DEVICES)
def test_json(device, capfd):
    result = json.loads(command("bench", small_model(), "--json", "--cpu-threads", 1, *flags_for(device)))
    assert not capfd.readouterr().err
    assert (result["version"], result["device"]) == (1, device)
    prefill, decode, ceilings = result["prefill"], result["decode"], result["ceilings_gb_per_second"]
    assert (prefill["tokens"], decode["tokens"]) == (20, 6)
    assert prefill["tokens_per_second"] * prefill["ms"] == pytest.approx(20e3)
    assert 0 < decode["median_ms"] <= decode["p99_ms"]
    assert 0.05 < ceilings.pop("host_read") < 3000
    if device == "cpu":
        assert {result["experts"], *ceilings.values()} == {None}
    else:
        assert result["experts"]["resident"] == pytest.approx(0.5, abs=0.02)
        assert 0.3 < result["experts"]["hit_rate"] < 1
        assert 1 < ceilings["upload"] < ceilings["device_memory"] < 20000
        assert ceilings["combined"] > ceilings["upload"] / 2


@pytest.mark.parametrize("device", DEVICES)
def test_table(device):
    text = command("bench", small_model(), *flags_for(device))
    rows = re.findall(r"^(\w[a-z ]*?) +[\d,.]+ (?:tokens/s|%|GB/s)", text, re.MULTILINE)
    gpu = ["experts resident", "hit rate", "device memory", "pinned upload", "host read", "both at once"]
    assert rows == ["prefill", "decode", *(gpu if device == "gpu" else ["host read"])]


@pytest.mark.parametrize("device", DEVICES)
def test_steps_of_eight_rows(device, runs):
    flags = ["bench", small_model(), *flags_for(device), "--tokens", 17]
    result = json.loads(command(*flags, "--json"))
    assert [run.pieces for run in runs[-2:]] == [[(20, 8)], [(28, 8)]]
    assert result["verify"]["steps"] == pytest.approx(
        result["verify"]["median_ms"] / result["decode"]["median_ms"]
    )
    assert re.search(r"^verify +[\d.]+ steps +8 rows", command(*flags), re.MULTILINE)


@pytest.fixture
def runs(monkeypatch):
    return watch_runs(monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
def test_the_timed_prompt_reuses_nothing_of_the_warm_up(device, runs):
    command("bench", small_model(), *flags_for(device))
    assert runs[-7:] == [([(0, 20)], True), *(([(position, 1)], False) for position in range(20, 26))]


@pytest.mark.parametrize("device", DEVICES)
def test_sequences_decode_together(device, runs):
    decode = json.loads(command("bench", small_model(), *flags_for(device), "--sequences", 3, "--json"))[
        "decode"
    ]
    assert [run.pieces for run in runs[-9:]] == [[(0, 20)]] * 3 + [
        [(position, 1)] * 3 for position in range(20, 26)
    ]
    assert (decode["sequences"], decode["tokens"]) == (3, 6)
    assert 3e3 / decode["p99_ms"] <= decode["tokens_per_second"] * 1.05
    assert "in each of 3 sequences" in command("bench", small_model(), *flags_for(device), "--sequences", 3)


@pytest.mark.gpu
def test_a_warm_up_is_not_counted():
    model = Model(small_model(), device="gpu", offload=OffloadOptions(device_expert_bytes="50%"))
    before = model.statistics()
    with model._engine.backend.session.warming_up():
        list(model.generate("the dam", max_tokens=6, temperature=0))
    assert model.statistics() == before
    list(model.generate("the dam", max_tokens=6, temperature=0))
    assert model.statistics().hits + model.statistics().misses == 6 * 8 * 8


def test_bad_requests(tmp_path):
    (tmp_path / "short.txt").write_text("dam")
    for flags, cause in [
        (["--context", 25], r"20 \+ 6 tokens do not fit the context of 25"),
        (["--text", tmp_path / "short.txt"], r"short.txt: has \d tokens, but 26 are needed"),
        (["--text", tmp_path], "Is a directory"),
    ]:
        with pytest.raises(SpillwayError, match=cause):
            command("bench", small_model(), *flags_for("cpu"), *flags)
    with pytest.raises(SpillwayError, match=r"cuda|no GPU support"):
        _binding.ceilings(1000)
