"""DeepSeek-V4: compressed attention, Sinkhorn hyper-connections, and first layers that route by a table."""

from ..graph.builder import Builder
from ..layers.compressed_attention import CompressedAttention
from ..layers.experts import dense_or_shared_experts
from ..layers.feed_forward import read_swiglu_limit
from ..layers.prediction import run_blocks
from ..layers.rotary import Rotary, plain_frequencies, read_rotary
from ..layers.routing import HashingRouter
from ..layers.sinkhorn_streams import SinkhornStream
from ..sources.checks import Fields, require
from . import deepseek4_checkpoint
from .family import Family


def _rotaries(keys: Fields) -> tuple[Rotary, Rotary]:
    """Only the second, for layers with entries, is scaled. YaRN leaves its magnitude as it is."""
    size = keys.count("rope.dimension_count", most=512)
    require(size % 16 == 0, f"rope.dimension_count is {size}, but must be a multiple of 16")
    keys.allow("rope.scaling.attn_factor", 1)
    scaled = read_rotary(keys, size, base_key="attention.compress_rope_freq_base")
    plain = plain_frequencies(keys.positive("rope.freq_base", 10000.0), size)
    return (
        Rotary(plain, 1.0, scaled.longest_context, interleaved=True),
        Rotary(scaled.frequencies, 1.0, scaled.longest_context, interleaved=True, name="far_rotations"),
    )


def build(g: Builder, keys: Fields) -> None:
    stream = SinkhornStream(g, keys, own_head=True)
    attention = CompressedAttention(g, keys, *_rotaries(keys))
    router = HashingRouter(keys, g.weights.shape_of("token_embd.weight")[0])
    experts = dense_or_shared_experts(g, keys, router, read_swiglu_limit(keys))
    ratios = dict(zip(stream.blocks, keys.items("attention.compress_ratios", int), strict=False))
    require(len(ratios) == len(stream.blocks), "attention.compress_ratios must have an entry a layer")

    def add_block(block: str) -> None:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm"), ratios.get(block, 0)))
        stream.add(experts(block, stream.norm(f"{block}.ffn_norm")))

    run_blocks(g, keys, stream, add_block)


FAMILY = Family(
    build,
    {"deepseek_v4": "deepseek4"},
    deepseek4_checkpoint.describe,
    deepseek4_checkpoint.NAMES,
    defaults=deepseek4_checkpoint.DEFAULTS,
    own_keys=("attention.sliding_window", "expert_weights_norm", "rope.scaling.yarn_beta_*"),
    predicts=True,
    take_apart=deepseek4_checkpoint.take_apart,
)
