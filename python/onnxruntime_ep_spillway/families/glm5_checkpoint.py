"""From the safetensors of GLM-5.3-Flash to the GGUF file that glm5.py runs."""

from ..layers.latent_attention import read_latent_sizes
from ..sources.checkpoint import with_decay_rates
from ..sources.checks import Fields, require
from . import deepseek2_checkpoint
from .deepseek4_checkpoint import STREAM_NAMES
from .family import Tensors
from .settings import Keys, Settings, describe_decoder, describe_sigmoid_experts, describe_sinkhorn_streams

_INDEXER = {
    "indexer.attn_k": "wk",
    "indexer.k_norm": "k_norm",
    "indexer.attn_q_b": "wq_b",
    "indexer_compressor_gate": "index_kpool_compress_gate",
    "indexer.proj": "weights_proj",
    "indexer_compressor_ape": "index_kpool_compress_ape",
}
NAMES = {
    **deepseek2_checkpoint.NAMES,
    **STREAM_NAMES,
    **{ours: rf"self_attn\.indexer\.{theirs}" for ours, theirs in _INDEXER.items()},
    **{f"ssm_conv1d_{part}": rf"self_attn\.{part}_conv1d" for part in "qkv"},
    **{f"ssm_{part}": rf"self_attn\.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": r"self_attn\.b_proj",
    "ssm_a": r"self_attn\.A_log",
    "ssm_dt": r"self_attn\.dt",
    "ssm_norm": r"self_attn\.o_norm",
}
_ATTENTION = {"indexed_attention", "deepseek_sparse_attention", "full_attention"}


def _describe_delta(config: Settings) -> Keys:
    """The published settings are in an object of their own, which comes first."""
    own = Settings(config.get("linear_attn_config", dict, {}))
    require(
        own.get("safe_gate", bool, True) or "gate_lower_bound" in own, "safe_gate = false is not supported"
    )
    bound = own.get("gate_lower_bound", float, config.get("linear_lower_bound", float, -5.0))
    unbounded = config.is_null("linear_lower_bound") and "linear_attn_config" not in config
    return {
        "kda.head_dim": own.count("head_dim", config.count("linear_head_dim", 128)),
        "ssm.conv_kernel": own.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim", 4)),
        **({} if unbounded else {"kda.gate_lower_bound": bound}),
    }


def _own_indexers(config: Settings, layers: int) -> list[bool]:
    if "indexer_types" in config:
        return [kind == "full" for kind in config.items("indexer_types", str)]
    require("index_topk_pattern" not in config, "index_topk_pattern is not supported without indexer_types")
    every, first = config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2, least=0)
    return [max(layer - first + 1, 0) % every == 0 for layer in range(layers)]


def describe(config: Settings) -> Keys:
    config.allow("qk_rope_head_dim", 0)
    config.allow("scoring_func", "sigmoid")
    layers, rank = config.count("num_hidden_layers", most=4096), config.count("kv_lora_rank")
    usual = ["full_attention" if layer % 4 == 3 else "linear_attention" for layer in range(layers)]
    kinds = config.items("layer_types", str, usual)
    require(set(kinds) <= {"linear_attention", *_ATTENTION}, "layer_types has a kind that is not supported")
    feed_forwards = config.items("mlp_layer_types", str, ["dense"] * min(layers, 3))
    return (
        describe_decoder(config.changed(head_dim=rank))
        | describe_sigmoid_experts(config)
        | describe_sinkhorn_streams(config)
        | _describe_delta(config)
        | {
            "rope.dimension_count": 0,
            "leading_dense_block_count": feed_forwards.count("dense"),
            "swiglu_clamp_exp": config.positive("swiglu_limit", 10.0),
            "attention.head_count_kv": [int(kind in _ATTENTION) for kind in kinds],
            "attention.q_lora_rank": config.count("q_lora_rank"),
            "attention.kv_lora_rank": rank,
            "attention.key_length_mla": config.count("qk_nope_head_dim"),
            "attention.value_length_mla": config.count("v_head_dim"),
            "attention.layer_norm_epsilon": 1e-6,  # of the indexer's keys
            "attention.indexer.head_count": config.count("index_n_heads", 32),
            "attention.indexer.key_length": config.count("index_head_dim", 128),
            "attention.indexer.top_k": config.count("index_topk", 2048),
            "attention.indexer.kpool": config.count("index_kpool", 16),
            "attention.indexer.kpool_select_tail": config.get("index_kpool_always_select_tail", bool, True),
            "attention.indexer.types": _own_indexers(config, layers),
        }
    )


def arrange(tensors: Tensors, keys: Fields) -> Tensors:
    tensors = deepseek2_checkpoint.with_heads_apart(tensors, read_latent_sizes(keys, rotates=False))
    return {name: with_decay_rates(name, source) for name, source in tensors.items()}
