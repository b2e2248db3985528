"""Hyper-connections in which the streams are also mixed with each other, after each layer.

A Sinkhorn iteration makes that matrix's rows and columns sum to 1, so the streams neither grow nor fade.
"""

import numpy as np

from ..graph.builder import Builder
from ..graph.nodes import onnx_type
from ..graph.values import Value
from ..sources.checks import Fields
from .stream import Normalized, Residual, Stream

_MIXERS = {"attn_norm": "hc_attn", "ffn_norm": "hc_ffn"}  # by the norm that follows


class SinkhornStream(Stream):
    """Each stream begins as the embedding.

    With `own_head`, the model ends with a learned sum of them, and a layer for multi-token prediction has
    such streams too. Otherwise it ends with their mean, and that layer has one plain stream.
    """

    def __init__(self, g: Builder, keys: Fields, *, own_head: bool) -> None:
        super().__init__(g, keys, streams=keys.count("hyper_connection.count", least=2, most=8))
        self._keys, self._own_head, self._weights = keys, own_head, ""
        self._iterations = keys.count("hyper_connection.sinkhorn_iterations", most=1000)
        self._floor = keys.positive("hyper_connection.epsilon")

    def norm(self, name: str, weight: str = "") -> Normalized:
        if self.streams == 1:
            return super().norm(name, weight)
        g, together = self._g, self._update(name)
        weight = weight or g.vector(f"{name}.weight", self.width)
        block, _, kind = name.rpartition(".")
        if kind in _MIXERS:
            logits = self._logits(f"{block}.{_MIXERS[kind]}", together, self.streams * (2 + self.streams), 3)
        else:
            logits = self._logits("output_hc", together, self.streams, 1) if self._own_head else []
        total, self._weights = f"{name}.residual", f"{name}.stream_weights"
        g.add(
            "ai.spillway::StreamCollapse",
            name,
            [self._residual, weight, *logits],
            total,
            self._weights,
            iterations=self._iterations,
            floor=self._floor,
            **self._attributes(),
        )
        again = Residual(g, self._keys, Value(total, self.width)).norm(f"{name}.again", weight)
        return Normalized(name, self.width, norm=name, residual=total, plain_norm=again.name)

    def _attributes(self) -> dict[str, float]:
        return {
            "to": onnx_type(self._g.dtype),
            "streams": self.streams,
            "width": self.width,
            "epsilon": self.epsilon,
        }

    def _update(self, name: str) -> Value:
        """Adds the latest layer's result. Returns the norm of all the streams together."""
        first, second, gate = self._added
        assert not gate
        total = Value(f"{name}.streams", self.streams * self.width)
        inputs = [self._residual, first and self._weights, first, second]
        together = self._g.add(
            "ai.spillway::StreamUpdate", f"{name}.together", inputs, total.name, **self._attributes()
        )
        self.restart(total)
        self._note_input(name, total)
        return Value(together, total.size)

    def _logits(self, name: str, together: Value, count: int, kinds: int) -> list[str]:
        """With their scales and their bias."""
        g = self._g
        logits = g.linear(together, f"{name}_fn", count, float_output=1)
        return [logits.name, g.vector(f"{name}_scale.weight", kinds), g.vector(f"{name}_base.weight", count)]

    def pass_on(self, last: Value, name: str) -> Value:
        if not self._own_head:
            self.streams = 1
            return super().pass_on(last, name)
        g, stored = self._g, self._g.weights.take(f"{name}.weight", (self.width,))
        shape = (self.streams * self.width,)
        weight = g.computed(stored.name, lambda: np.tile(stored.decode(), self.streams), shape, np.float32)
        return Residual(g, self._keys, Value(self._residual, self.width), streams=self.streams).norm(
            name, weight
        )
