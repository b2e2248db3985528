"""DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash: latent attention, and experts beside shared ones."""

import math
from dataclasses import replace

from ..graph.builder import Builder
from ..layers.experts import dense_or_shared_experts
from ..layers.latent_attention import LatentAttention, read_latent_sizes
from ..layers.prediction import run_blocks
from ..layers.rotary import Rotary, read_rotary, yarn_magnitude
from ..layers.routing import SIGMOID, SOFTMAX, Router, read_sigmoid_router
from ..layers.stream import Stream
from ..sources.checks import Fields
from . import deepseek2_checkpoint
from .family import Family


def _rotary_and_gain(keys: Fields, size: int) -> tuple[Rotary, float]:
    """With a log multiplier, YaRN raises the whole scores, in place of the part that rotates."""
    rotary = read_rotary(keys, size, interleaved=True)
    key = "rope.scaling.yarn_log_multiplier"
    if not keys.get(key, float, 0.0) or keys.get("rope.scaling.type", str, "") != "yarn":
        return rotary, 1.0
    factor = max(keys.positive("rope.scaling.factor", 1.0), 1)
    gain = (1 + keys.positive(key) * math.log(factor)) ** 2
    return replace(rotary, magnitude=rotary.magnitude / yarn_magnitude(factor)), gain


def _router(g: Builder, keys: Fields, blocks: list[str]) -> Router:
    """Early files do not name the function. Only the sigmoid comes with a bias."""
    scale = keys.positive("expert_weights_scale", 1.0)
    usual = SIGMOID if f"{blocks[-1]}.exp_probs_b.bias" in g.weights else SOFTMAX
    if (keys.count("expert_gating_func", 0, least=0, most=SIGMOID) or usual) == SIGMOID:
        return read_sigmoid_router(keys, scale)
    return Router(scale=scale)


def build(g: Builder, keys: Fields) -> None:
    stream, sizes = Stream(g, keys), read_latent_sizes(keys)
    attention = LatentAttention(g, keys, sizes, *_rotary_and_gain(keys, sizes.rotated))
    feed_forward = dense_or_shared_experts(g, keys, _router(g, keys, stream.blocks))

    def add_block(block: str) -> None:
        stream.add(attention(block, stream.norm(f"{block}.attn_norm")))
        stream.add(feed_forward(block, stream.norm(f"{block}.ffn_norm")))

    run_blocks(g, keys, stream, add_block)


FAMILY = Family(
    build,
    dict.fromkeys(deepseek2_checkpoint.DEFAULTS, "deepseek2"),
    deepseek2_checkpoint.describe,
    deepseek2_checkpoint.NAMES,
    deepseek2_checkpoint.arrange,
    defaults=deepseek2_checkpoint.DEFAULTS,
    own_keys=("expert_weights_norm", "rope.scaling.yarn_log_multiplier"),
    predicts=True,
)
