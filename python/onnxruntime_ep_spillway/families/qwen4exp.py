"""Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections, sparse attention, and embeddings of n-grams."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.delta_net import DeltaNet, read_recurrent_blocks
from ..layers.hyper_connections import HyperStream
from ..layers.indexer import Indexer
from ..layers.ngram_embedding import add_ngram_embedding
from ..layers.prediction import run_blocks
from ..layers.rotary import read_rotary
from ..sources.checks import Fields, require
from . import qwen4exp_checkpoint
from .family import Family
from .qwen2moe import mixture
from .qwen3next import ROTARY_SHARE


def _read_ratio(keys: Fields, blocks: list[str], recurrent: set[str]) -> int:
    """How many tokens form an entry of the indexer."""
    by_layer = zip(blocks, keys.items("attention.compress_ratios", int), strict=False)
    ratios = {ratio for block, ratio in by_layer if block not in recurrent}
    require(len(ratios) == 1, "attention.compress_ratios must be alike in all attention layers")
    return ratios.pop()


def build(g: Builder, keys: Fields) -> None:
    stream = HyperStream(g, keys)
    recurrent = read_recurrent_blocks(keys, stream.blocks)
    rotary = read_rotary(keys, read_heads(keys).size, share=ROTARY_SHARE)
    keys.items("rope.dimension_sections", int, [])  # text has the same position on each section's axis
    indexer = Indexer(g, keys, rotary, _read_ratio(keys, stream.blocks, recurrent))
    attention = Attention(g, keys, rotary, qk_norm="head", gated=True, indexer=indexer)
    delta_net = DeltaNet(g, keys, tiled=True, gate="sigmoid")
    experts = mixture(g, keys, normalizes=True)
    with_ngrams = [f"blk.{layer}" for layer in keys.items("ple.layers", int, [])]
    require(len(with_ngrams) < 2 and set(with_ngrams) <= recurrent, "ple.layers may name one DeltaNet layer")

    def add_block(block: str) -> None:
        if block in with_ngrams:
            add_ngram_embedding(g, keys, stream, block)
        x = stream.mix(block, "hc_attn")
        stream.add(delta_net(block, x) if block in recurrent else attention(block, x))
        stream.add(experts(block, stream.mix(block, "hc_ffn")))

    run_blocks(g, keys, stream, add_block)


FAMILY = Family(
    build,
    {"qwen4_exp_text": "qwen4exp"},
    qwen4exp_checkpoint.describe,
    qwen4exp_checkpoint.NAMES,
    qwen4exp_checkpoint.arrange,
    own_keys=("ssm.*", "ple.eos_token_id"),
    predicts=True,
    take_apart=qwen4exp_checkpoint.take_apart,
)
