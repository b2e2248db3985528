"""OLMoE: norms over all the heads of Q and of K, and experts whose weights are not normalized."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checks import Fields
from .family import Family
from .settings import Keys, Settings, describe_decoder, describe_experts


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    attention = Attention(g, keys, read_rotary(keys, read_heads(keys).size), qk_norm="all heads")
    experts = Experts(g, keys, normalizes=False)
    for block in stream.blocks:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        stream.add(experts(block, stream.norm(f"{block}.ffn_norm")))
    stream.finish()


def describe(config: Settings) -> Keys:
    keys = describe_decoder(config) | describe_experts(config)
    return keys | {"expert_weights_norm": config.get("norm_topk_prob", bool, False)}


FAMILY = Family(build, {"olmoe": "olmoe"}, describe)
