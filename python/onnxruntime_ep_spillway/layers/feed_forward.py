"""The dense feed-forward layers."""

from ..graph.builder import Builder
from ..graph.values import Value
from .gates import gate


def feed_forward(g: Builder, block: str, x: Value, size: int, suffix: str = "") -> Value:
    """down(silu(gate(x)) * up(x)). `suffix` ends the names of its matrices."""
    gates, ups = g.linears(x, block, {f"ffn_gate{suffix}": size, f"ffn_up{suffix}": size})
    gated = gate(g, f"{block}.ffn_gated{suffix}", ups, gates, "silu")
    return g.linear(gated, f"{block}.ffn_down{suffix}", x.width)


def gelu_feed_forward(g: Builder, block: str, x: Value, size: int) -> Value:
    """down(gelu(gate(x)) * up(x)), with GELU in its tanh form."""
    gates, ups = (g.linear(x, f"{block}.ffn_{part}", size) for part in ("gate", "up"))
    activated = g.add("Gelu", f"{block}.ffn_activated", [gates.name], approximate="tanh")
    gated = Value(g.add("Mul", f"{block}.ffn_gated", [activated, ups.name]), size)
    return g.linear(gated, f"{block}.ffn_down", x.width)
