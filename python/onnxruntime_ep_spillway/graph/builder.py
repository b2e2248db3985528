"""What layers build a graph with: weights, products, caches and nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..sources.checks import require
from ..sources.gguf_file import Shape, Tensor
from .footprint import ExpertLayers, Footprint, Ranking
from .interface import MOST_TENTATIVE, SHORTLIST, BlockDrafts, ChainDrafts, Graph, PagePool, Target
from .ngrams import NgramTable
from .nodes import Declared, Node, Nodes
from .values import Value
from .weights import Weights

_MOST_JOINED = 4  # matrices in one node
_ROW_ALIGNMENT = 8  # elements, for kernels that read parts of a joined product by vectors
_STATE_ALIGNMENT = 64  # floats


@dataclass(frozen=True)
class Matrix:
    """A product is x * weight^T * scale + bias."""

    name: str
    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None


@dataclass(frozen=True)
class Ends:
    """A model's first and last matrix."""

    table: Tensor
    head: Matrix


@dataclass(frozen=True)
class _Part:
    """The nodes of one graph."""

    nodes: list[Node]
    outputs: dict[str, Declared]


def _follows(first: Tensor, second: Tensor) -> bool:
    return (first.file, first.offset + first.size) == (second.file, second.offset)


def _are_one(run: Sequence[Matrix]) -> bool:
    """Whether these lie in their file as one matrix would."""
    alike = len({(each.weight.type, each.scale) for each in run}) == 1
    return alike and all(_follows(a.weight, b.weight) for a, b in pairwise(run))


class Builder(Nodes):
    """One build checks a file's shapes, measures its footprint, and can then become a graph.

    The model's layers end with `finish`. A drafter then adds the nodes that fill its caches, calls
    `begin_draft`, adds those that guess, and calls `finish_draft`.
    """

    def __init__(self, tensors: Mapping[str, Tensor], target: Target) -> None:
        super().__init__()
        self.weights, self.target, self.footprint = Weights(tensors), target, Footprint()
        self.dtype = target.dtype
        self._pools: dict[tuple[int, int, int, np.dtype[Any], bool, int, int], PagePool] = {}
        self._routers: list[Value] = []
        self._expert_bytes = self._shortlist = 0
        self._places: dict[str, int] = {}  # of each layer in its pool
        self._offsets: dict[str, int] = {}  # of each layer's state in a slot
        self.ngrams: NgramTable | None = None
        # For a drafter: the residual stream as it enters each layer, and as it leaves the last.
        self.layer_inputs: list[Value] = []
        self.ends: Ends | None = None
        self._model: _Part | None = None
        self._drafter: tuple[_Part, ChainDrafts | BlockDrafts] | None = None

    # Weights and products

    def vector(self, name: str, size: int, dtype: DTypeLike = np.float32) -> str:
        return self.decoded(self.weights.take(name, (size,)), dtype)

    def matrix(self, name: str, shape: Shape) -> Matrix:
        """With the bias and the scale that the file has for it. Experts have one scale each."""
        return Matrix(
            name,
            self.weights.matrix(f"{name}.weight", shape),
            self.weights.optional(f"{name}.bias", shape[:-1]),
            self.weights.optional(f"{name}.scale", shape[:-2] or (1,)),
        )

    def linear(self, x: Value, name: str, rows: int, factor: float = 1.0, **attributes: int | str) -> Value:
        """`x` must be a whole matrix, here and below. `attributes` are further ones of Dense."""
        self._count_product(rows, x.width)
        return self.product(x, self.matrix(name, (rows, x.width)), factor, **attributes)

    def linears(self, x: Value, block: str, *groups: Mapping[str, int]) -> list[Value]:
        """Several products of one input. Where they can, they run as one.

        Each group has the rows of matrices that a file may hold as one.
        """
        for group in groups:
            self.weights.unmerge(block, group, x.width)
        parts = {part: rows for group in groups for part, rows in group.items()}
        self._count_product(sum(parts.values()), x.width)
        runs: list[list[Matrix]] = []
        for part, rows in parts.items():
            matrix = self.matrix(f"{block}.{part}", (rows, x.width))
            if runs and self._can_join([*runs[-1], matrix]):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        values = []
        for run in runs:
            joined, first = self._joined_product(x, run), 0
            for matrix in run:
                values.append(joined.part(first, matrix.weight.shape[0]))
                first += matrix.weight.shape[0]
        return values

    def product(self, x: Value, matrix: Matrix, factor: float = 1.0, **attributes: int | str) -> Value:
        """`factor` multiplies the whole result."""
        name, bias, scale = matrix.name, matrix.bias, matrix.scale
        inputs = [x.name, self.packed(matrix.weight), "", ""]
        if bias:
            inputs[2] = self.computed(f"{name}.bias", lambda: bias.decode() * factor, bias.shape, np.float32)
        if scale or factor != 1:
            inputs[3] = self.computed(
                f"{name}.factor", lambda: (scale.decode() if scale else 1) * factor, (1,), np.float32
            )
        self.add("ai.spillway::Dense", name, inputs, **self.shape_attributes(matrix.weight), **attributes)
        return Value(name, matrix.weight.shape[0])

    def product_by_head(self, x: Value, name: str, weights: str, weight_type: int, shape: Shape) -> Value:
        """`shape` is [heads, rows, columns]: a head's first columns meet its matrix's last rows."""
        heads, rows, columns = shape
        self._count_product(heads * rows, columns)
        attributes = {"packed_type": weight_type, "heads": heads, "N": rows, "K": columns}
        return Value(self.add("ai.spillway::HeadDense", name, [x.name, weights], **attributes), heads * rows)

    @staticmethod
    def shape_attributes(weight: Tensor) -> dict[str, Any]:
        return {"packed_type": weight.type.id, "N": weight.shape[0], "K": weight.shape[1]}

    def _count_product(self, rows: int, columns: int) -> None:
        self.footprint.multiplied += rows * columns
        self.footprint.widest_product = max(self.footprint.widest_product, rows)

    def _can_join(self, run: Sequence[Matrix]) -> bool:
        """The GPU can put any few matrices together as it loads them."""
        if len({each.weight.shape[0] % _ROW_ALIGNMENT == 0 for each in run}) > 1:
            return False
        loadable = len(run) <= _MOST_JOINED and not any(each.scale for each in run)
        return _are_one(run) or (self.target.on_gpu and loadable)

    def _joined_product(self, x: Value, run: Sequence[Matrix]) -> Value:
        if len(run) == 1:
            return self.product(x, run[0])
        name, rows = "+".join(each.name for each in run), sum(each.weight.shape[0] for each in run)

        def biases() -> NDArray[Any]:
            parts = [each.bias.decode() if each.bias else np.zeros(each.weight.shape[0]) for each in run]
            return np.concatenate(parts)

        has_bias = any(each.bias for each in run)
        bias = self.computed(f"{name}.bias", biases, (rows,), np.float32) if has_bias else ""
        if _are_one(run):
            whole = replace(run[0].weight, name=f"{name}.weight", shape=(rows, x.width))
            inputs = [x.name, self.packed(whole), bias, self.decoded(run[0].scale, np.float32)]
            self.add("ai.spillway::Dense", name, inputs, **self.shape_attributes(whole))
        else:
            inputs = [x.name, bias, *(self.packed(each.weight) for each in run)]
            types = [each.weight.type.id for each in run]
            self.add("ai.spillway::Linear", name, inputs, packed_types=types, N=rows, K=x.width)
        return Value(name, rows)

    def gather_columns(self, name: str, parts: Sequence[Value]) -> Value:
        """Copies these parts of one matrix side by side, for a node that needs them so."""
        order = [
            part.first + group * part.columns[3] + column
            for part in parts
            for group in range(part.groups)
            for column in range(part.size)
        ]
        indices = self.constant(f"{name}.columns", order, np.int32)
        return Value(self.add("Gather", name, [parts[0].name, indices], axis=1), len(order))

    def experts(
        self, name: str, logits: Value, rank: Ranking, top_k: int, banks: tuple[Tensor, Tensor | None, Tensor]
    ) -> None:
        """Notes an expert layer. `banks` are its gate, up and down; gate and up may be one tensor."""
        if self._model:  # a drafter's are resident, in a session of their own
            return
        experts, width, inner = banks[-1].shape
        known = self.footprint.experts or ExpertLayers(experts, top_k, width, inner, [])
        require(
            (known.experts, known.top_k, known.width, known.inner) == (experts, top_k, width, inner),
            "expert layers of different sizes are not supported",
        )
        self.footprint.experts = replace(
            known,
            formats=[*known.formats, tuple(bank.type.id if bank else -1 for bank in banks)],
            names=[*known.names, name],
            rankings=[*known.rankings, rank],
        )
        present = [bank for bank in banks if bank]
        self.footprint.multiplied += top_k * len(present) * width * inner
        self._expert_bytes += sum(bank.size for bank in set(present))
        self._routers.append(logits)

    # Caches

    def pages(
        self,
        layer: str,
        kv_heads: int,
        head_size: int,
        window: int,
        dtype: np.dtype[Any],
        latent: bool = False,
        ratio: int = 1,
        bits: int = 0,
    ) -> tuple[list[str], int]:
        """Room for a layer's keys and values, which is the same each time that its name is given.

        Returns the inputs that locate them, and its place in the pool.
        """
        key = kv_heads, head_size, window, dtype, latent, ratio, bits
        pool = self._pools.get(key) or PagePool(f"pages{len(self._pools)}", 0, *key)
        if layer not in self._places:
            self._places[layer] = pool.layers
            self._pools[key] = pool = replace(pool, layers=pool.layers + 1)
            self.footprint.pools = tuple(self._pools.values())
        inputs = [
            self.input(pool.name, pool.dtype, *pool.shape(f"{pool.name}.count")),
            self.input(f"{pool.name}.table", np.int32, "table rows", "table width"),
            self.input("starts", np.int32, "sequences + 1"),
            self.input("pasts", np.int32, "sequences"),
        ]
        return inputs, self._places[layer]

    def state(self, layer: str, floats: int, floats_per_update: int = 0) -> tuple[list[str], int]:
        """Likewise for a layer's state in each slot. Returns the inputs that locate it, and its offset."""
        speculative = self.target.speculative
        if layer not in self._offsets:
            self._offsets[layer] = self.footprint.state_floats
            floats += speculative * MOST_TENTATIVE * floats_per_update
            self.footprint.state_floats += floats + -floats % _STATE_ALIGNMENT
        inputs = [
            self.input("states", np.float32, "slot count", self.footprint.state_floats),
            self.input("starts", np.int32, "sequences + 1"),
            self.input("slots", np.int32, "sequences"),
            *(
                self.input(name, np.int32, "sequences") if speculative else ""
                for name in ("tentative", "replays")
            ),
        ]
        return inputs, self._offsets[layer]

    # The result

    def finish(self, logits: Value, ends: Ends) -> None:
        """`logits` must have that name, here and below."""
        require(self._pools, "a model with no attention layer is not supported")
        outputs = self._add_results(logits)
        if self.target.routers:
            self.add("Concat", "routers", [scores.name for scores in self._routers], axis=1)
            outputs["routers"] = np.float32, ("tokens", self._router_width())
        self._model, self.ends = _Part(self.needed_for(outputs), outputs), ends
        sizes = self.footprint
        sizes.nodes = len(self._model.nodes)
        sizes.vocabulary, sizes.recurrent = logits.size, sizes.state_floats > 0
        sizes.dense_bytes = self.weight_bytes - self._expert_bytes

    def begin_draft(self) -> None:
        """The nodes since `finish` that write to pages join the model's graph, where they do only that."""
        assert self._model
        pools, known = {pool.name for pool in self._pools.values()}, set(map(id, self._model.nodes))
        stores = [node for node in self._nodes if id(node) not in known and pools.intersection(node.inputs)]
        for node in stores:
            node.attributes["store_only"] = 1
        results = [*self._model.outputs, *(node.outputs[0] for node in stores)]
        self._model = replace(self._model, nodes=self.needed_for(results))

    def finish_draft(self, logits: Value, hidden: Value | None, kind: ChainDrafts | BlockDrafts) -> None:
        outputs = self._add_results(logits)
        if hidden:
            outputs[self.cast("hidden", hidden.name, np.float32)] = np.float32, ("tokens", hidden.width)
        self._drafter = _Part(self.needed_for(outputs), outputs), kind
        self.footprint.drafter_bytes = self.weight_bytes - self._expert_bytes - self.footprint.dense_bytes

    def _add_results(self, logits: Value) -> dict[str, Declared]:
        outputs: dict[str, Declared] = {logits.name: (np.float32, ("rows", logits.size))}
        if self.target.on_gpu:  # spares the copy of all logits to the host
            self._shortlist = min(SHORTLIST, logits.size)
            count = self.constant("shortlist", [self._shortlist], np.int64)
            self.add("TopK", "best_logits", [logits.name, count], "best_tokens")
            outputs["best_logits"] = np.float32, ("rows", self._shortlist)
            outputs["best_tokens"] = np.int64, ("rows", self._shortlist)
        return outputs

    def _router_width(self) -> int:
        return sum(scores.size for scores in self._routers) if self.target.routers else 0

    def graph(self) -> Graph:
        """On the CPU nothing is borrowed: both sessions map the same file."""
        assert self._model and self.ends
        shares = self._drafter and self.target.on_gpu
        borrowed = tuple(dict.fromkeys((self.ends.table, self.ends.head.weight))) if shares else ()
        sizes = self.footprint

        def assemble(part: _Part) -> Graph:
            serialized = self.serialize(part.nodes, part.outputs, borrowed)
            return Graph(*serialized, sizes.vocabulary, sizes.pools, self._shortlist)

        return replace(
            assemble(self._model),
            router_width=self._router_width(),
            ngrams=self.ngrams,
            borrowed=borrowed,
            drafter=self._drafter and (assemble(self._drafter[0]), self._drafter[1]),
        )
