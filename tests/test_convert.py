"""Conversion of safetensors models, its cache, and the choice of files on the hub."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import assert_close
from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._models import convert
from onnxruntime_ep_spillway._models.sources import find_gguf
from tiny_models import TEXT, load_gguf, random_tokens, tiny

TOKENS = random_tokens(12)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


@pytest.fixture
def folder(tmp_path):
    """A copy of a small Mixtral, in one weights file."""
    copy = shutil.copytree(tiny("mixtral").folder, tmp_path / "My [Model]")
    tensors = {name: array for file in copy.glob("*.safetensors") for name, array in load_file(file).items()}
    for file in copy.glob("model*"):
        file.unlink()
    save_file(tensors, copy / "model.safetensors")
    return copy


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_is_converted_once_to_q8_0(folder, cache):
    assert_close(Model(folder, device="cpu").logits(TOKENS, 12), tiny("mixtral").expected(TOKENS), 0.04)
    (path,) = cache.iterdir()
    assert load_gguf(path)[1]["blk.0.attn_q.weight"][0].name == "Q8_0"
    written = path.stat().st_mtime_ns
    assert find_gguf(f"{folder}/") == path
    assert path.stat().st_mtime_ns == written


def test_the_key_holds_the_source_the_type_and_the_version(folder, cache, monkeypatch):
    first, half = find_gguf(folder), find_gguf(f"{folder}:f16")
    edit_config(folder, rms_norm_eps=0.5)
    second = find_gguf(folder)
    assert load_gguf(second)[0]["llama.attention.layer_norm_rms_epsilon"] == 0.5
    monkeypatch.setattr(convert, "CACHE_VERSION", convert.CACHE_VERSION + 1)
    third = find_gguf(folder)
    assert len({first, half, second, third}) == 4
    assert set(cache.iterdir()) == {half, third}


def test_an_interrupted_conversion_leaves_nothing(folder, cache, monkeypatch):
    def interrupt(*_):
        assert [path.suffix for path in cache.iterdir()] == [".partial"]
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "quantize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        find_gguf(folder)
    assert not list(cache.iterdir())


def test_json_saved_with_a_bom_and_crlf(folder):
    expected = find_gguf(folder).read_bytes()
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert find_gguf(folder).read_bytes() == expected


def test_the_older_spelling_of_rope_settings(tmp_path):
    copy = shutil.copytree(tiny("rope-linear").folder, tmp_path / "old")
    edit_config(copy, rope_parameters=None, rope_theta=5000, rope_scaling={"type": "linear", "factor": 4})
    assert find_gguf(f"{copy}:F32").read_bytes() == tiny("rope-linear").gguf.read_bytes()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantized safetensors"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 3}}, "mscale = 3 is not supported"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, "swiglu_limit of 7"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"intermediate_size": 64}, "ffn_gate_exps.weight has shape"),
    ],
)
def test_unsupported_configurations(changes, cause, folder):
    edit_config(folder, **changes)
    with pytest.raises(SpillwayError, match=rf"My \[Model\]: .*{cause}"):
        find_gguf(folder)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        (
            "model.layers.0.shared_mlp.weight",
            np.ones((4, 32), np.float32),
            "shared_mlp.weight is not supported",
        ),
        ("model.layers.0.block_sparse_moe.experts.3.w2.weight", None, "expert 3 of blk.0.ffn_down_exps"),
        ("lm_head.weight", None, "lm_head.weight is missing"),
        (
            "lm_head.weight",
            np.full((601, 256), np.nan, np.float32),
            "output.weight holds values that are not finite",
        ),
        ("lm_head.weight", np.ones((601, 256), np.int8), "unsupported type I8"),
    ],
)
def test_unsupported_tensors(name, values, cause, folder, cache):
    tensors = load_file(folder / "model.safetensors") | {name: values}
    save_file(
        {key: array for key, array in tensors.items() if array is not None}, folder / "model.safetensors"
    )
    with pytest.raises(SpillwayError, match=cause):
        find_gguf(folder)
    assert not list(cache.iterdir())


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_cut_short_is_named(name, folder):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(SpillwayError, match=f"{name}: "):
        find_gguf(folder)


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")
@pytest.mark.parametrize(
    "name",
    [
        "granitemoe",
        "granite",
        "mixtral",
        "olmoe",
        "qwen2moe",
        "qwen3moe",
        "qwen3next",
        "qwen35",
        "qwen35moe",
        "rope-llama3",
        "rope-yarn",
    ],
)
def test_llama_cpp_reads_our_files_to_the_same_perplexity(name, tmp_path):
    text = " ".join([TEXT.replace("\r", "")] * 60)
    (tmp_path / "text").write_text(text)
    command = [
        "llama-perplexity",
        "-m",
        tiny(name).gguf,
        "-f",
        tmp_path / "text",
        "-c",
        "64",
        "-b",
        "64",
        "-t",
        "1",
    ]
    # It may exit before its logging thread has written the last lines, so take an early running figure.
    output = subprocess.run(command, capture_output=True, check=True).stdout
    expected = float(output.split(b"[2]")[1].split(b",")[0])
    assert Model(tiny(name).gguf, device="cpu", context=64).perplexity(text, 2) == pytest.approx(
        expected, rel=3e-3
    )


class FakeHub:
    FILES = (
        "README.md",
        "m-Q4_K.gguf",
        "m-q4_k_m.gguf",
        "m-BF16.gguf",
        "m.F16.gguf",
        "mmproj-F16.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
    )

    def __init__(self, root, monkeypatch):
        self.snapshot, self.fetched = root / "models--some--model" / "snapshots" / "0a1b", []
        monkeypatch.setattr(huggingface_hub, "model_info", self.describe)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self.download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root))

    def describe(self, _):
        if self.fetched is None:
            raise ConnectionError("no network")
        return SimpleNamespace(sha="0a1b", siblings=[SimpleNamespace(rfilename=name) for name in self.FILES])

    def download(self, _, name, revision):
        self.fetched.append(name)
        (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (self.snapshot / name).touch()
        return str(self.snapshot / name)


@pytest.mark.parametrize(("quant", "files"), [("Q4_K", [1]), ("Q4_K_M", [2]), ("f16", [4]), ("Q8_0", [7, 6])])
def test_only_the_chosen_files_are_downloaded_and_then_work_offline(quant, files, tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub", monkeypatch)
    path = find_gguf(f"some/model:{quant}")
    assert hub.fetched == [hub.FILES[index] for index in files]
    assert path == hub.snapshot / hub.fetched[0]
    hub.fetched = None
    assert find_gguf(f"some/model:{quant}") == path
    with pytest.raises(SpillwayError, match=r"hub model other/model: no network"):
        find_gguf("other/model")


@pytest.mark.parametrize(
    ("source", "cause"), [("some/model", "add :QUANT"), ("some/model:Q2_K", "no GGUF file is Q2_K")]
)
def test_an_unclear_choice_downloads_nothing(source, cause, tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub", monkeypatch)
    with pytest.raises(SpillwayError, match=f"{cause}.*m-q4_k_m.gguf"):
        find_gguf(source)
    assert not hub.fetched


@pytest.mark.parametrize(
    ("source", "cause"), [("some/model", "config.json"), ("some/model:Q2_K", "cannot convert")]
)
def test_weights_that_cannot_be_converted_are_not_downloaded(source, cause, tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub", monkeypatch)
    hub.FILES = ("model.safetensors", "config.json")
    with pytest.raises(SpillwayError, match=cause):
        find_gguf(source)
    assert "model.safetensors" not in hub.fetched
