"""Describes a safetensors model's tensors in GGUF's terms, and how to make each one."""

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

from ..families.architectures import ARCHITECTURES, Architecture, Config, Shape, read_config
from ..layers.delta_net import DeltaNet
from .checks import blaming, require
from .file_names import names_in, weight_names
from .settings import llama3_divisors, read_settings, rope_parameters

# In the order of the output, where Q, K and V, and gate and up, are neighbours and so multiply as one.
_LAYER_NAMES = {
    "attn_norm": r"input_layernorm",
    "attn_q": r"self_attn\.q_proj",
    "attn_k": r"self_attn\.k_proj",
    "attn_v": r"self_attn\.v_proj",
    "attn_q_norm": r"self_attn\.q_norm",
    "attn_k_norm": r"self_attn\.k_norm",
    "attn_sinks": r"self_attn\.sinks",
    "attn_output": r"self_attn\.o_proj",
    "ssm_in": r"linear_attn\.in_proj_qkvz",
    "attn_qkv": r"linear_attn\.in_proj_qkv",
    "attn_gate": r"linear_attn\.in_proj_z",
    "ssm_ba": r"linear_attn\.in_proj_ba",
    "ssm_beta": r"linear_attn\.in_proj_b",
    "ssm_alpha": r"linear_attn\.in_proj_a",
    "ssm_conv1d": r"linear_attn\.conv1d",
    "ssm_a": r"linear_attn\.A_log",
    "ssm_dt": r"linear_attn\.dt",
    "ssm_norm": r"linear_attn\.norm",
    "ssm_out": r"linear_attn\.out_proj",
    "ffn_norm": r"post_attention_layernorm",
    "ffn_gate": r"mlp\.gate_proj",
    "ffn_up": r"mlp\.up_proj",
    "ffn_down": r"mlp\.down_proj",
    "ffn_gate_shexp": r"mlp\.shared_expert\.gate_proj",
    "ffn_up_shexp": r"mlp\.shared_expert\.up_proj",
    "ffn_gate_up_shexp": r"shared_mlp\.input_linear",
    "ffn_down_shexp": r"(mlp\.shared_expert\.down_proj|shared_mlp\.output_linear)",
    "ffn_gate_inp_shexp": r"mlp\.shared_expert_gate",
    "ffn_gate_inp": r"mlp\.(gate|router|router\.layer)",
    "ffn_gate_up_exps": r"mlp\.(input_linear|experts\.gate_up_proj)",
    "ffn_gate_exps": r"mlp\.experts\.(?P<expert>\d{1,9})\.(w1|gate_proj)",
    "ffn_up_exps": r"mlp\.experts\.(?P<expert>\d{1,9})\.(w3|up_proj)",
    "ffn_down_exps": r"mlp\.(output_linear|experts\.down_proj|experts\.(?P<expert>\d{1,9})\.(w2|down_proj))",
}
_NAMES = {
    "token_embd": r"model\.embed_tokens",
    "output_norm": r"model\.norm",
    "output": r"lm_head",
    **{
        f"blk.{{layer}}.{name}": rf"model\.layers\.(?P<layer>\d{{1,9}})\.{p}"
        for name, p in _LAYER_NAMES.items()
    },
}
_PATTERNS = {
    name: re.compile(rf"{pattern}(\.weight|(?P<bias>[._]bias))?") for name, pattern in _NAMES.items()
}


@dataclass(frozen=True)
class Source:
    """One tensor of the output. `read` yields its rows in order, in one piece or several."""

    shape: Shape
    read: Callable[[], Iterator[NDArray[Any]]]


def _load(file: Path, name: str) -> Iterator[NDArray[Any]]:
    with blaming(file.name, SafetensorError), safe_open(file, "numpy") as reader:
        values = reader.get_tensor(name)
    yield values


def _stored_tensors(folder: Path) -> dict[str, Source]:
    tensors: dict[str, Source] = {}
    for file in (folder / name for name in weight_names(folder, names_in(folder))):
        with blaming(file.name, SafetensorError), safe_open(file, "numpy") as reader:
            for name in reader.keys():  # noqa: SIM118
                view = reader.get_slice(name)
                kind, shape = view.get_dtype(), tuple(view.get_shape())
                require(kind in ("F32", "F16", "BF16"), f"tensor {name} has the unsupported type {kind}")
                require(shape and all(shape), f"tensor {name} has the shape {list(shape)}")
                require(name not in tensors, f"tensor {name} is in another file too")
                tensors[name] = Source(shape, partial(_load, file, name))
    return tensors


def _stack(name: str, experts: dict[int, Source]) -> Source:
    for index in range(len(experts)):
        require(index in experts, f"expert {index} of {name} is missing")
        require(experts[index].shape == experts[0].shape, f"expert {index} of {name} differs in shape")
    shape = (len(experts), *experts[0].shape)
    return Source(shape, lambda: (piece for index in range(len(experts)) for piece in experts[index].read()))


def _half(both: Source, index: int, alternate: bool) -> Source:
    """The gate's rows of each expert, or up's."""
    size = both.shape[1] // 2
    rows = np.s_[index::2] if alternate else np.s_[index * size : (index + 1) * size]
    shape = (both.shape[0], size, *both.shape[2:])
    return Source(shape, lambda: (expert[rows] for bank in both.read() for expert in bank))


def _dense_half(both: Source, index: int) -> Source:
    size = both.shape[0] // 2
    return _select(both, np.arange(index * size, (index + 1) * size))


def _transpose(bank: Source) -> Source:
    experts, columns, rows = bank.shape
    return Source((experts, rows, columns), lambda: (piece.swapaxes(-1, -2) for piece in bank.read()))


def _interleave(source: Source, head_size: int) -> Source:
    """Transformers rotates row i of a head with row i + half; these architectures' files pair neighbours."""

    def reorder(rows: NDArray[Any]) -> NDArray[Any]:
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    return Source(source.shape, lambda: map(reorder, source.read()))


def _mapped(source: Source, function: Callable[[NDArray[np.float32]], NDArray[Any]]) -> Source:
    return Source(source.shape, lambda: (function(piece.astype(np.float32)) for piece in source.read()))


def _select(source: Source, order: NDArray[np.intp], axis: int = 0) -> Source:
    shape = (*source.shape[:axis], len(order), *source.shape[axis + 1 :])
    return Source(shape, lambda: (piece.take(order, axis) for piece in source.read()))


def _arrange_delta_net(tensors: dict[str, Source], d: DeltaNet) -> dict[str, Source]:
    """From transformers' forms, whose shapes have been checked, to llama.cpp's."""
    heads = np.arange(d.value_heads).reshape(d.key_heads, d.group).T.ravel()
    values = (heads[:, None] * d.head_size + np.arange(d.head_size)).ravel()
    start = d.channels - len(values)
    channels = np.concatenate([np.arange(start), start + values])
    tiling = {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": values}
    tiling |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), heads)
    # ssm_in holds, for each key head in turn, its query, its key, its values and their gates.
    rows = np.arange(d.channels + len(values)).reshape(d.key_heads, -1)
    *mixed, gates = (
        part.ravel() for part in np.split(rows, np.cumsum([1, 1, d.group]) * d.head_size, axis=1)
    )

    arranged = {}
    for name, source in tensors.items():
        part = name.split(".")[2] if name.startswith("blk.") else ""
        if part == "ssm_a":
            source = _mapped(source, lambda logarithms: -np.exp(logarithms))
        if part == "ssm_in":
            arranged[name.replace(part, "attn_qkv")] = _select(source, np.concatenate(mixed))
            arranged[name.replace(part, "attn_gate")] = _select(source, gates)
        elif d.tiled and part in tiling:
            arranged[name] = _select(source, tiling[part])
        elif d.tiled and name.endswith(".ssm_out.weight"):
            arranged[name] = _select(source, values, axis=1)
        else:
            arranged[name] = source
    return arranged


def _rename(stored: dict[str, Source], architecture: Architecture) -> dict[str, Source]:
    groups: dict[tuple[int, bool, int, str], dict[int, Source]] = {}
    for original, source in stored.items():
        if original.endswith("rotary_emb.inv_freq"):  # derived from the configuration
            continue
        if original.startswith(("model.visual.", "mtp.")):  # for images, and for drafts
            continue
        uniform = original.replace(".block_sparse_moe.", ".mlp.").replace(".language_model.", ".")
        matches = [
            (n, name, m) for n, (name, p) in enumerate(_PATTERNS.items()) if (m := p.fullmatch(uniform))
        ]
        require(matches, f"tensor {original} is not supported")
        order, name, match = matches[0]
        parts = match.groupdict()
        layer, bias = int(parts.get("layer", -1)), bool(parts["bias"])
        name = name.replace("ffn_norm", architecture.ffn_norm).format(layer=layer)
        name += ".bias" if bias else "" if name.endswith(".ssm_a") else ".weight"
        groups.setdefault((layer, bias, order, name), {})[int(parts.get("expert") or -1)] = source

    tensors: dict[str, Source] = {}
    for (*_, name), group in sorted(groups.items()):
        source = group[-1] if group.keys() == {-1} else _stack(name, group)
        if architecture.experts_by_columns and len(source.shape) == 3:
            source = _transpose(source)
        if architecture.norms_around_zero and name.endswith("norm.weight") and ".ssm_" not in name:
            source = _mapped(source, lambda weights: weights + 1)
        if ".ssm_conv1d." in name and source.shape[1:-1] == (1,):
            source = Source(source.shape[::2], source.read)
        if "gate_up_shexp" in name and source.shape[0] % 2 == 0:
            for index, part in enumerate(("gate", "up")):
                tensors[name.replace("gate_up", part)] = _dense_half(source, index)
        elif "gate_up" in name and len(source.shape) > 1 and source.shape[1] % 2 == 0:
            for index, part in enumerate(("gate", "up")):
                tensors[name.replace("gate_up", part)] = _half(source, index, architecture.experts_by_columns)
        else:
            tensors[name] = source
    return tensors


def read_checkpoint(folder: Path) -> tuple[dict[str, Any], Config, dict[str, Source]]:
    config, name, values = read_settings(folder)
    architecture, head_size = ARCHITECTURES[name], values["attention.key_length"]
    tensors = _rename(_stored_tensors(folder), architecture)
    tied = config.get("tie_word_embeddings", bool, False)
    require(
        tied or "output.weight" in tensors, "tensor lm_head.weight is missing, and embeddings are not tied"
    )
    require("output.bias" not in tensors, "tensor lm_head.bias is not supported")
    if architecture.interleaved_rotary:
        tensors |= {
            n: _interleave(s, head_size) for n, s in tensors.items() if re.search(r"\.attn_[qk]\.", n)
        }
    rope, kind, base = rope_parameters(config)
    if kind == "llama3":
        divisors = llama3_divisors(config, rope, base, values["rope.dimension_count"])
        rope.refuse_unread({"partial_rotary_factor": (1,)})
        tensors["rope_freqs.weight"] = Source(divisors.shape, lambda: iter([divisors]))
    metadata = {"general.architecture": name} | {f"{name}.{key}": value for key, value in values.items()}
    checked = read_config(metadata, {key: source.shape for key, source in tensors.items()})
    return metadata, checked, _arrange_delta_net(tensors, checked.delta_net) if checked.delta_net else tensors
