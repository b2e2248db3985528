"""Gemma 4 in safetensors. Its settings differ between the two kinds of layer, so little is common."""

import numpy as np

from ..sources.checkpoint import Source
from ..sources.checks import Fields, require
from .family import Tensors
from .settings import Keys, Settings, refuse_other_kinds_of_model

_FULL, _WINDOWED = "full_attention", "sliding_attention"
_STILL = 1e30  # the divisor of a pair that does not rotate

NAMES = {
    "post_attention_norm": r"post_attention_layernorm",
    "ffn_norm": r"pre_feedforward_layernorm",
    "pre_ffw_norm_2": r"pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{end}": f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
    "layer_output_scale": r"layer_scalar",
    "ffn_gate_inp": r"router\.proj",
    "ffn_gate_inp.scale": r"router\.scale",
    "ffn_gate_up_exps": r"experts\.gate_up_proj",
    "ffn_down_exps": r"experts\.down_proj",
    "ffn_down_exps.scale": r"router\.per_expert_scale",
}
DEFAULTS = {
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}


def _rope(config: Settings, kind: str) -> Settings:
    rope = Settings(Settings(config.get("rope_parameters", dict)).get(kind, dict))
    rope.allow("rope_type", *(("default", "proportional") if kind == _FULL else ("default",)))
    rope.allow("factor", 1)
    return rope


def _pattern(config: Settings) -> list[bool]:
    """Which layers have a window. As in transformers, the last never does."""
    layers = config.count("num_hidden_layers", most=4096)
    kinds = config.items("layer_types", str, [_WINDOWED if (n + 1) % 6 else _FULL for n in range(layers)])
    known = len(kinds) == layers and set(kinds) <= {_FULL, _WINDOWED}
    require(known, f"layer_types must give each layer {_FULL} or {_WINDOWED}")
    return [kind == _WINDOWED for kind in kinds[:-1]] + [False]


def _full_heads(config: Settings) -> tuple[int, int]:
    """How many heads of keys the layers without a window have, and their size."""
    count = config.count("num_key_value_heads")
    if "per_layer_config" not in config:
        if config.get("attention_k_eq_v", bool, False):
            count = config.count("num_global_key_value_heads", count)
        return count, config.count("global_head_dim", most=512)
    changes = list(config.get("per_layer_config", dict).values()) or [{}]
    alike = changes.count(changes[0]) == len(changes) and isinstance(changes[0], dict)
    require(alike, "per_layer_config must be alike for all layers without a window")
    own = Settings(changes[0])
    heads = own.count("num_key_value_heads", count), own.count("head_dim", config.count("head_dim"), most=512)
    own.refuse_unread({})
    return heads


def describe(config: Settings) -> Keys:
    refuse_other_kinds_of_model(config)
    config.allow("hidden_activation", "gelu_pytorch_tanh")
    config.allow("use_bidirectional_attention", "vision")
    for key in ("num_kv_shared_layers", "hidden_size_per_layer_input"):
        config.allow(key, 0)
    pattern, (full_count, full_size) = _pattern(config), _full_heads(config)
    count, size = config.count("num_key_value_heads"), config.count("head_dim")
    keys: Keys = {
        "rope.freq_base": _rope(config, _FULL).positive("rope_theta"),
        "rope.dimension_count": full_size,
        "rope.freq_base_swa": _rope(config, _WINDOWED).positive("rope_theta"),
        "rope.dimension_count_swa": size,
        "vocab_size": config.count("vocab_size"),
        "block_count": len(pattern),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": config.count("hidden_size"),
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": config.count("intermediate_size"),
        "final_logit_softcapping": config.get("final_logit_softcapping", float, 0.0),
        "attention.head_count": config.count("num_attention_heads"),
        "attention.head_count_kv": [count if windowed else full_count for windowed in pattern],
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps"),
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": pattern,
        **dict.fromkeys(("attention.key_length", "attention.value_length"), full_size),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), size),
    }
    if config.get("enable_moe_block", bool, False):
        keys["expert_count"] = config.count("num_experts")
        keys["expert_used_count"] = config.count("top_k_experts")
        keys["expert_feed_forward_length"] = config.count("moe_intermediate_size")
    return keys


def arrange(tensors: Tensors, _: Fields) -> Tensors:
    return {name.replace(".scale.weight", ".scale"): source for name, source in tensors.items()}


def derive(config: Settings) -> Tensors:
    """Without a window only the first pairs of a head rotate, at the speeds that they have in a whole one."""
    rope, pairs = _rope(config, _FULL), _full_heads(config)[1] // 2
    proportional = rope.get("rope_type", str) == "proportional"
    share = rope.positive("partial_rotary_factor", 1.0) if proportional else 1.0
    divisors = np.where(np.arange(pairs) < int(share * pairs), 1.0, _STILL)
    return {"rope_freqs.weight": Source(divisors.shape, lambda: iter([divisors]))}
