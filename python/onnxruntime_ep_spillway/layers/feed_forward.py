"""The dense feed-forward layers."""

from ..graph.builder import Builder
from ..graph.values import Value
from .gates import Activation, gate


def feed_forward(g: Builder, block: str, x: Value, size: int, activation: Activation = "silu") -> Value:
    """down(activation(gate(x)) * up(x))"""
    gates, ups = g.linears(x, block, {"ffn_gate": size, "ffn_up": size})
    gated = gate(g, f"{block}.ffn_gated", ups, gates, activation)
    return g.linear(gated, f"{block}.ffn_down", x.width)


def relu2_feed_forward(g: Builder, block: str, x: Value, size: int) -> Value:
    """down(relu(up(x)) ** 2)"""
    inner = g.linear(x, f"{block}.ffn_up", size, activation="relu2")
    return g.linear(inner, f"{block}.ffn_down", x.width)
