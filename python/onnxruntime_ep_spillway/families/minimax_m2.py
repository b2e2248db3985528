"""MiniMax-M2: norms over all the heads of Q and of K, half of each head rotated, and sigmoid routing."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts
from ..layers.rotary import read_rotary
from ..layers.routing import SIGMOID, read_sigmoid_router
from ..layers.stream import Stream
from ..sources.checks import Fields, require
from .family import Family
from .settings import Keys, Settings, describe_decoder, describe_experts, rotary_share

# Transformers takes these for granted, but the makers' own code reads them.
_ASSUMED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
}


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    attention = Attention(g, keys, read_rotary(keys, read_heads(keys).size, share=0.5), qk_norm="all heads")
    experts = Experts(g, keys, router=read_sigmoid_router(keys))
    for block in stream.blocks:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        stream.add(experts(block, stream.norm(f"{block}.ffn_norm")))
    stream.finish()


def describe(config: Settings) -> Keys:
    for key, value in _ASSUMED.items():
        config.allow(key, value)
    require(
        set(config.items("attn_type_list", int, [])) <= {1},
        "attn_type_list with linear attention is not supported",
    )
    head_size = config.count("head_dim")
    share = rotary_share(config, config.count("rotary_dim", head_size, most=head_size) / head_size)
    return (
        describe_decoder(config, share)
        | describe_experts(config)
        | {"expert_feed_forward_length": config.count("intermediate_size"), "expert_gating_func": SIGMOID}
    )


FAMILY = Family(
    build,
    {"minimax_m2": "minimax-m2"},
    describe,
    {"exp_probs_b": r"mlp\.e_score_correction"},
    defaults={"minimax_m2": {"head_dim": 128, "rope_theta": 5e6}},
)
