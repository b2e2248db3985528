"""The residual stream, from the embedding to the logits. It is float32, whatever the activations are."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from ..graph.builder import Builder, Matrix
from ..graph.nodes import onnx_type
from ..graph.values import Value
from ..sources.checks import Fields, require
from ..sources.gguf_file import MOST_ENTRIES, Tensor


@dataclass(frozen=True)
class Normalized(Value):
    """An RMS norm of the stream.

    It tells what it was made of, for a router that would not have it rounded.
    """

    residual: str = ""
    weight: str = ""
    epsilon: float = 0.0

    def take_as(self, g: Builder, dtype: DTypeLike) -> None:
        """For a layer that works in a type of its own. No other may read this norm."""
        g.change(self.name, to=onnx_type(dtype))


@dataclass(frozen=True)
class Sum:
    """A layer's result that is `first + second * sigmoid(gate)`. The next norm adds it up."""

    first: Value
    second: Value
    gate: Value | None = None


def read_epsilon(keys: Fields) -> float:
    return keys.positive("attention.layer_norm_rms_epsilon")


def _times(scale: float, factor: Tensor | None) -> float:
    return scale * float(factor.decode()[0]) if factor else scale


class Stream:
    """A family alternates `norm` and `add` for each of `blocks`, and then calls `finish`."""

    def __init__(
        self, g: Builder, keys: Fields, embedding_scale: float = 1.0, branch_scale: float = 1.0
    ) -> None:
        self._g, self._epsilon, self._branch_scale = g, read_epsilon(keys), branch_scale
        self._width = keys.count("embedding_length")
        self.blocks = self._read_blocks(keys)

        vocabulary = keys.count("vocab_size", g.weights.shape_of("token_embd.weight")[0], most=MOST_ENTRIES)
        self._table = g.weights.matrix("token_embd.weight", (vocabulary, self._width))
        self._residual = g.add(
            "ai.spillway::GatherPacked",
            "token_embd",
            [g.packed(self._table), g.input("tokens", np.int32, "tokens")],
            packed_type=self._table.type.id,
            K=self._width,
            output_dtype=TensorProto.FLOAT,
        )
        # What the next norm has yet to apply.
        self._scale = embedding_scale
        self._added: list[str] = []
        self._factor: Tensor | None = None

    def _read_blocks(self, keys: Fields) -> list[str]:
        """The last ones may be for multi-token prediction, and are not run."""
        count, weights = keys.count("block_count", most=4096), self._g.weights
        layers = count - keys.count("nextn_predict_layers", 0, least=0, most=count - 1)
        require(
            layers == count or "blk.0.attn_norm.weight" in weights,
            "this file holds only a model's layers for multi-token prediction",
        )
        for layer in range(layers, count):
            weights.ignore(f"blk.{layer}.")
        self._g.footprint.layers = layers
        return [f"blk.{layer}" for layer in range(layers)]

    def norm(self, name: str, weight: str = "") -> Normalized:
        """`weight` names a constant, to take in place of the file's tensor."""
        g, total = self._g, f"{name}.residual"
        weight = weight or g.vector(f"{name}.weight", self._width)
        g.add(
            "ai.spillway::ResidualNorm",
            name,
            [self._residual, weight, *self._added],
            total,
            to=onnx_type(g.dtype),
            epsilon=self._epsilon,
            residual_scale=partial(_times, self._scale, self._factor),
            branch_scale=partial(_times, self._branch_scale, self._factor),
        )
        self._residual, self._scale, self._added, self._factor = total, 1.0, [], None
        return Normalized(name, self._width, residual=total, weight=weight, epsilon=self._epsilon)

    def add(self, branch: Value | Sum) -> None:
        assert not self._added, "each branch needs a norm after it"
        parts = [branch.first, branch.second, branch.gate] if isinstance(branch, Sum) else [branch]
        self._added = [part.name if part else "" for part in parts]

    def add_normalized(self, branch: Value, name: str) -> None:
        """After an RMS norm with the weights of this name. Its result stays in float32."""
        self.add(branch)
        self._added += ["", "", self._g.vector(f"{name}.weight", self._width)]

    def multiply(self, name: str) -> None:
        """The whole stream, after `add`, by the number that the file may have under this name."""
        self._factor = self._g.weights.optional(f"{name}.weight", (1,))

    def finish(self, logit_divisor: float = 1.0, cap: float = 0.0) -> None:
        """With a `cap`, the logits are cap * tanh(logits / cap)."""
        g, last = self._g, self.norm("output_norm")
        wanted = Value(
            g.add("Gather", "wanted", [last.name, g.input("rows", np.int32, "rows")], axis=0), last.size
        )
        name = "uncapped" if cap else "logits"
        if "output.weight" in g.weights:
            own = g.matrix("output", self._table.shape)
            head = Matrix(name, own.weight, own.bias, own.scale)
            g.footprint.looked_up_bytes = self._table.size
        else:  # a tied head is the embedding's own initializer, so that the device holds it once
            head = Matrix(name, self._table)
        logits = g.product(wanted, head, 1 / logit_divisor / (cap or 1), float_output=1)
        if cap:
            inputs = [g.add("Tanh", "capped", [logits.name]), g.constant("cap", [cap], np.float32)]
            logits = Value(g.add("Mul", "logits", inputs), logits.size)
        g.finish(logits)
