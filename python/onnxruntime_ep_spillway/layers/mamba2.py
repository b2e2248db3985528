"""Mamba-2: a selective state-space layer, with a state of fixed size in place of a cache."""

import numpy as np
from numpy.typing import NDArray

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from .convolution import convolve
from .gates import norm_of_gated
from .stream import read_epsilon


class Mamba2:
    """Neighbouring heads form groups, which share B and C, and one norm."""

    def __init__(self, g: Builder, keys: Fields) -> None:
        self._g, self._epsilon = g, read_epsilon(keys)
        self._heads, self._groups = keys.count("ssm.time_step_rank", most=1024), keys.count("ssm.group_count")
        self._inner = keys.count("ssm.inner_size", most=1024 * self._heads)
        self._state_size = keys.count("ssm.state_size", most=256)
        self._taps = keys.count("ssm.conv_kernel", least=2)
        require(self._inner % self._heads == 0, f"ssm.inner_size does not divide into {self._heads} heads")
        require(self._heads % self._groups == 0, f"ssm.group_count does not divide {self._heads} heads")

    def is_in(self, block: str) -> bool:
        return f"{block}.ssm_in.weight" in self._g.weights

    def __call__(self, block: str, x: Value) -> Value:
        g, inner, groups = self._g, self._inner, self._groups
        channels = inner + 2 * groups * self._state_size  # x, B and C
        projected = g.linear(x, f"{block}.ssm_in", inner + channels + self._heads)
        gate, steps = projected.part(0, inner), projected.part(inner + channels, self._heads)
        mixed = self._recur(
            block, convolve(g, f"{block}.ssm_conv1d", projected.part(inner, channels), self._taps), steps
        )
        mixed = norm_of_gated(g, f"{block}.ssm_norm", mixed.split(groups), gate.split(groups), self._epsilon)
        return g.linear(mixed, f"{block}.ssm_out", x.width)

    def _recur(self, block: str, x: Value, steps: Value) -> Value:
        g, heads, inner = self._g, self._heads, self._inner
        rates, skips = (g.weights.take(f"{block}.ssm_{name}", (heads, 1)) for name in "ad")

        def checked_rates() -> NDArray[np.float32]:
            values = rates.decode()
            require((values <= 0).all(), f"tensor {rates.name} must not be positive")
            return values

        constants = [
            g.computed(rates.name, checked_rates, (heads,), np.float32),
            g.vector(f"{block}.ssm_dt.bias", heads),
            g.computed(skips.name, skips.decode, (heads,), np.float32),
        ]
        # An update is each head's decay and input, and each group's B.
        update = heads + inner + self._groups * self._state_size
        state, offset = g.state(f"{block}.mamba2", inner * self._state_size, update)
        name = g.add(
            "ai.spillway::SlotMamba2",
            f"{block}.mamba2",
            [x.name, *state, steps.name, *constants],
            offset=offset,
            step_columns=steps.columns,
            groups=self._groups,
            head_size=inner // heads,
            state_size=self._state_size,
        )
        return Value(name, inner)
