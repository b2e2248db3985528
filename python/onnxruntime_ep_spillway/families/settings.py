"""Describes what the config.json files of many families have in common, as GGUF keys."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layers.rotary import plain_frequencies, yarn_magnitude
from ..layers.routing import SIGMOID
from ..sources.checks import Fields, require

Keys = dict[str, Any]  # under the architecture's name

_YARN_KEYS = (
    *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
    *("attention_factor", "mscale", "mscale_all_dim"),
)


class Settings(Fields):
    """config.json, or an object in it."""

    def positive(self, key: str, default: float | None = None) -> float:
        """To transformers, zero is a number like any other."""
        require(self.get(key, float, default), f"{key} is 0, but must be positive")
        return super().positive(key, default)

    @property
    def model_type(self) -> str:
        return self.get("model_type", str)

    def changed(self, **values: object) -> "Settings":
        """For a family that gives common settings other names. None removes one."""
        return Settings(self._values | values)


def rope_parameters(config: Fields) -> tuple[Fields, str, float]:
    """As in transformers, the older spelling replaces the newer one whole."""
    newer = config.get("rope_parameters", dict, {})
    rope = Settings(config.get("rope_scaling", dict, {}) or newer)
    base = rope.positive("rope_theta", config.positive("rope_theta", 1e4))
    require(
        Settings(newer).positive("rope_theta", base) == base,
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


def rotary_share(config: Fields, usual: float) -> float:
    """How much of a head rotates."""
    key = "partial_rotary_factor"
    return rope_parameters(config)[0].positive(key, config.positive(key, usual))


def _rope_metadata(config: Fields, head_size: int, usual_share: float, other_keys: tuple[str, ...]) -> Keys:
    rope, kind, base = rope_parameters(config)
    share = rotary_share(config, usual_share)
    rope.skip("partial_rotary_factor")
    partial = share < 1 and usual_share < 1
    require(share == 1 or partial, f"a partial_rotary_factor of {share} is not supported")
    require(kind in ("default", "llama3", "linear", "yarn"), f"rope scaling '{kind:.80}' is not supported")
    values: Keys = {"rope.freq_base": base, "rope.dimension_count": int(head_size * share)}
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
    if kind == "yarn":
        values |= _yarn_metadata(config, rope)
    else:
        rope.skip(*_YARN_KEYS)
    if kind != "llama3":
        rope.skip("finetuned", "attn_factor", "extrapolation_factor", *other_keys)  # as transformers does
        rope.refuse_unread({})
    return values


def llama3_divisors(config: Fields, rope: Fields, base: float, size: int) -> NDArray[np.float64]:
    turns = _original_context(config, rope) * plain_frequencies(base, size) / (2 * math.pi)
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return 1 / (kept + (1 - kept) / rope.positive("factor"))


def _refuse_other_mathematics(config: Settings) -> None:
    """Transformers ignores a key that it does not know, so only these can matter."""
    refuse_other_kinds_of_model(config)
    require(config.get("hidden_act", str, "silu") in ("silu", "swish"), "only hidden_act 'silu' is supported")
    for key in ("use_sliding_window", "use_bidirectional_attention"):
        require(not config.get(key, bool, False), f"{key} is not supported")
    require("clip_qkv" not in config, "clip_qkv is not supported")
    require(not config.get("per_layer_config", dict, {}), "per_layer_config is not supported")


def refuse_other_kinds_of_model(config: Settings) -> None:
    require("quantization_config" not in config, "quantized safetensors models are not supported")
    require(config.get("is_causal", bool, True), "is_causal = false is not supported")
    if "auto_map" in config:  # fine-tunes of ordinary models often inherit one
        family = config.model_type.removesuffix("_text").replace("_", "")
        for name in config.items("architectures", str, []):
            ordinary = name.lower().replace("_", "").startswith((f"{family}for", f"{family}model"))
            require(ordinary, f"{name:.80} is defined by the model's own code (auto_map), which is not run")


def describe_decoder(config: Settings, usual_share: float = 1.0, rope_keys: tuple[str, ...] = ()) -> Keys:
    """Sizes, attention and rotary positions. The family itself reads `rope_keys` of the rotary settings.

    Only a family whose `usual_share` of a head is below 1 may rotate a part.
    """
    _refuse_other_mathematics(config)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, most=512)
    # The rotary keys must stay first: `writers` knows our files by that.
    return _rope_metadata(config, head_size, usual_share, rope_keys) | {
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


def describe_experts(config: Settings) -> Keys:
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    return {"expert_count": config.count(key), "expert_used_count": config.count("num_experts_per_tok")}


def describe_sigmoid_experts(config: Settings) -> Keys:
    """In the words of DeepSeek-V3, which others have taken over."""
    return {
        "expert_count": config.count("n_routed_experts"),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_count": config.count("n_shared_experts", 1),
        "expert_gating_func": SIGMOID,
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
        "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        "expert_weights_norm": config.get("norm_topk_prob", bool, True),
    }


def describe_sinkhorn_streams(config: Settings) -> Keys:
    return {
        "hyper_connection.count": config.count("hc_mult", 4),
        "hyper_connection.sinkhorn_iterations": config.count("hc_sinkhorn_iters", 20),
        "hyper_connection.epsilon": config.positive("hc_eps", 1e-6),
    }


def uniform_window(config: Settings, window: int) -> int:
    """`window`, or 0 if `layer_types` gives it to no layer. It may not give it to only some."""
    kinds = set(config.items("layer_types", str, []))
    if kinds == {"full_attention"}:
        return 0
    uniform = not kinds or (window and kinds == {"sliding_attention"})
    require(uniform, "layer_types with a sliding window in only some layers is not supported")
    return window
