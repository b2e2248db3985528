"""The short causal convolution that precedes a recurrence."""

from ..graph.builder import Builder
from ..graph.values import Value


def convolve(g: Builder, block: str, x: Value, taps: int) -> Value:
    """Each column by itself, along the tokens, and then SiLU."""
    name, channels = f"{block}.ssm_conv1d", x.width
    stored = g.weights.take(f"{name}.weight", (channels, taps))
    weights = g.computed(stored.name, lambda: stored.decode().T, (taps, channels), g.dtype)
    bias = g.decoded(g.weights.optional(f"{name}.bias", (channels,)), g.dtype)
    state, offset = g.state((taps - 1) * channels, channels)
    g.add(
        "ai.spillway::SlotConv", name, [x.name, *state, weights, bias], offset=offset, input_columns=x.columns
    )
    return Value(name, channels)
