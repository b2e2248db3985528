"""The memory and the rates that a plan rests on: this machine's, or the published ones of a named card."""

import json
import logging
import re
from dataclasses import dataclass
from typing import NamedTuple

from .. import _binding
from ..errors import SpillwayError
from ..provider import Device
from ..sources.cache import cache_folder, digest
from ..sources.checks import Fields
from ..sources.files import replacing
from ..sources.json_files import read_json

_log = logging.getLogger(__name__)

_VERSION = 1  # of the file of measured rates
_MEASURED = {"device": "device_memory", "upload": "upload", "combined": "combined"}
# What is reached of the published figures.
_MEMORY_SHARE, _LINK_SHARE, _TENSOR_SHARE, _MOST_TFLOPS = 0.88, 0.78, 0.45, 340
_DESKTOP_RAM_RATE, _DISK_RATE = 55, 3  # two channels of DDR5, and NVMe


@dataclass(frozen=True)
class Rates:
    """In GB/s, and `compute` in TFLOP/s."""

    device: float
    upload: float
    combined: float
    compute: float
    disk: float = _DISK_RATE


class Card(NamedTuple):
    """As NVIDIA publishes them."""

    gibibytes: int
    memory_rate: float
    link_rate: float  # of its PCIe generation and lanes
    tflops: float  # dense FP16, with FP32 sums

    def rates(self) -> Rates:
        upload = round(self.link_rate * _LINK_SHARE)
        compute = min(round(self.tflops * _TENSOR_SHARE), _MOST_TFLOPS)
        return Rates(round(self.memory_rate * _MEMORY_SHARE), upload, max(_DESKTOP_RAM_RATE, upload), compute)


# Of those with one size, the first stands for a card of which only that is known.
CARDS = {
    "RTX 4060": Card(8, 272, 16, 30),
    "RTX 3060 Ti": Card(8, 448, 32, 32),
    "RTX 3070": Card(8, 448, 32, 41),
    "RTX 5060": Card(8, 448, 32, 38),
    "RTX 3080": Card(10, 760, 32, 60),
    "RTX 4070": Card(12, 504, 32, 58),
    "RTX 3060": Card(12, 360, 32, 25),
    "RTX 4070 Super": Card(12, 504, 32, 71),
    "RTX 4070 Ti": Card(12, 504, 32, 80),
    "RTX 5070": Card(12, 672, 64, 62),
    "RTX 4080": Card(16, 717, 32, 97),
    "RTX 4060 Ti": Card(16, 288, 16, 44),
    "RTX 4070 Ti Super": Card(16, 672, 32, 88),
    "RTX 4080 Super": Card(16, 736, 32, 104),
    "RTX 5060 Ti": Card(16, 448, 32, 47),
    "RTX 5070 Ti": Card(16, 896, 64, 88),
    "RTX 5080": Card(16, 960, 64, 113),
    "RTX 4090": Card(24, 1008, 32, 165),
    "RTX 3090": Card(24, 936, 32, 71),
    "RTX 5090": Card(32, 1792, 64, 210),
    "H100": Card(80, 3350, 64, 989),
    "A100": Card(80, 2039, 32, 312),
    "H200": Card(140, 4800, 64, 989),
}


def _simplified(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\W_]", "", name.lower())


def find_card(name: str) -> tuple[str, Card]:
    for known, card in CARDS.items():
        if _simplified(known) == _simplified(name):
            return known, card
    raise SpillwayError(
        f"--gpu is '{name}', but only these are known: {', '.join(sorted(CARDS))}. For another, give "
        "--gpu-memory and its rates"
    )


def card_of_size(size: int) -> tuple[str, Card]:
    return min(CARDS.items(), key=lambda each: abs(each[1].gibibytes * 2**30 - size))


def measured_rates(device: Device) -> Rates:
    """They are measured once for each GPU, and kept in the cache folder."""
    machine = [device.name, device.index, _binding.memory(_binding.DEVICE_CPU).total_bytes]
    path = cache_folder() / f"rates-{digest(machine)}.json"
    try:
        stored = Fields(read_json(path))
        stored.count("version", most=_VERSION)
        rates = {name: stored.positive(name) for name in _MEASURED}
    except (SpillwayError, OSError):
        ceilings = _binding.ceilings(device.index)
        rates = {name: round(getattr(ceilings, field) / 1e9, 1) for name, field in _MEASURED.items()}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            with replacing(path) as partial:
                partial.write_text(json.dumps({"version": _VERSION, "gpu": device.name} | rates))
        except (SpillwayError, OSError) as error:
            _log.warning("The measured rates could not be kept: %s", error)
    # Arithmetic is not measured. It is taken from the card whose memory is most like this one's.
    alike = min(CARDS.values(), key=lambda card: abs(card.rates().device - rates["device"]))
    return Rates(**rates, compute=alike.rates().compute)
