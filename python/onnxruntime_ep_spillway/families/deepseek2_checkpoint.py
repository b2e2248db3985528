"""From the safetensors of DeepSeek and its relatives to the GGUF file that deepseek2.py runs."""

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from ..layers.latent_attention import LatentSizes, read_latent_sizes
from ..layers.rotary import yarn_magnitude
from ..layers.routing import SOFTMAX
from ..sources.checkpoint import Source
from ..sources.checks import Fields, require
from .family import Tensors
from .settings import Keys, Settings, describe_decoder, describe_sigmoid_experts, rope_parameters

_V3 = {
    "q_lora_rank": 1536,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"q_lora_rank": 1536, "n_shared_experts": 2, "first_k_dense_replace": 0},
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "glm4_moe_lite": {"q_lora_rank": 768, "routed_scaling_factor": 1.8},
}
EXPERT_NAMES = {
    "exp_probs_b": r"mlp\.gate\.e_score_correction",
    **{f"ffn_{part}_shexp": rf"mlp\.shared_experts\.{part}_proj" for part in ("gate", "up", "down")},
}
NAMES = {
    "attn_q_a": r"self_attn\.q_a_proj",
    "attn_kv_a_mqa": r"self_attn\.kv_a_proj_with_mqa",
    "attn_q_a_norm": r"self_attn\.q_a_layernorm",
    "attn_kv_a_norm": r"self_attn\.kv_a_layernorm",
    "attn_q_b": r"self_attn\.q_b_proj",
    "attn_kv_b": r"self_attn\.kv_b_proj",
    **EXPERT_NAMES,
}


def _with_log_multiplier(config: Settings, keys: Keys) -> Keys:
    """Where YaRN raises the whole scores, the file's factor for the rotated part stands alone."""
    rope, kind, _ = rope_parameters(config)
    if kind == "default" or "mscale_all_dim" not in rope:
        return keys
    require(kind == "yarn", f"mscale_all_dim is not supported with rope scaling '{kind}'")
    keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.positive("mscale_all_dim")
    magnitude = keys.pop("rope.scaling.attn_factor", 1.0) * yarn_magnitude(rope.positive("factor"))
    return keys if math.isclose(magnitude, 1) else keys | {"rope.scaling.attn_factor": magnitude}


def _describe_experts(config: Settings) -> Keys:
    config.allow("moe_layer_freq", 1)
    if config.model_type != "deepseek_v2":
        config.allow("scoring_func", "sigmoid")
        config.allow("topk_method", "noaux_tc")
        return describe_sigmoid_experts(config)
    config.allow("scoring_func", "softmax")
    config.allow("topk_method", "greedy")
    config.allow("norm_topk_prob", False)
    plain = config.changed(n_group=1, topk_group=1, norm_topk_prob=False)
    return describe_sigmoid_experts(plain) | {"expert_gating_func": SOFTMAX}


def describe(config: Settings) -> Keys:
    config.allow("rope_interleave", True)
    rank, rotated = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    kind = "deepseek_v3" if config.model_type == "kimi_k2" else config.model_type  # whose code Kimi names
    keys = _with_log_multiplier(config, describe_decoder(config.changed(model_type=kind, head_dim=rotated)))
    kinds = config.items("mlp_layer_types", str, [])
    dense = kinds.count("dense") if kinds else config.count("first_k_dense_replace", 1, least=0)
    return (
        keys
        | _describe_experts(config)
        | {
            "leading_dense_block_count": dense,
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.count("q_lora_rank", 0, least=0),
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + rotated,
            "attention.value_length": rank,
            "attention.key_length_mla": config.count("qk_nope_head_dim") + rotated,
            "attention.value_length_mla": config.count("v_head_dim"),
        }
    )


def _by_head(name: str, both: Source, d: LatentSizes) -> tuple[Source, Source]:
    """The keys' matrices, transposed, and the values'."""
    shape = (d.heads * (d.plain + d.value), d.rank)
    require(both.shape == shape, f"tensor {name} has shape {list(both.shape)}, but must have {list(shape)}")

    def part(rows: int, columns: int, take: Callable[[NDArray[Any]], NDArray[Any]]) -> Source:
        return Source(
            (d.heads, rows, columns),
            lambda: (take(piece.reshape(d.heads, -1, d.rank)) for piece in both.read()),
        )

    keys = part(d.rank, d.plain, lambda heads: heads[:, : d.plain].swapaxes(1, 2))
    return keys, part(d.value, d.rank, lambda heads: heads[:, d.plain :])


def with_heads_apart(tensors: Tensors, sizes: LatentSizes) -> Tensors:
    arranged = {}
    for name, source in tensors.items():
        if name.endswith(".attn_kv_b.weight"):
            arranged[name.replace("kv_b", "k_b")], arranged[name.replace("kv_b", "v_b")] = _by_head(
                name, source, sizes
            )
        else:
            arranged[name] = source
    return arranged


def arrange(tensors: Tensors, keys: Fields) -> Tensors:
    return with_heads_apart(tensors, read_latent_sizes(keys))
