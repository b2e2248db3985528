"""The families with sparse attention, on long texts and in their other forms."""

import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import convert
from onnxruntime_ep_spillway.engine.sizes import CHUNK
from support import tiny_models
from support.harness import DEVICES, assert_close
from support.tiny_models import (
    MODELS,
    as_published,
    as_tensor,
    llama_cpp_logits,
    random_tokens,
    save_gguf,
    teacher_forced,
    tiny,
)

BOUNDS = {"cpu": 1e-4, "gpu": 0.03}
TOKENS = random_tokens(400, seed=5)
TABLE = "blk.0.ffn_gate_tid2eid.weight"


def check(name, path, device="cpu", length=60):
    actual = teacher_forced(Model(path, device=device), TOKENS[:length], length - 20)
    assert_close(actual, tiny(name).expected(TOKENS[:length]), BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk", [45, 256])
@pytest.mark.parametrize("name", ["deepseek4", "glm5", "qwen4exp"])
def test_entries_span_chunks_pages_and_decode_steps(name, chunk, device, monkeypatch):
    """The third entry of 128 tokens is completed by a decode step."""
    monkeypatch.setitem(CHUNK, device, chunk)
    check(name, tiny(name).gguf, device, len(TOKENS))


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", ["deepseek4", "glm5", "qwen4exp"])
def test_a_long_text_gives_llama_cpps_logits(name, tmp_path):
    path, tokens = save_gguf(tmp_path / "published.gguf", *as_published(name)), TOKENS[:200]
    assert_close(Model(path, device="cpu").logits(tokens, len(tokens)), llama_cpp_logits(path, tokens), 1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "glm5",
            {
                "indexer_types": ["full", "full", "shared", "full"],
                "layer_types": ["linear_attention", *["indexed_attention"] * 3],
            },
        ),
        (
            "glm5",
            {"linear_lower_bound": None, "linear_head_dim": 32, "linear_num_heads": 3, "index_kpool": 16},
        ),
        (
            "deepseek4",
            {
                "hc_mult": 3,
                "hc_sinkhorn_iters": 2,
                "head_dim": 64,
                "compress_rate_csa": 2,
                "compress_rate_hca": 12,
            },
        ),
    ],
)
def test_other_settings_match_transformers(name, changes, device, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, name, (MODELS[name][0], MODELS[name][1] | changes))
    other = tiny_models.Tiny(tmp_path, name)
    actual = teacher_forced(Model(other.gguf, device=device), TOKENS[:90], 70)
    assert_close(actual, other.expected(TOKENS[:90]), BOUNDS[device])


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen4exp", "qwen_sparse_attention"), ("glm5", "deepseek_sparse_attention")]
)
def test_a_checkpoint_with_the_layer_types_of_transformers_5_17(name, kind, tmp_path):
    config = shutil.copytree(tiny(name).folder, tmp_path / name) / "config.json"
    assert "indexed_attention" in config.read_text()
    config.write_text(config.read_text().replace("indexed_attention", kind))
    convert(config.parent, tmp_path / "earlier.gguf", "F32")
    check(name, tmp_path / "earlier.gguf")


def test_early_glm5_files_spell_the_architecture_without_a_hyphen(tmp_path):
    metadata, tensors = as_published("glm5")
    early = {key.replace("glm5-next", "glm5next"): value for key, value in metadata.items()}
    check("glm5", save_gguf(tmp_path / "early.gguf", early | {"general.architecture": "glm5next"}, tensors))


def test_glm5_with_its_tensors_in_the_order_of_llama_quantize(tmp_path):
    metadata, tensors = as_published("glm5")
    check("glm5", save_gguf(tmp_path / "sorted.gguf", metadata, dict(sorted(tensors.items()))))


def test_deepseek4_may_name_a_prediction_layer_that_it_lacks(tmp_path):
    metadata, tensors = as_published("deepseek4")
    metadata |= {"deepseek4.nextn_predict_layers": 1, "deepseek4.swiglu_clamp_shexp": [1.5] * 4}
    check("deepseek4", save_gguf(tmp_path / "lacking.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ids: (GGMLQuantizationType.I32, ids.shape, ids + 1), "experts that do not exist"),
        (lambda ids: as_tensor(ids), "must be I32"),
    ],
)
def test_a_bad_table_of_experts_is_refused(change, cause, tmp_path):
    metadata, tensors = as_published("deepseek4")
    tensors[TABLE] = change(np.int32(tensors[TABLE][2]))
    with pytest.raises(SpillwayError, match=cause):
        Model(save_gguf(tmp_path / "bad.gguf", metadata, tensors), device="cpu")
