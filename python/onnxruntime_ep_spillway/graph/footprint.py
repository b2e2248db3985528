"""What a graph takes on its device, and does for a token. It is known without reading a weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .. import _binding
from ..errors import SpillwayError
from .interface import PagePool

# From a router's logits, [tokens, experts], to the scores by which its layer chooses.
Ranking = Callable[[NDArray[np.float32]], NDArray[np.float32]]


@dataclass(frozen=True)
class ExpertLayers:
    """A model's expert layers, as the plugin's planner sees them."""

    experts: int
    top_k: int
    width: int
    inner: int
    formats: Sequence[tuple[int, ...]]  # for each layer, the GGUF types of gate, up (-1 for none) and down
    names: Sequence[str] = ()  # of their nodes, which only `node_overrides` refers to
    rankings: Sequence[Ranking] = field(default=(), compare=False)

    def choose(self, logits: NDArray[np.float32]) -> NDArray[np.uint16]:
        """From [tokens, layers x experts] to the experts' ids, [tokens, layers, top_k], best first."""
        by_layer = np.split(logits, len(self.rankings), axis=1)
        scores = np.stack([rank(own) for rank, own in zip(self.rankings, by_layer, strict=True)], axis=1)
        return np.argsort(-scores, kind="stable")[..., : self.top_k].astype(np.uint16)

    def simulate(
        self,
        entries: Mapping[str, str],
        routes: NDArray[np.integer] | None = None,
        free_bytes: int = 2**62,
        dense_bytes: int = 0,
    ) -> _binding.Forecast:
        """Plans a session with these entries, and decodes `routes` [tokens, layers, top_k] in it."""
        step = (len(self.formats), self.top_k)
        ids = np.ascontiguousarray(np.empty((0, *step)) if routes is None else routes, np.uint16)
        if ids.shape[1:] != step or (routes is not None and not np.array_equal(ids, routes)):
            raise SpillwayError(f"the routes must be expert ids for {step[0]} layers, {step[1]} in each")
        formats = np.array(self.formats, np.int32)
        return _binding.simulate(
            _binding.Scenario(
                entries=_binding.strings([text for entry in entries.items() for text in entry]),
                free_bytes=free_bytes,
                dense_bytes=dense_bytes,
                layers=step[0],
                experts=self.experts,
                top_k=self.top_k,
                width=self.width,
                inner=self.inner,
                names=_binding.strings(self.names or [f"blk.{layer}.experts" for layer in range(step[0])]),
                formats=formats.ctypes.data,
                tokens=len(ids),
                routes=ids.ctypes.data,
            )
        )


@dataclass
class Footprint:
    """The builder adds to this as the layers ask it for weights and caches."""

    layers: int = 0
    nodes: int = 0
    vocabulary: int = 0
    longest_context: int = 2**31
    dense_bytes: int = 0  # all weights but the experts, as the device holds them
    looked_up_bytes: int = 0  # the part of those of which a token reads only a row
    drafter_bytes: int = 0  # the weights of a drafter, all of which are resident
    pools: tuple[PagePool, ...] = ()
    state_floats: int = 0  # of one sequence
    recurrent: bool = False  # a text cannot go on without its state
    experts: ExpertLayers | None = None
    multiplied: int = 0  # how many weights each token of a prompt meets
    query_width: int = 0  # of all attention layers together
    stream_width: int = 0  # of all residual streams together
    widest_product: int = 0  # of a layer's results

    @property
    def token_bytes(self) -> int:
        """About the most that one token's activations take at a time, on the GPU.

        That is the streams before and after a layer in float32, their norm, and four of the widest results.
        """
        return 10 * self.stream_width + 8 * self.widest_product
