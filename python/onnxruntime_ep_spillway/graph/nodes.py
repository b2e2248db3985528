"""Collects ONNX nodes whose matrices stay in their files. No file is read before `serialize`."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import StringStringEntryProto, TensorProto, helper, numpy_helper

from ..sources.gguf_file import Shape, Tensor

_DOMAINS = {"": 21, "ai.spillway": 1}

Declared = tuple[DTypeLike, Sequence[int | str]]  # an input's or output's type and shape


@dataclass(frozen=True)
class _Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def onnx_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _location(path: Path) -> StringStringEntryProto:
    """A file's name need not be UTF-8. Protobuf refuses to be given such a string, but parses one."""
    name = os.fsencode(path)
    value_field = bytes([0x12, len(name) & 0x7F | 0x80, len(name) >> 7])  # its tag, and its length
    entry = StringStringEntryProto(key="location")
    entry.MergeFromString(value_field + name)
    return entry


def _external(tensor: Tensor, folder: Path) -> TensorProto:
    proto = TensorProto(name=tensor.name, data_type=TensorProto.UINT8, dims=tensor.packed_shape)
    proto.data_location = TensorProto.EXTERNAL
    proto.external_data.append(_location(tensor.file.relative_to(folder)))
    proto.external_data.add(key="offset", value=str(tensor.offset))
    proto.external_data.add(key="length", value=str(tensor.size))
    return proto


class Nodes:
    """A node is named after its first output."""

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._packed: dict[str, Tensor] = {}
        self._constants: dict[str, tuple[Callable[[], ArrayLike], Shape, np.dtype[Any]]] = {}
        self.inputs: dict[str, Declared] = {}
        self.outputs: dict[str, Declared] = {}

    def add(
        self, operator: str, name: str, inputs: Sequence[str], *more_outputs: str, **attributes: Any
    ) -> str:
        """An empty input is left out. An attribute may be a function that reads its value."""
        given = list(inputs)
        while not given[-1]:
            given.pop()
        self._nodes.append(_Node(operator, given, [name, *more_outputs], attributes))
        return name

    def change(self, name: str, **attributes: Any) -> None:
        """Of a recent node."""
        next(node for node in reversed(self._nodes) if node.outputs[0] == name).attributes.update(attributes)

    def input(self, name: str, dtype: DTypeLike, *shape: int | str) -> str:
        self.inputs[name] = dtype, shape
        return name

    def constant(self, name: str, values: ArrayLike, dtype: DTypeLike) -> str:
        return self.computed(name, lambda: values, np.shape(values), dtype)

    def computed(self, name: str, compute: Callable[[], ArrayLike], shape: Shape, dtype: DTypeLike) -> str:
        """A constant that comes from the file's data."""
        self._constants[name] = compute, shape, np.dtype(dtype)
        return name

    def decoded(self, tensor: Tensor | None, dtype: DTypeLike) -> str:
        """A small tensor, copied in this type; empty for none."""
        return self.computed(tensor.name, tensor.decode, tensor.shape, dtype) if tensor else ""

    def packed(self, tensor: Tensor) -> str:
        self._packed[tensor.name] = tensor
        return tensor.name

    @property
    def weight_bytes(self) -> int:
        copied = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in self._constants.values())
        return copied + sum(tensor.size for tensor in self._packed.values())

    def serialize(self) -> tuple[bytes, Path]:
        """The model, and the folder that its weights' locations are relative to."""
        # ONNX Runtime refuses external data outside one folder, symlinks resolved.
        folder = Path(os.path.commonpath({tensor.file.parent for tensor in self._packed.values()}))
        initializers = [_external(tensor, folder) for tensor in self._packed.values()]
        for name, (compute, shape, dtype) in self._constants.items():
            initializers.append(numpy_helper.from_array(np.asarray(compute(), dtype).reshape(shape), name))
        nodes = []
        for node in self._nodes:
            domain, _, kind = node.operator.rpartition("::")
            attributes = {
                key: value() if callable(value) else value for key, value in node.attributes.items()
            }
            nodes.append(
                helper.make_node(
                    kind, node.inputs, node.outputs, node.outputs[0], domain=domain, **attributes
                )
            )
        inputs, outputs = (
            [
                helper.make_tensor_value_info(name, onnx_type(dtype), shape)
                for name, (dtype, shape) in side.items()
            ]
            for side in (self.inputs, self.outputs)
        )
        graph = helper.make_graph(nodes, "decoder", inputs, outputs, initializers)
        opsets = [helper.make_opsetid(*entry) for entry in _DOMAINS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), folder
