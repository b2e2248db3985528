"""`spillway plan`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from .. import _binding
from ..errors import SpillwayError
from ..options import _parse_size
from ..sources.checks import require
from .model_flags import CacheTokens, Context, KvCache, OffloadFlags, Sequences, choose_device

if TYPE_CHECKING:
    from ..tools.plan import Machine

_SYSTEM_BYTES = 3 << 30  # of a named machine's RAM, for its system and other programs
_FOR_MODELS = ("context", "sequences", "cache_tokens", "kv_cache", "trace", "ram")  # and the rates


def _size(flag: str, text: str, example: str) -> int:
    size = _parse_size(text) or 0
    require(size > 512 << 20, f"{flag} is '{text}'; it takes a size above 512MiB, such as {example}")
    return size


@dataclass(frozen=True)
class MachineFlags:
    gpu: Annotated[
        str | None,
        Option(metavar="NAME", help='Plan for another card, such as "RTX 4070", from published figures.'),
    ] = None
    gpu_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="A GPU's memory, such as 8GiB; else what is free on this one."),
    ] = None
    ram: Annotated[
        str | None,
        Option(metavar="SIZE", help="A machine's RAM, such as 32GiB; else what is free on this one."),
    ] = None
    device_rate: Annotated[float | None, Option(help="GB/s of device memory.")] = None
    upload_rate: Annotated[float | None, Option(help="GB/s from pinned memory to the GPU.")] = None
    combined_rate: Annotated[float | None, Option(help="GB/s of upload and host reads at once.")] = None
    compute_rate: Annotated[float | None, Option(help="TFLOP/s that a prompt reaches.")] = None
    disk_rate: Annotated[float | None, Option(help="GB/s from the disk.")] = None

    def machine(self) -> "Machine":
        from ..tools import machines
        from ..tools.plan import CUDA_CONTEXT_BYTES, Machine

        size = None if self.gpu_memory is None else _size("--gpu-memory", self.gpu_memory, "8GiB")
        ram = _binding.memory(_binding.DEVICE_CPU).free_bytes
        if self.ram is not None:
            total = _size("--ram", self.ram, "32GiB")
            ram = max(total - _SYSTEM_BYTES, total // 2)
        try:
            device = None if self.gpu else choose_device("gpu")
        except SpillwayError as error:
            require(size, f"without --gpu or --gpu-memory: {error}")
            device = None

        if device:
            free, overhead = (size, CUDA_CONTEXT_BYTES) if size else (device.free_bytes, 0)
            rates, origin = machines.measured_rates(device), f"The rates were measured on this {device.name}."
        else:
            name, card = machines.find_card(self.gpu) if self.gpu else machines.card_of_size(size or 0)
            free, overhead = size or card.gibibytes << 30, CUDA_CONTEXT_BYTES
            rates, origin = (
                card.rates(),
                f"This is an estimate from the published figures of the {name}, in a desktop.",
            )
        given = {kind: getattr(self, f"{kind}_rate") for kind in vars(rates)}
        rates = replace(rates, **{kind: rate for kind, rate in given.items() if rate is not None})
        return Machine(free, overhead, ram, rates, origin)


def plan(
    flags: typer.Context,
    source: Annotated[str, Argument(metavar="MODEL", help="As for `run`, or an .onnx file.")],
    context: Context = None,
    kv_cache: KvCache = "auto",
    sequences: Sequences = None,
    cache_tokens: CacheTokens = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="From `spillway profile`: gives the hit rate.")
    ] = None,
    hit_rate: Annotated[float | None, Option(help="The hit rate to assume, 0 to 1.")] = None,
    *,
    hardware: MachineFlags,
    offloading: OffloadFlags,
) -> None:
    """Show what would go where on a GPU, and the speed to expect, without loading weights."""
    from .._opening import read_header
    from ..engine.sizes import Limits
    from ..tools import plan as planning
    from ..tools.partition import plan_onnx

    offload, machine = offloading.options(), hardware.machine()
    if source.lower().endswith(".onnx"):
        for flag in flags.command.params:
            for_models = flag.name in _FOR_MODELS or str(flag.name).endswith("_rate")
            unset = flags.params[str(flag.name)] == flag.default
            require(unset or not for_models, f"{flag.opts[0]} does not apply to an ONNX file")
        print(plan_onnx(Path(source), offload, machine.gpu_bytes - machine.context_bytes))
        return
    limits = Limits(sequences, cache_tokens, kv_cache=kv_cache)
    print(planning.plan(read_header(source, context), offload, machine, hit_rate, trace, limits))
