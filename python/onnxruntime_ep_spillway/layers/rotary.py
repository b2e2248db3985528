"""Rotary positions, with linear, YaRN and per-frequency (Llama 3) scaling."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..graph.builder import Builder
from ..graph.nodes import onnx_type
from ..sources.checks import Fields, require


def plain_frequencies(base: float, size: int) -> NDArray[np.float64]:
    return np.power(base, -np.arange(0, size, 2, dtype=np.float64) / size)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


@dataclass(frozen=True)
class Rotary:
    frequencies: NDArray[np.float64]  # [rotated size / 2], in radians a position
    magnitude: float
    longest_context: int
    interleaved: bool  # neighbours rotate together; else element i with element i + half
    name: str = "rotations"  # a model may have several kinds
    divisors: str = "rope_freqs.weight"  # the tensor that may have one for each frequency

    def add_rotations(self, g: Builder, dtype: DTypeLike, earlier: int = 0) -> str:
        """A node that computes the angles of a run's tokens, so that no table grows with the context.

        They are for positions so much `earlier` than the tokens' own.
        """
        stored = g.weights.optional(self.divisors, self.frequencies.shape)

        def frequencies() -> NDArray[np.float64]:
            divisors = stored.decode() if stored else np.ones(1)
            require((divisors > 0).all(), f"tensor {self.divisors} must be positive")
            return self.frequencies / divisors

        g.footprint.longest_context = min(g.footprint.longest_context, self.longest_context)
        name, positions = self.name, g.input("positions", np.int32, "tokens")
        if earlier:
            name = f"{name}.{earlier}_earlier"
            positions = g.add(
                "Sub", f"{name}.positions", [positions, g.constant(f"{name}.by", earlier, np.int32)]
            )
        inputs = [
            positions,
            g.computed(f"{self.name}.frequencies", frequencies, self.frequencies.shape, np.float64),
        ]
        return g.add("ai.spillway::Rotations", name, inputs, to=onnx_type(dtype), magnitude=self.magnitude)


def without_positions(g: Builder, fields: Fields) -> str:
    """In place of `Rotary.add_rotations`. Writers give the rotary keys to models that do not use them."""
    g.footprint.longest_context = min(g.footprint.longest_context, fields.count("context_length"))
    fields.skip_all("rope.")
    return ""


def read_rotary(
    fields: Fields,
    head_size: int,
    *,
    interleaved: bool = False,
    share: float = 1.0,
    truncates_yarn: bool = True,
    base_key: str = "rope.freq_base",
) -> Rotary:
    """`share` of a head rotates, and YaRN's ramp is truncated, unless the file says.

    A share of 1 is fixed.
    """
    size = fields.count("rope.dimension_count", int(head_size * share))
    partial = share < 1 and size < head_size and size % 16 == 0
    require(
        size == head_size or partial,
        f"rope.dimension_count {size} is not supported with heads of {head_size}",
    )
    base = fields.positive(base_key, 10000.0)
    require(base > 1, f"{base_key} is {base}, but must be above 1")
    kind = fields.get("rope.scaling.type", str, "linear")
    require(
        kind in ("none", "linear", "yarn"), f"rope scaling '{kind}' is not supported; linear and yarn are"
    )
    factor = fields.positive("rope.scaling.factor", fields.positive("rope.scale_linear", 1.0))
    magnitude = fields.positive("rope.scaling.attn_factor", 1.0)
    trained = fields.count("context_length")
    original = fields.count("rope.scaling.original_context_length", 0, least=0) or trained
    turns = [fields.positive(f"rope.scaling.yarn_beta_{end}", n) for end, n in (("fast", 32), ("slow", 1))]
    truncates = fields.get("rope.scaling.yarn_truncate", bool, truncates_yarn)

    frequencies = plain_frequencies(base, size)
    if kind == "none":
        return Rotary(frequencies, magnitude, trained, interleaved)
    slowed = np.ones(size // 2)
    if kind == "yarn":
        # Pairs that turn often within the original context keep their speed; a ramp leads to the slow ones.
        fast, slow = (size / 2 * math.log(original / (2 * math.pi * n), base) for n in turns)
        if truncates:
            fast, slow = math.floor(fast), math.ceil(slow)
        first, last = max(fast, 0), min(slow, size - 1)
        slowed = np.clip((np.arange(size // 2) - first) / max(last - first, 1e-3), 0, 1)
        magnitude *= yarn_magnitude(factor)
    frequencies *= 1 - slowed + slowed / factor
    return Rotary(frequencies, magnitude, max(trained, int(original * factor)), interleaved)
