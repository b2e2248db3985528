"""The forms in which Gemma 4, GLM, MiniMax and Qwen2 are published: each runs, or is refused by name."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from gguf import dequantize

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import convert
from support.harness import DEVICES, assert_close
from support.tiny_models import (
    as_published,
    as_tensor,
    llama_cpp_logits,
    load_gguf,
    random_tokens,
    save_gguf,
    teacher_forced,
    tiny,
)

TOKENS = random_tokens(40)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama-quantize")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gemma4", "glm4moe", "minimax-m2", "qwen2"])
def test_a_file_from_llama_quantize_runs_as_its_decoded_weights_do(name, device, tmp_path):
    small = tmp_path / "small.gguf"
    subprocess.run(["llama-quantize", tiny(name).gguf, small, "Q4_K_M"], check=True, capture_output=True)
    metadata, tensors = load_gguf(small)
    assert "Q4_K" in {kind.name for kind, _, _ in tensors.values()}
    decoded = {
        key: as_tensor(dequantize(data, kind).reshape(shape)) for key, (kind, shape, data) in tensors.items()
    }
    whole = Model(save_gguf(tmp_path / "decoded.gguf", metadata, decoded), device="cpu")
    assert_close(teacher_forced(Model(small, device=device), TOKENS, 30), whole.logits(TOKENS, 40), 0.03)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gemma4", "gemma4.final_logit_softcapping"),
        ("gemma4", "gemma4.rope.freq_base_swa"),
        ("glm4moe", "glm4moe.expert_gating_func"),
        ("glm4moe", "glm4moe.expert_weights_norm"),
        ("glm4moe", "glm4moe.expert_weights_scale"),
    ],
)
def test_an_absent_key_means_what_it_does_in_llama_cpp(name, key, tmp_path):
    metadata, tensors = as_published(name)
    path = save_gguf(tmp_path / "without.gguf", metadata | {key: None}, tensors)
    assert_close(Model(path, device="cpu").logits(TOKENS, 40), llama_cpp_logits(path, TOKENS), 1e-3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma4", "gemma4.attention.shared_kv_layers", 1),
        ("gemma4", "gemma4.embedding_length_per_layer_input", 32),
        ("gemma4", "gemma4.attention.head_count_kv", [2, 1, 1]),
        ("gemma4", "gemma4.attention.sliding_window_pattern", [True, False]),
        ("gemma4", "gemma4.final_logit_softcapping", np.nan),
        ("glm4moe", "glm4moe.expert_gating_func", 1),
        ("glm4moe", "glm4moe.expert_group_count", 2),
        ("minimax-m2", "minimax-m2.expert_weights_scale", 2.0),
    ],
)
def test_a_key_of_another_variant_is_named(name, key, value, tmp_path):
    metadata, tensors = as_published(name)
    with pytest.raises(SpillwayError, match=key.partition(".")[2]):
        Model(save_gguf(tmp_path / "other.gguf", metadata | {key: value}, tensors), device="cpu")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma4", "num_kv_shared_layers", 1),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "hidden_activation", "gelu"),
        ("glm4moe", "n_group", 2),
        ("minimax-m2", "scoring_func", "softmax"),
        ("minimax-m2", "attn_type_list", [0, 1]),
        ("qwen2", "use_sliding_window", True),
    ],
)
def test_a_setting_of_another_variant_is_named(name, key, value, tmp_path):
    config = shutil.copytree(tiny(name).folder, tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    with pytest.raises(SpillwayError, match=key):
        convert(config.parent, tmp_path / "other.gguf", "F32")
