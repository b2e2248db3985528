"""Writes a decoder as a small ONNX graph whose matrices stay in the GGUF file.

Inputs: `tokens` [1, S]; `last_position` [1]; `rows` [R], the tokens whose logits are wanted; the KV cache.
Outputs: `logits` [1, R, vocabulary] in float32; the KV cache, to be bound to the same buffers as the inputs;
on request `routers` [layers, S, experts] in float32, the scores by which experts were chosen.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from .architectures import Config, Shape
from .gguf_file import Tensor

_DOMAINS = {"": 21, "com.microsoft": 1, "pkg.nxrt": 1}


@dataclass(frozen=True)
class Target:
    """What the device and the ONNX Runtime core can run."""

    dtype: np.dtype[Any]  # of activations and of the KV cache
    fused_qk_norm: bool = False
    fused_swiglu: bool = False


@dataclass(frozen=True)
class Graph:
    model: bytes
    folder: Path  # that the weights' locations are relative to
    caches: list[tuple[str, str]]  # input and output names
    cache_shape: Shape


class Nodes:
    """Collects nodes and initializers. A node is named after its first output."""

    def __init__(self, tensors: dict[str, Tensor], target: Target) -> None:
        self.tensors, self.target = tensors, target
        self.element_type = helper.np_dtype_to_tensor_dtype(target.dtype)
        # ONNX Runtime refuses external data outside one folder, symlinks resolved.
        self.folder = Path(os.path.commonpath({tensor.file.parent for tensor in tensors.values()}))
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, TensorProto] = {}
        self.routers: list[str] = []  # the scores of each expert layer

    def add(
        self, operator: str, name: str, inputs: Sequence[str], *more_outputs: str, **attributes: Any
    ) -> str:
        domain, _, kind = operator.rpartition("::")
        self.nodes.append(
            helper.make_node(kind, inputs, [name, *more_outputs], name, domain=domain, **attributes)
        )
        return name

    def constant(self, name: str, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        self.initializers[name] = numpy_helper.from_array(
            np.asarray(values, dtype or self.target.dtype), name
        )
        return name

    def vector(self, name: str) -> str:
        """A norm's weights or a bias, copied in the activation type; empty if the file has none."""
        return self.constant(name, self.tensors[name].decode()) if name in self.tensors else ""

    def packed(self, tensor: Tensor, shape: Shape | None = None) -> str:
        proto = TensorProto(name=tensor.name, data_type=TensorProto.UINT8, dims=shape or tensor.packed_shape)
        proto.data_location = TensorProto.EXTERNAL
        place = {
            "location": tensor.file.relative_to(self.folder),
            "offset": tensor.offset,
            "length": tensor.size,
        }
        for key, value in place.items():
            proto.external_data.add(key=key, value=str(value))
        self.initializers[tensor.name] = proto
        return tensor.name

    def reshape(self, value: str, *shape: int) -> str:
        return self.add(
            "Reshape", f"{value}.reshaped", [value, self.constant(f"shape{shape}", shape, np.int64)]
        )

    def cast(self, name: str, value: str, to: int) -> str:
        """Between float32 and the activation type."""
        return value if self.element_type == TensorProto.FLOAT else self.add("Cast", name, [value], to=to)

    def scale(self, name: str, value: str, factor: float) -> str:
        """Of a float32 value."""
        return self.add("Mul", name, [value, self.constant(f"{name}.factor", factor, np.float32)])

    def adjacent(self, *names: str) -> bool:
        """Whether these matrices lie in the file as the rows of one, and all or none have biases."""
        return len({f"{name}.bias" in self.tensors for name in names}) == 1 and all(
            (a.file, a.type, a.offset + a.size) == (b.file, b.type, b.offset)
            for a, b in pairwise(self.tensors[f"{name}.weight"] for name in names)
        )

    def linear(self, value: str, *names: str) -> str:
        """Several names must be `adjacent`; their results are concatenated."""
        name, parts = "+".join(names), [self.tensors[f"{name}.weight"] for name in names]
        rows, columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
        matrix = replace(parts[0], name=f"{name}.weight", shape=(rows, columns))
        inputs = [value, self.packed(matrix)]
        self.add("com.microsoft::MatMulPacked", name, inputs, packed_type=matrix.type.id, N=rows, K=columns)
        if f"{names[0]}.bias" not in self.tensors:
            return name
        bias = np.concatenate([self.tensors[f"{name}.bias"].decode() for name in names])
        return self.add("Add", f"{name}.biased", [name, self.constant(f"{name}.bias", bias)])

    def norm(self, value: str, name: str, epsilon: float) -> str:
        inputs = [value, self.vector(f"{name}.weight")]
        return self.add("SimplifiedLayerNormalization", name, inputs, axis=-1, epsilon=epsilon, stash_type=1)

    def skip_norm(self, branch: str, residual: str, name: str, epsilon: float) -> tuple[str, str]:
        """The normalized sum, and the sum."""
        inputs, total = [branch, residual, self.vector(f"{name}.weight")], f"{name}.residual"
        self.add(
            "com.microsoft::SkipSimplifiedLayerNormalization", name, inputs, "", "", total, epsilon=epsilon
        )
        return name, total


def _attention(g: Nodes, c: Config, block: str, value: str) -> str:
    names = [f"{block}.attn_{part}" for part in "qkv"]
    norms = [f"{name}_norm" for name in names[:2]] if c.architecture.qk_norm else []
    separate_norms = [] if g.target.fused_qk_norm else norms
    if g.adjacent(*names) and not separate_norms:
        inputs = [g.linear(value, *names), "", ""]
    else:
        inputs = [g.linear(value, name) for name in names]
    for index, (name, heads) in enumerate(zip(separate_norms, (c.heads, c.kv_heads), strict=False)):
        normalized = g.norm(g.reshape(inputs[index], 1, -1, c.head_size), name, c.epsilon)
        inputs[index] = g.reshape(normalized, 1, -1, heads * c.head_size)

    inputs += [f"{block}.keys", f"{block}.values", "last_position", "context", "cosines", "sines"]
    attributes: dict[str, Any] = {"local_window_size": c.window} if c.window else {}
    if norms and not separate_norms:
        inputs += [""] * 5 + [g.vector(f"{name}.weight") for name in norms]
        attributes["qk_norm_epsilon"] = c.epsilon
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


def _feed_forward(g: Nodes, block: str, value: str) -> str:
    names, gated = (f"{block}.ffn_gate", f"{block}.ffn_up"), f"{block}.ffn_gated"
    if g.target.fused_swiglu:
        halves = [g.linear(value, *names)] if g.adjacent(*names) else [g.linear(value, n) for n in names]
        g.add("com.microsoft::SwiGLU", gated, halves)
    else:
        gate, up = (g.linear(value, name) for name in names)
        sigmoid = g.add("Sigmoid", f"{block}.ffn_sigmoid", [gate])
        g.add("Mul", gated, [g.add("Mul", f"{block}.ffn_silu", [gate, sigmoid]), up])
    return g.linear(gated, f"{block}.ffn_down")


def add_experts(g: Nodes, block: str, value: str, used: int, normalize: bool) -> str:
    g.routers.append(g.linear(value, f"{block}.ffn_gate_inp"))
    inputs = [value, g.routers[-1]]
    attributes: dict[str, Any] = {"k": used, "normalize_routing_weights": int(normalize)}
    fused = f"{block}.ffn_gate_up_exps.weight" in g.tensors
    parts = ("gate_up", "down") if fused else ("gate", "down", "up")
    banks = {part: g.tensors[f"{block}.ffn_{part}_exps.weight"] for part in parts}
    biases = {part: g.vector(f"{block}.ffn_{part}_exps.bias") for part in parts}
    if not fused and not any(biases.values()):
        inputs += [g.packed(banks[part]) for part in ("gate", "up", "down")]
        attributes |= {f"{part}_type": bank.type.id for part, bank in banks.items()}
        return g.add("com.microsoft::MoEPacked", f"{block}.experts", inputs, **attributes)

    for index, (part, bank) in enumerate(banks.items(), 1):
        elements, size = bank.type.block_elements, bank.type.block_bytes
        inputs += [g.packed(bank, (*bank.shape[:2], bank.shape[2] // elements, size)), biases[part]]
        attributes[f"fc{index}_format"] = bank.type.name.lower()
    attributes |= {"activation_type": "swiglu", "swiglu_fusion": 2 if fused else 0}
    return g.add("pkg.nxrt::BlockQuantizedMoE", f"{block}.experts", inputs, **attributes)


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


def serialize(g: Nodes, inputs: dict[str, tuple[int, Any]], outputs: dict[str, tuple[int, Any]]) -> bytes:
    """`inputs` and `outputs` map names to an element type and a shape."""
    declared = [
        [helper.make_tensor_value_info(n, *kind) for n, kind in side.items()] for side in (inputs, outputs)
    ]
    graph = helper.make_graph(g.nodes, "decoder", declared[0], declared[1], list(g.initializers.values()))
    opsets = [helper.make_opsetid(*entry) for entry in _DOMAINS.items()]
    model: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return model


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
        value, residual = g.skip_norm(_attention(g, c, block, value), residual, f"{block}.ffn_norm", epsilon)
        if c.experts:
            value = add_experts(g, block, value, c.experts_used, c.normalize_routing)
        else:
            value = _feed_forward(g, block, value)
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
