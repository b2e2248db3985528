"""The residual stream, from the embedding to the logits. It is float32, whatever the activations are."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from ..graph.builder import Builder, Ends, Matrix
from ..graph.nodes import onnx_type
from ..graph.values import Value
from ..sources.checks import Fields, require
from ..sources.gguf_file import MOST_ENTRIES, Tensor
from .gates import norm, norm_weights


@dataclass(frozen=True)
class Normalized(Value):
    """What a layer takes from the stream."""

    norm: str = ""  # the node that gives it its type
    residual: str = ""  # what it is the RMS norm of, if it is just that
    plain_norm: str = ""  # a ResidualNorm that computes it, and that a router can join

    def take_as(self, g: Builder, dtype: DTypeLike) -> None:
        """For a layer that works in a type of its own. No other may read this norm."""
        g.change(self.norm, to=onnx_type(dtype))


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


def embed(g: Builder, table: Tensor) -> Value:
    inputs = [g.packed(table), g.input("tokens", np.int32, "tokens")]
    attributes = {"packed_type": table.type.id, "K": table.shape[1], "output_dtype": TensorProto.FLOAT}
    return Value(g.add("ai.spillway::GatherPacked", "token_embd", inputs, **attributes), table.shape[1])


def add_logits(g: Builder, x: Value, head: Matrix, factor: float = 1.0, cap: float = 0.0) -> Value:
    """Of the rows that are wanted. With a `cap`, they are cap * tanh(logits / cap)."""
    wanted = Value(g.add("Gather", "wanted", [x.name, g.input("rows", np.int32, "rows")], axis=0), x.size)
    head = replace(head, name="uncapped" if cap else "logits")
    logits = g.product(wanted, head, factor / (cap or 1), float_output=1)
    if not cap:
        return logits
    inputs = [g.add("Tanh", "capped", [logits.name]), g.constant("cap", [cap], np.float32)]
    return Value(g.add("Mul", "logits", inputs), logits.size)


class Residual:
    """A sum that begins as `start` times `scale`. Calls of `norm` and `add` alternate.

    With several `streams`, each has a sum and a norm of its own. They lie side by side.
    """

    def __init__(
        self,
        g: Builder,
        keys: Fields,
        start: Value,
        scale: float = 1.0,
        branch_scale: float = 1.0,
        streams: int = 1,
    ) -> None:
        self._g, self.epsilon, self._branch_scale = g, read_epsilon(keys), branch_scale
        self.width, self.streams = start.width, streams
        self.restart(start, scale)

    def restart(self, start: Value, scale: float = 1.0) -> None:
        self._residual = start.name
        # What the next norm has yet to apply.
        self._scale = scale
        self._added = ["", "", ""]
        self._branch_weight = self._shares = ""
        self._factor: Tensor | None = None

    def norm(self, name: str, weight: str = "") -> Normalized:
        """`weight` names a constant, to take in place of the file's tensor."""
        g, total = self._g, Value(f"{name}.residual", self.streams * self.width)
        weight = weight or norm_weights(g, name, self.streams, self.width, flat=True)
        g.add(
            "ai.spillway::ResidualNorm",
            name,
            [self._residual, weight, *self._added, self._branch_weight, self._shares],
            total.name,
            to=onnx_type(g.dtype),
            epsilon=self.epsilon,
            streams=self.streams,
            residual_scale=partial(_times, self._scale, self._factor),
            branch_scale=partial(_times, self._branch_scale, self._factor),
        )
        is_plain = self.streams == 1 and not self._branch_weight
        self.restart(total)
        return Normalized(
            name, total.size, norm=name, residual=total.name, plain_norm=name if is_plain else ""
        )

    def add(self, branch: Value | Sum) -> None:
        assert not self._added[0], "each branch needs a norm after it"
        parts = (
            [branch.first, branch.second, branch.gate] if isinstance(branch, Sum) else [branch, None, None]
        )
        self._added = [part.name if part else "" for part in parts]

    def add_normalized(self, branch: Value, name: str) -> None:
        """After an RMS norm with the weights of this name. Its result stays in float32."""
        self.add(branch)
        self._branch_weight = self._g.vector(f"{name}.weight", self.width)

    def multiply(self, name: str) -> None:
        """The whole stream, after `add`, by the number that the file may have under this name."""
        self._factor = self._g.weights.optional(f"{name}.weight", (1,))


class Stream(Residual):
    """A family alternates `norm` and `add` for each of `blocks`, and then calls `finish`."""

    def __init__(
        self,
        g: Builder,
        keys: Fields,
        embedding_scale: float = 1.0,
        branch_scale: float = 1.0,
        streams: int = 1,
    ) -> None:
        self.blocks = _read_blocks(g, keys)
        vocabulary = keys.count("vocab_size", g.weights.shape_of("token_embd.weight")[0], most=MOST_ENTRIES)
        self._table = g.weights.matrix("token_embd.weight", (vocabulary, keys.count("embedding_length")))
        self.embedding = embed(g, self._table)
        super().__init__(g, keys, self.embedding, embedding_scale, branch_scale, streams)
        g.footprint.stream_width = streams * self.width

    def norm(self, name: str, weight: str = "") -> Normalized:
        x = super().norm(name, weight)
        self._note_input(name, Value(x.residual, x.size))
        return x

    def _note_input(self, name: str, total: Value) -> None:
        """If the norm of this name is the first of a layer, or the last of all."""
        entered = self._g.layer_inputs
        following = f"blk.{len(entered)}." if len(entered) < len(self.blocks) else "output"
        if name.startswith(following):
            entered.append(total.split(self.streams))

    def read_out(self, prediction_block: str = "") -> Value:
        """What the head takes: the model's, or that of its layer for multi-token prediction."""
        own = f"{prediction_block}.nextn.shared_head_norm"
        return self.norm(own if f"{own}.weight" in self._g.weights else "output_norm")

    def pass_on(self, last: Value, name: str) -> Value:
        """What a layer for multi-token prediction takes after `read_out`, through the norm of this name."""
        return norm(self._g, name, last, self.epsilon)

    def finish(self, logit_divisor: float = 1.0, cap: float = 0.0) -> Value:
        """Returns what the head takes."""
        g, last = self._g, self.read_out()
        if "output.weight" in g.weights:
            head = g.matrix("output", self._table.shape)
            g.footprint.looked_up_bytes = self._table.size
        else:  # a tied head is the embedding's own initializer, so that the device holds it once
            head = Matrix("output", self._table)
        g.finish(add_logits(g, last, head, 1 / logit_divisor, cap), Ends(self._table, head))
        return last


def _read_blocks(g: Builder, keys: Fields) -> list[str]:
    """Without the last ones, if those are for multi-token prediction."""
    count = keys.count("block_count", most=4096)
    layers = count - keys.count("nextn_predict_layers", 0, least=0, most=count - 1)
    require(
        layers == count or g.weights.has_any("blk.0."),
        "this file holds only a model's layers for multi-token prediction",
    )
    for layer in range(layers, count):
        g.weights.ignore(f"blk.{layer}.")
    g.footprint.layers = layers
    return [f"blk.{layer}" for layer in range(layers)]
