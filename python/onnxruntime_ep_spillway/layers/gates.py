"""Norms within a layer, and gates."""

from typing import Literal

import numpy as np

from ..graph.builder import Builder
from ..graph.values import Value

Activation = Literal["silu", "sigmoid", "gelu"]  # GELU in its tanh form


def gate(g: Builder, name: str, x: Value, by: Value, activation: Activation) -> Value:
    """x * activation(by). Both must have the same groups."""
    g.add(
        "ai.spillway::NormGate",
        name,
        [x.name, "", by.name],
        input_columns=x.columns,
        gate_columns=by.columns,
        activation=activation,
    )
    return Value(name, x.width)


def norm(
    g: Builder, name: str, x: Value, epsilon: float, silu_gate: Value | None = None, *, weighted: bool = True
) -> Value:
    """An RMS norm of each of x's groups, with the weights of this name if it is `weighted`."""
    if weighted:
        weight = g.vector(f"{name}.weight", x.size)
    else:
        weight = g.constant(f"ones.{x.size}", np.ones(x.size), np.float32)
    inputs = [x.name, weight, silu_gate.name if silu_gate else ""]
    gating = {"gate_columns": silu_gate.columns} if silu_gate else {}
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
