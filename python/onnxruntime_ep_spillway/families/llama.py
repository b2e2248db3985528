"""Llama, Mistral and Mixtral."""

import re

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts, dense_layer, has_experts
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checkpoint import interleaved
from ..sources.checks import Fields
from .family import Family, Tensors
from .settings import Keys, Settings, describe_decoder, describe_experts, uniform_window


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    attention = Attention(g, keys, read_rotary(keys, read_heads(keys).size, interleaved=True))
    window = keys.count("attention.sliding_window", 0, least=0)
    feed_forward = Experts(g, keys) if has_experts(keys) else dense_layer(g, keys)
    for block in stream.blocks:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm"), window))
        stream.add(feed_forward(block, stream.norm(f"{block}.ffn_norm")))
    stream.finish()


def describe(config: Settings) -> Keys:
    keys, kind = describe_decoder(config), config.model_type
    window = 0 if kind == "llama" else config.count("sliding_window", 0, least=0)
    if kind == "mistral":
        window = uniform_window(config, window)
    if window:
        keys["attention.sliding_window"] = window
    return keys | describe_experts(config) if kind == "mixtral" else keys


def interleave_rotary(tensors: Tensors, keys: Fields) -> Tensors:
    """These files hold the rows of Q and K so that neighbours rotate together."""
    size = read_heads(keys).size
    return {
        name: interleaved(source, size) if re.search(r"\.attn_[qk]\.", name) else source
        for name, source in tensors.items()
    }


FAMILY = Family(
    build,
    dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    describe,
    arrange=interleave_rotary,
    defaults={"mistral": {"sliding_window": 4096}, "mixtral": {"rope_theta": 1e6}},
)
