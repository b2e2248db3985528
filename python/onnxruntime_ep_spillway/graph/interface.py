"""What the engine must know of a graph to run it. One run takes a ragged batch of S sequences and T tokens.

The inputs are int32, and a graph declares only those that it reads:

    tokens, positions   [T]      the sequences' new tokens, one sequence after the other, and their places
    starts              [S + 1]  where each sequence's tokens begin; a sequence may have none
    pasts               [S]      how many tokens each has had before
    rows                [R]      the tokens whose logits are wanted
    NAME.table          [S, any] for each pool of pages: the page that holds each 64 tokens of a sequence
    slots               [S]      which row of `states` is each sequence's; -1 for one without tokens
    tentative           [S]      0, or the number of its tokens, whose updates are then recorded, not applied
    replays             [S]      how many updates that an earlier run recorded are applied first

The pools of pages, and `states`, are inputs too, which a run writes to. The outputs are:

    logits                    [R, vocabulary]        float32
    best_logits, best_tokens  [R, shortlist]         float32 and int64, best first; if there is a shortlist
    routers                   [T, layers x experts]  float32, the routers' logits; if asked
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PAGE_TOKENS = 64
MOST_TENTATIVE = 8  # tokens of one sequence in a run


@dataclass(frozen=True)
class Target:
    """What a graph is built for."""

    on_gpu: bool
    dtype: np.dtype[Any]  # of activations
    attention_dtype: np.dtype[Any]  # of those within attention layers, and of keys and values
    speculative: bool = False  # recurrent layers take `tentative` and `replays`
    routers: bool = False


@dataclass(frozen=True)
class PagePool:
    """The keys and values of the layers that have one shape of heads and one window."""

    name: str
    layers: int
    kv_heads: int
    head_size: int
    window: int  # the most tokens that a query sees, its own included; 0 for all
    dtype: np.dtype[Any]
    latent: bool = False  # the values are part of the keys

    @property
    def planes(self) -> int:
        """Each layer has one of keys, and then one of values."""
        return self.layers * (1 if self.latent else 2)

    def shape(self, pages: int | str) -> tuple[Any, ...]:
        return self.planes, pages, self.kv_heads, PAGE_TOKENS, self.head_size

    @property
    def page_bytes(self) -> int:
        """Of one page in all layers."""
        size: int = math.prod(self.shape(1)) * self.dtype.itemsize
        return size


@dataclass(frozen=True)
class Graph:
    model: bytes
    folder: Path  # that the weights' locations are relative to
    inputs: frozenset[str]
    vocabulary: int
    pools: tuple[PagePool, ...]
    state_floats: int  # the width of `states`, float32 [slots, width], which holds all layers' states; or 0
    shortlist: int
    router_width: int  # of that output; 0 without it
