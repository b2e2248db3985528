"""Describes a safetensors model's config.json as GGUF metadata."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import SpillwayError
from ..families.architectures import ARCHITECTURES, Architecture
from ..layers.rotary import plain_frequencies, yarn_magnitude
from .checks import Fields, blaming, require

_OUTER_KEYS = ("quantization_config", "tie_word_embeddings")  # of a model that also sees, beside its text's


# What transformers takes for a key that is absent, where that is not the usual.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt_oss": {"head_dim": 64, "rope_theta": 1.5e5, "sliding_window": 128},
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6},
    "qwen3": {"head_dim": 128},
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_DENSE = ("granite", "llama", "mistral", "qwen3", "qwen3_5_text")
_YARN_KEYS = (
    *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
    *("attention_factor", "mscale", "mscale_all_dim"),
)

# The largest tokenizer.json files have 35 MB and two million values.
_JSON_BYTES, _JSON_VALUES, _JSON_DEPTH = 2**26, 3 * 10**6, 64


def _is_too_deep(values: dict[str, Any]) -> bool:
    level: list[Any] = [values]
    for _ in range(_JSON_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, (dict, list))]
    return bool(level)


def read_json(path: Path) -> dict[str, Any]:
    too_deep = f"its values are nested more than {_JSON_DEPTH} deep"
    with blaming(path.name, ValueError), path.open("rb") as file:
        data = file.read(_JSON_BYTES + 1)
        require(len(data) <= _JSON_BYTES, f"it passes the limit of {_JSON_BYTES:,} bytes")
        # Counted before parsing, where each value would take up to a hundred bytes.
        require(
            sum(map(data.count, b",[{")) <= _JSON_VALUES, f"it passes the limit of {_JSON_VALUES:,} values"
        )
        try:
            values: dict[str, Any] = json.loads(data.decode("utf-8-sig"))
        except RecursionError:
            raise SpillwayError(too_deep) from None
        require(isinstance(values, dict), "must hold a JSON object")
        require(not _is_too_deep(values), too_deep)
        return values


class _Settings(Fields):
    def positive(self, key: str, default: float | None = None) -> float:
        """To transformers, zero is a number like any other."""
        require(self.get(key, float, default), f"{key} is 0, but must be positive")
        return super().positive(key, default)


def rope_parameters(config: Fields) -> tuple[Fields, str, float]:
    """As in transformers, the older spelling replaces the newer one whole."""
    usual = _GPT_OSS_ROPE if config.get("model_type", str) == "gpt_oss" else {}
    newer = config.get("rope_parameters", dict, usual)
    rope = _Settings(config.get("rope_scaling", dict, {}) or newer)
    base = rope.positive("rope_theta", config.positive("rope_theta", 1e4))
    require(
        _Settings(newer).positive("rope_theta", base) == base,
        "rope_scaling replaces rope_parameters, but lacks its rope_theta; merge the two",
    )
    return rope, rope.get("rope_type", str, rope.get("type", str, "default")), base


def _original_context(config: Fields, rope: Fields) -> int:
    key = "original_max_position_embeddings"
    return config.count(key, rope.count(key, config.count("max_position_embeddings")))


def _yarn_metadata(config: Fields, rope: Fields) -> dict[str, Any]:
    values: dict[str, Any] = {
        "rope.scaling.yarn_truncate": rope.get("truncate", bool, True),
        "rope.scaling.original_context_length": _original_context(config, rope),
    }
    values |= {f"rope.scaling.yarn_{k}": rope.positive(k) for k in ("beta_fast", "beta_slow") if k in rope}
    factor = rope.positive("factor")
    magnitude = usual = yarn_magnitude(factor)
    if "mscale" in rope and "mscale_all_dim" in rope:
        rotated, whole = (yarn_magnitude(factor, rope.positive(key)) for key in ("mscale", "mscale_all_dim"))
        magnitude = rotated / whole
    magnitude = rope.positive("attention_factor", magnitude)
    if magnitude != usual:  # GGUF's key multiplies YaRN's own magnitude
        values["rope.scaling.attn_factor"] = magnitude / usual
    return values


def _rope_metadata(config: Fields, architecture: Architecture, head_size: int) -> dict[str, Any]:
    rope, kind, base = rope_parameters(config)
    share = config.positive("partial_rotary_factor", architecture.rotary_share)
    share = rope.positive("partial_rotary_factor", share)
    partial = share < 1 and architecture.rotary_share < 1
    require(share == 1 or partial, f"a partial_rotary_factor of {share} is not supported")
    require(kind in ("default", "llama3", "linear", "yarn"), f"rope scaling '{kind:.80}' is not supported")
    values: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": int(head_size * share)}
    if architecture.delta_net == "tiled":  # these matter only to images, but llama.cpp requires the sections
        sections = [*rope.items("mrope_section", int, [11, 11, 10]), 0][:4]
        require(all(0 <= size <= head_size for size in sections), f"mrope_section must hold 0 to {head_size}")
        values["rope.dimension_sections"] = sections
        rope.get("mrope_interleaved", bool, True)
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
    if kind == "yarn":
        values |= _yarn_metadata(config, rope)
    else:
        rope.skip(*_YARN_KEYS)
    if kind != "llama3":
        rope.skip("finetuned", "attn_factor", "extrapolation_factor")  # as transformers does
        rope.refuse_unread({})
    return values


def llama3_divisors(config: Fields, rope: Fields, base: float, size: int) -> NDArray[np.float64]:
    turns = _original_context(config, rope) * plain_frequencies(base, size) / (2 * math.pi)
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


def _refuse_other_mathematics(config: Fields, kind: str) -> None:
    """Transformers ignores a key that it does not know, so only these can matter."""
    require("quantization_config" not in config, "quantized safetensors models are not supported")
    require(config.get("hidden_act", str, "silu") in ("silu", "swish"), "only hidden_act 'silu' is supported")
    require(config.get("is_causal", bool, True), "is_causal = false is not supported")
    for key in ("use_sliding_window", "use_bidirectional_attention"):
        require(not config.get(key, bool, False), f"{key} is not supported")
    require("clip_qkv" not in config, "clip_qkv is not supported")
    require(not config.get("per_layer_config", dict, {}), "per_layer_config is not supported")
    if "auto_map" in config:  # fine-tunes of ordinary models often inherit one
        family = kind.removesuffix("_text").replace("_", "")
        for name in config.items("architectures", str, []):
            ordinary = name.lower().replace("_", "").startswith((f"{family}for", f"{family}model"))
            require(ordinary, f"{name:.80} is defined by the model's own code (auto_map), which is not run")


def _window(config: Fields, kind: str) -> int:
    """0 for none. gpt-oss and the hybrid models check their own layer_types."""
    window = config.count("sliding_window", 0, least=0) if kind in ("gpt_oss", "mistral", "mixtral") else 0
    if kind not in ("mistral", "qwen2_moe", "qwen3"):
        return window
    kinds = set(config.items("layer_types", str, []))
    if kinds == {"full_attention"}:
        return 0
    uniform = not kinds or (window and kinds == {"sliding_attention"})
    require(uniform, "layer_types with a sliding window in only some layers is not supported")
    return window


def _metadata(config: Fields) -> tuple[str, dict[str, Any]]:
    names = {kind: name for name, entry in ARCHITECTURES.items() for kind in entry.model_types}
    kind = config.get("model_type", str)
    require(kind in names, f"model_type '{kind:.80}' is not supported; {', '.join(names)} are")
    architecture = ARCHITECTURES[names[kind]]
    _refuse_other_mathematics(config, kind)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, most=512)
    # The rotary keys must stay first: `writers` knows our files by that.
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
    if window := _window(config, kind):
        values["attention.sliding_window"] = window
    for key in ("num_experts", "num_local_experts"):
        if key in config and kind not in _DENSE:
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
    if kind == "granitemoeshared":
        values["expert_shared_feed_forward_length"] = config.count("shared_intermediate_size", 0, least=0)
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
    require(
        not (folder / "hadamard_packing.json").exists(),
        "weights with a Hadamard transform folded in (hadamard_packing.json) are not supported",
    )
    with blaming("config.json"):
        if values.get("model_type") in ("qwen3_5", "qwen3_5_moe"):  # only the text model is converted
            text = Fields(values).get("text_config", dict) | {"model_type": f"{values['model_type']}_text"}
            values = text | {key: values[key] for key in _OUTER_KEYS if key in values}
        config = _Settings(_DEFAULTS.get(Fields(values).get("model_type", str), {}) | values)
        return config, *_metadata(config)
