"""Short causal convolutions, which take each column by itself along the tokens."""

import numpy as np
from numpy.typing import NDArray

from ..graph.builder import Builder
from ..graph.values import Value


def _slide(g: Builder, name: str, x: Value, constants: list[str], history: int, **attributes: int) -> int:
    """Returns where a slot holds the last `history` inputs."""
    state, offset = g.state(name, history * x.width, x.width)
    inputs = [x.name, *state, *constants]
    g.add("ai.spillway::SlotConv", name, inputs, offset=offset, input_columns=x.columns, **attributes)
    return offset


def convolve(g: Builder, name: str, x: Value, taps: int, dilation: int = 1) -> Value:
    """With the weights of this name, whose taps are `dilation` tokens apart; and then SiLU."""
    stored = g.weights.take(f"{name}.weight", (x.width, taps))
    weights = g.computed(stored.name, lambda: stored.decode().T, (taps, x.width), g.dtype)
    bias = g.decoded(g.weights.optional(f"{name}.bias", (x.width,)), g.dtype)
    _slide(g, name, x, [weights, bias], (taps - 1) * dilation, dilation=dilation)
    return Value(name, x.width)


def convolve_parts(g: Builder, name: str, x: Value, taps: int, parts: str) -> Value:
    """Like `convolve`, where equal parts of x have tensors of their own, each named by a letter."""
    stored = [g.weights.take(f"{name}_{part}.weight", (1, x.width // len(parts), 1, taps)) for part in parts]

    def joined() -> NDArray[np.float32]:
        return np.concatenate([each.decode().reshape(-1, taps) for each in stored]).T

    _slide(g, name, x, [g.computed(f"{name}.weight", joined, (taps, x.width), g.dtype)], taps - 1)
    return Value(name, x.width)


def delay(g: Builder, name: str, x: Value) -> tuple[Value, int]:
    """Gives each token the row of the one before it, or zeros. Also returns where a slot holds the last."""
    taps = g.constant(f"{name}.taps", [[1] * x.width, [0] * x.width], g.dtype)
    return Value(name, x.width), _slide(g, name, x, [taps], 1, silu=0)
