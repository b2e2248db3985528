"""Describes a safetensors model in GGUF's terms: its metadata, and how to make each tensor."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, for safetensors)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .architectures import ARCHITECTURES, Shape
from .checks import Fields, blaming, require
from .rotary import plain_frequencies

# In the order of the output, where Q, K and V, and gate and up, are neighbours and so multiply as one.
_LAYER_NAMES = {
    "attn_norm": r"input_layernorm",
    "attn_q": r"self_attn\.q_proj",
    "attn_k": r"self_attn\.k_proj",
    "attn_v": r"self_attn\.v_proj",
    "attn_q_norm": r"self_attn\.q_norm",
    "attn_k_norm": r"self_attn\.k_norm",
    "attn_output": r"self_attn\.o_proj",
    "ffn_norm": r"post_attention_layernorm",
    "ffn_gate": r"mlp\.gate_proj",
    "ffn_up": r"mlp\.up_proj",
    "ffn_down": r"mlp\.down_proj",
    "ffn_gate_inp": r"mlp\.(gate|router|router\.layer)",
    "ffn_gate_up_exps": r"mlp\.(input_linear|experts\.gate_up_proj)",
    "ffn_gate_exps": r"mlp\.experts\.(?P<expert>\d+)\.(w1|gate_proj)",
    "ffn_up_exps": r"mlp\.experts\.(?P<expert>\d+)\.(w3|up_proj)",
    "ffn_down_exps": r"mlp\.(output_linear|experts\.down_proj|experts\.(?P<expert>\d+)\.(w2|down_proj))",
}
_NAMES = {
    "token_embd": r"model\.embed_tokens",
    "output_norm": r"model\.norm",
    "output": r"lm_head",
    **{f"blk.{{layer}}.{name}": rf"model\.layers\.(?P<layer>\d+)\.{p}" for name, p in _LAYER_NAMES.items()},
}
_PATTERNS = {name: re.compile(rf"{pattern}(\.weight|(?P<bias>\.bias))?") for name, pattern in _NAMES.items()}


@dataclass(frozen=True)
class Source:
    """One tensor of the output. `read` yields its rows in order, in one piece or several."""

    shape: Shape
    read: Callable[[], Iterator[NDArray[Any]]]


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path.name, ValueError):
        values: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        require(isinstance(values, dict), "must hold a JSON object")
        return values


def _rope_parameters(config: Fields) -> tuple[Fields, str, float]:
    rope = Fields(config.get("rope_parameters", dict, config.get("rope_scaling", dict, {})))
    usual = 1e6 if config.get("model_type", str) == "mixtral" else 1e4
    base = rope.positive("rope_theta", config.positive("rope_theta", usual))
    return rope, rope.get("rope_type", str, rope.get("type", str, "default")), base


def _rope_metadata(config: Fields) -> dict[str, Any]:
    rope, kind, base = _rope_parameters(config)
    require(kind in ("default", "llama3", "linear", "yarn"), f"rope scaling '{kind}' is not supported")
    values: dict[str, Any] = {"rope.freq_base": base}
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
    if kind == "yarn":
        original = rope.count("original_max_position_embeddings", config.count("max_position_embeddings"))
        values["rope.scaling.original_context_length"] = original
        values |= {
            f"rope.scaling.yarn_{k}": rope.positive(k) for k in ("beta_fast", "beta_slow") if k in rope
        }
    if kind != "llama3":
        rope.refuse_unread({"partial_rotary_factor": (1,), "truncate": (True,), "finetuned": (True, False)})
    return values


def _llama3_divisors(rope: Fields, base: float, head_size: int) -> NDArray[np.float64]:
    turns = (
        rope.count("original_max_position_embeddings") * plain_frequencies(base, head_size) / (2 * math.pi)
    )
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return 1 / (kept + (1 - kept) / rope.positive("factor"))


def _metadata(config: Fields) -> tuple[str, dict[str, Any]]:
    names = {kind: name for name, entry in ARCHITECTURES.items() for kind in entry.model_types}
    kind = config.get("model_type", str)
    require(kind in names, f"model_type '{kind}' is not supported; {', '.join(names)} are")
    require("quantization_config" not in config, "quantized safetensors models are not supported")
    require(config.get("hidden_act", str, "silu") in ("silu", "swish"), "only hidden_act 'silu' is supported")
    require(config.get("partial_rotary_factor", float, 1.0) == 1, "partial_rotary_factor is not supported")
    require(not config.get("use_sliding_window", bool, False), "use_sliding_window is not supported")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, most=512)
    values = _rope_metadata(config) | {
        "vocab_size": config.count("vocab_size"),
        "block_count": config.count("num_hidden_layers"),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": hidden,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps"),
        **dict.fromkeys(
            ("attention.key_length", "attention.value_length", "rope.dimension_count"), head_size
        ),
    }
    if kind in ("mistral", "mixtral") and "sliding_window" in config:
        values["attention.sliding_window"] = config.count("sliding_window")
    for key in ("num_experts", "num_local_experts"):
        if key in config:
            values |= {
                "expert_count": config.count(key),
                "expert_used_count": config.count("num_experts_per_tok"),
            }
    if kind == "qwen3_moe":
        values["expert_feed_forward_length"] = config.count("moe_intermediate_size")
        values["expert_weights_norm"] = config.get("norm_topk_prob", bool, False)
    if ARCHITECTURES[names[kind]].multipliers:
        values["attention.scale"] = config.positive("attention_multiplier", 1.0)
        values["embedding_scale"] = config.positive("embedding_multiplier", 1.0)
        values["residual_scale"] = config.positive("residual_multiplier", 1.0)
        values["logit_scale"] = config.positive("logits_scaling", 1.0)
    return names[kind], values


def _load(file: Path, name: str) -> Iterator[NDArray[Any]]:
    with blaming(file.name, SafetensorError), safe_open(file, "numpy") as reader:
        values = reader.get_tensor(name)
    yield values


def _stored_tensors(folder: Path) -> dict[str, Source]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        names = Fields(read_json(index)).get("weight_map", dict).values()
        files = sorted({folder / str(name) for name in names})
    else:
        files = sorted(file for file in folder.iterdir() if file.suffix.lower() == ".safetensors")
    tensors: dict[str, Source] = {}
    for file in files:
        with blaming(file.name, SafetensorError), safe_open(file, "numpy") as reader:
            for name in reader.keys():  # noqa: SIM118
                view = reader.get_slice(name)
                kind, shape = view.get_dtype(), tuple(view.get_shape())
                require(kind in ("F32", "F16", "BF16"), f"tensor {name} has the unsupported type {kind}")
                require(shape, f"tensor {name} has no dimension")
                require(name not in tensors, f"tensor {name} is in another file too")
                tensors[name] = Source(shape, partial(_load, file, name))
    return tensors


def _stack(name: str, experts: dict[int, Source]) -> Source:
    for index in range(len(experts)):
        require(index in experts, f"expert {index} of {name} is missing")
        require(experts[index].shape == experts[0].shape, f"expert {index} of {name} differs in shape")
    shape = (len(experts), *experts[0].shape)
    return Source(shape, lambda: (piece for index in range(len(experts)) for piece in experts[index].read()))


def _half(both: Source, index: int) -> Source:
    shape = (both.shape[0], both.shape[1] // 2, *both.shape[2:])
    return Source(shape, lambda: (np.split(expert, 2)[index] for bank in both.read() for expert in bank))


def _interleave(source: Source, head_size: int) -> Source:
    """Transformers rotates row i of a head with row i + half; these architectures' files pair neighbours."""

    def reorder(rows: NDArray[Any]) -> NDArray[Any]:
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    return Source(source.shape, lambda: map(reorder, source.read()))


def _rename(stored: dict[str, Source]) -> dict[str, Source]:
    groups: dict[tuple[int, bool, int, str], dict[int, Source]] = {}
    for original, source in stored.items():
        if original.endswith("rotary_emb.inv_freq"):  # derived from the configuration
            continue
        uniform = original.replace(".block_sparse_moe.", ".mlp.")
        matches = [
            (n, name, m) for n, (name, p) in enumerate(_PATTERNS.items()) if (m := p.fullmatch(uniform))
        ]
        require(matches, f"tensor {original} is not supported")
        order, name, match = matches[0]
        parts = match.groupdict()
        layer, bias = int(parts.get("layer", -1)), bool(parts["bias"])
        name = name.format(layer=layer) + (".bias" if bias else ".weight")
        groups.setdefault((layer, bias, order, name), {})[int(parts.get("expert") or -1)] = source

    tensors: dict[str, Source] = {}
    for (*_, name), group in sorted(groups.items()):
        source = group[-1] if group.keys() == {-1} else _stack(name, group)
        if "gate_up" in name and len(source.shape) == 3 and source.shape[1] % 2 == 0:
            tensors |= {
                name.replace("gate_up", part): _half(source, n) for n, part in enumerate(("gate", "up"))
            }
        else:
            tensors[name] = source
    return tensors


def read_settings(folder: Path) -> tuple[Fields, str, dict[str, Any]]:
    """config.json, the architecture's name and the keys under it. Needs no other file."""
    config = Fields(read_json(folder / "config.json"))
    with blaming("config.json"):
        return config, *_metadata(config)


def read_checkpoint(folder: Path) -> tuple[dict[str, Any], dict[str, Source]]:
    config, name, values = read_settings(folder)
    head_size = values["attention.key_length"]
    tensors = _rename(_stored_tensors(folder))
    tied = config.get("tie_word_embeddings", bool, False)
    require(
        tied or "output.weight" in tensors, "tensor lm_head.weight is missing, and embeddings are not tied"
    )
    if ARCHITECTURES[name].interleaved_rotary:
        tensors |= {
            n: _interleave(s, head_size) for n, s in tensors.items() if re.search(r"\.attn_[qk]\.", n)
        }
    rope, kind, base = _rope_parameters(config)
    if kind == "llama3":
        divisors = _llama3_divisors(rope, base, head_size)
        rope.refuse_unread({"partial_rotary_factor": (1,)})
        tensors["rope_freqs.weight"] = Source(divisors.shape, lambda: iter([divisors]))
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in values.items()}, tensors
