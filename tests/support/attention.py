"""Attention's formula in float64, and random problems for GroupQueryAttention."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from support.harness import F16, assert_close
from support.single_node import ROUNDING, node_model, normal, wide

INPUTS = ["q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin", "positions", "bias", "sink"]
INPUTS += ["k_scale", "v_scale", "q_norm", "k_norm", "query_seqlens"]


CACHES = {"int8": np.int8, "int4": np.uint8, "e4m3": ml_dtypes.float8_e4m3fn}


def attend(q, k, v, scale=None, softcap=0, bias=0, sink=-np.inf):
    """[heads, tokens, size] each. `bias` is -inf for a hidden key. Seeing no key gives zeros."""
    k, v = (np.repeat(each, len(q) // len(each), 0) for each in (k, v))
    scores = q @ k.swapaxes(1, 2) * (scale or q.shape[2] ** -0.5)
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-1e300), sink)
    weights = np.exp(scores - peak)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True) + np.exp(sink - peak), 1e-300)


def quantize(values, scales, kind):
    if kind == "e4m3":
        return np.clip(values / scales, -448, 448).astype(CACHES[kind])
    if kind == "int8":
        return np.clip(np.rint(values / scales), -128, 127).astype(np.int8)
    codes = (np.clip(np.rint(values / scales), -8, 7) + 8).astype(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def codes_of(cache):
    """The numbers in a cache of any type, before their scales."""
    if cache.dtype != np.uint8:
        return wide(cache)
    return np.stack([cache & 15, cache >> 4], -1).reshape(*cache.shape[:-1], -1) - 8.0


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
    valid: tuple[int, ...] | None = None  # query_seqlens
    bias: tuple[int, int] | None = None  # its first two dimensions; 0 for the whole batch, or all heads
    cache: str | None = None  # a key of CACHES
    by_channel: bool = False

    def fresh(self, entry, total):
        return self.valid[entry] if self.valid else min(self.tokens, total)

    def held(self, length):
        """How many of `length` tokens the cache has."""
        if not self.attributes.get("sliding_window_cache"):
            return length
        while length > self.capacity:
            length -= self.capacity - self.attributes["local_window_size"] + 1
        return length

    def decode(self, x, name, cache):
        """`name` is "k" or "v"."""
        return codes_of(cache) * (x[f"{name}_scale"] if self.cache else 1)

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
                x[name][entry, :, self.held(total - self.fresh(entry, total)) :] = 0 if self.cache else np.nan
        for seed, name in enumerate("kv" if self.cache else ""):
            scales = np.random.default_rng(seed).uniform(
                3, 6, (self.kv_heads, 1, self.size) if self.by_channel else 1
            )
            x[f"{name}_scale"] = np.float32(scales / {"int8": 127, "int4": 7, "e4m3": 448}[self.cache])
            x[f"past_{name}"] = quantize(wide(x[f"past_{name}"]), x[f"{name}_scale"], self.cache)
        if self.valid:
            x["query_seqlens"] = np.int32(self.valid)
        if self.bias:
            x["bias"] = normal(
                (self.bias[0] or batch, self.bias[1] or self.heads, self.tokens, longest), self.dtype
            )
            x["bias"][..., 1::3] = -np.inf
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
        scores = [self.dtype] if self.attributes.get("qk_output") else []
        fixed |= self.quantization() | (
            {"kv_cache_bit_width": 4 if self.cache == "int4" else 8} if self.cache else {}
        )
        return node_model(
            operator,
            inputs,
            [self.dtype, *[CACHES.get(self.cache, self.dtype)] * 2, *scores],
            **fixed,
            **self.attributes,
            **keywords,
        )

    def quantization(self):
        kind = "PER_CHANNEL" if self.by_channel else "PER_TENSOR"
        return {"k_quant_type": kind, "v_quant_type": kind} if self.cache else {}

    def new_heads(self, x, name, entry, places):
        """[heads, tokens, size], normalized and rotated."""
        y = wide(x[name][entry, : len(places)])
        y = y.reshape(len(places), y.shape[1] // self.size, self.size).swapaxes(0, 1)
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
            first, second = (each + self.attributes.get("rotary_offset", 0) for each in (first, second))
            turned = (y[..., first] + 1j * y[..., second]) * (
                wide(x["cos"][rows]) + 1j * wide(x["sin"][rows])
            )
            y[..., first], y[..., second] = turned.real, turned.imag
        return y

    def attend(self, x, q, k, v, places, first=0, bias=0):
        """[tokens, width] for queries at `places`, and keys from position `first` on."""
        option = self.attributes.get
        age = places[:, None] - np.arange(first, first + k.shape[1])
        hidden = (age >= option("local_window_size", np.inf)) | (
            (age < 0) & bool(option("causal", option("is_causal", 1)))
        )
        sink = wide(x["sink"])[:, None, None] if self.sink else 0 if option("smooth_softmax") else -np.inf
        output = attend(
            q, k, v, option("scale"), option("softcap"), bias + np.where(hidden, -np.inf, 0), sink
        )
        return output.swapaxes(0, 1).reshape(len(places), self.heads * self.size)

    def formula(self, x, entry, stored=None):
        """The output's valid tokens, and the keys and values that the cache then holds. Queries see `stored`
        instead, if given: a quantized cache's rounding is checked apart from the attention."""
        total = int(x["last"][entry]) + 1
        before = total - self.fresh(entry, total)
        places, held = np.arange(before, total), self.held(before)
        q, k, v = (self.new_heads(x, name, entry, places) for name in "qkv")
        if held:
            k = np.concatenate([self.decode(x, "k", x["past_k"][entry, :, :held]), k], 1)
            v = np.concatenate([self.decode(x, "v", x["past_v"][entry, :, :held]), v], 1)
        bias = 0
        if "bias" in x:
            bias = wide(x["bias"][entry % len(x["bias"]), :, : len(places), before - held : total])
        output = self.attend(x, q, *(stored or (k, v)), places, before - held, bias)
        return output, k[:, -self.held(total) :], v[:, -self.held(total) :]

    def check_stored(self, x, name, cache, expected):
        """Returns the cache's numbers."""
        numbers = self.decode(x, name, cache)
        if not self.cache:
            assert_close(numbers, expected, ROUNDING[self.dtype] * (name == "k"))
            return numbers
        scales = x[f"{name}_scale"]
        least, most = {"int8": (-128, 127), "int4": (-8, 7), "e4m3": (-448, 448)}[self.cache]
        wanted = np.clip(expected / scales, least, most)
        half_step = np.maximum(abs(wanted) / 16, 2.0**-10) if self.cache == "e4m3" else 0.5
        assert (abs(numbers / scales - wanted) <= half_step + 2 * ROUNDING[self.dtype] * abs(wanted)).all()
        return numbers
