"""Qwen2 and Qwen2.5, which are dense."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import dense_layer
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checks import Fields
from .family import Family
from .settings import Keys, Settings, describe_decoder, uniform_window


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    attention = Attention(g, keys, read_rotary(keys, read_heads(keys).size))
    feed_forward = dense_layer(g, keys)
    for block in stream.blocks:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        stream.add(feed_forward(block, stream.norm(f"{block}.ffn_norm")))
    stream.finish()


def describe(config: Settings) -> Keys:
    keys = describe_decoder(config)
    uniform_window(config, 0)
    return keys


FAMILY = Family(build, {"qwen2": "qwen2"}, describe)
