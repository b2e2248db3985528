"""Qwen3-Next: mostly Gated DeltaNet, gated attention in the other layers, and Qwen2-MoE's experts."""

from functools import partial
from typing import Any

import numpy as np

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.delta_net import DeltaNet, read_delta_sizes, read_recurrent_blocks
from ..layers.experts import dense_layer, has_experts
from ..layers.prediction import run_blocks
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checkpoint import Source, mapped, permuted, row_range, with_decay_rates
from ..sources.checks import Fields, require
from .family import Family, Tensors
from .qwen2moe import describe_mixture, mixture
from .settings import Keys, Settings, describe_decoder

ROTARY_SHARE = 0.25
NAMES = {
    "ssm_in": r"linear_attn\.in_proj_qkvz",
    "ssm_ba": r"linear_attn\.in_proj_ba",
    "ssm_conv1d": r"linear_attn\.conv1d",
    "ssm_a": r"linear_attn\.A_log",
    "ssm_dt": r"linear_attn\.dt",
    "ssm_norm": r"linear_attn\.norm",
    "ssm_out": r"linear_attn\.out_proj",
    "post_attention_norm": r"post_attention_layernorm",
}


def build(g: Builder, keys: Fields, tiled: bool) -> None:
    stream = Stream(g, keys)
    rotary = read_rotary(keys, read_heads(keys).size, share=ROTARY_SHARE)
    keys.items("rope.dimension_sections", int, [])  # text has the same position on each section's axis
    attention = Attention(g, keys, rotary, qk_norm="head", gated=True)
    delta_net = DeltaNet(g, keys, tiled=tiled)
    feed_forward = mixture(g, keys, normalizes=True) if has_experts(keys) else dense_layer(g, keys)
    recurrent = read_recurrent_blocks(keys, stream.blocks)

    def add_block(block: str) -> None:
        x = stream.norm(f"{block}.attn_norm")
        stream.add(delta_net(block, x) if block in recurrent else attention(block, x))
        stream.add(feed_forward(block, stream.norm(f"{block}.post_attention_norm")))

    run_blocks(g, keys, stream, add_block)


def describe_delta_net(config: Settings, gates: tuple[str, ...] = ("silu", "swish")) -> Keys:
    gate = config.get("output_gate_type", str, "silu")
    require(gate in gates, f"output_gate_type '{gate}' is not supported")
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


def describe(config: Settings) -> Keys:
    keys = describe_decoder(config, ROTARY_SHARE) | describe_mixture(config) | describe_delta_net(config)
    return keys | {"expert_weights_norm": config.get("norm_topk_prob", bool, True)}


def in_llama_cpps_form(name: str, source: Source) -> Source:
    if "norm" in name and ".ssm_" not in name:  # transformers adds the one at each use
        return mapped(source, lambda weights: weights + 1)
    if "_conv1d." in name and source.shape[1:-1] == (1,):
        return Source(source.shape[::2], source.read)
    return with_decay_rates(name, source)


def arrange(tensors: Tensors, keys: Fields) -> Tensors:
    """ssm_in holds, for each key head in turn, its query, its key, its values and their gates."""
    d, arranged = read_delta_sizes(keys), {}
    rows = np.arange(d.channels + d.values).reshape(d.key_heads, -1)
    parts = np.split(rows, np.cumsum([1, 1, d.group]) * d.head_size, axis=1)
    for name, source in tensors.items():
        if ".ssm_in." in name:
            ordered = permuted(name, source, np.concatenate([part.ravel() for part in parts]))
            arranged[name.replace("ssm_in", "attn_qkv")] = row_range(ordered, 0, d.channels)
            arranged[name.replace("ssm_in", "attn_gate")] = row_range(ordered, d.channels, rows.size)
        else:
            arranged[name] = in_llama_cpps_form(name, source)
    return arranged


FAMILY = Family(
    partial(build, tiled=False),
    {"qwen3_next": "qwen3next"},
    describe,
    NAMES,
    arrange,
    own_keys=("ssm.*",),
    predicts=True,
)
