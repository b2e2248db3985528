"""Attention, with or without rotary positions, over a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from .gates import gate, norm
from .indexer import Indexer
from .rotary import Rotary, without_positions
from .stream import Normalized, read_epsilon


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int

    def __post_init__(self) -> None:
        count, kv_count, size = self.count, self.kv_count, self.size
        require(count % kv_count == 0, f"{count} heads cannot share {kv_count} key and value heads")
        require(size % 16 == 0, f"the head size is {size}, but must be a multiple of 16")


def read_head_size(keys: Fields, suffix: str = "") -> int:
    usual = keys.count("embedding_length") // keys.count("attention.head_count")
    size = keys.count(f"attention.key_length{suffix}", usual, most=512)
    require(keys.count(f"attention.value_length{suffix}", size) == size, "key and value lengths differ")
    return size


def read_heads(keys: Fields) -> Heads:
    count = keys.count("attention.head_count")
    return Heads(count, keys.count("attention.head_count_kv", count), read_head_size(keys))


class Attention:
    """`qk_norm` says what one RMS norm of the queries, or of the keys, covers.

    If `gated`, the queries' matrix has after each head a sigmoid gate for that head's result.
    `sinks` adds a learned score for each head, which takes weight from the keys.
    With `value_norm`, each head of the values has a norm without weights, and a layer without a matrix for
    them takes the keys' product.
    With an `indexer`, a token sees only the keys that it selects. Unless `causal`, a token also sees the
    later ones of its run.
    """

    def __init__(
        self,
        g: Builder,
        keys: Fields,
        rotary: Rotary | None,
        *,
        heads: Heads | None = None,
        scale: float | None = None,
        qk_norm: Literal["head", "all heads"] | None = None,
        gated: bool = False,
        sinks: bool = False,
        value_norm: bool = False,
        indexer: Indexer | None = None,
        causal: bool = True,
    ) -> None:
        self._g, self._rotary, self._epsilon = g, rotary, read_epsilon(keys)
        self._heads = heads or read_heads(keys)
        self._scale = scale or self._heads.size**-0.5
        self._qk_norm, self._gated, self._sinks = qk_norm, gated, sinks
        self._value_norm, self._indexer, self._causal = value_norm, indexer, causal
        self._dtype = g.target.attention_dtype
        self._rotations = rotary.add_rotations(g, self._dtype) if rotary else without_positions(g, keys)

    def __call__(self, block: str, x: Normalized, window: int = 0) -> Value:
        """`window` is the most tokens that a query sees, its own included; 0 for all."""
        g, heads = self._g, self._heads
        x.take_as(g, self._dtype)
        query, key, value = self._project(block, x)
        if self._value_norm:
            value = norm(g, f"{block}.attn_v_norm", value.split(heads.kv_count), self._epsilon, weights=None)
        if self._qk_norm == "all heads":
            query = norm(g, f"{block}.attn_q_norm", query, self._epsilon)
            key = norm(g, f"{block}.attn_k_norm", key, self._epsilon)
        queries = query.split(heads.count)
        key, value = key.split(heads.kv_count), value.split(heads.kv_count)
        selection = self._indexer(block, x, self._rotations) if self._indexer else []
        mixed = self._attend(block, queries.part(0, heads.size), key, value, window, selection)
        if self._gated:
            gates = queries.part(heads.size, heads.size)
            mixed = gate(g, f"{block}.attention.gated", mixed.split(heads.count), gates, "sigmoid")
        return g.linear(mixed, f"{block}.attn_output", x.width)

    def store(self, block: str, x: Normalized, window: int = 0) -> None:
        """Only puts x's keys and values into the cache. The keys stand in for queries that nobody needs."""
        heads = self._heads
        x.take_as(self._g, self._dtype)
        parts = self._g.linears(x, block, dict.fromkeys(("attn_k", "attn_v"), heads.kv_count * heads.size))
        key, value = (part.split(heads.kv_count) for part in parts)
        self._attend(block, key, key, value, window)

    def _project(self, block: str, x: Value) -> tuple[Value, Value, Value]:
        g, heads = self._g, self._heads
        kv_width = heads.kv_count * heads.size
        parts = {"attn_q": heads.count * heads.size * (1 + self._gated), "attn_k": kv_width}
        has_values = any(f"{block}.{name}.weight" in g.weights for name in ("attn_v", "attn_qkv"))
        if self._value_norm and not has_values:
            query, key = g.linears(x, block, parts)
            return query, key, key
        query, key, value = g.linears(x, block, parts | {"attn_v": kv_width})
        return query, key, value

    def _attend(
        self, block: str, query: Value, key: Value, value: Value, window: int, selection: Sequence[str] = ()
    ) -> Value:
        g, dtype, norms = self._g, self._dtype, ["", ""]
        bits = 0 if self._indexer or key.size % 32 else g.target.cache_bits
        cache, layer = g.pages(block, key.groups, key.size, window, dtype, bits=bits)
        if self._qk_norm == "head":
            norms = [g.vector(f"{block}.attn_{part}_norm.weight", key.size, dtype) for part in "qk"]
        sinks = g.vector(f"{block}.attn_sinks.weight", query.groups, dtype) if self._sinks else ""
        g.footprint.query_width += query.width
        name = g.add(
            "ai.spillway::CachedAttention",
            f"{block}.attention",
            [query.name, key.name, value.name, *cache, self._rotations, *norms, sinks, *selection],
            layer=layer,
            cache_bits=bits,
            query_columns=query.columns,
            key_columns=key.columns,
            value_columns=value.columns,
            scale=self._scale,
            causal=int(self._causal),
            local_window_size=window or -1,
            qk_norm_epsilon=self._epsilon,
            rotary_interleaved=int(bool(self._rotary and self._rotary.interleaved)),
        )
        return Value(name, query.width)
