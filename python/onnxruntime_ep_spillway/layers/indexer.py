"""Indexers, which choose the keys that each token of a sparse attention sees.

Neighbouring tokens form an entry, with one short key. A token sees the tokens of the entries that score best
against its own small query, and those that are in no entry yet.
"""

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from .entries import Selector, Turn, compress
from .rotary import Rotary
from .stream import read_epsilon


class Indexer:
    """An entry is the mean of `ratio` keys. Entries and queries are normalized and rotated."""

    def __init__(self, g: Builder, keys: Fields, rotary: Rotary, ratio: int) -> None:
        self._g, self._ratio, self._epsilon = g, ratio, read_epsilon(keys)
        self._select, rotated = Selector(g, keys, ratio, lists_tokens=True), 2 * len(rotary.frequencies)
        require(self._select.size >= rotated, f"attention.indexer.key_length must be at least {rotated}")
        self._entry_turn = Turn(rotary.add_rotations(g, g.target.attention_dtype, earlier=ratio - 1))

    def __call__(self, block: str, x: Value, rotations: str) -> list[str]:
        """The places that each token selects, and their number."""
        g, name, select, epsilon = self._g, f"{block}.indexer", self._select, self._epsilon
        query, key = g.linears(x, name, {"q_proj": select.heads * select.size, "k_proj": select.size})
        entries = compress(
            g,
            f"{name}_compressor",
            key,
            self._ratio,
            norm=f"{name}.k_norm",
            epsilon=epsilon,
            turn=self._entry_turn,
            for_scoring=True,
        )
        return select(name, query, entries, norm=f"{name}.q_norm", epsilon=epsilon, turn=Turn(rotations))


class GatedIndexer:
    """Learned gates weigh an entry's keys, and the query's heads. Nothing rotates."""

    def __init__(self, g: Builder, keys: Fields) -> None:
        self._g, self._ratio = g, keys.count("attention.indexer.kpool")
        self._select = Selector(g, keys, self._ratio, lists_tokens=True)
        self._epsilon = keys.positive("attention.layer_norm_epsilon", 1e-6)
        keys.allow("attention.indexer.kpool_select_tail", True)

    def __call__(self, block: str, x: Value, query_latent: Value) -> list[str]:
        g, name, heads, size = self._g, f"{block}.indexer", self._select.heads, self._select.size
        norm = [
            g.vector(f"{name}.k_norm.{part}", size, g.target.attention_dtype) for part in ("weight", "bias")
        ]
        key = g.linear(x, f"{name}.attn_k", size)
        key = Value(
            g.add("LayerNormalization", f"{name}.k_norm", [key.name, *norm], epsilon=self._epsilon), size
        )
        gate, weights = g.linears(x, block, {"indexer_compressor_gate": size, "indexer.proj": heads})
        entries = compress(g, f"{name}_compressor", key, self._ratio, gate=gate, for_scoring=True)
        query = g.linear(query_latent, f"{name}.attn_q_b", heads * size)
        return self._select(name, query, entries, weights=weights)
