"""From the safetensors of Qwen3.8-Flash-Next to the GGUF file that qwen4exp.py runs."""

import re

from ..layers.ngram_embedding import TABLE
from ..sources.checkpoint import beside, joined, row_range
from ..sources.checks import Fields, require
from . import qwen3next, qwen35
from .family import Tensors
from .qwen2moe import describe_mixture
from .settings import Keys, Settings

_SPARSE_ATTENTION = {"indexed_attention", "qwen_sparse_attention"}  # transformers has written both
_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_LAYER_MIXER = _MIXER | {"inject": "block_inject_weight"}
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
NAMES = {
    **qwen35.NAMES,
    **{f"hc_attn_{ours}": rf"attn_hyper_connection\.{theirs}" for ours, theirs in _LAYER_MIXER.items()},
    **{f"hc_ffn_{ours}": rf"mlp_hyper_connection\.{theirs}" for ours, theirs in _LAYER_MIXER.items()},
    **{f"nextn.hc_head_{ours}": rf"hyper_connection_mixer\.{theirs}" for ours, theirs in _MIXER.items()},
    "nextn.e_proj": r"fc_embedding",
    "nextn.h_proj": r"fc_hidden",
    "indexer.qk_proj": r"self_attn\.indexer\.index_qk_proj",
    **{f"indexer.{part}_norm": rf"self_attn\.indexer\.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": rf"ple\.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": rf"ple\.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}


def _describe_ngrams(config: Settings) -> Keys:
    layers = sorted(set(config.items("ple_layer_ids", int, [])))
    if not layers:
        return {}
    size, heads = config.count("ngram_size", 3, least=2), config.count("heads_per_ngram", 8)
    ends = config.get("eos_token_id", object)
    width = config.count("ple_embed_dim", config.count("hidden_size"))
    return {
        "ple.layers": [layer - 1 for layer in layers],  # they count from 1
        "ple.ngram_size": size,
        "ple.heads_per_ngram": heads,
        "ple.conv_kernel": config.count("ple_conv_kernel_size", 4),
        "ple.eos_token_id": ends[0] if isinstance(ends, list) and ends else ends,  # as in transformers
        "embedding_length_per_layer_input": width // ((size - 1) * heads),
    }


def describe(config: Settings) -> Keys:
    config.allow("indexer_kv_heads", 1)
    config.allow("norm_topk_prob", True)
    layers, interval = (
        config.count("num_hidden_layers", most=4096),
        config.count("full_attention_interval", 4),
    )
    periodic = ["linear_attention" if (n + 1) % interval else "full_attention" for n in range(layers)]
    stated = config.items("layer_types", str, periodic)
    kinds = ["full_attention" if kind in _SPARSE_ATTENTION else kind for kind in stated]
    ratio = config.count("indexer_compress_ratio")
    keys = qwen35.describe_attention(config) | describe_mixture(config)
    keys |= qwen3next.describe_delta_net(config.changed(layer_types=kinds), gates=("sigmoid",))
    return (
        keys
        | _describe_ngrams(config)
        | {
            "hyper_connection.count": config.count("hc_count", 4),
            "hyper_connection.low_rank": config.count("hc_lowrank", 320),
            "attention.indexer.head_count": config.count("indexer_n_heads"),
            "attention.indexer.key_length": config.count("indexer_head_dim"),
            "attention.indexer.top_k": config.count("indexer_budget"),
            "attention.compress_ratios": [ratio * (kind == "full_attention") for kind in kinds],
        }
    )


def take_apart(stored: Tensors) -> tuple[Tensors, Keys]:
    """The last mixer; the table, which comes in shards; and the numbers of its hash, which become keys."""
    tensors, keys, shards = {}, {}, {}
    mixer = {f"model.hyper_connection_mixer.{theirs}.weight": ours for ours, theirs in _MIXER.items()}
    for name in list(stored):
        last_word = name.rpartition(".ple_embedding.")[2]
        if name in mixer:
            tensors[f"output_hc_{mixer[name]}.weight"] = stored.pop(name)
        elif last_word in _HASH_KEYS:
            keys[_HASH_KEYS[last_word]] = next(stored.pop(name).read()).tolist()
        elif shard := re.fullmatch(r"ngram_embedding(\.shard_(\d{1,9}))?\.weight", last_word):
            shards[int(shard[2] or 0)] = stored.pop(name)
    return tensors | ({TABLE: joined(TABLE, shards)} if shards else {}), keys


def arrange(tensors: Tensors, keys: Fields) -> Tensors:
    """One matrix has the indexer's queries and its key. Two have what the block for prediction takes."""
    arranged, size = {}, keys.count("attention.indexer.key_length")
    for name, source in qwen35.arrange(tensors, keys).items():
        if ".indexer.qk_proj." in name:
            rows = source.shape[0]
            arranged[name.replace("qk_proj", "q_proj")] = row_range(source, 0, rows - size)
            arranged[name.replace("qk_proj", "k_proj")] = row_range(source, rows - size, rows)
        elif ".nextn.e_proj." in name:
            other = name.replace("e_proj", "h_proj")
            require(other in tensors, "tensor mtp.fc_hidden.weight is missing")
            arranged[name.replace("e_proj", "eh_proj")] = beside(name, source, tensors[other])
        elif ".nextn.h_proj." not in name:
            arranged[name] = source
    return arranged
