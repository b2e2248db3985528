"""The forms in which the families are published: each runs, or is refused by name."""

import itertools
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import convert, open_tokenizer, read_header
from onnxruntime_ep_spillway.tools.traces import read_trace
from support.harness import DEVICES, assert_close
from support.tiny_models import (
    TEXT,
    as_published,
    as_tensor,
    llama_cpp_logits,
    load_gguf,
    random_tokens,
    save_gguf,
    teacher_forced,
    tiny,
)
from support.tools import command

TOKENS = random_tokens(40)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama-quantize")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    ["gemma4", "glm4moe", "minimax-m2", "qwen2", "deepseek3", "glm4-flash", "nemotron", "granitehybrid"],
)
def test_a_file_from_llama_quantize_runs_as_its_decoded_weights_do(name, device, tmp_path):
    small = tmp_path / "small.gguf"
    subprocess.run(["llama-quantize", tiny(name).gguf, small, "Q4_K_M"], check=True, capture_output=True)
    assert_runs_as_its_decoded_weights(small, device)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", ["qwen4exp", "deepseek4", "glm5"])
def test_so_does_one_of_a_family_that_only_the_library_knows(name, tmp_path):
    api, small = pytest.importorskip("llama_cpp"), tmp_path / "small.gguf"
    settings = api.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = api.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert api.llama_model_quantize(bytes(tiny(name).gguf), bytes(small), settings) == 0
    assert_runs_as_its_decoded_weights(small, "cpu")


def assert_runs_as_its_decoded_weights(small, device):
    metadata, tensors = load_gguf(small)
    assert "Q4_K" in {kind.name for kind, _, _ in tensors.values()}
    decoded = {
        key: as_tensor(dequantize(data, kind).reshape(shape))
        for key, (kind, shape, data) in tensors.items()
        if kind.name != "I32"
    }
    whole = Model(save_gguf(small.with_name("decoded.gguf"), metadata, tensors | decoded), device="cpu")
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
        ("deepseek3", "deepseek2.expert_weights_norm"),
        ("deepseek3", "deepseek2.expert_weights_scale"),
        ("deepseek2-lite", "deepseek2.expert_gating_func"),
        ("nemotron", "nemotron_h_moe.expert_weights_norm"),
        ("granitehybrid", "granitehybrid.rope.scaling.finetuned"),
        ("glm5", "glm5-next.kda.gate_lower_bound"),
        ("glm5", "glm5-next.swiglu_clamp_exp"),
        ("glm5", "glm5-next.expert_weights_norm"),
        ("glm5", "glm5-next.attention.indexer.kpool_select_tail"),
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
        ("deepseek3", "deepseek2.expert_group_count", 3),
        ("deepseek3", "deepseek2.attention.temperature_scale", 0.1),
        ("deepseek3", "deepseek2.attention.kv_lora_rank", 1024),
        ("deepseek3", "deepseek2.attention.key_length", 48),
        ("deepseek2-lite", "deepseek2.expert_group_count", 4),
        ("nemotron", "nemotron_h_moe.expert_used_count", [0, 4, 0, 2, 0]),
        ("nemotron", "nemotron_h_moe.ssm.group_count", 3),
        ("granitehybrid", "granitehybrid.ssm.state_size", 512),
        ("minimax-m2", "minimax-m2.expert_weights_scale", 2.0),
        ("deepseek4", "deepseek4.expert_gating_func", 2),
        ("deepseek4", "deepseek4.swiglu_clamp_exp", [1.5, 1.5, 7.0, 1.5]),
        ("deepseek4", "deepseek4.attention.compress_ratios", [0, 4]),
        ("deepseek4", "deepseek4.attention.output_group_count", 3),
        ("deepseek4", "deepseek4.hyper_connection.count", 9),
        ("glm5", "glm5-next.attention.indexer.kpool_select_tail", False),
        ("glm5", "glm5-next.attention.indexer.top_k", 30),
        ("glm5", "glm5-next.kda.gate_lower_bound", 1.0),
        ("glm5", "glm5-next.rope.dimension_count", 16),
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
        ("deepseek3", "scoring_func", "softmax"),
        ("deepseek3", "rope_interleave", False),
        ("deepseek2-lite", "topk_method", "group_limited_greedy"),
        ("nemotron", "mlp_hidden_act", "silu"),
        ("nemotron", "time_step_limit", [0.1, 5]),
        ("granitehybrid", "layer_types", ["mamba", "attention", "conv"]),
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


def in_the_older_latent_layout(name, keep_newer=False):
    """As llama.cpp wrote DeepSeek's files at first: whole heads, and one matrix for keys and values."""
    metadata, tensors = as_published(name)
    for n, layer in enumerate(tiny(name).reference.model.layers):
        tensors[f"blk.{n}.attn_kv_b.weight"] = as_tensor(layer.self_attn.kv_b_proj.weight.detach().numpy())
        if not keep_newer:
            del tensors[f"blk.{n}.attn_k_b.weight"], tensors[f"blk.{n}.attn_v_b.weight"]
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        metadata[key] = metadata.pop(f"{key}_mla")
    return metadata | {"deepseek2.attention.head_count_kv": 4}, tensors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keep_newer", [False, True])
def test_deepseeks_older_key_layout(keep_newer, device, tmp_path):
    path = save_gguf(tmp_path / "older.gguf", *in_the_older_latent_layout("deepseek3", keep_newer))
    actual = teacher_forced(Model(path, device=device), TOKENS, 30)
    assert_close(actual, tiny("deepseek3").expected(TOKENS), 1e-4 if device == "cpu" else 0.03)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("weight_type", ["F32", "Q8_0"])
def test_llama_cpp_reads_the_older_key_layout_alike(weight_type, tmp_path):
    metadata, tensors = in_the_older_latent_layout("deepseek3")
    kind = GGMLQuantizationType[weight_type]
    for name in [name for name in tensors if "attn_kv_b" in name]:
        _, shape, values = tensors[name]
        tensors[name] = kind, shape, quantize(values, kind)
    path = save_gguf(tmp_path / "older.gguf", metadata, tensors)
    # With a quantized matrix, llama.cpp rounds its input to 8 bits.
    bound = 1e-3 if weight_type == "F32" else 0.03
    assert_close(Model(path, device="cpu").logits(TOKENS, 40), llama_cpp_logits(path, TOKENS), bound)


def test_early_glm_flash_files_do_not_name_their_sigmoid(tmp_path):
    metadata, tensors = as_published("glm4-flash")
    path = save_gguf(tmp_path / "early.gguf", metadata | {"deepseek2.expert_gating_func": None}, tensors)
    assert_close(Model(path, device="cpu").logits(TOKENS, 40), tiny("glm4-flash").expected(TOKENS), 1e-4)


def test_kimis_checkpoint_names_deepseeks_code(tmp_path):
    config = shutil.copytree(tiny("deepseek3").folder, tmp_path / "kimi") / "config.json"
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"model_type": "kimi_k2", "auto_map": code})
    )
    convert(config.parent, tmp_path / "kimi.gguf", "F32")
    actual = Model(tmp_path / "kimi.gguf", device="cpu").logits(TOKENS, 40)
    assert_close(actual, tiny("deepseek3").expected(TOKENS), 1e-4)


@pytest.mark.parametrize("name", ["deepseek3", "nemotron-latent"])
def test_a_trace_has_the_experts_that_transformers_chooses(name, tmp_path):
    chosen, model = [], tiny(name)
    routers = [module for module in model.reference.modules() if hasattr(module, "e_score_correction_bias")]
    hooks = [
        router.register_forward_hook(lambda *call: chosen.append(call[2][2].numpy())) for router in routers
    ]
    model.expected(open_tokenizer(read_header(model.gguf)).encode(TEXT.replace("\r", "")))
    for hook in hooks:
        hook.remove()
    (tmp_path / "text").write_text(TEXT.replace("\r", ""))
    outputs = ["--output", tmp_path / "profile.bin", "--trace", tmp_path / "trace.npz"]
    command("profile", model.gguf, tmp_path / "text", "--device", "cpu", *outputs)
    np.testing.assert_array_equal(
        np.sort(read_trace(tmp_path / "trace.npz")[0]), np.sort(np.stack(chosen, 1))
    )


def test_a_latent_cache_holds_one_vector_a_token():
    text = command(
        "plan", tiny("glm4-flash").gguf, "--gpu-memory", "8GiB", "--context", 512, "--sequences", 3
    )
    mebibytes = float(re.search(r"KV cache +([\d.]+) MiB", text)[1])
    assert mebibytes == pytest.approx(3 * 3 * (512 + 64) * 576 * 2 / 2**20, abs=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_shared_expert_with_two_formats_and_with_scales(rows, device, tmp_path):
    metadata, tensors = as_published("glm4moe")
    for layer, (part, scale) in itertools.product((1, 2), {"gate": 2, "up": 0.25, "down": 4}.items()):
        name = f"blk.{layer}.ffn_{part}_shexp"
        _, shape, values = tensors[f"{name}.weight"]
        kind = GGMLQuantizationType.F16 if (layer, part) == (1, "up") else GGMLQuantizationType.F32
        tensors[f"{name}.weight"] = kind, shape, quantize(values / scale, kind)
        tensors[f"{name}.scale"] = as_tensor(np.float32([scale]))
    model = Model(save_gguf(tmp_path / "mixed.gguf", metadata, tensors), device=device)
    expected = tiny("glm4moe").expected(TOKENS[:rows])
    assert_close(model.logits(TOKENS[:rows], rows), expected, 1e-3 if device == "cpu" else 0.03)
