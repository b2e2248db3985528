"""DFlash and DFlash2: small drafters that guess a block of tokens at once.

They attend to the text through keys and values that come from some of the model's layers, and borrow its
embedding and its head. DFlash2 adds a convolution around each layer, and a selector of the guesses.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..graph.builder import Builder
from ..graph.interface import MOST_TENTATIVE, SHORTLIST, BlockDrafts, Selector
from ..graph.values import Value
from ..layers.attention import Attention, read_heads
from ..layers.feed_forward import feed_forward
from ..layers.rotary import read_rotary
from ..layers.stream import Normalized, Residual, add_logits, embed
from ..sources.checks import Fields, require

ARCHITECTURE = "dflash"
OWN_KEYS = ("attention.sliding_window*",)
PREFIX = "draft."  # before the names of its tensors, which are among the model's


def _context(g: Builder, keys: Fields, width: int) -> Normalized:
    """What the drafter knows of each token of the text. Of several residual streams it takes the mean."""
    layers, features = keys.items("target_layers", int), []
    require(
        layers and all(0 <= layer < len(g.layer_inputs) for layer in layers),
        f"it reads what the layers {layers} make, but the model has {len(g.layer_inputs) - 1}",
    )
    for layer in layers:
        stream, name = g.layer_inputs[layer], f"{PREFIX}feature.{layer}"
        feature = stream.name
        if stream.groups > 1:
            inputs = [
                g.reshape(f"{name}.streams", feature, stream.groups, width),
                g.constant("one", [1], np.int64),
            ]
            feature = g.add("ReduceMean", name, inputs, keepdims=0)
        features.append(feature)
    joined = g.cast(
        f"{PREFIX}features", g.add("Concat", f"{PREFIX}features.float", features, axis=1), g.dtype
    )
    projected = g.linear(Value(joined, len(layers) * width), f"{PREFIX}fc", width, float_output=1)
    return Residual(g, keys, projected).norm(f"{PREFIX}enc.output_norm")


def _read_windows(keys: Fields) -> list[int]:
    count, window = keys.count("block_count", most=4096), keys.count("attention.sliding_window", 0, least=0)
    pattern = keys.get("attention.sliding_window_pattern", list, [True] * count)
    require(len(pattern) == count, "attention.sliding_window_pattern must have an entry a layer")
    return [window if windowed else 0 for windowed in pattern]


def _between_convolutions(
    g: Builder, keys: Fields, size: int, name: str, x: Normalized, layer: Callable[[Normalized], Value]
) -> Value:
    """One goes before the layer and one after it. Each token adds deltas of its own to the taps of both."""
    if "conv_kernel_size" not in keys:
        return layer(x)
    taps, group_size = keys.count("conv_kernel_size", most=64), keys.count("conv_group_size")
    groups, rest = divmod(x.width, group_size)
    require(not rest, f"conv_group_size is {group_size}, which does not divide {x.width}")
    base = g.weights.take(f"{name}_conv_base", (2, taps, x.width))
    deltas = g.linear(x, f"{name}_conv_proj", 2 * taps * groups)

    def convolve(side: int, source: Value) -> str:
        own = g.computed(f"{base.name}.{side}", lambda: base.decode()[side], base.shape[1:], np.float32)
        columns = deltas.part(side * taps * groups, taps * groups).split(taps).columns
        inputs, attributes = [source.name, deltas.name, own], {"block": size, "group_size": group_size}
        return g.add(
            "ai.spillway::BlockConv", f"{name}_conv.{side}", inputs, delta_columns=columns, **attributes
        )

    return Value(convolve(1, layer(replace(x, name=convolve(0, x)))), x.width)


def _selector(g: Builder, keys: Fields, last: Value) -> tuple[Selector | None, Value | None]:
    """Its two tables stay on the host."""
    if "selector_rank" not in keys:
        return None, None
    rank, candidates = keys.count("selector_rank"), keys.count("selector_top_k", most=SHORTLIST)
    shape = g.footprint.vocabulary, rank
    tables = [
        g.weights.take(f"{PREFIX}selector_{part}.weight", shape) for part in ("predecessor", "successor")
    ]
    return Selector(candidates, *tables), g.linear(last, f"{PREFIX}selector_hidden", rank)


def build(g: Builder, keys: Fields) -> None:
    """After the model's own build."""
    assert g.ends
    table, head, (vocabulary, width) = g.ends.table, g.ends.head, g.ends.table.shape
    for key in ("embedding_length", "target_hidden_size"):
        require(
            keys.count(key, width) == width,
            f"its {key} is {keys.count(key, width)}, but the model's is {width}",
        )
    mask_token = keys.count("mask_token", least=0, most=vocabulary - 1)
    keys.allow("hidden_activation", "silu")
    size = min(keys.count("block_size", least=2), MOST_TENTATIVE)
    windows = {f"{PREFIX}blk.{layer}": window for layer, window in enumerate(_read_windows(keys))}
    rotary = replace(read_rotary(keys, read_heads(keys).size), name=f"{PREFIX}rotations", divisors="")
    attention = Attention(g, keys, rotary, qk_norm="head", causal=keys.get("attention.causal", bool, False))

    context = _context(g, keys, width)
    for block, window in windows.items():
        attention.store(block, context, window)

    g.begin_draft()
    if f"{PREFIX}token_embd.weight" in g.weights:
        table = g.weights.matrix(f"{PREFIX}token_embd.weight", table.shape)
    if f"{PREFIX}output.weight" in g.weights:
        head = g.matrix(f"{PREFIX}output", table.shape)
    stream = Residual(g, keys, embed(g, table), keys.positive("embedding_scale", 1.0))
    around, inner = partial(_between_convolutions, g, keys, size), keys.count("feed_forward_length")
    for block, window in windows.items():
        x = stream.norm(f"{block}.attn_norm")
        stream.add(around(f"{block}.attn", x, partial(attention, block, window=window)))
        x = stream.norm(f"{block}.ffn_norm")
        stream.add(around(f"{block}.ffn", x, partial(feed_forward, g, block, size=inner)))
    last = stream.norm(f"{PREFIX}output_norm")

    cap = keys.get("final_logit_softcapping", float, 0.0) and keys.positive("final_logit_softcapping")
    logits = add_logits(g, last, head, keys.positive("logit_scale", 1.0), cap)
    selector, hidden = _selector(g, keys, last)
    g.finish_draft(logits, hidden, BlockDrafts(size, mask_token, selector))
