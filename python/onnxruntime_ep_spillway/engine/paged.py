"""The backend of a GGUF model: a cache of pages, and a runner of ragged batches."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .. import _binding
from ..families.header import Header
from ..graph.interface import ChainDrafts, Target
from ..options import OffloadOptions
from ..provider import Device
from .attached_drafters import BlockDrafter, ChainDrafter
from .batch import Piece, Results
from .buffers import Buffer
from .cache import Cache
from .drafters import Drafter
from .ngram_feed import NgramFeed
from .offloading import budget_of, lending, paired_options, with_group
from .runner import Runner
from .session import choose_dtypes
from .sizes import Limits, choose_sizes, lendable_bytes, room_on_cpu, room_on_gpu

_log = logging.getLogger(__name__)


class PagedBackend(Cache):
    """With `routers`, its results tell which experts the tokens chose.

    A `modest` one is a small model that drafts for another, and takes little of the memory. `beside_bytes` is
    what such a one may still take. It has a `drafter` if the header has one, and must then be `speculative`.
    """

    def __init__(
        self,
        header: Header,
        device: Device,
        offload: OffloadOptions,
        dtype: str,
        limits: Limits,
        *,
        speculative: bool = False,
        routers: bool = False,
        modest: bool = False,
        beside_bytes: int = 0,
    ) -> None:
        on_gpu, dtypes = device.kind == "gpu", choose_dtypes(device.kind, dtype)
        built = header.build(Target(on_gpu, *dtypes, speculative, routers, cache_bits=limits.cache_bits))
        model = built.footprint
        if limits.cache_bits and not all(pool.bits for pool in model.pools):
            _log.warning(
                "kv_cache has no effect on latent or sparse attention, or heads that are no multiple of 32."
            )
        free = _binding.memory(device.index if on_gpu else _binding.DEVICE_CPU).free_bytes - beside_bytes
        if on_gpu:
            offload = with_group(offload)
            room = room_on_gpu(model, header.context, offload, free, _binding.maps_pages(device.index))
        else:
            room = room_on_cpu(model, free)
        if modest:
            share = room.most_bytes // 8
            rest = room.running_bytes + room.most_bytes - share
            room = replace(room, spare_bytes=0, resident_bytes=0, most_bytes=share, running_bytes=rest)
        self.sizes = choose_sizes(model, header.context, header.may_shorten, limits, device.kind, room)
        self.context, budget = self.sizes.context, budget_of(offload)
        super().__init__(device, self.sizes, budget)
        if on_gpu:
            offload = lending(offload, lendable_bytes(model, self.sizes, room) + beside_bytes)
        graph = built.graph()
        borrowed = {
            each.name: Buffer.holding(device, each.read(), each.name, budget) for each in graph.borrowed
        }
        self._ngrams = graph.ngrams and NgramFeed(graph.ngrams, device)

        self.drafter: Drafter | None = None
        if graph.drafter:  # it opens first: the model's expert cache takes what is left
            (own_graph, kind), (resident, offload) = graph.drafter, paired_options(offload, device.kind)
            open_graph = partial(Runner, own_graph, device, resident, self.sizes, self, True, borrowed)
            if isinstance(kind, ChainDrafts):
                self.drafter = ChainDrafter(kind, open_graph, self, device)
            else:
                self.drafter = BlockDrafter(kind, open_graph, self, device, self.context)

        by_token = self._ngrams.buffers if self._ngrams else {}
        self._runner = Runner(graph, device, offload, self.sizes, self, speculative, borrowed, by_token)
        self.session, self.step_rows = self._runner.session, self._runner.step_rows
        self.vocabulary, self.sequences = header.vocabulary, self.sizes.sequences

    def run(self, pieces: Sequence[Piece], new_turn: bool = False) -> Results:
        self.give_back()
        if self._ngrams:
            self._ngrams.write(pieces)
        return self._runner.run(pieces, new_turn)
