"""Describes a safetensors model's config.json as GGUF metadata."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .architectures import ARCHITECTURES, Architecture
from .checks import Fields, blaming, require
from .rotary import plain_frequencies

_OUTER_KEYS = ("quantization_config", "tie_word_embeddings")  # of a model that also sees, beside its text's


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path.name, ValueError):
        values: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        require(isinstance(values, dict), "must hold a JSON object")
        return values


def rope_parameters(config: Fields) -> tuple[Fields, str, float]:
    rope = Fields(config.get("rope_parameters", dict, config.get("rope_scaling", dict, {})))
    usual = {"gpt_oss": 1.5e5, "mixtral": 1e6}.get(config.get("model_type", str), 1e4)
    base = rope.positive("rope_theta", config.positive("rope_theta", usual))
    return rope, rope.get("rope_type", str, rope.get("type", str, "default")), base


def _rope_metadata(config: Fields, architecture: Architecture, head_size: int) -> dict[str, Any]:
    rope, kind, base = rope_parameters(config)
    share = config.positive("partial_rotary_factor", architecture.rotary_share)
    share = rope.positive("partial_rotary_factor", share)
    require(share == 1 or architecture.rotary_share < 1, "partial_rotary_factor is not supported")
    require(kind in ("default", "llama3", "linear", "yarn"), f"rope scaling '{kind}' is not supported")
    values: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": int(head_size * share)}
    if architecture.delta_net == "tiled":  # these matter only to images, but llama.cpp requires the sections
        values["rope.dimension_sections"] = [*rope.items("mrope_section", int, [11, 11, 10]), 0][:4]
        rope.get("mrope_interleaved", bool, True)
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
    if kind == "yarn":
        values["rope.scaling.yarn_truncate"] = rope.get("truncate", bool, True)
        original = rope.count("original_max_position_embeddings", config.count("max_position_embeddings"))
        values["rope.scaling.original_context_length"] = original
        values |= {
            f"rope.scaling.yarn_{k}": rope.positive(k) for k in ("beta_fast", "beta_slow") if k in rope
        }
    if kind != "llama3":
        rope.refuse_unread({"truncate": (True,), "finetuned": (True, False)})
    return values


def llama3_divisors(rope: Fields, base: float, head_size: int) -> NDArray[np.float64]:
    turns = (
        rope.count("original_max_position_embeddings") * plain_frequencies(base, head_size) / (2 * math.pi)
    )
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return 1 / (kept + (1 - kept) / rope.positive("factor"))


def _check_gpt_oss(config: Fields, architecture: Architecture) -> None:
    """GGUF has no keys for these."""
    for key, attribute in (("swiglu_alpha", "activation_alpha"), ("swiglu_limit", "swiglu_limit")):
        usual = architecture.swiglu[attribute]
        require(config.get(key, float, usual) == usual, f"only a {key} of {usual} is supported")
    for layer, kind in enumerate(config.items("layer_types", str, [])):
        require(
            (kind == "sliding_attention") == (layer % architecture.window_period == 0),
            "layer_types must alternate, starting with sliding_attention",
        )


def _delta_net_metadata(config: Fields) -> dict[str, Any]:
    gate = config.get("output_gate_type", str, "silu")
    require(gate in ("silu", "swish"), f"output_gate_type '{gate}' is not supported")
    heads = config.count("linear_num_value_heads")
    values: dict[str, Any] = {
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim"),
        "ssm.state_size": config.count("linear_key_head_dim"),
        "ssm.group_count": config.count("linear_num_key_heads"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.count("linear_value_head_dim"),
        "full_attention_interval": config.count("full_attention_interval", 4),
    }
    if kinds := config.items("layer_types", str, []):
        require(
            {"full_attention"} <= set(kinds) <= {"full_attention", "linear_attention"},
            "layer_types must hold full_attention, and otherwise only linear_attention",
        )
        values["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
        values["full_attention_interval"] = kinds.index("full_attention") + 1  # for older readers
    return values


def _metadata(config: Fields) -> tuple[str, dict[str, Any]]:
    names = {kind: name for name, entry in ARCHITECTURES.items() for kind in entry.model_types}
    kind = config.get("model_type", str)
    require(kind in names, f"model_type '{kind}' is not supported; {', '.join(names)} are")
    architecture = ARCHITECTURES[names[kind]]
    require("quantization_config" not in config, "quantized safetensors models are not supported")
    require(config.get("hidden_act", str, "silu") in ("silu", "swish"), "only hidden_act 'silu' is supported")
    require(not config.get("use_sliding_window", bool, False), "use_sliding_window is not supported")
    require("clip_qkv" not in config, "clip_qkv is not supported")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, most=512)
    values = _rope_metadata(config, architecture, head_size) | {
        "vocab_size": config.count("vocab_size"),
        "block_count": config.count("num_hidden_layers"),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": hidden,
        "feed_forward_length": config.count(
            "intermediate_size", config.get("moe_intermediate_size", int, 0) or None
        ),
        "attention.head_count": heads,
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps"),
        **dict.fromkeys(("attention.key_length", "attention.value_length"), head_size),
    }
    if kind in ("gpt_oss", "mistral", "mixtral") and "sliding_window" in config:
        values["attention.sliding_window"] = config.count("sliding_window")
    for key in ("num_experts", "num_local_experts"):
        if key in config:
            values |= {
                "expert_count": config.count(key),
                "expert_used_count": config.count("num_experts_per_tok"),
            }
    if kind == "qwen3_moe" or architecture.shared_expert:
        values["expert_feed_forward_length"] = config.count("moe_intermediate_size")
    if kind in ("olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next"):
        values["expert_weights_norm"] = config.get("norm_topk_prob", bool, kind == "qwen3_next")
    if architecture.delta_net:
        values |= _delta_net_metadata(config)
    if architecture.shared_expert:
        values["expert_shared_feed_forward_length"] = config.count("shared_expert_intermediate_size")
    if kind == "gpt_oss":
        values["expert_feed_forward_length"] = values["feed_forward_length"]
        _check_gpt_oss(config, architecture)
    if architecture.multipliers:
        values["attention.scale"] = config.positive("attention_multiplier", 1.0)
        values["embedding_scale"] = config.positive("embedding_multiplier", 1.0)
        values["residual_scale"] = config.positive("residual_multiplier", 1.0)
        values["logit_scale"] = config.positive("logits_scaling", 1.0)
    return names[kind], values


def read_settings(folder: Path) -> tuple[Fields, str, dict[str, Any]]:
    """config.json, the architecture's name and the keys under it. Needs no other file."""
    values = read_json(folder / "config.json")
    with blaming("config.json"):
        if values.get("model_type") in ("qwen3_5", "qwen3_5_moe"):  # only the text model is converted
            text = Fields(values).get("text_config", dict) | {"model_type": f"{values['model_type']}_text"}
            values = text | {key: values[key] for key in _OUTER_KEYS if key in values}
        config = Fields(values)
        return config, *_metadata(config)
