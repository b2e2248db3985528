"""Collects ONNX nodes whose matrices stay in their files. No file is read before `serialize`."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, StringStringEntryProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ..sources.gguf_file import Shape, Tensor

_DOMAINS = {"": 21, "ai.spillway": 1}

Declared = tuple[DTypeLike, Sequence[int | str]]  # an input's or output's type and shape


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def onnx_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _given(inputs: Sequence[str]) -> list[str]:
    """Without the last ones, if those are left out."""
    given = list(inputs)
    while not given[-1]:
        given.pop()
    return given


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


def _node_proto(node: Node) -> NodeProto:
    domain, _, kind = node.operator.rpartition("::")
    attributes = {key: value() if callable(value) else value for key, value in node.attributes.items()}
    return helper.make_node(kind, node.inputs, node.outputs, node.outputs[0], domain=domain, **attributes)


def _declare(values: Mapping[str, Declared]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, onnx_type(dtype), shape)
        for name, (dtype, shape) in values.items()
    ]


class Nodes:
    """A node is named after its first output. From then on, it hides any earlier one of that name."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._packed: dict[str, Tensor] = {}
        self._constants: dict[str, tuple[Callable[[], ArrayLike], Shape, np.dtype[Any]]] = {}
        self.inputs: dict[str, Declared] = {}

    def add(
        self, operator: str, name: str, inputs: Sequence[str], *more_outputs: str, **attributes: Any
    ) -> str:
        """An empty input is left out. An attribute may be a function that reads its value."""
        self._nodes.append(Node(operator, _given(inputs), [name, *more_outputs], attributes))
        return name

    def change(self, name: str, **attributes: Any) -> None:
        self._nodes[self._find(name)].attributes.update(attributes)

    def extend(
        self, name: str, operator: str, first: int, inputs: Sequence[str], output: str, **attributes: Any
    ) -> str:
        """Makes a node one of an operator that also has these inputs, from `first` on, and this output."""
        index = self._find(name)
        node = self._nodes[index]
        joined = _given([*node.inputs, *[""] * (first - len(node.inputs)), *inputs])
        self._nodes[index] = Node(operator, joined, [*node.outputs, output], node.attributes | attributes)
        return output

    def _find(self, name: str) -> int:
        return next(at for at in reversed(range(len(self._nodes))) if self._nodes[at].outputs[0] == name)

    def cast(self, name: str, source: str, dtype: DTypeLike) -> str:
        return self.add("Cast", name, [source], to=onnx_type(dtype))

    def reshape(self, name: str, source: str, *shape: int) -> str:
        """`shape` is that of each row of the result."""
        return self.add("Reshape", name, [source, self.constant(f"{name}.shape", [-1, *shape], np.int64)])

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

    def needed_for(self, results: Iterable[str]) -> list[Node]:
        """The nodes that make a graph of these."""
        wanted, nodes = set(results), []
        for node in reversed(self._nodes):
            if wanted.intersection(node.outputs):
                wanted.difference_update(node.outputs)
                wanted.update(node.inputs)
                nodes.append(node)
        return nodes[::-1]

    def serialize(
        self, nodes: Sequence[Node], outputs: Mapping[str, Declared], borrowed: Collection[Tensor] = ()
    ) -> tuple[bytes, Path, frozenset[str]]:
        """The model, the folder that its weights' locations are relative to, and the names of its inputs.

        The `borrowed` weights are among those.
        """
        read = {name for node in nodes for name in node.inputs}
        declared = self.inputs | {each.name: (np.uint8, each.packed_shape) for each in borrowed}
        inputs = {name: declaration for name, declaration in declared.items() if name in read}
        read.difference_update(inputs)

        # ONNX Runtime refuses external data outside one folder, symlinks resolved.
        folder = Path(os.path.commonpath({tensor.file.parent for tensor in self._packed.values()}))
        initializers = [_external(tensor, folder) for name, tensor in self._packed.items() if name in read]
        for name, (compute, shape, dtype) in self._constants.items():
            if name in read:
                values = np.asarray(compute(), dtype).reshape(shape)
                initializers.append(numpy_helper.from_array(values, name))
        graph = helper.make_graph(
            list(map(_node_proto, nodes)), "decoder", _declare(inputs), _declare(outputs), initializers
        )
        opsets = [helper.make_opsetid(*entry) for entry in _DOMAINS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return model.SerializeToString(), folder, frozenset(inputs)
