"""GLM-4.5 to 4.7: dense layers first, then sigmoid routing beside a shared expert.

Half of each head rotates.
"""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts, WithSharedExpert
from ..layers.feed_forward import feed_forward
from ..layers.rotary import read_rotary
from ..layers.routing import SIGMOID, SigmoidRouter
from ..layers.stream import Stream
from ..sources.checks import Fields, require
from .family import Family
from .settings import Keys, Settings, describe_decoder

_ROTARY_SHARE = 0.5
_NAMES = {
    "post_attention_norm": r"post_attention_layernorm",
    "exp_probs_b": r"mlp\.gate\.e_score_correction",
    **{f"ffn_{part}_shexp": rf"mlp\.shared_experts\.{part}_proj" for part in ("gate", "up", "down")},
}


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    rotary = read_rotary(keys, read_heads(keys).size, share=_ROTARY_SHARE)
    attention = Attention(
        g, keys, rotary, qk_norm="head" if "blk.0.attn_q_norm.weight" in g.weights else None
    )
    router = SigmoidRouter(keys, keys.positive("expert_weights_scale", 1.0))
    experts = Experts(g, keys, router=router, normalizes=False)
    keys.skip("leading_dense_block_count", "expert_shared_count")  # the tensors tell these
    for block in stream.blocks:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        x = stream.norm(f"{block}.post_attention_norm")
        if f"{block}.ffn_gate_inp.weight" in g.weights:
            shared_size = g.weights.shape_of(f"{block}.ffn_down_shexp.weight")[-1]
            stream.add(WithSharedExpert(g, experts, shared_size, gated=False)(block, x))
        else:
            stream.add(feed_forward(g, block, x, keys.count("feed_forward_length")))
    stream.finish()


def describe(config: Settings) -> Keys:
    groups = config.count("n_group", 1)
    require(
        config.count("topk_group", 1) == groups, "routing within groups of experts (n_group) is not supported"
    )
    return describe_decoder(config, _ROTARY_SHARE) | {
        "expert_count": config.count("n_routed_experts"),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_count": config.count("n_shared_experts", 1),
        "leading_dense_block_count": config.count("first_k_dense_replace", 1, least=0),
        "expert_gating_func": SIGMOID,
        "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        "expert_weights_norm": config.get("norm_topk_prob", bool, True),
    }


FAMILY = Family(build, {"glm4_moe": "glm4moe"}, describe, _NAMES, own_keys=("expert_weights_norm",))
