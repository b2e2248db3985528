"""DeepSeek-V4's attention. All heads share one vector a token, which is both key and value.

A token sees those of a short window. Most layers also compress the text into entries of the same size. They
then see either all of those, or the ones that an indexer selects.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from .attention import read_heads
from .entries import Entries, Selector, Turn, compress
from .gates import norm
from .rotary import Rotary
from .stream import Normalized, read_epsilon

_MOST_RATIO = 1024


class CompressedAttention:
    """The end of each head rotates: by `near` in layers without entries, and by `far` in the others."""

    def __init__(self, g: Builder, keys: Fields, near: Rotary, far: Rotary) -> None:
        self._g, self._keys, self._near, self._far = g, keys, near, far
        self._heads, self._epsilon = read_heads(keys), read_epsilon(keys)
        require(self._heads.kv_count == 1, "attention.head_count_kv must be 1")
        self._window = keys.count("attention.sliding_window", most=2**20)
        self._query_rank = keys.count("attention.q_lora_rank")
        self._groups = keys.count("attention.output_group_count")
        self._output_rank = keys.count("attention.output_lora_rank")
        require(self._heads.count % self._groups == 0, "attention.output_group_count must divide the heads")
        keys.skip_all("attention.indexer.")  # unless a layer has one
        self._rotations: dict[tuple[str, int], str] = {}

    def __call__(self, block: str, x: Normalized, ratio: int) -> Value:
        """`ratio` is the number of tokens in an entry; 0 for no entries."""
        g, heads, size, dtype = self._g, self._heads.count, self._heads.size, self._g.target.attention_dtype
        require(
            0 <= ratio <= _MOST_RATIO,
            f"attention.compress_ratios has {ratio}, but may have 0 to {_MOST_RATIO}",
        )
        x.take_as(g, dtype)
        latent, key = g.linears(x, block, {"attn_q_a": self._query_rank, "attn_kv": size})
        latent = norm(g, f"{block}.attn_q_a_norm", latent, self._epsilon)
        query = g.linear(latent, f"{block}.attn_q_b", heads * size)
        far, attributes = self._look_far(block, x, latent, ratio) if ratio else ([], {})

        turn = self._turn(self._far if ratio else self._near, size)
        cache, layer = g.pages(block, 1, size, self._window, dtype, latent=True)
        constants = [
            g.constant("attention.ones", np.ones(size), dtype),  # the queries' norm has no weights
            g.vector(f"{block}.attn_kv_a_norm.weight", size, dtype),
            g.vector(f"{block}.attn_sinks.weight", heads, dtype),
        ]
        g.footprint.query_width += query.width
        name = g.add(
            "ai.spillway::CachedAttention",
            f"{block}.attention",
            [query.name, key.name, "", *cache, turn.rotations, *constants, *far],
            layer=layer,
            query_columns=query.split(heads).columns,
            key_columns=key.columns,
            scale=size**-0.5,
            local_window_size=self._window,
            qk_norm_epsilon=self._epsilon,
            **attributes | turn.attributes,
        )
        return g.linear(self._narrow(block, Value(name, query.width)), f"{block}.attn_output_b", x.width)

    def _turn(self, rotary: Rotary, size: int, earlier: int = 0) -> Turn:
        """For heads of this size. Layers share the rotations."""
        offset, which = size - 2 * len(rotary.frequencies), (rotary.name, earlier)
        require(offset >= 0, f"rope.dimension_count does not fit heads of {size}")
        if which not in self._rotations:
            self._rotations[which] = rotary.add_rotations(self._g, self._g.target.attention_dtype, earlier)
        attributes = {"rotary_interleaved": int(rotary.interleaved), "rotary_offset": offset}
        return Turn(self._rotations[which], attributes)

    def _look_far(self, block: str, x: Value, latent: Value, ratio: int) -> tuple[list[str], dict[str, Any]]:
        """The attention's further inputs and attributes."""
        g, name = self._g, f"{block}.indexer"
        has_indexer = f"{name}.proj.weight" in g.weights
        entries = self._compress(block, "attn", x, self._heads.size, ratio, overlaps=has_indexer)
        selection = ["", entries.counts]
        if has_indexer:
            select = Selector(g, self._keys, ratio, lists_tokens=False)
            selection = select(
                name,
                g.linear(latent, f"{name}.attn_q_b", select.heads * select.size),
                self._compress(block, "indexer", x, select.size, ratio, overlaps=True),
                weights=g.linear(x, f"{name}.proj", select.heads),
                turn=self._turn(self._far, select.size),
            )
        return [*selection, *entries.cache, entries.counts], entries.attributes

    def _compress(
        self, block: str, owner: str, x: Value, size: int, ratio: int, *, overlaps: bool
    ) -> Entries:
        name = f"{owner}_compressor"
        key, gate = self._g.linears(x, block, dict.fromkeys((f"{name}_kv", f"{name}_gate"), size << overlaps))
        return compress(
            self._g,
            f"{block}.{name}",
            key,
            ratio,
            gate=gate,
            overlaps=overlaps,
            norm=f"{block}.{name}_norm",
            epsilon=self._epsilon,
            turn=self._turn(self._far, size, earlier=ratio - 1),
            for_scoring=owner == "indexer",
        )

    def _narrow(self, block: str, x: Value) -> Value:
        """Each group of heads has a matrix of its own. A file may hold them as one."""
        g, name = self._g, f"{block}.attn_output_a"
        shape = self._groups, self._output_rank, x.width // self._groups
        is_flat = f"{name}.weight" in g.weights and len(g.weights.shape_of(f"{name}.weight")) == 2
        stored = g.weights.matrix(f"{name}.weight", (shape[0] * shape[1], shape[2]) if is_flat else shape)
        return g.product_by_head(x, name, g.packed(replace(stored, shape=shape)), stored.type.id, shape)
