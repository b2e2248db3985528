"""Reads a folder that onnxruntime-genai's builder wrote, and adapts its graph to run one sequence.

The inputs become `tokens` [1, T], perhaps `positions`, `last_position` [1] and `rows` [R], the tokens whose
logits are wanted. The output is `logits` [1, R, vocabulary] in float32. Caches and recurrent states are both
inputs and outputs, to be bound to the same buffers.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ..errors import SpillwayError
from .checks import Fields, blaming, require
from .gguf_file import Shape
from .json_files import read_json
from .locate import EXPORT_CONFIG

Layout = tuple[Shape, np.dtype[Any]]

_RENAMED = {"input_ids": "tokens", "position_ids": "positions"}
_TYPE_NAMES = {TensorProto.FLOAT: "fp32", TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}


@dataclass(frozen=True)
class ExportedGraph:
    model: bytes
    folder: Path  # that the weights' locations are relative to
    caches: dict[tuple[str, str], Layout]  # by input and output name
    states: dict[tuple[str, str], Layout]
    positions: Shape | None  # if there is an input `positions`, its axes before the tokens'


@dataclass(frozen=True)
class Export:
    path: Path  # the folder
    metadata: dict[str, Any]  # the tokenizer's, as a GGUF file would hold it
    context: int
    vocabulary: int
    graph: ExportedGraph
    dtype: str  # of activations


def _locate_weights(graph: GraphProto, folder: Path) -> Path:
    """ONNX Runtime refuses external data outside one folder, symlinks resolved. Returns that folder."""
    places = [
        entry for tensor in graph.initializer for entry in tensor.external_data if entry.key == "location"
    ]
    files = {}
    for name in {place.value for place in places}:
        require(
            not Path(name).is_absolute() and ".." not in Path(name).parts, f"{name} is outside the folder"
        )
        with blaming(name):
            files[name] = (folder / name).resolve(strict=True)
    root = Path(os.path.commonpath({file.parent for file in files.values()} or {folder}))
    for place in places:
        place.value = str(files[place.value].relative_to(root))
    return root


def _adapt_attention(graph: GraphProto, head_size: int, context: int) -> dict[str, int]:
    """Lengths come from `last_position`, in place of a mask. Returns the last dimension of each cache."""
    graph.initializer.append(numpy_helper.from_array(np.array(context, np.int32), "context"))
    widths: dict[str, int] = {}
    for node in graph.node:
        if node.op_type == "GroupQueryAttention" and len(node.input) > 6:
            node.input[5:7] = ["last_position", "context"]
            attributes = {attribute.name: attribute for attribute in node.attribute}
            if ring := attributes.get("sliding_window_cache"):  # a whole cache can be cut back to any token
                node.attribute.remove(ring)
            nibbles = "kv_cache_bit_width" in attributes and attributes["kv_cache_bit_width"].i == 4
            widths |= dict.fromkeys(node.input[3:5], head_size // 2 if nibbles else head_size)
    require(widths, "only exports whose attention is GroupQueryAttention are supported")
    return widths


def _adapt_head(graph: GraphProto, logits: str) -> None:
    """The output matrix sees only `rows`, and the result is `logits` in float32."""
    makers = {name: node for node in graph.node for name in node.output}
    chain = [makers.get(logits)]
    while (head := chain[-1]) and head.input and "MatMul" not in head.op_type and len(chain) < 16:
        chain.append(makers.get(head.input[0]))
    if not (head and head.input and "MatMul" in head.op_type):
        raise SpillwayError(f"no matrix product leads to the output '{logits}'")
    hidden = head.input[0]
    for pruning in ("Unsqueeze", "Gather"):  # of an export that keeps only the last token
        if (node := makers.get(hidden)) and node.op_type == pruning and node.input:
            hidden = node.input[0]
    head.input[0], makers[logits].output[0] = "wanted", "logits.raw"
    graph.node.append(helper.make_node("Gather", [hidden, "rows"], ["wanted"], "wanted", axis=1))
    graph.node.append(helper.make_node("Cast", ["logits.raw"], ["logits"], "logits", to=TensorProto.FLOAT))
    reshaped = {name for node in chain if node for name in node.output} | {logits}
    _keep(graph.value_info, lambda value: value.name not in reshaped)


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]


def _prune(graph: GraphProto) -> None:
    """Drops the nodes and inputs that no output depends on."""
    makers = {name: node for node in graph.node for name in node.output}
    needed, pending = set(), [value.name for value in graph.output]
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += makers[name].input if name in makers else ()
    _keep(graph.node, lambda node: not needed.isdisjoint(node.output))
    for values in (graph.input, graph.value_info, graph.initializer):
        _keep(values, lambda value: value.name in needed)


def _layout(value: ValueInfoProto, open_sizes: dict[int, int]) -> Layout:
    """`open_sizes` are for the axes that are declared by name."""
    declared = value.type.tensor_type
    shape = tuple(dim.dim_value or open_sizes.get(axis, 0) for axis, dim in enumerate(declared.shape.dim))
    require(shape and min(shape) > 0, f"the shape of input '{value.name}' is not known")
    return shape, helper.tensor_dtype_to_np_dtype(declared.elem_type)


def _adapt(
    model: onnx.ModelProto, folder: Path, decoder: Fields, vocabulary: int, context: int
) -> ExportedGraph:
    graph = model.graph
    inputs, outputs = (Fields(decoder.get(side, dict)) for side in ("inputs", "outputs"))
    widths = _adapt_attention(graph, decoder.count("head_size"), context)
    _adapt_head(graph, outputs.get("logits", str))
    renamed = {inputs.get(key, str, key): ours for key, ours in _RENAMED.items()}
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for value in graph.input:
        value.name = renamed.get(value.name, value.name)

    presents = {
        inputs.get(f"past_{kind}_names", str).replace("%d", str(layer)): name.replace("%d", str(layer))
        for kind in ("key", "value", "conv", "recurrent")
        if (name := outputs.get(f"present_{kind}_names", str, ""))
        for layer in range(decoder.count("num_hidden_layers", most=4096))
    }
    _keep(graph.output, lambda value: value.name in presents.values())
    declare = helper.make_tensor_value_info
    graph.output.append(declare("logits", TensorProto.FLOAT, [1, "rows", vocabulary]))
    graph.input.append(declare("last_position", TensorProto.INT32, [1]))
    graph.input.append(declare("rows", TensorProto.INT64, ["rows"]))
    _prune(graph)

    caches, states, positions = {}, {}, None
    for value in graph.input:
        name = value.name
        if name in presents and name in widths:
            caches[name, presents[name]] = _layout(value, {0: 1, 2: context, 3: widths[name]})
        elif name in presents:
            states[name, presents[name]] = _layout(value, {0: 1, 1: 1})
        elif name == "positions":
            positions = tuple(dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim[:-1])
        else:
            advice = "; export without exclude_embeds" if name == "inputs_embeds" else ""
            require(name in ("tokens", "last_position", "rows"), f"input '{name}' is not supported{advice}")
    root = _locate_weights(graph, folder)
    return ExportedGraph(model.SerializeToString(), root, caches, states, positions)


def _activation_type(graph: GraphProto) -> str:
    results = {node.output[0] for node in graph.node if node.op_type == "GroupQueryAttention"}
    declared = [value for value in graph.value_info if value.name in results] + list(graph.input)
    kinds = [value.type.tensor_type.elem_type for value in declared]
    return next((_TYPE_NAMES[kind] for kind in kinds if kind in _TYPE_NAMES), "of no known type")


def read_export(
    folder: Path,
    choose_context: Callable[[int], int],
    read_vocabulary: Callable[[Path, int, dict[str, Any]], dict[str, Any]],
) -> Export:
    """`choose_context` is given the longest. `read_vocabulary` is given its size and the model's settings."""
    settings = read_json(folder / EXPORT_CONFIG)
    with blaming(EXPORT_CONFIG):
        values = Fields(settings).get("model", dict)
        described = Fields(values)
        decoder, vocabulary = (
            Fields(described.get("decoder", dict)),
            described.count("vocab_size", most=2**24),
        )
        longest, name = described.count("context_length"), decoder.get("filename", str)
    context = choose_context(longest)
    with blaming(name, Exception):
        model = onnx.load_model(folder / name, "protobuf", load_external_data=False)
    with blaming(name, KeyError):
        graph = _adapt(model, (folder / name).parent, decoder, vocabulary, context)
    metadata = read_vocabulary(folder, vocabulary, values)
    return Export(folder, metadata, context, vocabulary, graph, _activation_type(model.graph))
