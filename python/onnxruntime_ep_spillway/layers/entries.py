"""The parts of a sparse attention: entries, which stand for some neighbouring tokens, and their choice."""

from dataclasses import dataclass, field
from typing import Any

from ..graph.builder import Builder
from ..graph.interface import MOST_TENTATIVE, PAGE_TOKENS
from ..graph.values import Value
from ..sources.checks import Fields, require

_MOST_KEPT = 4096  # entries that a token selects


@dataclass(frozen=True)
class Turn:
    """A node of rotations, and the attributes that say how they apply to a head."""

    rotations: str = ""
    attributes: dict[str, int] = field(default_factory=dict)


_NO_TURN = Turn()


@dataclass(frozen=True)
class Entries:
    cache: list[str]
    counts: str  # how many are complete at each token
    attributes: dict[str, Any]  # for the nodes that read them


def compress(
    g: Builder,
    name: str,
    key: Value,
    ratio: int,
    *,
    gate: Value | None = None,
    overlaps: bool = False,
    norm: str = "",
    epsilon: float = 1.0,
    turn: Turn = _NO_TURN,
    for_scoring: bool = False,
) -> Entries:
    """An entry is the mean of `ratio` keys, or their sum by the softmax of the gates and of a learned bias.

    If it `overlaps`, keys have two halves, of which the first goes into the next entry. `norm` names the
    weights of an RMS norm. `turn` must be for the position of an entry's first token, at its last.
    """
    size, halves = key.size >> overlaps, 1 + overlaps
    cache, layer = g.pages(name, 1, size, 0, g.target.attention_dtype, latent=True, ratio=ratio)
    ring = (ratio * halves + MOST_TENTATIVE) * key.size * (2 if gate else 1)
    (states, _, slots, *_), offset = g.state(name, ring)
    inputs = [key.name, *cache, turn.rotations, norm and g.vector(f"{norm}.weight", size), states, slots]
    shared, gating = {"entry_layer": layer, "ratio": ratio}, {}
    if gate:
        inputs += [gate.name, g.decoded(g.weights.take(f"{name}_ape.weight", (ratio, key.size)), "float32")]
        gating["gate_columns"] = gate.columns
    g.add(
        "ai.spillway::Compress",
        name,
        inputs,
        offset=offset,
        key_columns=key.columns,
        overlaps=int(overlaps),
        for_scoring=int(for_scoring),
        k_norm_epsilon=epsilon,
        **shared | gating | turn.attributes,
    )
    return Entries(cache, name, shared)


class Selector:
    """Each token scores the entries against a small query of its own, and keeps the best.

    If it `lists_tokens`, the result is their tokens and those that are in no entry yet, and the file's top-k
    counts tokens.
    """

    def __init__(self, g: Builder, keys: Fields, ratio: int, *, lists_tokens: bool) -> None:
        self._g, self._lists_tokens = g, lists_tokens
        self.heads = keys.count("attention.indexer.head_count", most=1024)
        self.size = keys.count("attention.indexer.key_length", most=256)
        require(
            ratio > 1 and PAGE_TOKENS % ratio == 0,
            f"the indexer's ratio is {ratio}, but must be a power of two from 2 to {PAGE_TOKENS}",
        )
        require(
            self.size % 8 == 0, f"attention.indexer.key_length is {self.size}, but must be a multiple of 8"
        )
        each = ratio if lists_tokens else 1
        self._kept, rest = divmod(keys.count("attention.indexer.top_k", most=_MOST_KEPT * each), each)
        require(not rest, f"attention.indexer.top_k must be a multiple of {ratio}")

    def __call__(
        self,
        name: str,
        query: Value,
        entries: Entries,
        *,
        weights: Value | None = None,
        norm: str = "",
        epsilon: float = 1.0,
        turn: Turn = _NO_TURN,
    ) -> list[str]:
        """The places that each token selects, and their number. `weights` are those of the query's heads."""
        g = self._g
        norm = norm and g.vector(f"{norm}.weight", self.size, g.target.attention_dtype)
        g.add(
            "ai.spillway::SelectEntries",
            name,
            [
                query.name,
                *entries.cache,
                turn.rotations,
                norm,
                entries.counts,
                weights.name if weights else "",
            ],
            f"{name}.counts",
            query_columns=query.split(self.heads).columns,
            kept=self._kept,
            lists_tokens=int(self._lists_tokens),
            k_norm_epsilon=epsilon,
            **entries.attributes | turn.attributes | ({"weight_columns": weights.columns} if weights else {}),
        )
        return [name, f"{name}.counts"]
