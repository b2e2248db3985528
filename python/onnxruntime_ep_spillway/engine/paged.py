"""The backend of a GGUF model: a cache of pages, and a runner of ragged batches."""

from collections.abc import Sequence

from .. import _binding
from ..families.header import Header
from ..graph.interface import Target
from ..options import OffloadOptions
from ..provider import Device
from .batch import Piece, Results
from .cache import Cache
from .runner import Runner
from .session import choose_dtypes
from .sizes import Limits, choose_sizes, gpu_options, spare_on


class PagedBackend(Cache):
    """With `routers`, its results tell which experts the tokens chose.

    A `modest` one takes no spare memory.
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
        self._runner = Runner(
            built.graph(), device, gpu_options(offload) if on_gpu else offload, self.sizes, self, speculative
        )
        self.session, self.step_rows = self._runner.session, self._runner.step_rows
        self.vocabulary, self.sequences, self.recurrent = (
            header.vocabulary,
            self.sizes.sequences,
            bool(self.states),
        )

    def run(self, pieces: Sequence[Piece], new_turn: bool = False) -> Results:
        return self._runner.run(pieces, new_turn)
