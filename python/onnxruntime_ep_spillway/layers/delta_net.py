"""Gated DeltaNet and Kimi Delta Attention: linear attention, with a state in place of a cache."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from .convolution import convolve, convolve_parts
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


def _recur(
    g: Builder, block: str, d: DeltaSizes, x: Value, beta: Value, alpha: Value, **attributes: float
) -> Value:
    """`alpha` has a column for each decay."""
    stored = g.weights.take(f"{block}.ssm_a", (d.value_heads,))

    def logarithms() -> NDArray[np.float32]:
        rates = stored.decode()
        require((rates < 0).all(), f"tensor {stored.name} must be negative")
        return np.log(-rates)

    constants = [
        g.computed(f"{block}.a_log", logarithms, stored.shape, np.float32),
        g.vector(f"{block}.ssm_dt.bias", alpha.width),
    ]
    # An update is the decays, the deltas and the keys.
    name, update = f"{block}.delta_net", alpha.width + d.values + d.key_heads * d.head_size
    state, offset = g.state(name, d.values * d.head_size, update)
    g.add(
        "ai.spillway::SlotDeltaNet",
        name,
        [x.name, *state, alpha.name, beta.name, *constants],
        offset=offset,
        alpha_columns=alpha.columns,
        beta_columns=beta.columns,
        key_heads=d.key_heads,
        head_size=d.head_size,
        **attributes,
    )
    return Value(name, d.values)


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
        mixed, gate, beta, alpha = self._project(block, x)
        mixed = convolve(self._g, f"{block}.ssm_conv1d", mixed, self.sizes.taps)
        mixed = _recur(self._g, block, self.sizes, mixed, beta, alpha, tiled=int(self._tiled))
        heads = self.sizes.value_heads
        mixed = norm(
            self._g, f"{block}.ssm_norm", mixed.split(heads), self._epsilon, gate.split(heads), self._gate
        )
        return self._g.linear(mixed, f"{block}.ssm_out", x.width)

    def _project(self, block: str, x: Value) -> list[Value]:
        """Queries, keys and values as one; the result's gate; beta; and alpha."""
        g, d = self._g, self.sizes
        parts = {"attn_qkv": d.channels, "attn_gate": d.values}
        if self._tiled:
            return g.linears(x, block, parts, {"ssm_beta": d.value_heads, "ssm_alpha": d.value_heads})
        is_early = f"{block}.ssm_in.weight" in g.weights
        main = self._project_by_key_head(block, x) if is_early else g.linears(x, block, parts)
        return [*main, *self._project_gates(block, x)]

    def _project_by_key_head(self, block: str, x: Value) -> list[Value]:
        g, d = self._g, self.sizes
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
        # Each key head has its betas, then its alphas.
        both = g.linear(x, f"{block}.ssm_ba", 2 * d.value_heads)
        heads = both.split(d.key_heads)
        ordered = g.gather_columns(
            f"{block}.ssm_ba.ordered", [heads.part(0, d.group), heads.part(d.group, d.group)]
        )
        return [ordered.part(0, d.value_heads), ordered.part(d.value_heads, d.value_heads)]


class KimiDelta:
    """Each element of a key has a decay of its own. That and the result's gate are products of low rank."""

    def __init__(self, g: Builder, keys: Fields) -> None:
        self._g, self._epsilon = g, read_epsilon(keys)
        self._size, self._taps = keys.count("kda.head_dim", most=256), keys.count("ssm.conv_kernel", least=2)
        self._bound = keys.get("kda.gate_lower_bound", float, 0.0)  # of a decay's logarithm; 0 for none
        require(
            "kda.gate_lower_bound" not in keys or -1e30 < self._bound < 0,
            f"kda.gate_lower_bound is {self._bound}, but must be negative",
        )

    def __call__(self, block: str, x: Value) -> Value:
        g, heads = self._g, self._g.weights.shape_of(f"{block}.ssm_a")[-1]
        d = DeltaSizes(heads, heads, self._size, self._taps)
        parts = g.linears(x, block, dict.fromkeys(("attn_q", "attn_k", "attn_v"), d.values))
        products = list(dict.fromkeys(part.name for part in parts))
        joined = products[0] if len(products) == 1 else g.add("Concat", f"{block}.qkv", products, axis=1)
        mixed = convolve_parts(g, f"{block}.ssm_conv1d", Value(joined, d.channels), d.taps, "qkv")

        alpha, gate = (
            g.linear(g.linear(x, f"{block}.ssm_{part}_a", d.head_size), f"{block}.ssm_{part}_b", d.values)
            for part in "fg"
        )
        beta = g.linear(x, f"{block}.ssm_beta", heads)
        mixed = _recur(g, block, d, mixed, beta, alpha, decay_by_key=1, bound=self._bound)
        mixed = norm(g, f"{block}.ssm_norm", mixed.split(heads), self._epsilon, gate.split(heads), "sigmoid")
        return g.linear(mixed, f"{block}.attn_output", x.width)
