"""Integer QMoE weights are raw or prepacked, and exporters do not say which."""

import numpy as np
import pytest

from support import planar
from support.harness import DEVICES, F16
from support.planar_cases import QMoE


def quantize(weights, bits, block, symmetric):
    """Round to nearest, as exporters do. Returns codes, scales, zero points and the values they stand for."""
    blocks = weights.reshape(*weights.shape[:-1], -1, block or weights.shape[-1])
    low, high, top = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True), 2**bits - 1
    scales = (np.maximum(high, -low) / 2 ** (bits - 1) if symmetric else (high - low) / top).astype(F16)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales).clip(0, top)
    codes = (np.rint(blocks / scales) + zeros).clip(0, top)
    values = (codes - zeros) * scales.astype(np.float64)
    return codes.reshape(weights.shape), scales[..., 0], zeros[..., 0], values.reshape(weights.shape)


class Exported(QMoE):
    """Rows and columns differ in size, as trained ones do."""

    def __init__(self, symmetric=True, **settings):
        self.symmetric = symmetric
        super().__init__(width=256, inner=128, **settings)
        self.attributes.pop("weights_prepacked", None)
        self.attributes.pop("quant_type", None)

    def add_weights(self, name, shape):
        sizes = self.rng.lognormal(0, 0.2, (*shape[:-1], 1)) * self.rng.lognormal(0, 0.2, shape[-1])
        weights = self.rng.standard_normal(shape) * sizes * shape[-1] ** -0.5
        bits = self.bits["fc1"]
        codes, scales, zeros, values = quantize(weights, bits, self.block, self.symmetric)
        self.constants[name] = (planar.prepack if self.prepacked else planar.pack_bits)(codes, bits)
        self.constants[f"{name}_scales"] = scales if self.block else scales[..., 0]
        if not self.symmetric:
            self.constants[f"{name}_zeros"] = planar.pack_bits(zeros, bits)
        return values


@pytest.mark.parametrize("prepacked", [0, 1], ids=["raw", "prepacked"])
@pytest.mark.parametrize(
    "settings",
    [
        *({"bits": bits, "block": block} for bits in (4, 8) for block in (32, 128, 0)),
        {"block": 16, "fusion": 0},
        {"block": 64, "symmetric": False, "fusion": 2},
        {"bits": 2, "block": 64},
    ],
    ids=str,
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_weights_tell_their_layout(device, settings, prepacked):
    case = Exported(prepacked=prepacked, **settings).open(device)
    for rows in (1, 20):
        case.check(case.feeds(rows))


@pytest.mark.parametrize("device", DEVICES)
def test_where_they_cannot_the_devices_convention_holds(device):
    case = QMoE(prepacked=int(device == "gpu"))  # random codes, with scales that know nothing of them
    case.attributes.pop("weights_prepacked", None)
    case.open(device).check(case.feeds(3))


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_that_cannot_be_prepacked_are_raw(device):
    case = QMoE(width=96, inner=32)
    case.attributes.pop("weights_prepacked", None)
    case.open(device).check(case.feeds(3))


@pytest.mark.parametrize("prepacked", [0, 1])
@pytest.mark.parametrize("device", DEVICES)
def test_the_option_decides(device, prepacked):
    case = QMoE(prepacked=prepacked)
    case.attributes.pop("weights_prepacked", None)
    case.open(device, {"ep.spillway.qmoe_prepacked": prepacked}).check(case.feeds(3))
