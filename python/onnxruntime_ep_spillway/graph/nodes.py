"""Builds ONNX nodes on the tensors of a GGUF file."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, StringStringEntryProto, TensorProto, helper, numpy_helper

from ..families.architectures import Shape
from ..sources.gguf_file import Tensor

_DOMAINS = {"": 21, "com.microsoft": 1, "pkg.nxrt": 1, "ai.spillway": 1}


@dataclass(frozen=True)
class Target:
    """What the device and the ONNX Runtime core can run."""

    dtype: np.dtype[Any]  # of activations and of the KV cache
    fused_qk_norm: bool = False
    fused_swiglu: bool = False
    fused_gate_projection: bool = False  # GatedAdd takes `gate_weight`
    fused_linear: bool = False  # one node multiplies by several matrices, and adds a bias
    shortlist: bool = False  # the graph also gives the best few logits, to spare the copy of all


def _location(path: Path) -> StringStringEntryProto:
    """A file's name need not be UTF-8. Protobuf refuses to be given such a string, but parses one."""
    name = os.fsencode(path)
    value_field = bytes([0x12, len(name) & 0x7F | 0x80, len(name) >> 7])  # its tag, and its length
    entry = StringStringEntryProto(key="location")
    entry.MergeFromString(value_field + name)
    return entry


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
        proto.external_data.append(_location(tensor.file.relative_to(self.folder)))
        proto.external_data.add(key="offset", value=str(tensor.offset))
        proto.external_data.add(key="length", value=str(tensor.size))
        self.initializers[tensor.name] = proto
        return tensor.name

    def reshape(self, value: str, *shape: int) -> str:
        return self.add(
            "Reshape", f"{value}.reshaped", [value, self.constant(f"shape{shape}", shape, np.int64)]
        )

    def split(self, value: str, groups: int, *sizes: int) -> list[str]:
        """Of rows that repeat parts of these sizes `groups` times: each part, with its groups together."""
        parts = [f"{value}.part{index}" for index in range(len(sizes))]
        inputs = [
            self.reshape(value, 1, -1, groups, sum(sizes)),
            self.constant(f"sizes{sizes}", sizes, np.int64),
        ]
        self.add("Split", parts[0], inputs, *parts[1:], axis=-1)
        return [self.reshape(part, 1, -1, groups * size) for part, size in zip(parts, sizes, strict=True)]

    def cast(self, name: str, value: str, to: int) -> str:
        """Between float32 and the activation type."""
        return value if self.element_type == TensorProto.FLOAT else self.add("Cast", name, [value], to=to)

    def scale(self, name: str, value: str, factor: float) -> str:
        """Of a float32 value."""
        return self.add("Mul", name, [value, self.constant(f"{name}.factor", factor, np.float32)])

    def _factor(self, name: str) -> float:
        """What a matrix's product is multiplied by, before the bias."""
        return self.tensors[f"{name}.scale"].decode().item() if f"{name}.scale" in self.tensors else 1.0

    def joinable(self, *names: str) -> bool:
        """Whether one node can multiply by all these matrices."""
        kinds = {
            (self.tensors[f"{n}.weight"].type.id, f"{n}.bias" in self.tensors, self._factor(n)) for n in names
        }
        gathers = self.target.fused_linear and self._factor(names[0]) == 1
        return len(kinds) == 1 and (gathers or self._adjacent(names))

    def _adjacent(self, names: Sequence[str]) -> bool:
        parts = (self.tensors[f"{name}.weight"] for name in names)
        return all((a.file, a.offset + a.size) == (b.file, b.offset) for a, b in pairwise(parts))

    def linear(self, value: str, *names: str) -> str:
        """Up to three names, which must be `joinable`; their results are concatenated."""
        name, parts = "+".join(names), [self.tensors[f"{name}.weight"] for name in names]
        rows, columns = sum(math.prod(part.shape[:-1]) for part in parts), parts[0].shape[-1]
        if self._adjacent(names):
            parts = [replace(parts[0], name=f"{name}.weight", shape=(rows, columns))]
        factor, bias = self._factor(names[0]), ""
        if f"{names[0]}.bias" in self.tensors:
            biases = [self.tensors[f"{name}.bias"].decode() for name in names]
            bias = self.constant(f"{name}.bias", np.concatenate(biases))
        if self.target.fused_linear and factor == 1 and (bias or len(parts) > 1):
            inputs = [value, bias, *map(self.packed, parts)]
            return self.add(
                "ai.spillway::Linear", name, inputs, packed_type=parts[0].type.id, N=rows, K=columns
            )
        value = self.product(name, value, parts[0], factor)
        return self.add("Add", f"{name}.biased", [value, bias]) if bias else value

    def product(self, name: str, value: str, matrix: Tensor, factor: float = 1.0) -> str:
        """With one matrix, times `factor`."""

        def multiply(value: str, *global_scale: str) -> str:
            rows, columns = matrix.shape
            inputs = [value, self.packed(matrix), *global_scale]
            return self.add(
                "com.microsoft::MatMulPacked", name, inputs, packed_type=matrix.type.id, N=rows, K=columns
            )

        if factor == 1:
            return multiply(value)
        if matrix.type.name == "NVFP4":  # the only format that the operator scales itself
            return multiply(value, self.constant(f"{name}.factor", [factor], np.float32))
        if self.element_type != TensorProto.FLOAT16:
            inputs = [multiply(value), self.constant(f"{name}.factor", factor)]
            return self.add("Mul", f"{name}.scaled", inputs)
        # Before it is scaled, the product can be thousands of times too large for float16.
        wide = multiply(self.cast(f"{name}.widened", value, TensorProto.FLOAT))
        return self.cast(f"{name}.narrowed", self.scale(f"{name}.scaled", wide, factor), self.element_type)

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


def serialize(g: Nodes, inputs: dict[str, tuple[int, Any]], outputs: dict[str, tuple[int, Any]]) -> bytes:
    """`inputs` and `outputs` map names to an element type and a shape."""
    declared = [
        [helper.make_tensor_value_info(n, *kind) for n, kind in side.items()] for side in (inputs, outputs)
    ]
    graph = helper.make_graph(g.nodes, "decoder", declared[0], declared[1], list(g.initializers.values()))
    opsets = [helper.make_opsetid(*entry) for entry in _DOMAINS.items()]
    model: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return model
