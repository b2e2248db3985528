"""The indexer of a sparse attention, which chooses the keys that each token sees.

Neighbouring tokens form an entry, with one short key. A token sees the entries that score best against its
own small query, and the tokens that are in no entry yet.
"""

from ..graph.builder import Builder
from ..graph.interface import PAGE_TOKENS
from ..graph.values import Value
from ..sources.checks import Fields, require
from .rotary import Rotary
from .stream import read_epsilon

_MOST_ENTRIES = 4096  # that a token selects


class Indexer:
    """`ratio` is the number of tokens in an entry."""

    def __init__(self, g: Builder, keys: Fields, rotary: Rotary, ratio: int) -> None:
        self._g, self._ratio, self._epsilon = g, ratio, read_epsilon(keys)
        self._heads = keys.count("attention.indexer.head_count", most=1024)
        self._size = keys.count("attention.indexer.key_length", least=2 * len(rotary.frequencies), most=256)
        require(
            ratio > 1 and PAGE_TOKENS % ratio == 0,
            f"attention.compress_ratios has {ratio}, but must have a power of two from 2 to {PAGE_TOKENS}",
        )
        require(
            self._size % max(ratio, 8) == 0,
            f"attention.indexer.key_length is {self._size}, but must be a multiple of {max(ratio, 8)}",
        )
        self._kept, rest = divmod(keys.count("attention.indexer.top_k", most=_MOST_ENTRIES * ratio), ratio)
        require(not rest, f"attention.indexer.top_k must be a multiple of {ratio}")
        # An entry is closed by its last token, and has the position of its first.
        self._entry_rotations = rotary.add_rotations(g, g.target.attention_dtype, earlier=ratio - 1)

    def __call__(self, block: str, x: Value, rotations: str) -> list[str]:
        """The places that each token selects, and their number."""
        g, name, size, dtype = self._g, f"{block}.indexer", self._size, self._g.target.attention_dtype
        query, key = g.linears(x, name, {"q_proj": self._heads * size, "k_proj": size})
        # A page holds its tokens' keys, and then its entries.
        cache, layer = g.pages(name, 1, size + size // self._ratio, 0, dtype, latent=True)
        norms = [g.vector(f"{name}.{part}_norm.weight", size, dtype) for part in "qk"]
        g.add(
            "ai.spillway::CachedIndexer",
            name,
            [query.name, key.name, *cache, rotations, self._entry_rotations, *norms],
            f"{name}.counts",
            layer=layer,
            query_columns=query.split(self._heads).columns,
            key_columns=key.columns,
            ratio=self._ratio,
            kept=self._kept,
            epsilon=self._epsilon,
        )
        return [name, f"{name}.counts"]
