"""Embeddings of the n-grams that end with a token, which one layer adds to each of the residual streams."""

import numpy as np

from ..graph.builder import Builder
from ..graph.ngrams import NgramTable
from ..graph.nodes import onnx_type
from ..graph.values import Value
from ..sources.checks import Fields, require
from .convolution import convolve
from .gates import norm
from .stream import Stream, Sum

TABLE = "per_layer_token_embd.weight"


def _read_table(g: Builder, keys: Fields) -> NgramTable:
    size = keys.count("ple.ngram_size", least=2, most=8)
    heads = (size - 1) * keys.count("ple.heads_per_ngram", most=128)

    def numbers(key: str, count: int) -> tuple[int, ...]:
        values = keys.items(f"ple.{key}", int)
        require(
            len(values) == count and min(values) >= 0, f"ple.{key} must hold {count} numbers, none negative"
        )
        return tuple(values)

    offsets, sizes = numbers("head_offsets", heads), numbers("head_vocab_sizes", heads)
    rows, width = g.weights.shape_of(TABLE)[0], keys.count("embedding_length_per_layer_input")
    require(
        min(sizes) > 0 and max(map(sum, zip(offsets, sizes, strict=True))) <= rows,
        f"ple.head_offsets and ple.head_vocab_sizes must name ranges within the {rows} rows of {TABLE}",
    )
    multipliers, boundary = numbers("layer_multipliers", size), keys.count("ple.eos_token_id", least=0)
    return NgramTable(g.weights.take(TABLE, (rows, width)), multipliers, offsets, sizes, boundary)


def _decode_rows(g: Builder, table: NgramTable) -> Value:
    """A token's rows, side by side, are one row of the same format."""
    width = len(table.sizes) * table.tensor.shape[1]
    inputs = [
        g.input("ngram_rows", np.uint8, "tokens", table.token_bytes),
        g.input("order", np.int32, "tokens"),
    ]
    attributes = {"packed_type": table.tensor.type.id, "K": width, "output_dtype": onnx_type(g.dtype)}
    return Value(g.add("ai.spillway::GatherPacked", "ngram_embd", inputs, **attributes), width)


def _gate(g: Builder, name: str, query: Value, key: Value, value: Value) -> Value:
    """For each stream, the value times the sigmoid of the signed square root of query . key / sqrt(width)."""
    streams, width = query.width // value.width, value.width
    query_by_stream, key_by_stream = (
        g.reshape(f"{each.name}.streams", g.cast(f"{each.name}.float", each.name, np.float32), streams, width)
        for each in (query, key)
    )
    products = g.add("Mul", f"{name}.products", [query_by_stream, key_by_stream])
    dot = g.add("ReduceSum", f"{name}.dot", [products, g.constant(f"{name}.axes", [2], np.int64)])
    root = g.add("Sqrt", f"{name}.root", [g.add("Abs", f"{name}.size", [dot])])
    signed = g.add("Mul", f"{name}.signed", [root, g.add("Sign", f"{name}.sign", [dot])])
    scaled = g.add("Mul", f"{name}.scaled", [signed, g.constant(f"{name}.scale", width**-0.25, np.float32)])
    gates = g.cast(f"{name}.gates", g.add("Sigmoid", f"{name}.sigmoid", [scaled]), g.dtype)
    gated = g.add("Mul", f"{name}.streams", [gates, g.reshape(f"{name}.value", value.name, 1, width)])
    return Value(g.reshape(name, gated, query.width), query.width)


def add_ngram_embedding(g: Builder, keys: Fields, stream: Stream, block: str) -> None:
    """A stream takes the value as far as it agrees with a key of its own, and a convolution of that."""
    g.ngrams = table = _read_table(g, keys)
    streams, embedding = stream.streams, _decode_rows(g, table)
    query = stream.norm(f"{block}.ple_norm_query")
    key = g.linear(embedding, f"{block}.ple_key", query.width)
    key = norm(g, f"{block}.ple_norm_key", key.split(streams), stream.epsilon, weights="own")
    gated = _gate(
        g, f"{block}.ple_gated", query, key, g.linear(embedding, f"{block}.ple_value", stream.width)
    )
    normalized = norm(g, f"{block}.ple_norm_conv", gated.split(streams), stream.epsilon, weights="own")
    taps = keys.count("ple.conv_kernel", least=2, most=64)
    stream.add(Sum(gated, convolve(g, f"{block}.ple_conv1d", normalized, taps, dilation=table.reach + 1)))
