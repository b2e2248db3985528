"""The dense feed-forward layers."""

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields, require
from .gates import Activation, gate


def read_swiglu_limit(keys: Fields) -> float:
    """One for all layers, routed or not; 0 for none."""
    limits = set[object]()
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        if key in keys:
            given = keys.get(key, object)
            limits.update(given if isinstance(given, list) else [given])
    limit = limits.pop() if limits else 0.0
    require(not limits, "swiglu_clamp_exp and swiglu_clamp_shexp must be alike in all layers")
    return Fields({"swiglu_clamp_exp": limit}).positive("swiglu_clamp_exp") if limit else 0.0


def feed_forward(
    g: Builder, block: str, x: Value, size: int, activation: Activation = "silu", limit: float = 0.0
) -> Value:
    """down(activation(gate(x)) * up(x))"""
    gates, ups = g.linears(x, block, {"ffn_gate": size, "ffn_up": size})
    gated = gate(g, f"{block}.ffn_gated", ups, gates, activation, limit)
    return g.linear(gated, f"{block}.ffn_down", x.width)


def relu2_feed_forward(g: Builder, block: str, x: Value, size: int) -> Value:
    """down(relu(up(x)) ** 2)"""
    inner = g.linear(x, f"{block}.ffn_up", size, activation="relu2")
    return g.linear(inner, f"{block}.ffn_down", x.width)
