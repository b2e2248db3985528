"""Writes a decoder as a small ONNX graph whose matrices stay in the GGUF file.

Inputs: `tokens` [1, S]; `last_position` [1]; `rows` [R], the tokens whose logits are wanted.
Outputs: `logits` [1, R, vocabulary] in float32; on request `routers` [layers, S, experts] in float32, the
scores by which experts were chosen. With a shortlist, `best_logits` and `best_tokens` [1, R, shortlist].
The KV cache and the recurrent states are both inputs and outputs, to be bound to the same buffers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ..engine.states import Layout
from ..families.architectures import Config, Shape
from ..layers.delta_net import DeltaNet
from ..sources.checks import require
from ..sources.gguf_file import Tensor
from .nodes import Nodes, Target, serialize

_SHORTLIST = 64  # covers the usual values of top-k


@dataclass(frozen=True)
class Graph:
    model: bytes
    folder: Path  # that the weights' locations are relative to
    vocabulary: int
    caches: dict[tuple[str, str], Layout]  # by input and output name
    states: dict[tuple[str, str], Layout]
    positions: Shape | None = None  # if there is an input `positions`, its axes before the tokens'
    shortlist: int = 0


def _attention(g: Nodes, c: Config, layer: int, value: str) -> str:
    block, by_head = f"blk.{layer}", c.architecture.qk_norm == "head"
    names = [f"{block}.attn_{part}" for part in "qkv"]
    norms = [f"{name}_norm" for name in names[:2]] if c.architecture.qk_norm else []
    separate_norms = [] if g.target.fused_qk_norm and by_head else norms
    if g.joinable(*names) and not separate_norms and not c.architecture.gated_attention:
        inputs = [g.linear(value, *names), "", ""]
    else:
        inputs = [g.linear(value, name) for name in names]
    if c.architecture.gated_attention:
        inputs[0], gate = g.split(inputs[0], c.heads, c.head_size, c.head_size)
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
    if c.architecture.gated_attention:
        mixed = g.add("Mul", f"{block}.attention.gated", [mixed, g.add("Sigmoid", f"{gate}.sigmoid", [gate])])
    return g.linear(mixed, f"{block}.attn_output")


def _delta_projections(g: Nodes, d: DeltaNet, block: str, value: str) -> list[str]:
    """Q, K and V as one; the result's gate; beta; alpha."""
    if f"{block}.ssm_in.weight" in g.tensors:
        sizes = (d.head_size * heads for heads in (1, 1, d.group, d.group))
        *parts, gate = g.split(g.linear(value, f"{block}.ssm_in"), d.key_heads, *sizes)
        wide = [g.add("Concat", f"{block}.attn_qkv", parts, axis=-1), gate]
    else:
        wide = [g.linear(value, f"{block}.attn_{part}") for part in ("qkv", "gate")]
    if d.tiled:
        return wide + [g.linear(value, f"{block}.ssm_{part}") for part in ("beta", "alpha")]
    return wide + g.split(g.linear(value, f"{block}.ssm_ba"), d.key_heads, d.group, d.group)


def _delta_net(g: Nodes, d: DeltaNet, block: str, value: str, epsilon: float) -> str:
    mixed, gate, beta, alpha = _delta_projections(g, d, block, value)
    taps = g.constant(f"{block}.taps", g.tensors[f"{block}.ssm_conv1d.weight"].decode()[:, None])
    mixed = g.add(
        "com.microsoft::CausalConvWithState",
        f"{block}.ssm_conv1d",
        [mixed, taps, g.vector(f"{block}.ssm_conv1d.bias"), f"{block}.history"],
        f"{block}.history.out",
        activation="silu",
        channels_last=1,
    )
    if d.tiled and d.group > 1:
        # The operator takes grouped heads, and the quantized columns of ssm_out cannot be reordered to
        # suit it. So every value head gets its own copy of its query and key.
        shared = np.arange(d.value_heads) % d.key_heads
        order = np.concatenate([shared, shared + d.key_heads, np.arange(d.value_heads) + 2 * d.key_heads])
        heads = g.reshape(mixed, -1, d.channels // d.head_size, d.head_size)
        heads = g.add("Gather", f"{block}.heads", [heads, g.constant("head_order", order, np.int64)], axis=1)
        mixed = g.reshape(heads, 1, -1, len(order) * d.head_size)

    rates, bias = (g.tensors[f"{block}.{name}"].decode() for name in ("ssm_a", "ssm_dt.bias"))
    require((rates < 0).all(), f"tensor {block}.ssm_a must be negative")
    inputs = [mixed, "", "", "", alpha, beta, f"{block}.state"]
    inputs += [g.constant(f"{block}.a_log", np.log(-rates), np.float32)]
    inputs += [g.constant(f"{block}.ssm_dt.bias", bias, np.float32)]
    mixed = g.add(
        "com.microsoft::GatedDeltaNet",
        f"{block}.delta_net",
        inputs,
        f"{block}.state.out",
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
    )
    inputs = [
        g.reshape(mixed, 1, -1, d.value_heads * d.head_size),
        g.vector(f"{block}.ssm_norm.weight"),
        gate,
    ]
    mixed = g.add("com.microsoft::GatedRMSNorm", f"{block}.ssm_norm", inputs, epsilon=epsilon)
    return g.linear(mixed, f"{block}.ssm_out")


def _feed_forward(g: Nodes, block: str, value: str, suffix: str = "") -> str:
    *names, down, gated, sigmoid, silu = (
        f"{block}.ffn_{part}{suffix}" for part in ("gate", "up", "down", "gated", "sigmoid", "silu")
    )
    if g.target.fused_swiglu:
        halves = [g.linear(value, *names)] if g.joinable(*names) else [g.linear(value, n) for n in names]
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
    scales = {part: g.tensors.get(f"{block}.ffn_{part}_exps.scale") for part in parts}
    if not (fused or swiglu or any(biases.values()) or any(scales.values())):
        inputs += [g.packed(banks[part]) for part in ("gate", "up", "down")]
        attributes |= {f"{part}_type": bank.type.id for part, bank in banks.items()}
        return g.add("com.microsoft::MoEPacked", f"{block}.experts", inputs, **attributes)

    for index, (part, bank) in enumerate(banks.items(), 1):
        elements, size = bank.type.block_elements, bank.type.block_bytes
        inputs += [g.packed(bank, (*bank.shape[:2], bank.shape[2] // elements, size)), biases[part]]
        attributes[f"fc{index}_format"] = bank.type.name.lower()
        if scale := scales[part]:
            attributes[f"fc{index}_expert_scales"] = scale.decode().tolist()
    attributes |= {"activation_type": "swiglu", "swiglu_fusion": 2 if fused else 0}
    return g.add("pkg.nxrt::BlockQuantizedMoE", f"{block}.experts", inputs, **attributes)


def _mixture(g: Nodes, c: Config, block: str, value: str) -> str:
    routed = add_experts(g, block, value, c.experts_used, c.normalize_routing, **c.architecture.swiglu)
    if not c.shared_intermediate:
        return routed
    gate, mixture = f"{block}.ffn_gate_inp_shexp", f"{block}.mixture"
    shared = _feed_forward(g, block, value, "_shexp")
    if not c.architecture.shared_expert:  # Granite's has no gate
        return g.add("Add", mixture, [routed, shared])
    has_gated_add = c.delta_net is not None  # the other families also run on cores that lack it
    if has_gated_add and g.target.fused_gate_projection and f"{gate}.bias" not in g.tensors:
        column = g.constant(f"{gate}.weight", g.tensors[f"{gate}.weight"].decode().reshape(-1, 1))
        return g.add("com.microsoft::GatedAdd", mixture, [routed, shared, value, column])
    weight = g.add("Sigmoid", f"{block}.shared_weight", [g.linear(value, gate)])
    if has_gated_add:
        return g.add("com.microsoft::GatedAdd", mixture, [routed, shared, weight])
    return g.add("Add", mixture, [routed, g.add("Mul", f"{block}.shared", [shared, weight])])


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
    if "output.weight" in g.tensors:
        value = g.linear(value, "output")
    else:  # a tied head is the embedding's own initializer, so that the device holds it once
        value = g.product("output", value, g.tensors["token_embd.weight"])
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
    caches: dict[tuple[str, str], Layout] = {}
    states: dict[tuple[str, str], Layout] = {}
    for layer in range(c.layers):
        block = f"blk.{layer}"
        if (d := c.delta_net) and layer in d.layers:
            value = _delta_net(g, d, block, value, c.epsilon)
            states[f"{block}.history", f"{block}.history.out"] = d.convolution_state, target.dtype
            states[f"{block}.state", f"{block}.state.out"] = d.recurrent_state, np.dtype(np.float32)
        else:
            value = _attention(g, c, layer, value)
            for name in (f"{block}.keys", f"{block}.values"):
                caches[name, f"{name}.out"] = (1, c.kv_heads, context, c.head_size), target.dtype
        value, residual = g.skip_norm(value, residual, f"{block}.{c.architecture.ffn_norm}", epsilon)
        value = _mixture(g, c, block, value) if c.experts else _feed_forward(g, block, value)
        following = f"blk.{layer + 1}.attn_norm" if layer + 1 < c.layers else "output_norm"
        value, residual = g.skip_norm(value, residual, following, epsilon)
    _head(g, c, value)

    inputs: dict[str, tuple[int, Any]] = {
        "tokens": (TensorProto.INT64, [1, "tokens"]),
        "last_position": (TensorProto.INT32, [1]),
        "rows": (TensorProto.INT64, ["rows"]),
    }
    outputs: dict[str, tuple[int, Any]] = {"logits": (TensorProto.FLOAT, [1, "rows", c.vocabulary])}
    shortlist = min(_SHORTLIST, c.vocabulary) if target.shortlist else 0
    if shortlist:
        g.add(
            "TopK", "best_logits", ["logits", g.constant("shortlist", [shortlist], np.int64)], "best_tokens"
        )
        outputs["best_logits"] = (TensorProto.FLOAT, [1, "rows", shortlist])
        outputs["best_tokens"] = (TensorProto.INT64, [1, "rows", shortlist])
    if routers:
        g.cast("routers.cast", g.add("Concat", "routers.joined", g.routers, axis=0), TensorProto.FLOAT)
        g.nodes[-1].output[0] = "routers"
        outputs["routers"] = (TensorProto.FLOAT, [c.layers, "tokens", c.experts])
    for (past, present), (shape, dtype) in (caches | states).items():
        inputs[past] = outputs[present] = (helper.np_dtype_to_tensor_dtype(dtype), shape)
    return Graph(serialize(g, inputs, outputs), g.folder, c.vocabulary, caches, states, shortlist=shortlist)
