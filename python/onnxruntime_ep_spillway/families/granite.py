"""Granite: Llama with four multipliers. It may have experts, and a shared one without a gate."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts, Layer, WithSharedExpert, dense_layer, has_experts
from ..layers.mamba2 import Mamba2
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checkpoint import row_range
from ..sources.checks import Fields
from .family import Family, Tensors
from .llama import interleave_rotary
from .settings import Keys, Settings, describe_decoder, describe_experts


def _feed_forward(g: Builder, keys: Fields) -> Layer:
    if not has_experts(keys):
        return dense_layer(g, keys)
    shared = keys.count("expert_shared_feed_forward_length", 0, least=0)
    return WithSharedExpert(g, Experts(g, keys), shared, gated=False) if shared else Experts(g, keys)


def build(g: Builder, keys: Fields, mamba: Mamba2 | None = None) -> None:
    stream = Stream(g, keys, keys.positive("embedding_scale", 1.0), keys.positive("residual_scale", 1.0))
    size = read_heads(keys).size
    # Granite uses this key as a switch; for the others it is only a remark.
    rotates = keys.get("rope.scaling.finetuned", bool, True)
    rotary = read_rotary(keys, size, interleaved=True) if rotates else None
    attention = Attention(g, keys, rotary, scale=keys.positive("attention.scale", size**-0.5))
    feed_forward = _feed_forward(g, keys)
    for block in stream.blocks:
        x = stream.norm(f"{block}.attn_norm")
        stream.add(mamba(block, x) if mamba and mamba.is_in(block) else attention(block, x))
        stream.add(feed_forward(block, stream.norm(f"{block}.ffn_norm")))
    stream.finish(logit_divisor=keys.positive("logit_scale", 1.0))


def describe(config: Settings) -> Keys:
    keys = describe_decoder(config)
    if config.model_type != "granite" and config.get("num_local_experts", int, 1) != 0:
        keys |= describe_experts(config)
        if config.model_type != "granitemoe":
            keys["expert_shared_feed_forward_length"] = config.count("shared_intermediate_size", 0, least=0)
    return keys | {
        "attention.scale": config.positive("attention_multiplier", 1.0),
        "embedding_scale": config.positive("embedding_multiplier", 1.0),
        "residual_scale": config.positive("residual_multiplier", 1.0),
        "logit_scale": config.positive("logits_scaling", 1.0),
    }


def arrange(tensors: Tensors, keys: Fields) -> Tensors:
    arranged = {}
    for name, source in interleave_rotary(tensors, keys).items():
        if ".ffn_gate_up_shexp." in name and source.shape[0] % 2 == 0:
            size = source.shape[0] // 2
            arranged[name.replace("gate_up", "gate")] = row_range(source, 0, size)
            arranged[name.replace("gate_up", "up")] = row_range(source, size, 2 * size)
        else:
            arranged[name] = source
    return arranged


FAMILY = Family(
    build,
    {"granite": "granite", "granitemoe": "granitemoe", "granitemoeshared": "granitemoe"},
    describe,
    names={
        "ffn_gate_up_shexp": r"shared_mlp\.input_linear",
        "ffn_down_shexp": r"shared_mlp\.output_linear",
        "ffn_gate_inp": r"mlp\.router(\.layer)?",
        "ffn_gate_up_exps": r"mlp\.(input_linear|experts\.gate_up_proj)",
        "ffn_down_exps": r"mlp\.(output_linear|experts\.down_proj)",
    },
    arrange=arrange,
)
