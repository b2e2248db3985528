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

The pools of pages are inputs too, and so is `states`, float32 [slots, any], which holds all layers' states.
A run writes to them. A model with an n-gram table takes `ngram_rows`, which has each token's rows of it as
bytes, and `order`, the numbers up to T. The outputs are:

    logits                    [R, vocabulary]        float32
    best_logits, best_tokens  [R, shortlist]         float32 and int64, best first; if there is a shortlist
    routers                   [T, layers x experts]  float32, the routers' logits; if asked

A drafter that reads the model's insides has a second graph, over the same pools. Each run of the model's
graph stores the drafter's keys and values too, so the drafter never has to catch up with a text.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..sources.gguf_file import Tensor
from .ngrams import NgramTable

PAGE_TOKENS = 64
MOST_TENTATIVE = 8  # tokens of one sequence in a run
SHORTLIST = 64  # covers the usual values of top-k

# A drafter that reads the model's insides: its own layer for multi-token prediction, or a DFlash file.
Attached = Literal["mtp", "dflash"] | None


@dataclass(frozen=True)
class Target:
    """What a graph is built for."""

    on_gpu: bool
    dtype: np.dtype[Any]  # of activations
    attention_dtype: np.dtype[Any]  # of those within attention layers, and of keys and values
    speculative: bool = False  # recurrent layers take `tentative` and `replays`
    routers: bool = False
    drafter: Attached = None
    cache_bits: int = 0  # 8 or 4, for the layers whose keys and values can be quantized


@dataclass(frozen=True)
class PagePool:
    """The keys and values of the layers that have one shape of heads and one window."""

    name: str
    layers: int
    kv_heads: int
    head_size: int
    window: int  # the most tokens that a query sees, its own included; 0 for all
    dtype: np.dtype[Any]
    latent: bool = False  # there are no values, or they are part of the keys
    ratio: int = 1  # so many tokens are compressed into one row
    bits: int = 0  # of a quantized element; each 32 then have 4 more bytes, and rows are padded to 8

    @property
    def planes(self) -> int:
        """Each layer has one of keys, and then one of values."""
        return self.layers * (1 if self.latent else 2)

    def shape(self, pages: int | str) -> tuple[Any, ...]:
        row = self.head_size
        if self.bits:
            row = math.ceil(row * (self.bits + 1) / 64) * 8 // self.dtype.itemsize
        return self.planes, pages, self.kv_heads, math.ceil(PAGE_TOKENS / self.ratio), row

    @property
    def page_bytes(self) -> int:
        """Of one page in all layers."""
        size: int = math.prod(self.shape(1)) * self.dtype.itemsize
        return size


@dataclass(frozen=True)
class ChainDrafts:
    """A drafter that guesses a token a run. It takes `previous` and gives `hidden`, float32 [T, width].

    The model leaves the first `previous` in the sequence's slot: it is row `replays` from `offset` on.
    """

    width: int
    offset: int


@dataclass(frozen=True)
class Selector:
    """Scores a guess by the one before it: (predecessors[before] * hidden) . successors[guess]."""

    candidates: int  # so many of the best tokens take part
    predecessors: Tensor
    successors: Tensor


@dataclass(frozen=True)
class BlockDrafts:
    """A drafter that takes a token and then masks, `size` in all, and guesses the masked ones at once.

    With a selector it also gives `hidden`, float32 [T, the selector's rank].
    """

    size: int
    mask_token: int
    selector: Selector | None


@dataclass(frozen=True)
class Graph:
    model: bytes
    folder: Path  # that the weights' locations are relative to
    inputs: frozenset[str]
    vocabulary: int
    pools: tuple[PagePool, ...]
    shortlist: int
    router_width: int = 0  # of that output; 0 without it
    ngrams: NgramTable | None = None
    borrowed: tuple[Tensor, ...] = ()  # weights that are inputs, so that the device holds them once
    drafter: "tuple[Graph, ChainDrafts | BlockDrafts] | None" = None
