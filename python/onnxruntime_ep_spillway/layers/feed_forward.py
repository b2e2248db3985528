"""The dense feed-forward layer."""

from ..graph.builder import Builder
from ..graph.values import Value
from .gates import gate


def feed_forward(g: Builder, block: str, x: Value, size: int, suffix: str = "") -> Value:
    """down(silu(gate(x)) * up(x)). `suffix` ends the names of its matrices."""
    gates, ups = g.linears(x, block, {f"ffn_gate{suffix}": size, f"ffn_up{suffix}": size})
    gated = gate(g, f"{block}.ffn_gated{suffix}", ups, gates, "silu")
    return g.linear(gated, f"{block}.ffn_down{suffix}", x.width)
