"""The dense feed-forward layers. `suffix` ends the names of their matrices."""

from ..graph.builder import Builder
from ..graph.values import Value
from .gates import Activation, gate


def feed_forward(
    g: Builder, block: str, x: Value, size: int, suffix: str = "", activation: Activation = "silu"
) -> Value:
    """down(activation(gate(x)) * up(x))"""
    gates, ups = g.linears(x, block, {f"ffn_gate{suffix}": size, f"ffn_up{suffix}": size})
    gated = gate(g, f"{block}.ffn_gated{suffix}", ups, gates, activation)
    return g.linear(gated, f"{block}.ffn_down{suffix}", x.width)


def relu2_feed_forward(g: Builder, block: str, x: Value, size: int, suffix: str = "") -> Value:
    """down(relu(up(x)) ** 2)"""
    inner = g.linear(x, f"{block}.ffn_up{suffix}", size, relu2=1)
    return g.linear(inner, f"{block}.ffn_down{suffix}", x.width)
