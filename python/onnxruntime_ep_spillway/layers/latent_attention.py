"""Multi-head latent attention, whose cache holds one short vector a token for all the heads.

A head's keys and values are products of that latent. They are never computed: the keys' matrix is applied to
the queries instead, and the values' to the result. This is called absorbing them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from ..sources.gguf_file import Tensor
from .gates import norm
from .indexer import GatedIndexer
from .rotary import Rotary
from .stream import Normalized, read_epsilon

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class LatentSizes:
    heads: int
    query_rank: int  # of the queries' own latent; 0 for none
    rank: int  # of the cached one
    plain: int  # the part of a head's query and key that does not rotate
    rotated: int  # the rest, of which all heads share one key
    value: int


def read_latent_sizes(keys: Fields, *, rotates: bool = True) -> LatentSizes:
    """Newer files give a head's sizes under keys of their own, and the cache's under the usual ones."""
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    heads = keys.count("attention.head_count", most=1024)
    rotated = keys.count("rope.dimension_count") if rotates else keys.count("rope.dimension_count", 0, 0, 0)
    rank = keys.count("attention.kv_lora_rank", most=512)
    require(
        rotated % 16 == 0 and rank + rotated <= 576,
        f"rope.dimension_count is {rotated}, but must be a multiple of 16, and at most {576 - rank}",
    )
    if suffix:
        keys.allow("attention.key_length", rank + rotated)
        keys.allow("attention.value_length", rank)
    require(
        keys.count("attention.head_count_kv", 1) in (1, heads),
        f"attention.head_count_kv must be 1 or {heads}",
    )
    plain = keys.count(f"attention.key_length{suffix}", least=rotated + 1) - rotated
    require(
        plain % 32 == 0, f"attention.key_length{suffix} must be rope.dimension_count plus a multiple of 32"
    )
    query_rank = keys.count("attention.q_lora_rank", 0, least=0)
    return LatentSizes(heads, query_rank, rank, plain, rotated, keys.count(f"attention.value_length{suffix}"))


def _head_matrices(g: Builder, block: str, d: LatentSizes) -> tuple[tuple[str, int], Tensor]:
    """The keys' matrices, transposed, with their type; and heads that end with the values' matrices."""
    if f"{block}.attn_k_b.weight" in g.weights:
        g.weights.ignore(f"{block}.attn_kv_b.weight")  # some files keep both layouts
        keys = g.weights.matrix(f"{block}.attn_k_b.weight", (d.heads, d.rank, d.plain))
        values = g.weights.matrix(f"{block}.attn_v_b.weight", (d.heads, d.value, d.rank))
        return (g.packed(keys), keys.type.id), values

    # Older files hold each head's rows for keys and for values together. Blocks cannot be transposed, so
    # the graph gets a decoded copy of the first.
    flat = g.weights.matrix(f"{block}.attn_kv_b.weight", (d.heads * (d.plain + d.value), d.rank))
    both = replace(flat, shape=(d.heads, d.plain + d.value, d.rank))
    kind = both.type.name if both.type.name in _FLOATS else "F16"
    dtype = np.dtype(_FLOATS[kind])

    def transposed() -> NDArray[np.uint8]:
        return np.ascontiguousarray(both.decode()[:, : d.plain].swapaxes(1, 2), dtype).view(np.uint8)

    name = g.computed(
        f"{block}.attn_k_b.weight", transposed, (d.heads, d.rank, d.plain * dtype.itemsize), np.uint8
    )
    return (name, GGMLQuantizationType[kind].value), both


def _absorbing(
    g: Builder, block: str, d: LatentSizes, query: Value, attend: Callable[[Value], Value]
) -> Value:
    """`attend` takes the absorbed queries, and mixes latents."""
    (keys, keys_type), values = _head_matrices(g, block, d)
    absorbed = g.product_by_head(query, f"{block}.attn_k_b", keys, keys_type, (d.heads, d.rank, d.plain))
    mixed, shape = attend(absorbed.split(d.heads)), (d.heads, d.value, d.rank)
    return g.product_by_head(mixed, f"{block}.attn_v_b", g.packed(values), values.type.id, shape)


class LatentAttention:
    """`gain` multiplies the scores, beside the usual scale."""

    def __init__(
        self, g: Builder, keys: Fields, sizes: LatentSizes, rotary: Rotary, gain: float = 1.0
    ) -> None:
        self._g, self._sizes, self._rotary, self._epsilon = g, sizes, rotary, read_epsilon(keys)
        self._scale = gain * (sizes.plain + sizes.rotated) ** -0.5
        self._rotations = rotary.add_rotations(g, g.target.attention_dtype)

    def __call__(self, block: str, x: Normalized) -> Value:
        g, d = self._g, self._sizes
        x.take_as(g, g.target.attention_dtype)
        query, key = self._project(block, x)
        rotating = query.split(d.heads).part(d.plain, d.rotated)
        mixed = _absorbing(g, block, d, query, lambda absorbed: self._attend(block, absorbed, rotating, key))
        return g.linear(mixed, f"{block}.attn_output", x.width)

    def _project(self, block: str, x: Value) -> tuple[Value, Value]:
        """The queries, and the one key: the latent, and then the part that rotates."""
        g, d = self._g, self._sizes
        width, key_size = d.heads * (d.plain + d.rotated), d.rank + d.rotated
        if f"{block}.attn_q.weight" in g.weights:
            return g.linear(x, f"{block}.attn_q", width), g.linear(x, f"{block}.attn_kv_a_mqa", key_size)
        latent, key = g.linears(x, block, {"attn_q_a": d.query_rank, "attn_kv_a_mqa": key_size})
        latent = norm(g, f"{block}.attn_q_a_norm", latent, self._epsilon)
        return g.linear(latent, f"{block}.attn_q_b", width), key

    def _attend(self, block: str, query: Value, rotating: Value, key: Value) -> Value:
        g, d = self._g, self._sizes
        cache, layer = g.pages(block, 1, key.size, 0, g.target.attention_dtype, latent=True)
        weight = g.vector(f"{block}.attn_kv_a_norm.weight", d.rank)
        g.footprint.query_width += query.width + rotating.width // 2
        name = g.add(
            "ai.spillway::LatentAttention",
            f"{block}.attention",
            [query.name, rotating.name, key.name, *cache, self._rotations, weight],
            layer=layer,
            query_columns=query.columns,
            rotating_columns=rotating.columns,
            key_columns=key.columns,
            scale=self._scale,
            k_norm_epsilon=self._epsilon,
            rotary_interleaved=int(self._rotary.interleaved),
        )
        return Value(name, query.width)


class SparseLatentAttention:
    """Nothing rotates, and a token sees only the latents that an indexer selects."""

    def __init__(self, g: Builder, keys: Fields) -> None:
        self._g, self._sizes, self._epsilon = g, read_latent_sizes(keys, rotates=False), read_epsilon(keys)
        self._indexer, self._selection = GatedIndexer(g, keys), list[str]()

    def __call__(self, block: str, x: Normalized, *, selects: bool) -> Value:
        """Unless the layer `selects`, it takes the latest selection."""
        g, d = self._g, self._sizes
        x.take_as(g, g.target.attention_dtype)
        latent, key = g.linears(x, block, {"attn_q_a": d.query_rank, "attn_kv_a_mqa": d.rank})
        latent = norm(g, f"{block}.attn_q_a_norm", latent, self._epsilon)
        if selects:
            self._selection = self._indexer(block, x, latent)
        else:
            g.weights.ignore(f"{block}.indexer")
        require(self._selection, "the first attention layer must have an indexer of its own")
        query = g.linear(latent, f"{block}.attn_q_b", d.heads * d.plain)
        mixed = _absorbing(g, block, d, query, lambda absorbed: self._attend(block, absorbed, key))
        return g.linear(mixed, f"{block}.attn_output", x.width)

    def _attend(self, block: str, query: Value, key: Value) -> Value:
        g, dtype = self._g, self._g.target.attention_dtype
        cache, layer = g.pages(block, 1, key.size, 0, dtype, latent=True)
        key_norm = g.vector(f"{block}.attn_kv_a_norm.weight", key.size, dtype)
        g.footprint.query_width += query.width
        name = g.add(
            "ai.spillway::CachedAttention",
            f"{block}.attention",
            [query.name, key.name, "", *cache, "", "", key_norm, "", *self._selection],
            layer=layer,
            query_columns=query.columns,
            key_columns=key.columns,
            scale=self._sizes.plain**-0.5,
            k_norm_epsilon=self._epsilon,
        )
        return Value(name, query.width)
