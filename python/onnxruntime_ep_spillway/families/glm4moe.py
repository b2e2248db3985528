"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with ordinary attention in which half of each head rotates."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import dense_or_shared_experts
from ..layers.prediction import run_blocks
from ..layers.rotary import read_rotary
from ..layers.routing import read_sigmoid_router
from ..layers.stream import Stream
from ..sources.checks import Fields
from .deepseek2_checkpoint import EXPERT_NAMES
from .family import Family
from .settings import Keys, Settings, describe_decoder, describe_sigmoid_experts

_ROTARY_SHARE = 0.5


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    rotary = read_rotary(keys, read_heads(keys).size, share=_ROTARY_SHARE)
    attention = Attention(
        g, keys, rotary, qk_norm="head" if "blk.0.attn_q_norm.weight" in g.weights else None
    )
    router = read_sigmoid_router(keys, keys.positive("expert_weights_scale", 1.0))
    feed_forward = dense_or_shared_experts(g, keys, router)

    def add_block(block: str) -> None:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        stream.add(feed_forward(block, stream.norm(f"{block}.post_attention_norm")))

    run_blocks(g, keys, stream, add_block)


def describe(config: Settings) -> Keys:
    dense = {"leading_dense_block_count": config.count("first_k_dense_replace", 1, least=0)}
    return describe_decoder(config, _ROTARY_SHARE) | describe_sigmoid_experts(config) | dense


FAMILY = Family(
    build,
    {"glm4_moe": "glm4moe"},
    describe,
    {"post_attention_norm": r"post_attention_layernorm", **EXPERT_NAMES},
    own_keys=("expert_weights_norm",),
    predicts=True,
)
