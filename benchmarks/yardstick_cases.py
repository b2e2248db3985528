"""The yardstick's rows, and the model and routes of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from random_weights import BF16, F16, FORMATS, Array, Pool, int4_pools, random_blocks

Row = dict[str, Any]
SEED_SHAPES = ((3072, 1024), (3072, 3072), (3072, 8192), (8192, 3072), (3072, 32000), (4096, 256))
MAX_NODES = 500
COLD_BYTES = 400e6  # eight times an H100's L2 cache
EXPERTS, TOP_K = 128, 8


def onnx_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def make_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Builder:
    """A graph whose weights are 4096-aligned external data. An existing data file is reused."""

    def __init__(self, data: Path) -> None:
        self.graph = onnx.GraphProto(name="yardstick")
        self.rng = np.random.default_rng(0)
        self.data, self.size = data, 0
        self._parts: list[tuple[int, int, Pool]] = []

    def input(self, name: str, dtype: Any, *shape: int) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def output(self, name: str, dtype: Any, *shape: int) -> str:
        self.graph.output.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def constant(self, name: str, value: Array) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def weight(self, name: str, pool: Pool, *shape: int) -> str:
        offset, length = -(-self.size // 4096) * 4096, math.prod(shape) * pool.dtype.itemsize
        tensor = self.graph.initializer.add(name=name, data_type=onnx_type(pool.dtype), dims=shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", self.data.name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        self._parts.append((offset, length, pool))
        self.size = offset + length
        return name

    def node(self, op: str, ins: Sequence[str], outs: Sequence[str], **attrs: Any) -> None:
        name = f"{outs[0]}/{op}"
        self.graph.node.append(helper.make_node(op, ins, outs, name, None, "com.microsoft", **attrs))

    def save(self, path: Path) -> None:
        if not (self.data.exists() and self.data.stat().st_size == self.size):
            with self.data.open("wb") as file:
                for offset, length, pool in self._parts:
                    file.seek(offset)
                    file.writelines(pool.take(length))
        onnx.save(make_model(self.graph), path)


def build_matmul(b: Builder, small: bool, fmt: str, m: int, k: int, n: int, hot: bool) -> Row:
    """Nodes with an input and an output each, so that none can be merged or dropped."""
    make: Callable[[int], list[str]]
    if fmt == "int4":
        codes, scales = int4_pools(b.rng, F16)
        op, dtype, size = "MatMulNBits", F16, n * k // 32 * 18
        attrs = {"bits": 4, "block_size": 32}

        def make(i: int) -> list[str]:
            return [b.weight(f"w{i}", codes, n, k // 32, 16), b.weight(f"s{i}", scales, n, k // 32)]
    else:
        f = FORMATS[fmt]
        blocks = Pool(random_blocks(b.rng, f, Pool.ITEMS))
        op, dtype, size = "MatMulPacked", BF16, n * k // f.elements * f.bytes
        attrs = {"packed_type": f.id}

        def make(i: int) -> list[str]:
            return [b.weight(f"w{i}", blocks, n, size // n)]

    limit = 3 if small else MAX_NODES if m <= 8 else 24
    distinct = 1 if hot else min(limit, math.ceil(COLD_BYTES / size))
    nodes = limit if hot else min(limit, 5 * distinct)  # five laps amortize the cost of one Run
    weights = [make(i) for i in range(distinct)]
    for i in range(nodes):
        x, y = b.input(f"x{i}", dtype, m, k), b.output(f"y{i}", dtype, m, n)
        b.node(op, [x, *weights[i % distinct]], [y], K=k, N=n, **attrs)
    return {"nodes": nodes, "node_bytes": size, "node_flop": 2 * m * k * n, "weight_bytes": b.size}


def build_gqa(b: Builder, small: bool, tokens: int, context: int, page: int = 0, int8: bool = False) -> Row:
    """With a `page` size the operator is PagedAttention, and its pages are shuffled."""
    heads, kv_heads, width = 32, 4, 128
    cache_type = np.dtype(np.int8) if int8 else F16
    size = 2 * kv_heads * context * width * cache_type.itemsize
    least = 16 if size < COLD_BYTES else 8
    nodes = 2 if small else max(least, math.ceil(COLD_BYTES / size)) if tokens == 1 else least
    attrs: Row = {"num_heads": heads, "kv_num_heads": kv_heads}
    if page:
        op, rows, cache = "PagedAttention", [tokens], (context // page, page, kv_heads, width)
        lengths = {
            "starts": [0, tokens],
            "pasts": [context - tokens],
            "table": b.rng.permutation(cache[0])[None],
        }
        rest = [b.constant(name, np.array(value, np.int32)) for name, value in lengths.items()]
    else:
        op, rows, cache = "GroupQueryAttention", [1, tokens], (1, kv_heads, context, width)
        rest = [b.input("seqlens_k", np.int32, 1), b.constant("total", np.array([context], np.int32))]
    if int8:
        rest += [""] * (6 if page else 5) + [b.constant("scale", np.ones(1, np.float32))] * 2
        attrs |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"} | (
            {} if page else {"kv_cache_bit_width": 8}
        )
    for i in range(nodes):
        ins = [b.input(f"q{i}", F16, *rows, heads * width)]
        ins += [b.input(f"{x}{i}", F16, *rows, kv_heads * width) for x in "kv"]
        ins += [b.input(f"past_{x}{i}", cache_type, *cache) for x in "kv"]
        outs = [b.output(f"y{i}", F16, *rows, heads * width)]
        outs += [b.output(f"present_{x}{i}", cache_type, *cache) for x in "kv"]
        b.node(op, [*ins, *rest], outs, **attrs)
    visible = tokens * context - tokens * (tokens - 1) // 2  # causal query-key pairs
    return {"nodes": nodes, "node_bytes": size, "node_flop": 4 * visible * heads * width}


def build_sparse(b: Builder, small: bool, tokens: int, context: int) -> Row:
    """`build_gqa`'s heads. A node is an indexer, of 2,048 keys in blocks of 4, and attention to those."""
    heads, kv_heads, width, ratio, budget = 32, 4, 128, 4, 2048
    nodes, past, entries = 2 if small or tokens > 1 else 8, context - tokens, context // ratio
    lengths = {"starts": [0, tokens], "past": [past], "lengths": [divmod(past, ratio)], "total": [context]}
    starts, pasts, held, total = (b.constant(name, np.int32(value)) for name, value in lengths.items())
    norm, last = b.constant("norm", np.ones(width, F16)), b.input("seqlens_k", np.int32, 1)
    tables = [b.input(name, F16, context, width // 4) for name in ("cos", "sin")]
    policy = {
        "policy_mode": "qsa",
        "compress_ratio": ratio,
        "token_budget": budget,
        "state_capacity": entries,
    }

    def state(name: str, *shape: int) -> tuple[str, str]:
        return b.input(f"past_{name}", F16, *shape), b.output(f"present_{name}", F16, *shape)

    for i in range(nodes):
        keys, buffer = state(f"keys{i}", 1, entries, width), state(f"buffer{i}", 1, 2 * ratio - 1, width)
        ins = [b.input(f"iq{i}", F16, tokens, 4 * width), b.input(f"ik{i}", F16, tokens, width), norm, norm]
        ins += [*tables, starts, pasts, "", "", "", "", keys[0], buffer[0], "", held]
        choice = [f"chosen{i}", f"counts{i}"]
        outs = [*choice, keys[1], buffer[1], "", b.output(f"present_lengths{i}", np.int32, 1, 2)]
        b.node("PackedSparseAttentionIndexer", ins, outs, **policy)
        k, v = (state(f"{x}{i}", 1, kv_heads, context, width) for x in "kv")
        ins = [b.input(f"{x}{i}", F16, 1, tokens, (heads if x == "q" else kv_heads) * width) for x in "qkv"]
        ins += [k[0], v[0], "", "", *choice, last, total]
        outs = [b.output(f"y{i}", F16, 1, tokens, heads * width), k[1], v[1]]
        b.node("DynamicSparseAttention", ins, outs, num_heads=heads, kv_num_heads=kv_heads)
    size = (entries + 2 * kv_heads * budget) * width * F16.itemsize
    return {
        "nodes": nodes,
        "node_bytes": size,
        "node_flop": 4 * tokens * width * (2 * entries + heads * budget),
    }


def build_moe(b: Builder, small: bool, fmt: str, tokens: int) -> Row:
    """Qwen3-30B-A3B's expert layers, each followed by a fused residual add and RMS norm."""
    layers, hidden, inter = (2, 256, 256) if small else (24, 2048, 768)
    codes, scales = int4_pools(b.rng, BF16, hidden**-0.5)
    packed = FORMATS.get(fmt, FORMATS["Q4_0"])
    blocks = Pool(random_blocks(b.rng, packed, Pool.ITEMS, hidden**-0.5))
    gain = b.constant("gain", np.ones(hidden, BF16))
    attrs: Row = {"k": TOP_K, "activation_type": "swiglu", "normalize_routing_weights": 1}
    x = b.input("x", BF16, tokens, hidden)
    for i in range(layers):
        at = f"model.layers.{i}.mlp"
        ins = [x, b.input(f"logits{i}", BF16, tokens, EXPERTS)]
        if fmt == "int4":
            for fc, n, k in (("fc1", 2 * inter, hidden), ("fc2", hidden, inter)):
                ins += [b.weight(f"{at}.{fc}", codes, EXPERTS, n, k // 2)]
                ins += [b.weight(f"{at}.{fc}_scales", scales, EXPERTS, n, k // 32), ""]
            layout = {"expert_weight_bits": 4, "block_size": 32, "weights_prepacked": 1}
            b.node("QMoE", ins[:-1], [at], quant_type="int", swiglu_fusion=1, **layout, **attrs)
        else:
            for fc, n, k in (("gate", inter, hidden), ("up", inter, hidden), ("down", hidden, inter)):
                ins.append(b.weight(f"{at}.{fc}", blocks, EXPERTS, n, k // packed.elements * packed.bytes))
                attrs[f"{fc}_type"] = FORMATS[fmt].id
            b.node("MoEPacked", ins, [at], **attrs)
        y = b.output("y", BF16, tokens, hidden) if i == layers - 1 else f"h{i}"
        b.node("SkipSimplifiedLayerNormalization", [at, x, gain], [y], epsilon=1e-6)
        x = y
    return {"layers": layers, "weight_bytes": b.size}


def load_routes(path: str | None) -> tuple[Array, Array]:
    """Expert ids and mixing weights [tokens, 24, 8] over 128 experts, widened from a 32-expert
    trace: stream j starts j quarters in, owns experts 32j..32j+31 and gives its top two."""
    if path:
        with np.load(path) as trace:
            ids, weights = trace["experts"].astype(np.int64), trace["weights"].astype(np.float32)
    else:  # uniform, with neither skew nor locality
        rng = np.random.default_rng(0)
        ids, weights = rng.random((2048, 24, 32)).argsort()[..., :8], rng.random((2048, 24, 8))
    if ids.shape != weights.shape or ids.shape[1:] != (24, 8) or len(ids) < 4 or ids.max() > 31:
        raise ValueError(f"routes must be [tokens, 24, 8] with ids below 32, got {ids.shape}")
    best = np.argsort(-weights, kind="stable")[..., :2]
    ids, weights = np.take_along_axis(ids, best, -1), np.take_along_axis(weights, best, -1)
    shifts = [-(j * len(ids) // 4) for j in range(4)]
    return (
        np.concatenate([np.roll(ids, s, 0) + 32 * j for j, s in enumerate(shifts)], -1),
        np.concatenate([np.roll(weights, s, 0) for s in shifts], -1),
    )


def router_logits(routes: tuple[Array, Array], start: int, tokens: int, layers: int) -> Array:
    """bf16 [layers, tokens, 128] whose softmax top-8 is the trace's choice from token `start`."""
    at = np.arange(start, start + tokens) % len(routes[0])
    ids, weights = (a[at, :layers].transpose(1, 0, 2) for a in routes)
    logits = np.full((layers, tokens, EXPERTS), -30, BF16)
    np.put_along_axis(logits, ids, np.log(np.maximum(weights, 1e-5)).astype(BF16), -1)
    return logits


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[..., Row]
    params: Row
    data: str  # consecutive cases with the same name share one weight file
    graph: bool
    config: dict[str, str] = field(default_factory=dict)
    share: float = 1.0  # of the expert bytes allowed on the device
    refusal_expected: bool = False


def all_cases(small: bool) -> list[Case]:
    prompt, side = (32, 256) if small else (2048, 4096)
    shapes = ((256, 128),) if small else SEED_SHAPES

    def matmul(group: str, fmt: str, m: int, k: int, n: int, hot: bool = False, **rest: Any) -> Case:
        name = f"{group}/{fmt}/m{m}/{k}x{n}/{'hot' if hot else 'cold'}"
        params = {"fmt": fmt, "m": m, "k": k, "n": n, "hot": hot}
        return Case(name, build_matmul, params, name.replace("/", "-"), m <= 8, **rest)

    def moe(group: str, fmt: str, tokens: int, share: float = 1.0, placement: str = "") -> Case:
        where = f"{placement}{share:.0%}" if placement else "resident"
        name = f"{group}/{fmt}/{'decode' if tokens == 1 else 'prefill'}/{where}"
        config = {"session.moe.offload.mode": "required", "session.moe.offload.placement": placement}
        params = {"fmt": fmt, "tokens": tokens}
        return Case(
            name, build_moe, params, f"{group}-{fmt}", tokens == 1, config if placement else {}, share
        )

    cases = [matmul("nbits", "int4", 1, k, n, hot) for k, n in shapes for hot in (True, False)]
    cases += [matmul("nbits", "int4", m, side, side) for m in (8, prompt)]
    for fmt in FORMATS:
        cases.append(matmul("packed", fmt, 1, side, side, refusal_expected=fmt == "Q4_K"))
    cases += [matmul("packed", "Q4_0", m, side, side) for m in (8, prompt)]
    for m in (1, 5, 77, prompt - 13):  # off the tile grid
        cases.append(matmul("packed", "Q4_0", m, side - 96, side + 20))
        cases.append(matmul("nbits", "int4", m, side - 96, side + 20))
    for tokens, context in ((1, side), (1, 8 * side), (prompt, prompt)):
        name = f"gqa/{'decode' if tokens == 1 else 'prefill'}/{context}"
        variants: dict[str, Row] = {"": {}, "/paged": {"page": 16}, "/int8": {"int8": True}}
        for suffix, variant in variants.items():
            params = {"tokens": tokens, "context": context, **variant}
            cases.append(Case(name + suffix, build_gqa, params, "gqa", tokens == 1))
    for name, build, tokens in (
        ("dense", build_gqa, 1),
        ("sparse", build_sparse, 1),
        ("prefill", build_sparse, prompt),
    ):
        params = {"tokens": tokens, "context": 64 * side}
        cases.append(Case(f"long/{name}", build, params, "long", tokens == 1))
    for share, placement in ((1.0, ""), (0.25, "adaptive"), (0.5, "adaptive"), (0.25, "static")):
        cases += [moe("moe", "Q4_0", tokens, share, placement) for tokens in (1, prompt)]
        # ORT's own provider refuses Q4_K. Its cold experts have a SIMD kernel for IQ4_NL but none for Q4_0.
    for group, fmt in (("moe", "IQ4_NL"), ("moe", "Q4_K"), ("qmoe", "int4")):
        for share, placement in ((1.0, ""), (0.25, "adaptive"), (0.5, "adaptive")):
            cases += [moe(group, fmt, tokens, share, placement) for tokens in (1, prompt)]
    # ORT's opt-in MatMulNBits route. Other providers ignore the keys.
    for m, k, n in [(1, k, n) for k, n in shapes] + [(8, side, side), (prompt, side, side)]:
        config = {"ep.cuda.fpa_intb_gemm": "1", "ep.cuda.fpa_intb_profile_m": str(m)}
        cases.append(matmul("tuned", "int4", m, k, n, config=config))
    return cases
