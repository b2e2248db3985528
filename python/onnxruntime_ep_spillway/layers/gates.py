"""Norms within a layer, and gates."""

from typing import Literal

import numpy as np

from ..graph.builder import Builder
from ..graph.values import Value

Activation = Literal["silu", "sigmoid", "gelu"]  # GELU in its tanh form


def gate(g: Builder, name: str, x: Value, by: Value, activation: Activation, limit: float = 0.0) -> Value:
    """x * activation(by). Both must have the same groups. A `limit` bounds `by`, and x on both sides."""
    g.add(
        "ai.spillway::NormGate",
        name,
        [x.name, "", by.name],
        input_columns=x.columns,
        gate_columns=by.columns,
        activation=activation,
        **({"limit": limit} if limit else {}),
    )
    return Value(name, x.width)


def norm_weights(g: Builder, name: str, groups: int, size: int, *, flat: bool = False) -> str:
    """For a norm of each group, [groups, size] unless `flat`. A file may have either shape."""
    name = f"{name}.weight"
    is_matrix = name in g.weights and len(g.weights.shape_of(name)) == 2
    stored = g.weights.take(name, (groups, size) if is_matrix else (groups * size,))
    return g.computed(name, stored.decode, (groups * size,) if flat else (groups, size), np.float32)


def norm(
    g: Builder,
    name: str,
    x: Value,
    epsilon: float,
    gated_by: Value | None = None,
    activation: Activation = "silu",
    *,
    weights: Literal["shared", "own"] | None = "shared",
) -> Value:
    """An RMS norm of each of x's groups, which may have the weights of this name. Then perhaps a gate."""
    if weights == "own":
        weight = norm_weights(g, name, x.groups, x.size)
    elif weights:
        weight = g.vector(f"{name}.weight", x.size)
    else:
        weight = g.constant(f"ones.{x.size}", np.ones(x.size), np.float32)
    inputs = [x.name, weight, gated_by.name if gated_by else ""]
    gating = {"gate_columns": gated_by.columns, "activation": activation} if gated_by else {}
    g.add("ai.spillway::NormGate", name, inputs, input_columns=x.columns, epsilon=epsilon, **gating)
    return Value(name, x.width)


def norm_of_gated(g: Builder, name: str, x: Value, silu_gate: Value, epsilon: float) -> Value:
    """An RMS norm of each group of x * silu(gate). Each group has weights of its own."""
    weight = g.decoded(g.weights.take(f"{name}.weight", (x.groups, x.size)), np.float32)
    g.add(
        "ai.spillway::NormGate",
        name,
        [x.name, weight, silu_gate.name],
        input_columns=x.columns,
        gate_columns=silu_gate.columns,
        epsilon=epsilon,
        gate_first=1,
    )
    return Value(name, x.width)
