"""GroupQueryAttention: random problems and the formula in float64."""

from dataclasses import dataclass, field

import numpy as np

from harness import F16
from single_node import node_model, normal, wide

INPUTS = ["q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin", "positions", "bias", "sink"]
INPUTS += ["k_scale", "v_scale", "q_norm", "k_norm", "query_seqlens"]


@dataclass
class Problem:
    tokens: int
    totals: tuple[int, ...]  # each batch entry's length after the step
    capacity: int | None = None  # of the past; by default, just what it holds
    heads: int = 8
    kv_heads: int = 2
    size: int = 64
    dtype: np.dtype = F16
    pairs: int = 0
    packed: bool = False
    norm: bool = False
    sink: bool = False
    attributes: dict = field(default_factory=dict)

    def inputs(self):
        """Cache rows that hold no token are NaN."""
        batch, longest = len(self.totals), max(*self.totals, self.tokens)
        capacity = longest - self.tokens if self.capacity is None else self.capacity
        shapes = {"q": (batch, self.tokens, self.heads * self.size)}
        shapes |= dict.fromkeys("kv", (batch, self.tokens, self.kv_heads * self.size))
        shapes |= dict.fromkeys(["past_k", "past_v"], (batch, self.kv_heads, capacity, self.size))
        shapes |= dict.fromkeys(["q_norm", "k_norm"] if self.norm else [], self.size)
        shapes |= {"sink": self.heads} if self.sink else {}
        x = {name: normal(shape, self.dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}
        for entry, total in enumerate(self.totals):
            for name in ("past_k", "past_v"):
                x[name][entry, :, max(total - self.tokens, 0) :] = np.nan
        if self.pairs:
            angles = 3 * normal((max(longest, capacity) + 9, self.pairs), np.float64)
            x |= {"cos": np.cos(angles).astype(self.dtype), "sin": np.sin(angles).astype(self.dtype)}
        return x | {"last": np.int32(self.totals) - 1, "total": np.int32([longest])}

    def model(self, x, **keywords):
        if self.packed:
            x = x | {"q": np.concatenate([x["q"], x["k"], x["v"]], -1), "k": None, "v": None}
        inputs = [x.get(name) for name in INPUTS]
        while inputs[-1] is None:
            inputs.pop()
        fixed = {"num_heads": self.heads, "kv_num_heads": self.kv_heads, "do_rotary": int(self.pairs > 0)}
        operator = "com.microsoft::GroupQueryAttention"
        return node_model(operator, inputs, [self.dtype] * 3, **fixed, **self.attributes, **keywords)

    def _new_heads(self, x, name, entry, places):
        """[heads, tokens, size], normalized and rotated."""
        y = wide(x[name][entry, : len(places)]).reshape(len(places), -1, self.size).swapaxes(0, 1)
        if self.norm and name != "v":
            epsilon = self.attributes.get(
                f"{name}_norm_epsilon", self.attributes.get("qk_norm_epsilon", 1e-6)
            )
            y = y / np.sqrt(np.mean(y**2, -1, keepdims=True) + epsilon) * wide(x[f"{name}_norm"])
        if self.pairs and name != "v":
            rows = x["positions"][entry, : len(places)] if "positions" in x else places
            first = np.arange(self.pairs)
            interleaved = self.attributes.get("rotary_interleaved")
            first, second = (2 * first, 2 * first + 1) if interleaved else (first, first + self.pairs)
            turned = (y[..., first] + 1j * y[..., second]) * (
                wide(x["cos"][rows]) + 1j * wide(x["sin"][rows])
            )
            y[..., first], y[..., second] = turned.real, turned.imag
        return y

    def formula(self, x, entry):
        """The output's valid tokens, and the keys and values that the cache then holds."""
        option, total = self.attributes.get, int(x["last"][entry]) + 1
        places = np.arange(max(total - self.tokens, 0), total)
        q, k, v = (self._new_heads(x, name, entry, places) for name in "qkv")
        if places[0] > 0:
            k = np.concatenate([wide(x["past_k"][entry, :, : places[0]]), k], 1)
            v = np.concatenate([wide(x["past_v"][entry, :, : places[0]]), v], 1)
        q = q.reshape(self.kv_heads, -1, len(places), self.size)
        scores = q @ k[:, None].swapaxes(2, 3) * option("scale", self.size**-0.5)
        if cap := option("softcap"):
            scores = cap * np.tanh(scores / cap)
        if option("causal", 1):
            age = places[:, None] - np.arange(total)
            scores[..., (age < 0) | (age >= option("local_window_size", total))] = -np.inf
        sink = 0 if option("smooth_softmax") else -np.inf
        sink = wide(x["sink"]).reshape(self.kv_heads, -1, 1, 1) if self.sink else sink
        peak = np.maximum(scores.max(-1, keepdims=True), sink)
        weights = np.exp(scores - peak)
        output = weights @ v[:, None] / (weights.sum(-1, keepdims=True) + np.exp(sink - peak))
        return output.transpose(2, 0, 1, 3).reshape(len(places), -1), k, v
