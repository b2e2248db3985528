"""Gemma 4: two kinds of attention, a norm after each branch too, and experts beside a dense layer."""

import numpy as np

from ..graph.builder import Builder
from ..graph.values import Value
from ..layers.attention import Attention, Heads, read_head_size
from ..layers.experts import Experts, has_experts
from ..layers.feed_forward import feed_forward
from ..layers.gates import norm
from ..layers.rotary import Rotary, plain_frequencies, read_rotary
from ..layers.stream import Stream, read_epsilon
from ..sources.checks import Fields, require
from . import gemma4_checkpoint
from .family import Family

_USUAL_CAP = 30.0  # what llama.cpp takes for a file that gives none


def _attention(g: Builder, keys: Fields, pattern: list[bool], windowed: bool) -> Attention:
    """For the layers with a window, or for those without."""
    counts = keys.by_layer("attention.head_count_kv", len(pattern))
    own = {count for count, each in zip(counts, pattern, strict=True) if each == windowed}
    require(len(own) == 1, "attention.head_count_kv must be alike in all layers of one kind")
    heads = Heads(
        keys.count("attention.head_count"), own.pop(), read_head_size(keys, "_swa" if windowed else "")
    )
    if windowed:
        keys.allow("rope.dimension_count_swa", heads.size)
        frequencies = plain_frequencies(keys.positive("rope.freq_base_swa", 1e4), heads.size)
        rotary = Rotary(frequencies, 1.0, 2**31, False, name="window_rotations", divisors="")
    else:
        rotary = read_rotary(keys, heads.size)
    return Attention(g, keys, rotary, heads=heads, scale=1.0, qk_norm="head", value_norm=True)


def _mixture(g: Builder, keys: Fields, stream: Stream, experts: Experts, block: str) -> Value:
    """The dense layer, the experts and their router each have their own norm of the stream."""
    dense_x, x = stream.norm(f"{block}.ffn_norm"), stream.norm(f"{block}.pre_ffw_norm_2")
    scale = g.weights.take(f"{block}.ffn_gate_inp.scale", (x.width,))
    weight = g.computed(scale.name, lambda: scale.decode() * x.width**-0.5, scale.shape, np.float32)
    routed_by, size = stream.norm(f"{block}.router_norm", weight), keys.count("feed_forward_length")
    routed, dense = experts.with_shared(block, x, routed_by, dense_x, size, suffix="")
    dense = norm(g, f"{block}.post_ffw_norm_1", dense, read_epsilon(keys))
    routed = norm(g, f"{block}.post_ffw_norm_2", routed, read_epsilon(keys))
    return Value(g.add("Add", f"{block}.ffn_sum", [dense.name, routed.name]), x.width)


def build(g: Builder, keys: Fields) -> None:
    for key in ("attention.shared_kv_layers", "embedding_length_per_layer_input"):  # of E2B and E4B
        keys.allow(key, 0)
    stream = Stream(g, keys, embedding_scale=keys.count("embedding_length") ** 0.5)
    size = keys.count("feed_forward_length")
    pattern, window = (
        keys.items("attention.sliding_window_pattern", bool),
        keys.count("attention.sliding_window"),
    )
    require(len(pattern) == len(stream.blocks), "attention.sliding_window_pattern must have an entry a layer")
    require(len(set(pattern)) == 2, "attention.sliding_window_pattern must have layers of both kinds")
    attentions = {windowed: _attention(g, keys, pattern, windowed) for windowed in (False, True)}
    experts = Experts(g, keys, activation={"activation": "gelu"}) if has_experts(keys) else None
    keys.skip("expert_used_count", "expert_feed_forward_length")  # where there are none

    for block, windowed in zip(stream.blocks, pattern, strict=True):
        mixed = attentions[windowed](block, stream.norm(f"{block}.attn_norm"), window if windowed else 0)
        stream.add_normalized(mixed, f"{block}.post_attention_norm")
        if experts:
            result = _mixture(g, keys, stream, experts, block)
        else:
            result = feed_forward(g, block, stream.norm(f"{block}.ffn_norm"), size, "gelu")
        stream.add_normalized(result, f"{block}.post_ffw_norm")
        stream.multiply(f"{block}.layer_output_scale")
    capped = keys.get("final_logit_softcapping", float, _USUAL_CAP) != 0
    stream.finish(cap=keys.positive("final_logit_softcapping", _USUAL_CAP) if capped else 0)


FAMILY = Family(
    build,
    {"gemma4_text": "gemma4"},
    gemma4_checkpoint.describe,
    gemma4_checkpoint.NAMES,
    gemma4_checkpoint.arrange,
    gemma4_checkpoint.derive,
    defaults={"gemma4_text": gemma4_checkpoint.DEFAULTS},
    own_keys=("attention.sliding_window*", "*_swa"),
)
