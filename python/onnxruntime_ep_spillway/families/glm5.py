"""GLM-5.3-Flash: Kimi Delta Attention and sparse latent attention, within Sinkhorn hyper-connections."""

from ..graph.builder import Builder
from ..layers.delta_net import KimiDelta
from ..layers.experts import dense_or_shared_experts
from ..layers.feed_forward import read_swiglu_limit
from ..layers.latent_attention import SparseLatentAttention
from ..layers.prediction import run_blocks
from ..layers.rotary import without_positions
from ..layers.routing import read_sigmoid_router
from ..layers.sinkhorn_streams import SinkhornStream
from ..sources.checks import Fields, require
from . import glm5_checkpoint
from .family import Family


def _marked(blocks: list[str], marks: list[bool], key: str) -> set[str]:
    require(len(marks) >= len(blocks), f"{key} must have an entry a layer")
    return {block for block, mark in zip(blocks, marks, strict=False) if mark}


def build(g: Builder, keys: Fields) -> None:
    stream = SinkhornStream(g, keys, own_head=False)
    attention, delta = SparseLatentAttention(g, keys), KimiDelta(g, keys)
    without_positions(g, keys)
    router = read_sigmoid_router(keys, keys.positive("expert_weights_scale", 1.0))
    feed_forward = dense_or_shared_experts(g, keys, router, read_swiglu_limit(keys))

    heads, types = "attention.head_count_kv", "attention.indexer.types"
    keys.skip("attention.recurrent_layers")  # the heads tell
    recurrent = _marked(stream.blocks, [count == 0 for count in keys.items(heads, int)], heads)
    own_indexers = keys.items(types, bool, [True] * len(stream.blocks))
    sharing = _marked(stream.blocks, [not own for own in own_indexers], types)

    def add_block(block: str) -> None:
        x = stream.norm(f"{block}.attn_norm")
        stream.add(
            delta(block, x) if block in recurrent else attention(block, x, selects=block not in sharing)
        )
        stream.add(feed_forward(block, stream.norm(f"{block}.ffn_norm")))

    run_blocks(g, keys, stream, add_block)


FAMILY = Family(
    build,
    {"glm5_next_text": "glm5-next"},
    glm5_checkpoint.describe,
    glm5_checkpoint.NAMES,
    glm5_checkpoint.arrange,
    defaults={"glm5_next_text": {"routed_scaling_factor": 2.5, "rms_norm_eps": 1e-5}},
    own_keys=("attention.layer_norm_epsilon", "expert_weights_norm", "ssm.conv_kernel"),
    predicts=True,
)
