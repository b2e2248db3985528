"""How a token's experts are chosen, and how much each of them weighs."""

from dataclasses import dataclass

import numpy as np

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields
from .stream import Normalized

SIGMOID = 2  # GGUF's number for it, in `expert_gating_func`


@dataclass(frozen=True)
class Routes:
    """The experts with the highest `scores` are chosen."""

    scores: Value
    weights: str = ""  # of the same shape; without them, the softmax of the scores
    scale: float = 1.0  # of the weights, once they are normalized


def _logits(g: Builder, block: str, x: Normalized, experts: int) -> Value:
    name = f"{block}.ffn_gate_inp"
    weight = g.weights.matrix(f"{name}.weight", (experts, x.width))
    bias = g.decoded(g.weights.optional(f"{name}.bias", (experts,)), np.float32)
    inputs = [x.name, g.packed(weight), bias, "", x.residual, x.weight]
    g.add(
        "ai.spillway::Router", name, inputs, float_output=1, epsilon=x.epsilon, **g.shape_attributes(weight)
    )
    return Value(name, experts)


def softmax_router(g: Builder, block: str, x: Normalized, experts: int) -> Routes:
    return Routes(_logits(g, block, x, experts))


class SigmoidRouter:
    """An expert weighs the sigmoid of its logit.

    A learned bias counts in the choice, but not in the weight.
    """

    def __init__(self, keys: Fields, scale: float = 1.0) -> None:
        keys.allow("expert_gating_func", 0, SIGMOID)
        self._scale = scale

    def __call__(self, g: Builder, block: str, x: Normalized, experts: int) -> Routes:
        weights = g.add("Sigmoid", f"{block}.expert_weights", [_logits(g, block, x, experts).name])
        bias = g.vector(f"{block}.exp_probs_b.bias", experts)
        scores = g.add("Add", f"{block}.expert_scores", [weights, bias])
        return Routes(Value(scores, experts), weights, self._scale)
