"""Gated DeltaNet: linear attention, with a state of fixed size in place of a cache."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from .convolution import convolve
from .gates import Activation, norm
from .stream import read_epsilon


@dataclass(frozen=True)
class DeltaSizes:
    key_heads: int
    value_heads: int
    head_size: int  # of keys and of values
    taps: int  # of the convolution

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def values(self) -> int:
        return self.value_heads * self.head_size

    @property
    def channels(self) -> int:
        """Queries, keys and values together."""
        return 2 * self.key_heads * self.head_size + self.values


def read_delta_sizes(keys: Fields) -> DeltaSizes:
    """llama.cpp keeps these under Mamba's keys."""
    key_heads, value_heads = keys.count("ssm.group_count"), keys.count("ssm.time_step_rank", most=1024)
    require(value_heads % key_heads == 0, f"{value_heads} value heads cannot share {key_heads} key heads")
    size = keys.count("ssm.state_size", most=256)
    require(
        keys.count("ssm.inner_size") == value_heads * size,
        f"ssm.inner_size must be {value_heads * size}: keys and values need heads of one size",
    )
    return DeltaSizes(key_heads, value_heads, size, keys.count("ssm.conv_kernel", least=2))


def read_recurrent_blocks(keys: Fields, blocks: list[str]) -> set[str]:
    """The others have attention."""
    layers, interval = len(blocks), keys.count("full_attention_interval", 4)
    periodic = [(layer + 1) % interval > 0 for layer in range(layers)]
    marks = keys.items("attention.recurrent_layers", bool, periodic)[:layers]
    require(len(marks) == layers, f"attention.recurrent_layers has {len(marks)} entries for {layers} layers")
    require(not all(marks), "a model with no attention layer is not supported")
    return set(compress(blocks, marks))


class DeltaNet:
    """Value head i has key head i // group, or if `tiled`, i % key heads. `gate` activates the result's."""

    def __init__(self, g: Builder, keys: Fields, *, tiled: bool, gate: Activation = "silu") -> None:
        self._g, self._tiled, self._gate, self._epsilon = g, tiled, gate, read_epsilon(keys)
        self.sizes = read_delta_sizes(keys)
        require(
            keys.get("ssm.v_head_reordered", bool, tiled) == tiled,
            f"ssm.v_head_reordered = {not tiled} is not supported",
        )

    def __call__(self, block: str, x: Value) -> Value:
        mixed, gate = self._project(block, x)
        mixed = self._recur(
            block,
            convolve(self._g, f"{block}.ssm_conv1d", mixed, self.sizes.taps),
            *self._project_gates(block, x),
        )
        heads = self.sizes.value_heads
        mixed = norm(
            self._g, f"{block}.ssm_norm", mixed.split(heads), self._epsilon, gate.split(heads), self._gate
        )
        return self._g.linear(mixed, f"{block}.ssm_out", x.width)

    def _project(self, block: str, x: Value) -> list[Value]:
        """Queries, keys and values as one; and the result's gate."""
        g, d = self._g, self.sizes
        if self._tiled or f"{block}.ssm_in.weight" not in g.weights:
            return g.linears(x, block, {"attn_qkv": d.channels, "attn_gate": d.values})
        # Early files hold, for each key head in turn, its query, its key, its values and their gates.
        whole = g.linear(x, f"{block}.ssm_in", d.channels + d.values)
        size, heads = d.head_size, whole.split(d.key_heads)
        values = d.group * size
        parts = [
            heads.part(0, size),
            heads.part(size, size),
            heads.part(2 * size, values),
            heads.part(2 * size + values, values),
        ]
        ordered = g.gather_columns(f"{block}.ssm_in.ordered", parts)
        return [ordered.part(0, d.channels), ordered.part(d.channels, d.values)]

    def _project_gates(self, block: str, x: Value) -> list[Value]:
        """Beta and alpha."""
        g, d = self._g, self.sizes
        if self._tiled:
            return g.linears(x, block, {"ssm_beta": d.value_heads, "ssm_alpha": d.value_heads})
        # Each key head has its betas, then its alphas.
        both = g.linear(x, f"{block}.ssm_ba", 2 * d.value_heads)
        heads = both.split(d.key_heads)
        ordered = g.gather_columns(
            f"{block}.ssm_ba.ordered", [heads.part(0, d.group), heads.part(d.group, d.group)]
        )
        return [ordered.part(0, d.value_heads), ordered.part(d.value_heads, d.value_heads)]

    def _recur(self, block: str, x: Value, beta: Value, alpha: Value) -> Value:
        g, d = self._g, self.sizes
        stored = g.weights.take(f"{block}.ssm_a", (d.value_heads,))

        def logarithms() -> NDArray[np.float32]:
            rates = stored.decode()
            require((rates < 0).all(), f"tensor {stored.name} must be negative")
            return np.log(-rates)

        constants = [
            g.computed(f"{block}.a_log", logarithms, stored.shape, np.float32),
            g.vector(f"{block}.ssm_dt.bias", d.value_heads),
        ]
        # An update is each head's decay and delta, and the keys.
        update = d.value_heads + d.values + d.key_heads * d.head_size
        state, offset = g.state(d.values * d.head_size, update)
        name = g.add(
            "ai.spillway::SlotDeltaNet",
            f"{block}.delta_net",
            [x.name, *state, alpha.name, beta.name, *constants],
            offset=offset,
            alpha_columns=alpha.columns,
            beta_columns=beta.columns,
            key_heads=d.key_heads,
            head_size=d.head_size,
            tiled=int(self._tiled),
        )
        return Value(name, d.values)
