"""Mixture-of-Experts layers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..graph.builder import Builder, Matrix
from ..graph.values import Value
from ..sources.checks import Fields, require
from .feed_forward import feed_forward
from .routing import Routes, softmax_router
from .stream import Normalized, Sum

_Node = tuple[str, list[str], dict[str, Any]]  # an operator, its inputs after the scores, and its attributes


class Experts:
    """The chosen experts' weights sum to 1 if `normalizes`, unless the file says.

    `activation` holds attributes of BlockQuantizedMoE, where the activation is not the plain SwiGLU.
    """

    def __init__(
        self,
        g: Builder,
        keys: Fields,
        *,
        router: Callable[[Builder, str, Normalized, int], Routes] = softmax_router,
        normalizes: bool = True,
        activation: Mapping[str, float | str] | None = None,
    ) -> None:
        self._g, self._router, self._activation = g, router, activation or {}
        self._count = keys.count("expert_count")
        self._used = keys.count("expert_used_count", 0, most=self._count)
        dense = keys.count("feed_forward_length", 0, least=0)
        self._size = (
            keys.count("expert_feed_forward_length", 0, least=0) or dense or keys.count("feed_forward_length")
        )
        self._normalizes = keys.get("expert_weights_norm", bool, normalizes)

    def __call__(self, block: str, x: Normalized, routed_by: Normalized | None = None) -> Value:
        """`routed_by` is the router's input, if that has a norm of its own."""
        g, name = self._g, f"{block}.experts"
        routes = self._router(g, block, routed_by or x, self._count)
        down = g.matrix(f"{block}.ffn_down_exps", (self._count, x.width, self._size))
        if f"{block}.ffn_gate_up_exps.weight" in g.weights:
            gate = up = g.matrix(f"{block}.ffn_gate_up_exps", (self._count, 2 * self._size, x.width))
        else:
            gate, up = (
                g.matrix(f"{block}.ffn_{part}_exps", (self._count, self._size, x.width))
                for part in ("gate", "up")
            )
        g.experts(name, routes.scores, self._used, [gate.weight, up.weight, down.weight])

        plain = (
            gate is not up
            and not self._activation
            and not any(each.bias or each.scale for each in (gate, up, down))
        )
        operator, inputs, attributes = (self._plain if plain else self._general)(gate, up, down, routes)
        routing = {"k": self._used, "normalize_routing_weights": int(self._normalizes)}
        return Value(
            g.add(operator, name, [x.name, routes.scores.name, *inputs], **routing, **attributes), x.width
        )

    def _plain(self, gate: Matrix, up: Matrix, down: Matrix, routes: Routes) -> _Node:
        banks = {"gate": gate.weight, "up": up.weight, "down": down.weight}
        attributes: dict[str, Any] = {f"{part}_type": bank.type.id for part, bank in banks.items()}
        if routes.scale != 1:
            attributes["routed_scaling_factor"] = routes.scale
        inputs = [self._g.packed(bank) for bank in banks.values()]
        return "ai.spillway::MoEPacked", [*inputs, routes.weights], attributes

    def _general(self, gate: Matrix, up: Matrix, down: Matrix, routes: Routes) -> _Node:
        g, inputs = self._g, []
        attributes: dict[str, Any] = {
            "activation_type": "swiglu",
            "swiglu_fusion": 2 if gate is up else 0,
            **self._activation,
        }
        for index, matrix in enumerate([gate, down] if gate is up else [gate, down, up], 1):
            bank, kind = matrix.weight, matrix.weight.type
            blocks = (*bank.shape[:2], bank.shape[2] // kind.block_elements, kind.block_bytes)
            inputs += [g.packed(bank, blocks), g.decoded(matrix.bias, g.dtype)]
            attributes[f"fc{index}_format"] = kind.name.lower()
            factor = routes.scale if matrix is down else 1.0  # this operator has no factor for the weights
            require(
                factor == 1 or not matrix.bias,
                f"tensor {matrix.name}.bias is not supported with expert_weights_scale",
            )
            if matrix.scale or factor != 1:
                attributes[f"fc{index}_expert_scales"] = partial(self._scales, matrix, factor)
        absent_up = ["", ""] if gate is up else []
        return "pkg.nxrt::BlockQuantizedMoE", [*inputs, *absent_up, routes.weights], attributes

    def _scales(self, matrix: Matrix, factor: float) -> list[float]:
        stored = matrix.scale.decode() if matrix.scale else np.ones(self._count)
        return [factor * float(scale) for scale in stored]


class WithSharedExpert:
    """A dense feed-forward of `size` beside the experts.

    If `gated`, it is weighed by a sigmoid of the input.
    """

    def __init__(self, g: Builder, experts: Experts, size: int, *, gated: bool) -> None:
        self._g, self._experts, self._size, self._gated = g, experts, size, gated

    def __call__(self, block: str, x: Normalized) -> Sum:
        routed, shared = self._experts(block, x), feed_forward(self._g, block, x, self._size, "_shexp")
        if not self._gated:
            return Sum(routed, shared)
        return Sum(routed, shared, self._g.linear(x, f"{block}.ffn_gate_inp_shexp", 1, float_output=True))


Layer = Callable[[str, Normalized], Value | Sum]  # takes the block's name


def has_experts(keys: Fields) -> bool:
    return keys.count("expert_count", 0, least=0) > 0


def dense_layer(g: Builder, keys: Fields) -> Layer:
    keys.count("expert_used_count", 0, least=0, most=0)
    keys.skip("expert_feed_forward_length", "expert_weights_norm")
    return partial(feed_forward, g, size=keys.count("feed_forward_length"))
