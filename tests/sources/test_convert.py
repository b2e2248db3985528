"""Conversion of safetensors models, and its cache."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import find_gguf
from onnxruntime_ep_spillway.sources import convert
from onnxruntime_ep_spillway.sources.cache import CACHE_VERSION
from support.harness import assert_close
from support.tiny_models import TEXT, load_gguf, random_tokens, tiny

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
    (path,) = cache.glob("*.gguf")
    assert load_gguf(path)[1]["blk.0.attn_q.weight"][0].name == "Q8_0"
    written = path.stat().st_mtime_ns
    assert find_gguf(f"{folder}/") == path
    assert path.stat().st_mtime_ns == written


def test_the_key_holds_the_source_the_type_and_the_version(folder, cache, monkeypatch):
    first, half = find_gguf(folder), find_gguf(f"{folder}:f16")
    edit_config(folder, rms_norm_eps=0.5)
    second = find_gguf(folder)
    assert load_gguf(second)[0]["llama.attention.layer_norm_rms_epsilon"] == 0.5
    monkeypatch.setattr("onnxruntime_ep_spillway.sources.cache.CACHE_VERSION", CACHE_VERSION + 1)
    third = find_gguf(folder)
    assert len({first, half, second, third}) == 4
    assert {path.with_suffix(".gguf") for path in cache.iterdir()} == {half, third}


def test_new_weights_of_the_same_size_and_time_are_converted(folder):
    weights = folder / "model.safetensors"
    before, status = find_gguf(f"{folder}:F32").read_bytes(), weights.stat()
    with weights.open("r+b") as file:
        file.seek(status.st_size // 8 * 4)
        file.write(np.float32(0.123).tobytes())
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = find_gguf(f"{folder}:F32").read_bytes()
    assert after != before
    assert np.float32(0.123).tobytes() in after


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_the_same_content_is_not_converted_again_and_is_read_once(folder, tmp_path):
    path = find_gguf(folder)
    written = path.stat().st_mtime_ns
    folder.rename(tmp_path / "backup")
    shutil.copytree(tmp_path / "backup", folder, copy_function=shutil.copyfile)
    assert find_gguf(folder) == path

    (folder / "eval_results.json").write_text("{}")
    (folder / "._config.json").write_bytes(b"\0\5\26\7")
    start = bytes_read()
    assert find_gguf(folder) == path
    assert bytes_read() - start < (folder / "model.safetensors").stat().st_size / 10
    assert path.stat().st_mtime_ns == written


def test_weights_in_a_folder_that_the_index_names_count(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "weights").mkdir()
    (folder / "model.safetensors").rename(folder / "weights" / "all.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "weights/all.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    before = find_gguf(folder).read_bytes()
    tensors["model.norm.weight"] *= 2
    save_file(tensors, folder / "weights" / "all.safetensors")
    assert find_gguf(folder).read_bytes() != before


def test_a_source_that_changes_during_conversion_is_refused(folder, cache, monkeypatch):
    def quantize(*arguments, original=convert.quantize):
        edit_config(folder, rms_norm_eps=0.5)
        return original(*arguments)

    monkeypatch.setattr(convert, "quantize", quantize)
    with pytest.raises(SpillwayError, match="the source changed meanwhile"):
        find_gguf(folder)
    assert not list(cache.iterdir())


def test_what_version_1_left_is_removed_but_no_other_file(folder, cache):
    path = find_gguf(folder)
    old = "My [Model]" + path.name.removeprefix("My__Model_").replace("-v2-", "-v1-")
    path.rename(cache / old)
    kept = [cache / f"{old}.bak", cache / old.replace(".gguf", "-Q4_K_M.gguf"), cache / "notes.partial"]
    for other in (*kept, cache / f"{old}.0a1b2c3d.partial"):
        other.touch()
    assert find_gguf(folder) == path
    assert set(cache.iterdir()) == {path, path.with_suffix(".stamp"), *kept}


def test_a_folder_named_in_latin_1(folder):
    expected = Model(folder, device="cpu").logits(TOKENS)
    renamed = folder.rename(folder.with_name(os.fsdecode(b"mod\xe8le")))
    np.testing.assert_array_equal(Model(renamed, device="cpu").logits(TOKENS), expected)


def test_a_cache_that_cannot_be_found_or_made(folder, monkeypatch):
    for place, cause in (("~nobody-at-all/x", "SPILLWAY_CACHE"), (folder / "config.json", "File exists")):
        monkeypatch.setenv("SPILLWAY_CACHE", str(place))
        with pytest.raises(SpillwayError, match=cause):
            find_gguf(folder)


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
        ({"intermediate_size": 64}, "ffn_down_exps.weight has shape"),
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
        "deepseek3",
        "granitehybrid",
        "granitemoe",
        "granite",
        "mixtral",
        "nemotron",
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
