"""GGUF metadata as llama.cpp, Ollama and publishers write it: each key is applied, ignored or refused."""

import re

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, SpillwayError
from support.harness import DEVICES, assert_close, relative_error
from support.tiny_models import (
    MODELS,
    TEXT,
    VOCABULARY,
    as_published,
    as_tensor,
    llama_cpp_logits,
    load_gguf,
    random_tokens,
    save_gguf,
    tiny,
)

TOKENS = random_tokens(40)
BOUNDS = {"cpu": 1e-4, "gpu": 0.03}  # FP32 and BF16


def logits(path, device="cpu"):
    return Model(path, device=device).logits(TOKENS, len(TOKENS))


def check(name, path, device="cpu"):
    assert_close(logits(path, device), tiny(name).expected(TOKENS), BOUNDS[device])


def under(metadata, keys):
    return {f"{metadata['general.architecture']}.{key}": value for key, value in keys.items()}


def published(folder, name, keys):
    """With these keys under the architecture's name."""
    metadata, tensors = as_published(name)
    return save_gguf(folder / "model.gguf", metadata | under(metadata, keys), tensors)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "prism.hadamard.block_size", 128),
        ("qwen3", "prism.hadamard.transform", "normalized-sylvester-walsh-hadamard"),
        ("qwen3", "prism.hadamard.version", 1),
        ("qwen3", "some_fork.rotation.weight_names", ["blk.0.attn_q.weight"]),
        ("qwen3", "xielu.beta", 0.5),
        ("qwen3", "adapter.lora.alpha", 16.0),
        ("qwen3", "no_namespace", True),
        ("qwen3", "qwen3.attention.causal", False),
        ("qwen3", "qwen3.attention.rope_pattern", [True, False]),
        ("qwen3", "qwen3.final_logit_softcapping", 30.0),
        ("qwen3moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3moe", "qwen3moe.expert_group_count", 2),
        ("gpt-oss", "gpt-oss.attention.sliding_window_pattern", [False, True]),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", 100.0),
        ("qwen35moe", "qwen35moe.ssm.v_head_reordered", False),
        ("qwen35moe", "qwen35moe.ssm.norm_epsilon", 0.5),
    ],
)
def test_a_key_that_could_change_the_mathematics_is_refused_by_name(name, key, value, tmp_path):
    metadata, tensors = as_published(name)
    with pytest.raises(SpillwayError, match=re.escape(f"{key.removeprefix(name + '.')} = {value!r}")):
        logits(save_gguf(tmp_path / "model.gguf", metadata | {key: value}, tensors))


def test_publishers_remarks_are_accepted(tmp_path):
    metadata, tensors = as_published("qwen3moe")
    metadata |= {
        "general.quantized_by": "Unsloth",
        "general.base_model.0.name": "Tiny",
        "general.tensor_extra.prec_a4": [True],
        "quantize.imatrix.entries_count": 384,
        "mradermacher.quantize_version": "2",
        "unsloth.dynamic": 2,
        "split.count": 0,
        "tokenizer.ggml.padding_token_id": 0,
        "clip.has_vision_encoder": True,
        "qwen2moe.expert_count": 3,  # left by a tool that renamed the architecture
        "someone.built_by": "me",
        "someone.source.url": "a place",
    }
    check("qwen3moe", save_gguf(tmp_path / "model.gguf", metadata, tensors))


_YARN = {"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0, "yarn_attn_factor": 0.88, "yarn_ext_factor": 0.5}
_YARN = {f"rope.scaling.{key}": value for key, value in _YARN.items()}
_MAMBA = {
    f"ssm.{key}": 4 for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
}
NO_EFFECT = [
    ("qwen3", {"pooling_type": 3, "classifier.output_labels": ["yes", "no"]}),
    ("qwen3", _YARN | {"rope.scaling.yarn_truncate": False, "rope.scaling.original_context_length": 0}),
    (
        "qwen3",
        {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "rope.scaling.yarn_log_multiplier": 0.1},
    ),
    ("qwen3", {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 0}),
    ("llama", {"vocab_size": 32000, "attention.layer_norm_epsilon": 1e-5, "attention.head_dim": 64}),
    ("llama", {"expert_feed_forward_length": 32, "expert_count": 0, "expert_used_count": 0}),
    ("granite", _MAMBA | {"expert_shared_feed_forward_length": 96, "attention.head_count_kv": [2, 2]}),
    ("granitemoe-shared", _MAMBA | {"rope.scaling.finetuned": True}),
    ("qwen3moe", {"expert_shared_feed_forward_length": 768, "expert_shared_count": 1}),
    ("gpt-oss", {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 5000.0}),
    # llama.cpp reads these only for other architectures.
    ("qwen3moe", {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2}),
    ("qwen3moe", {"expert_weights_norm": False}),
    ("olmoe", {"expert_weights_norm": True}),
    ("mixtral", {"attention.sliding_window": 4, "expert_weights_norm": False}),
    ("qwen35", {"attention.sliding_window": 4}),
    ("rope-yarn", _YARN | {"rope.scaling.yarn_truncate": False}),
]


@pytest.mark.parametrize(("name", "keys"), NO_EFFECT)
def test_keys_that_change_nothing(name, keys, tmp_path):
    check(name, published(tmp_path, name, keys))


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "keys"),
    [*((name, {}) for name in MODELS), *NO_EFFECT, ("rope-yarn", {"rope.scaling.attn_factor": 0.7})],
)
def test_a_published_file_gives_llama_cpps_logits(name, keys, tmp_path):
    if name == "gpt-oss":  # llama.cpp truncates YaRN's ramp, unlike the model's makers
        keys = keys | {"rope.scaling.yarn_truncate": True}
    path = published(tmp_path, name, keys)
    assert_close(logits(path), llama_cpp_logits(path, TOKENS), 1e-3)


# The order of the first conversions, which users still hold.
_OUR_KEYS = ["rope.freq_base", "rope.dimension_count", "vocab_size", "block_count", "context_length"]


@pytest.mark.parametrize("name", ["mistral-window", "qwen3moe-unnormalized"])
def test_our_conversions_keep_what_llama_cpp_ignores(name, tmp_path):
    metadata, tensors = load_gguf(tiny(name).gguf)
    first = {"general.architecture": None} | under(metadata, dict.fromkeys(_OUR_KEYS))
    requantized = {"general.name": "Renamed", "quantize.imatrix.file": "imatrix.gguf"}
    check(name, save_gguf(tmp_path / "ours.gguf", first | metadata | requantized, tensors))

    # llama.cpp's converter wrote no general.type at first.
    metadata, tensors = as_published(name)
    theirs = save_gguf(tmp_path / "theirs.gguf", metadata | {"general.type": None}, tensors)
    assert relative_error(logits(theirs), tiny(name).expected(TOKENS)) > 100 * BOUNDS["cpu"]


def save_as_ollama(path, metadata, tensors, renames):
    """It sorts the keys, and gives no type or name."""
    for old, new in renames.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return save_gguf(path, dict(sorted(metadata.items())), tensors)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen35moe", "qwen35", "qwen3next"])
def test_ollamas_hybrid_models(name, device, tmp_path):
    metadata, tensors = load_gguf(tiny(name).gguf)
    keys = dict.fromkeys(("attention.recurrent_layers", "full_attention_interval", "vocab_size"))
    keys["attention.head_count_kv"] = [0, 2, 0]
    if name != "qwen35":
        keys |= {"feed_forward_length": 0, "norm_top_k_prob": True}
    if name != "qwen3next":
        keys |= dict.fromkeys(
            ("rope.dimension_sections", "mrope_sections", "rope.mrope_section"), (11, 11, 10)
        )
        keys |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "vision.block_count": 1}
        keys |= dict.fromkeys(("image_token_id", "vision_start_token_id", "vision_end_token_id"), 5)
        tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), as_tensor(np.ones((3, 5))))
    keys = {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}
    renames = {r"ssm_dt\.bias": "ssm_dt"}
    check(
        name,
        save_as_ollama(tmp_path / "sha256-0a1b", metadata | under(metadata, keys), tensors, renames),
        device,
    )


@pytest.mark.parametrize("name", ["qwen3moe", "qwen3moe-unnormalized"])
def test_ollamas_qwen3moe_gives_no_experts_size(name, tmp_path):
    metadata, tensors = load_gguf(tiny(name).gguf)
    metadata["qwen3moe.norm_top_k_prob"] = metadata.pop("qwen3moe.expert_weights_norm")
    del metadata["qwen3moe.expert_feed_forward_length"]
    check(name, save_as_ollama(tmp_path / "sha256-0a1b", metadata, tensors, {}))


@pytest.mark.parametrize("device", DEVICES)
def test_ollamas_gptoss(device, tmp_path):
    metadata, tensors = load_gguf(tiny("gpt-oss").gguf)
    for key in ("expert_feed_forward_length", "rope.scaling.type", "rope.scaling.yarn_truncate"):
        del metadata[f"gpt-oss.{key}"]
    metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items()}
    metadata |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    renames = {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"}
    path = save_as_ollama(tmp_path / "sha256-0a1b", metadata, tensors, renames)
    check("gpt-oss", path, device)

    named, plain = load_gguf(tiny("gpt-oss").gguf)
    usual = save_gguf(tmp_path / "usual.gguf", named | {"tokenizer.ggml.pre": "gpt-4o"}, plain)
    assert Model(path, device="cpu").encode(TEXT) == Model(usual, device="cpu").encode(TEXT)

    tensors["blk.0.ffn_gate_up_exps.weight"] = as_tensor(np.ones((8, 192, 256)))
    with pytest.raises(SpillwayError, match="Ollama's first layout"):
        logits(save_as_ollama(tmp_path / "sha256-2c3d", metadata, tensors, renames))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}, "an adapter"),
        ({"general.architecture": "clip", "general.type": "mmproj"}, "a projector"),
        ({"general.architecture": "clip", "clip.has_vision_encoder": True}, "a projector"),
        ({"general.architecture": "controlvector"}, "a control vector"),
        ({"general.architecture": "", "general.type": "imatrix"}, "an importance matrix"),
    ],
)
def test_a_companion_file_is_called_what_it_is(metadata, cause, tmp_path):
    path = save_gguf(
        tmp_path / "model.gguf", metadata, {"blk.0.attn_q.weight.lora_a": as_tensor(np.ones(32))}
    )
    with pytest.raises(SpillwayError, match=f"this file is {cause}"):
        logits(path)


def test_a_file_of_only_draft_layers_is_called_that(tmp_path):
    metadata, tensors = as_published("qwen3moe")
    metadata["qwen3moe.nextn_predict_layers"] = 1
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.0.")}
    with pytest.raises(SpillwayError, match="only a model's layers for multi-token prediction"):
        logits(save_gguf(tmp_path / "model.gguf", metadata, tensors))


def test_more_embeddings_than_tokens(tmp_path):
    metadata, tensors = as_published("llama")
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        metadata[key] = metadata[key][: VOCABULARY - 50]
    path = save_gguf(tmp_path / "model.gguf", metadata, tensors)
    check("llama", path)
    short, whole = (Model(each, device="cpu") for each in (path, tiny("llama").gguf))
    replies = [
        list(model.generate("A dam", max_tokens=60, temperature=9, seed=1)) for model in (short, whole)
    ]
    assert replies[0] == replies[1]

    metadata["tokenizer.ggml.tokens"] *= 2
    with pytest.raises(SpillwayError, match="1102 tokens but 601 embeddings"):
        logits(save_gguf(tmp_path / "long.gguf", metadata, tensors))
