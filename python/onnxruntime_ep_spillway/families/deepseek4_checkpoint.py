"""From the safetensors of DeepSeek-V4 to the GGUF file that deepseek4.py runs."""

from ..layers.routing import ROOT_SOFTPLUS
from ..sources.checks import require
from .family import Tensors
from .settings import Keys, Settings, describe_decoder, describe_sigmoid_experts, describe_sinkhorn_streams

DEFAULTS = {
    "deepseek_v4": {
        "head_dim": 512,
        "num_key_value_heads": 1,
        "routed_scaling_factor": 1.5,
        "rms_norm_eps": 1e-6,
    }
}
_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
_COMPRESSOR = {"kv": "wkv", "gate": "wgate", "ape": "ape", "norm": "norm"}
STREAM_NAMES = {
    f"hc_{layer}_{part}": f"hc_{layer}_{part}"
    for layer in ("attn", "ffn")
    for part in ("fn", "base", "scale")
}
NAMES = {
    **STREAM_NAMES,
    **{name: name for name in ("attn_norm", "ffn_norm")},
    "attn_q_a": r"attn\.wq_a",
    "attn_kv": r"attn\.wkv",
    "attn_q_a_norm": r"attn\.q_norm",
    "attn_kv_a_norm": r"attn\.(kv_norm|norm)",
    "attn_q_b": r"attn\.wq_b",
    "attn_sinks": r"attn\.attn_sink",
    **{f"attn_output_{part}": rf"attn\.wo_{part}" for part in "ab"},
    **{f"attn_compressor_{ours}": rf"attn\.compressor\.{theirs}" for ours, theirs in _COMPRESSOR.items()},
    **{
        f"indexer_compressor_{ours}": rf"attn\.indexer\.compressor\.{theirs}"
        for ours, theirs in _COMPRESSOR.items()
    },
    "indexer.attn_q_b": r"attn\.indexer\.wq_b",
    "indexer.proj": r"attn\.indexer\.weights_proj",
    "exp_probs_b": r"ffn\.gate(?=\.bias)",
    "ffn_gate_inp": r"ffn\.gate",
    "ffn_gate_tid2eid": r"ffn\.gate\.tid2eid",
    **{f"ffn_{ours}_shexp": rf"ffn\.shared_experts\.{theirs}" for ours, theirs in _PARTS.items()},
    **{
        f"ffn_{ours}_exps": rf"ffn\.experts\.(?P<expert>\d{{1,9}})\.{theirs}"
        for ours, theirs in _PARTS.items()
    },
}
_OUTSIDE_BLOCKS = {
    "embed.weight": "token_embd.weight",
    "head.weight": "output.weight",
    **{
        theirs + part: f"output_hc_{part}.weight"
        for theirs in ("hc_head_", "hc_head.hc_")
        for part in ("fn", "base", "scale")
    },
}
_WINDOW, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"


def take_apart(stored: Tensors) -> tuple[Tensors, Keys]:
    """DeepSeek's names lack the usual beginning. Transformers saves them with it, and changes a few."""
    tensors = {}
    for name in list(stored):
        short, source = name.removeprefix("model."), stored.pop(name)
        if short in _OUTSIDE_BLOCKS:
            tensors[_OUTSIDE_BLOCKS[short]] = source
        else:
            stored[name if name.startswith("lm_head.") else f"model.{short}"] = source
    return tensors, {}


def _ratios(config: Settings, layers: int) -> list[int]:
    rates = Settings(config.get("compress_rates", dict, {}))
    by_kind = {
        _WINDOW: 0,
        _SPARSE: config.count("compress_rate_csa", rates.count(_SPARSE, 4)),
        _HEAVY: config.count("compress_rate_hca", rates.count(_HEAVY, 128)),
    }
    usual = [_HEAVY if layer < 2 or layer % 2 == 0 else _SPARSE for layer in range(layers)]
    named = [
        {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}.get(each, "")
        for each in config.items("compress_ratios", int, [])
    ]
    kinds = config.items("layer_types", str, named or usual)[:layers]
    require(
        set(kinds) <= by_kind.keys(),
        "layer_types or compress_ratios has a kind of layer that is not supported",
    )
    return [by_kind[kind] for kind in kinds]


def _describe_attention(config: Settings) -> Keys:
    """Settings that transformers has saved have one object for each of the two kinds of rotation."""
    size = config.count("head_dim")
    share = config.positive("partial_rotary_factor", config.count("qk_rope_head_dim", size // 8) / size)
    given = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    near, far = (Settings(given).get(kind, dict, {}) for kind in ("main", "compress"))
    if not (near and far):
        near = {"rope_theta": config.positive("rope_theta", 1e4)}
        far = {"attention_factor": 1.0, **given, "rope_theta": config.positive("compress_rope_theta", 1.6e5)}
    Settings(near).allow("rope_type", "default")
    require(
        "yarn" not in (far.get("rope_type"), far.get("type")) or far.get("attention_factor") == 1,
        "YaRN with an attention_factor other than 1 is not supported",
    )
    rotated = config.changed(
        head_dim=int(size * share),
        partial_rotary_factor=None,
        rope_scaling=None,
        rope_parameters=far | {"partial_rotary_factor": None},
    )
    keys = describe_decoder(rotated)
    keys.pop("rope.scaling.attn_factor", None)
    return keys | {
        "rope.freq_base": Settings(near).positive("rope_theta"),
        "attention.compress_rope_freq_base": keys["rope.freq_base"],
        "attention.compress_ratios": _ratios(config, config.count("num_hidden_layers", most=4096)),
        **dict.fromkeys(("attention.key_length", "attention.value_length"), size),
        "attention.sliding_window": config.count("sliding_window", 128),
        "attention.q_lora_rank": config.count("q_lora_rank", 1024),
        "attention.output_group_count": config.count("o_groups", 8),
        "attention.output_lora_rank": config.count("o_lora_rank", 1024),
        "attention.indexer.head_count": config.count("index_n_heads", 64),
        "attention.indexer.key_length": config.count("index_head_dim", 128),
        "attention.indexer.top_k": config.count("index_topk", 512),
    }


def describe(config: Settings) -> Keys:
    config.allow("scoring_func", "sqrtsoftplus")
    kinds = config.items("mlp_layer_types", str, [])
    hashed = kinds.count("hash_moe") if kinds else config.count("num_hash_layers", 3, least=0)
    ungrouped = config.changed(n_group=1, topk_group=1, norm_topk_prob=True)  # whatever they say
    return (
        _describe_attention(config)
        | describe_sigmoid_experts(ungrouped)
        | describe_sinkhorn_streams(config)
        | {
            "expert_gating_func": ROOT_SOFTPLUS,
            "hash_layer_count": hashed,
            "swiglu_clamp_exp": config.positive("swiglu_limit", 10.0),
        }
    )
