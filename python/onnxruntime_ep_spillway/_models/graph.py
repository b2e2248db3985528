"""Writes a decoder as a small ONNX graph whose matrices stay in the GGUF file.

Inputs: `tokens` [1, S]; `last_position` [1]; `rows` [R], the tokens whose logits are wanted; the KV cache.
Outputs: `logits` [1, R, vocabulary] in float32; the KV cache, to be bound to the same buffers as the inputs;
on request `routers` [layers, S, experts] in float32, the scores by which experts were chosen.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from .architectures import Config, Shape
from .gguf_file import Tensor
from .nodes import Nodes, Target, serialize


@dataclass(frozen=True)
class Graph:
    model: bytes
    folder: Path  # that the weights' locations are relative to
    caches: list[tuple[str, str]]  # input and output names
    cache_shape: Shape


def _attention(g: Nodes, c: Config, layer: int, value: str) -> str:
    block, by_head = f"blk.{layer}", c.architecture.qk_norm == "head"
    names = [f"{block}.attn_{part}" for part in "qkv"]
    norms = [f"{name}_norm" for name in names[:2]] if c.architecture.qk_norm else []
    separate_norms = [] if g.target.fused_qk_norm and by_head else norms
    if g.adjacent(*names) and not separate_norms:
        inputs = [g.linear(value, *names), "", ""]
    else:
        inputs = [g.linear(value, name) for name in names]
    for index, (name, heads) in enumerate(zip(separate_norms, (c.heads, c.kv_heads), strict=False)):
        if by_head:
            normalized = g.norm(g.reshape(inputs[index], 1, -1, c.head_size), name, c.epsilon)
            inputs[index] = g.reshape(normalized, 1, -1, heads * c.head_size)
        else:
            inputs[index] = g.norm(inputs[index], name, c.epsilon)

    inputs += [f"{block}.keys", f"{block}.values", "last_position", "context", "cosines", "sines"]
    inputs += ["", "", g.vector(f"{block}.attn_sinks.weight")]
    attributes: dict[str, Any] = {}
    if c.window and layer % c.architecture.window_period == 0:
        attributes["local_window_size"] = c.window
    if norms and not separate_norms:
        inputs += ["", ""] + [g.vector(f"{name}.weight") for name in norms]
        attributes["qk_norm_epsilon"] = c.epsilon
    while not inputs[-1]:
        inputs.pop()
    mixed = g.add(
        "com.microsoft::GroupQueryAttention",
        f"{block}.attention",
        inputs,
        f"{block}.keys.out",
        f"{block}.values.out",
        num_heads=c.heads,
        kv_num_heads=c.kv_heads,
        scale=c.attention_scale,
        do_rotary=1,
        rotary_interleaved=int(c.architecture.interleaved_rotary),
        **attributes,
    )
    return g.linear(mixed, f"{block}.attn_output")


def _feed_forward(g: Nodes, block: str, value: str, suffix: str = "") -> str:
    *names, down, gated, sigmoid, silu = (
        f"{block}.ffn_{part}{suffix}" for part in ("gate", "up", "down", "gated", "sigmoid", "silu")
    )
    if g.target.fused_swiglu:
        halves = [g.linear(value, *names)] if g.adjacent(*names) else [g.linear(value, n) for n in names]
        g.add("com.microsoft::SwiGLU", gated, halves)
    else:
        gate, up = (g.linear(value, name) for name in names)
        g.add("Mul", gated, [g.add("Mul", silu, [gate, g.add("Sigmoid", sigmoid, [gate])]), up])
    return g.linear(gated, down)


def add_experts(g: Nodes, block: str, value: str, used: int, normalize: bool, **swiglu: float) -> str:
    g.routers.append(g.linear(value, f"{block}.ffn_gate_inp"))
    inputs = [value, g.routers[-1]]
    attributes: dict[str, Any] = {"k": used, "normalize_routing_weights": int(normalize), **swiglu}
    fused = f"{block}.ffn_gate_up_exps.weight" in g.tensors
    parts = ("gate_up", "down") if fused else ("gate", "down", "up")
    banks = {part: g.tensors[f"{block}.ffn_{part}_exps.weight"] for part in parts}
    biases = {part: g.vector(f"{block}.ffn_{part}_exps.bias") for part in parts}
    if not (fused or swiglu or any(biases.values())):
        inputs += [g.packed(banks[part]) for part in ("gate", "up", "down")]
        attributes |= {f"{part}_type": bank.type.id for part, bank in banks.items()}
        return g.add("com.microsoft::MoEPacked", f"{block}.experts", inputs, **attributes)

    for index, (part, bank) in enumerate(banks.items(), 1):
        elements, size = bank.type.block_elements, bank.type.block_bytes
        inputs += [g.packed(bank, (*bank.shape[:2], bank.shape[2] // elements, size)), biases[part]]
        attributes[f"fc{index}_format"] = bank.type.name.lower()
    attributes |= {"activation_type": "swiglu", "swiglu_fusion": 2 if fused else 0}
    return g.add("pkg.nxrt::BlockQuantizedMoE", f"{block}.experts", inputs, **attributes)


def _mixture(g: Nodes, c: Config, block: str, value: str) -> str:
    routed = add_experts(g, block, value, c.experts_used, c.normalize_routing, **c.architecture.swiglu)
    if not c.shared_intermediate:
        return routed
    weight = g.add("Sigmoid", f"{block}.shared_weight", [g.linear(value, f"{block}.ffn_gate_inp_shexp")])
    shared = g.add("Mul", f"{block}.shared", [_feed_forward(g, block, value, "_shexp"), weight])
    return g.add("Add", f"{block}.mixture", [routed, shared])


def _embed(g: Nodes, factor: float) -> str:
    table = g.tensors["token_embd.weight"]
    value = g.add(
        "com.microsoft::GatherPacked",
        "token_embd",
        [g.packed(table), "tokens"],
        packed_type=table.type.id,
        K=table.shape[1],
        output_dtype=g.element_type if factor == 1 else TensorProto.FLOAT,
    )
    if factor == 1:
        return value
    return g.cast("token_embd.cast", g.scale("token_embd.scaled", value, factor), g.element_type)


def _head(g: Nodes, c: Config, value: str) -> None:
    value = g.add("Gather", "wanted", [value, "rows"], axis=1)
    # A tied head is the embedding's own initializer, so that the device holds it once.
    matrix = g.tensors.get("output.weight", g.tensors["token_embd.weight"])
    attributes = {"packed_type": matrix.type.id, "N": c.vocabulary, "K": c.hidden}
    value = g.add("com.microsoft::MatMulPacked", "output", [value, g.packed(matrix)], **attributes)
    value = g.cast("output.cast", value, TensorProto.FLOAT)
    if c.logit_divisor != 1:
        g.scale("output.scaled", value, 1 / c.logit_divisor)
    g.nodes[-1].output[0] = "logits"


def build_graph(
    c: Config, tensors: dict[str, Tensor], target: Target, context: int, routers: bool = False
) -> Graph:
    g = Nodes(tensors, target)
    divisors = tensors["rope_freqs.weight"].decode() if "rope_freqs.weight" in tensors else None
    for name, table in zip(("cosines", "sines"), c.rotary.tables(context, divisors), strict=True):
        g.constant(name, table)
    g.constant("context", context, np.int32)  # with a shared cache, only a bound on the length

    # The residual stream is kept divided by the residual scale, so branches are added as they are.
    # An RMS norm cancels that factor once its epsilon is divided by the square.
    epsilon = c.epsilon / c.residual_scale**2
    residual = _embed(g, c.embedding_scale / c.residual_scale)
    value = g.norm(residual, "blk.0.attn_norm", epsilon)
    for layer in range(c.layers):
        block = f"blk.{layer}"
        value = _attention(g, c, layer, value)
        value, residual = g.skip_norm(value, residual, f"{block}.{c.architecture.ffn_norm}", epsilon)
        value = _mixture(g, c, block, value) if c.experts else _feed_forward(g, block, value)
        following = f"blk.{layer + 1}.attn_norm" if layer + 1 < c.layers else "output_norm"
        value, residual = g.skip_norm(value, residual, following, epsilon)
    _head(g, c, value)

    caches = [
        (f"blk.{n}.{part}", f"blk.{n}.{part}.out") for n in range(c.layers) for part in ("keys", "values")
    ]
    shape = (1, c.kv_heads, context, c.head_size)
    inputs: dict[str, tuple[int, Any]] = {
        "tokens": (TensorProto.INT64, [1, "tokens"]),
        "last_position": (TensorProto.INT32, [1]),
        "rows": (TensorProto.INT64, ["rows"]),
    }
    outputs: dict[str, tuple[int, Any]] = {"logits": (TensorProto.FLOAT, [1, "rows", c.vocabulary])}
    if routers:
        g.cast("routers.cast", g.add("Concat", "routers.joined", g.routers, axis=0), TensorProto.FLOAT)
        g.nodes[-1].output[0] = "routers"
        outputs["routers"] = (TensorProto.FLOAT, [c.layers, "tokens", c.experts])
    for past, present in caches:
        inputs[past] = outputs[present] = (g.element_type, shape)
    return Graph(serialize(g, inputs, outputs), g.folder, caches, shape)
