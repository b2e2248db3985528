"""How a token's experts are chosen, and how much each of them weighs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..graph.builder import Builder
from ..graph.footprint import Ranking
from ..graph.values import Value
from ..sources.checks import Fields, require
from ..sources.gguf_file import Tensor
from .stream import Normalized

SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4  # GGUF's numbers for them, in `expert_gating_func`
_MOST_GROUPS = 32
_NORM_INPUTS = 7  # that a ResidualNorm can have


@dataclass(frozen=True)
class Routes:
    logits: Value
    choice_bias: str
    ranking: Ranking
    attributes: dict[str, Any]  # of the experts' node
    mixing: str = ""  # the experts' weights, where the logits only rank them


Routing = Callable[[Builder, str, Normalized, int], Routes]  # takes the block's name, and how many experts


def _add_logits(g: Builder, block: str, x: Normalized, experts: int) -> str:
    name = f"{block}.ffn_gate_inp"
    weight = g.weights.matrix(f"{name}.weight", (experts, x.width))
    bias = g.decoded(g.weights.optional(f"{name}.bias", (experts,)), np.float32)
    inputs, shape = [g.packed(weight), bias], g.shape_attributes(weight)
    if x.plain_norm:
        return g.extend(x.plain_norm, "ai.spillway::Router", _NORM_INPUTS, inputs, name, **shape)
    return g.add("ai.spillway::Dense", name, [x.name, *inputs], float_output=1, **shape)


@dataclass(frozen=True)
class Router:
    """An expert weighs the softmax of its logit, or the sigmoid.

    With the sigmoid, a learned bias counts in the choice, but not in the weight. The experts may then form
    groups, of which a token uses only the `open_groups` whose two best experts score highest together.
    """

    sigmoid: bool = False
    scale: float = 1.0  # of the weights, once they are normalized
    groups: int = 1
    open_groups: int = 1

    def __call__(self, g: Builder, block: str, x: Normalized, experts: int) -> Routes:
        name = _add_logits(g, block, x, experts)
        choice_bias = g.weights.take(f"{block}.exp_probs_b.bias", (experts,)) if self.sigmoid else None
        attributes = {
            "sigmoid": int(self.sigmoid),
            "routed_scaling_factor": self.scale,
            "groups": self.groups,
            "open_groups": self.open_groups,
        }
        return Routes(
            Value(name, experts),
            g.decoded(choice_bias, np.float32),
            partial(self._rank, choice_bias),
            attributes,
        )

    def _rank(self, bias: Tensor | None, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if not bias:
            return logits
        scores = (np.exp(-np.logaddexp(0, -logits)) + bias.decode()).reshape(len(logits), self.groups, -1)
        group_scores = np.sort(scores)[..., -2:].sum(-1)
        closed = np.argsort(-group_scores, kind="stable")[:, self.open_groups :]
        np.put_along_axis(scores, closed[..., None], -np.inf, axis=1)
        return np.reshape(scores, logits.shape)


def read_sigmoid_router(keys: Fields, scale: float = 1.0) -> Router:
    keys.allow("expert_gating_func", 0, SIGMOID)
    groups = max(keys.count("expert_group_count", 1, least=0, most=_MOST_GROUPS), 1)
    open_groups = keys.count("expert_group_used_count", groups, least=0, most=groups) or groups
    if open_groups == groups:
        return Router(True, scale)
    size, rest = divmod(keys.count("expert_count"), groups)
    require(
        size >= 2 and not rest,
        f"expert_group_count is {groups}, which does not divide the experts into pairs or more",
    )
    require(
        open_groups * size >= keys.count("expert_used_count"),
        f"expert_group_used_count is {open_groups}, but those groups hold fewer experts than a token uses",
    )
    return Router(True, scale, groups, open_groups)


class HashingRouter:
    """An expert weighs the square root of its logit's softplus, and a learned bias counts in the choice.

    In the first layers, a table names the experts of each token of the vocabulary instead.
    """

    def __init__(self, keys: Fields, vocabulary: int) -> None:
        keys.allow("expert_gating_func", ROOT_SOFTPLUS)
        self._hashed = {f"blk.{layer}" for layer in range(keys.count("hash_layer_count", 0, 0, 4096))}
        self._table_shape = vocabulary, keys.count("expert_used_count")
        self._scale = keys.positive("expert_weights_scale", 1.0)

    def __call__(self, g: Builder, block: str, x: Normalized, experts: int) -> Routes:
        name, inputs = f"{block}.route_scores", [_add_logits(g, block, x, experts)]
        g.weights.ignore(f"{block}.exp_probs_b_vl.")  # for the tokens of images
        if block in self._hashed:
            inputs += ["", self._table(g, block, experts), g.input("tokens", np.int32, "tokens")]
        else:
            inputs.append(g.vector(f"{block}.exp_probs_b.bias", experts))
        g.add("ai.spillway::RouteScores", name, inputs, f"{name}.mixing")
        attributes = {"routed_scaling_factor": self._scale}
        return Routes(Value(name, experts), "", lambda scores: scores, attributes, f"{name}.mixing")

    def _table(self, g: Builder, block: str, experts: int) -> str:
        stored = g.weights.integers(f"{block}.ffn_gate_tid2eid.weight", self._table_shape)

        def read() -> NDArray[np.int32]:
            ids = stored.read().view(np.int32)
            require(
                ((ids >= 0) & (ids < experts)).all(), f"tensor {stored.name} names experts that do not exist"
            )
            return ids

        return g.computed(stored.name, read, stored.shape, np.int32)
