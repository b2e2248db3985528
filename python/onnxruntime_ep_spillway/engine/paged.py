"""The backend of a GGUF model: a cache of pages, and a runner of ragged batches."""

from collections.abc import Sequence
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
from .runner import Runner
from .session import choose_dtypes
from .sizes import Limits, choose_sizes, paired_options, spare_on, with_reserve


class PagedBackend(Cache):
    """With `routers`, its results tell which experts the tokens chose.

    A `modest` one takes no spare memory. It has a `drafter` if the header has one, and must then be
    `speculative`.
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
    ) -> None:
        on_gpu = device.kind == "gpu"
        built = header.build(Target(on_gpu, *choose_dtypes(device.kind, dtype), speculative, routers))
        free = _binding.memory(device.index if on_gpu else _binding.DEVICE_CPU).free_bytes
        spare = 0 if modest else spare_on(device.kind, built.footprint, offload, free)
        self.sizes = choose_sizes(built.footprint, header.context, limits, device.kind, free, spare)
        super().__init__(device, self.sizes)
        if on_gpu:
            offload = with_reserve(offload, built.footprint, header.context, free)
        graph = built.graph()
        borrowed = {each.name: Buffer.holding(device, each.read(), each.name) for each in graph.borrowed}
        self._ngrams = graph.ngrams and NgramFeed(graph.ngrams, device)

        self.drafter: Drafter | None = None
        if graph.drafter:  # it opens first: the model's expert cache takes what is left
            (own_graph, kind), (resident, offload) = graph.drafter, paired_options(offload, device.kind)
            open_graph = partial(Runner, own_graph, device, resident, self.sizes, self, True, borrowed)
            if isinstance(kind, ChainDrafts):
                self.drafter = ChainDrafter(kind, open_graph, self, device)
            else:
                self.drafter = BlockDrafter(kind, open_graph, self, device, header.context)

        by_token = self._ngrams.buffers if self._ngrams else {}
        self._runner = Runner(graph, device, offload, self.sizes, self, speculative, borrowed, by_token)
        self.session, self.step_rows = self._runner.session, self._runner.step_rows
        self.vocabulary, self.sequences = header.vocabulary, self.sizes.sequences

    def run(self, pieces: Sequence[Piece], new_turn: bool = False) -> Results:
        if self._ngrams:
            self._ngrams.write(pieces)
        return self._runner.run(pieces, new_turn)
