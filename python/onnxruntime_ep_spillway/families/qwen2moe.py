"""Qwen2-MoE: experts, and a shared one with a gate."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts, WithSharedExpert
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checks import Fields
from .family import Family
from .settings import Keys, Settings, describe_decoder, describe_experts, uniform_window


def mixture(g: Builder, keys: Fields, normalizes: bool) -> WithSharedExpert:
    """Early files give the shared expert's size as that of a dense layer."""
    size = keys.count("expert_shared_feed_forward_length", 0, least=0) or keys.count("feed_forward_length")
    return WithSharedExpert(g, Experts(g, keys, normalizes=normalizes), size, gated=True)


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    attention = Attention(g, keys, read_rotary(keys, read_heads(keys).size))
    experts = mixture(g, keys, normalizes=False)
    for block in stream.blocks:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        stream.add(experts(block, stream.norm(f"{block}.ffn_norm")))
    stream.finish()


def describe_mixture(config: Settings) -> Keys:
    return describe_experts(config) | {
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
    }


def describe(config: Settings) -> Keys:
    keys = describe_decoder(config) | describe_mixture(config)
    uniform_window(config, 0)
    return keys | {"expert_weights_norm": config.get("norm_topk_prob", bool, False)}


FAMILY = Family(build, {"qwen2_moe": "qwen2moe"}, describe)
