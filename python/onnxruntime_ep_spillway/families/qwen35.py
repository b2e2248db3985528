"""Qwen3.5, dense or with experts: Qwen3-Next with other projections, whose value heads GGUF files tile."""

from functools import partial

import numpy as np

from ..layers.delta_net import read_delta_sizes
from ..sources.checkpoint import permuted
from ..sources.checks import Fields, require
from . import qwen3next
from .family import Family, Tensors
from .qwen2moe import describe_mixture
from .settings import Keys, Settings, describe_decoder, rope_parameters

NAMES = {
    "attn_qkv": r"linear_attn\.in_proj_qkv",
    "attn_gate": r"linear_attn\.in_proj_z",
    "ssm_beta": r"linear_attn\.in_proj_b",
    "ssm_alpha": r"linear_attn\.in_proj_a",
    **qwen3next.NAMES,
}


def describe_attention(config: Settings) -> Keys:
    keys = describe_decoder(config, qwen3next.ROTARY_SHARE, rope_keys=("mrope_section", "mrope_interleaved"))
    # The sections matter only to images, but llama.cpp requires them.
    sections = [*rope_parameters(config)[0].items("mrope_section", int, [11, 11, 10]), 0][:4]
    size = keys["attention.key_length"]
    require(all(0 <= section <= size for section in sections), f"mrope_section must hold 0 to {size}")
    return keys | {"rope.dimension_sections": sections}


def describe(config: Settings) -> Keys:
    keys = describe_attention(config) | qwen3next.describe_delta_net(config)
    return keys | describe_mixture(config) if config.model_type == "qwen3_5_moe_text" else keys


def arrange(tensors: Tensors, keys: Fields) -> Tensors:
    """In transformers, neighbouring value heads share a key head. Here the key heads take turns."""
    d = read_delta_sizes(keys)
    heads = np.arange(d.value_heads).reshape(d.key_heads, d.group).T.ravel()
    values = (heads[:, None] * d.head_size + np.arange(d.head_size)).ravel()
    channels = np.concatenate([np.arange(d.channels - d.values), d.channels - d.values + values])
    orders = {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": values}
    orders |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), heads)

    arranged = {}
    for name, stored in tensors.items():
        source = qwen3next.in_llama_cpps_form(name, stored)
        part = name.split(".")[2] if name.startswith("blk.") else ""
        if part in orders:
            source = permuted(name, source, orders[part])
        elif name.endswith(".ssm_out.weight"):
            source = permuted(name, source, values, axis=1)
        arranged[name] = source
    return arranged


FAMILY = Family(
    partial(qwen3next.build, tiled=True),
    {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"},
    describe,
    NAMES,
    arrange,
    own_keys=("ssm.*",),
    predicts=True,
)
