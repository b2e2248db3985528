"""Mixture-of-Experts layers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..graph.builder import Builder, Matrix
from ..graph.values import Value
from ..sources.checks import Fields
from ..sources.gguf_file import Tensor
from .feed_forward import feed_forward
from .routing import Router, Routing
from .stream import Normalized, Sum

_SOFTMAX_ROUTER = Router()
_HALVES = 2  # for swiglu_fusion: the rows of the gate come before those of up


def _numbers(tensor: Tensor) -> list[float]:
    return [float(number) for number in tensor.decode()]


class Experts:
    """The chosen experts' weights sum to 1 if `normalizes`, unless the file says.

    `activation` holds attributes of the Experts operator, where the activation is not the plain SwiGLU.
    An expert that is not `gated` is down(activation(up(x))).
    """

    def __init__(
        self,
        g: Builder,
        keys: Fields,
        *,
        router: Routing = _SOFTMAX_ROUTER,
        normalizes: bool = True,
        activation: Mapping[str, float | str] | None = None,
        gated: bool = True,
    ) -> None:
        self._g, self._router, self._activation, self._gated = g, router, activation or {}, gated
        self._count = keys.count("expert_count")
        self._used = keys.count("expert_used_count", 0, most=self._count)
        keys.skip("feed_forward_length")
        self._size = keys.count("expert_feed_forward_length", 0, least=0) or keys.count("feed_forward_length")
        self._normalizes = keys.get("expert_weights_norm", bool, normalizes)

    def __call__(self, block: str, x: Normalized) -> Value:
        name, inputs, attributes = self._routed(block, x, x)
        return Value(self._g.add("ai.spillway::Experts", name, inputs, **attributes), x.width)

    def with_shared(
        self, block: str, x: Value, routed_by: Normalized, shared_x: Value, size: int, suffix: str = "_shexp"
    ) -> tuple[Value, Value]:
        """Also a dense layer of `size`, with the same activation. It runs while the misses are served.

        The experts, the router and that layer each have an input. `suffix` ends the names of its matrices.
        """
        g, width = self._g, shared_x.width
        name, inputs, attributes = self._routed(block, x, routed_by)
        inward = [
            g.matrix(f"{block}.ffn_{part}{suffix}", (size, width))
            for part in (["gate", "up"] if self._gated else ["up"])
        ]
        down = g.matrix(f"{block}.ffn_down{suffix}", (width, size))
        g.footprint.multiplied += (len(inward) + 1) * size * width
        inputs.append(shared_x.name)
        for part, matrix in {
            "gate": inward[0],
            "up": inward[1] if self._gated else None,
            "down": down,
        }.items():
            if matrix:
                inputs += [
                    g.packed(matrix.weight),
                    g.decoded(matrix.bias, np.float32),
                    g.decoded(matrix.scale, np.float32),
                ]
                attributes[f"shared_{part}_type"] = matrix.weight.type.id
            else:
                inputs += ["", "", ""]
        g.add("ai.spillway::ExpertsWithShared", name, inputs, f"{name}.shared", **attributes)
        return Value(name, x.width), Value(f"{name}.shared", width)

    def _routed(self, block: str, x: Value, routed_by: Normalized) -> tuple[str, list[str], dict[str, Any]]:
        """A node's name, inputs and attributes."""
        g, name = self._g, f"{block}.experts"
        routes = self._router(g, block, routed_by, self._count)
        gate, up, down = self._matrices(block, x.width)
        g.experts(
            name,
            routes.logits,
            routes.ranking,
            self._used,
            (gate.weight, up.weight if up else None, down.weight),
        )

        attributes: dict[str, Any] = {"k": self._used, "normalize_routing_weights": int(self._normalizes)}
        attributes |= {**routes.attributes, **self._activation}
        if gate is up:
            attributes["swiglu_fusion"], up = _HALVES, None
        weights, biases = [], []
        for part, matrix in {"gate": gate, "up": up, "down": down}.items():
            weights.append(g.packed(matrix.weight) if matrix else "")
            biases.append(g.decoded(matrix.bias if matrix else None, g.dtype))
            if matrix:
                attributes[f"{part}_type"] = matrix.weight.type.id
            if matrix and matrix.scale:
                attributes[f"{part}_scales"] = partial(_numbers, matrix.scale)
        return (
            name,
            [x.name, routes.logits.name, routes.choice_bias, *weights, *biases, routes.mixing],
            attributes,
        )

    def _matrices(self, block: str, width: int) -> tuple[Matrix, Matrix | None, Matrix]:
        """The one that is activated, the one that multiplies that, and the last."""

        def bank(part: str, rows: int, columns: int) -> Matrix:
            return self._g.matrix(f"{block}.ffn_{part}_exps", (self._count, rows, columns))

        down = bank("down", width, self._size)
        if not self._gated:
            return bank("up", self._size, width), None, down
        if f"{block}.ffn_gate_up_exps.weight" in self._g.weights:
            both = bank("gate_up", 2 * self._size, width)
            return both, both, down
        return bank("gate", self._size, width), bank("up", self._size, width), down


def latent_experts(
    g: Builder, experts: Experts, block: str, x: Normalized, size: int, shared_size: int
) -> Sum:
    """The experts work on a narrower projection of the input. The router and the shared one see it all."""
    routed, shared = experts.with_shared(
        block, g.linear(x, f"{block}.ffn_latent_down", size), x, x, shared_size
    )
    return Sum(g.linear(routed, f"{block}.ffn_latent_up", x.width), shared)


class WithSharedExpert:
    """A dense feed-forward of `size` beside the experts.

    If `gated`, it is weighed by a sigmoid of the input.
    """

    def __init__(self, g: Builder, experts: Experts, size: int, *, gated: bool) -> None:
        self._g, self._experts, self._size, self._gated = g, experts, size, gated

    def __call__(self, block: str, x: Normalized) -> Sum:
        routed, shared = self._experts.with_shared(block, x, x, x, self._size)
        if not self._gated:
            return Sum(routed, shared)
        return Sum(routed, shared, self._g.linear(x, f"{block}.ffn_gate_inp_shexp", 1, float_output=1))


Layer = Callable[[str, Normalized], Value | Sum]  # takes the block's name


def has_experts(keys: Fields) -> bool:
    return keys.count("expert_count", 0, least=0) > 0


def dense_layer(g: Builder, keys: Fields) -> Layer:
    keys.count("expert_used_count", 0, least=0, most=0)
    keys.skip("expert_feed_forward_length", "expert_weights_norm")
    return partial(feed_forward, g, size=keys.count("feed_forward_length"))


def dense_or_shared_experts(g: Builder, keys: Fields, router: Routing, limit: float = 0.0) -> Layer:
    """As in DeepSeek: the first layers are dense, and the others have routed and shared experts.

    A `limit` bounds both factors of every SwiGLU.
    """
    activation = {"swiglu_limit": limit} if limit else None
    experts = Experts(g, keys, router=router, normalizes=False, activation=activation)
    keys.skip("leading_dense_block_count", "expert_shared_count")  # the tensors tell these

    def layer(block: str, x: Normalized) -> Value | Sum:
        if f"{block}.ffn_gate_inp.weight" not in g.weights:
            return feed_forward(g, block, x, keys.count("feed_forward_length"), limit=limit)
        shared_size = g.weights.shape_of(f"{block}.ffn_down_shexp.weight")[-1]
        return WithSharedExpert(g, experts, shared_size, gated=False)(block, x)

    return layer
