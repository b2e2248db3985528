"""Qwen3, dense or with experts: a norm for each head of Q and of K."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts, dense_layer, has_experts
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checks import Fields
from .family import Family
from .settings import Keys, Settings, describe_decoder, describe_experts, uniform_window


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    attention = Attention(g, keys, read_rotary(keys, read_heads(keys).size), qk_norm="head")
    feed_forward = Experts(g, keys) if has_experts(keys) else dense_layer(g, keys)
    for block in stream.blocks:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        stream.add(feed_forward(block, stream.norm(f"{block}.ffn_norm")))
    stream.finish()


def describe(config: Settings) -> Keys:
    keys = describe_decoder(config)
    if config.model_type == "qwen3":
        uniform_window(config, 0)
        return keys
    return (
        keys
        | describe_experts(config)
        | {
            "expert_feed_forward_length": config.count("moe_intermediate_size"),
            "expert_weights_norm": config.get("norm_topk_prob", bool, False),
        }
    )


FAMILY = Family(
    build, {"qwen3": "qwen3", "qwen3_moe": "qwen3moe"}, describe, defaults={"qwen3": {"head_dim": 128}}
)
