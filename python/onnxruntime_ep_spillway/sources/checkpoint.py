"""The tensors of a safetensors model, and ways to rearrange them as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, for safetensors)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .checks import blaming, require
from .file_names import names_in, weight_names
from .gguf_file import Shape


@dataclass(frozen=True)
class Source:
    """One tensor of the output. `read` yields its rows in order, in one piece or several."""

    shape: Shape
    read: Callable[[], Iterator[NDArray[Any]]]


@dataclass(frozen=True)
class Checkpoint:
    """A safetensors model in GGUF's terms."""

    metadata: dict[str, Any]
    tensors: dict[str, Source]


def _load(file: Path, name: str) -> Iterator[NDArray[Any]]:
    with blaming(file.name, SafetensorError), safe_open(file, "numpy") as reader:
        values = reader.get_tensor(name)
    yield values


def stored_tensors(folder: Path) -> dict[str, Source]:
    tensors: dict[str, Source] = {}
    for file in (folder / name for name in weight_names(folder, names_in(folder))):
        with blaming(file.name, SafetensorError), safe_open(file, "numpy") as reader:
            for name in reader.keys():  # noqa: SIM118
                view = reader.get_slice(name)
                kind, shape = view.get_dtype(), tuple(view.get_shape())
                # A family may make keys of a list of integers.
                may_count = len(shape) == 1 or name.endswith(".tid2eid")
                require(
                    kind in ("F32", "F16", "BF16") or (may_count and kind in ("I32", "I64")),
                    f"tensor {name} has the unsupported type {kind}",
                )
                require(shape and all(shape), f"tensor {name} has the shape {list(shape)}")
                require(name not in tensors, f"tensor {name} is in another file too")
                tensors[name] = Source(shape, partial(_load, file, name))
    return tensors


def stack(name: str, experts: dict[int, Source]) -> Source:
    for index in range(len(experts)):
        require(index in experts, f"expert {index} of {name} is missing")
        require(experts[index].shape == experts[0].shape, f"expert {index} of {name} differs in shape")
    shape = (len(experts), *experts[0].shape)
    return Source(shape, lambda: (piece for index in range(len(experts)) for piece in experts[index].read()))


def joined(name: str, shards: dict[int, Source]) -> Source:
    """Their rows, one shard after the other."""
    for index in range(len(shards)):
        require(index in shards, f"shard {index} of {name} is missing")
        require(shards[index].shape[1:] == shards[0].shape[1:], f"shard {index} of {name} differs in shape")
    shape = (sum(shard.shape[0] for shard in shards.values()), *shards[0].shape[1:])
    return Source(shape, lambda: (piece for index in range(len(shards)) for piece in shards[index].read()))


def beside(name: str, left: Source, right: Source) -> Source:
    """Two matrices of one shape, each of which is read in one piece."""
    require(left.shape == right.shape and len(left.shape) == 2, f"the halves of {name} differ in shape")
    shape = (left.shape[0], 2 * left.shape[1])
    return Source(shape, lambda: map(np.hstack, zip(left.read(), right.read(), strict=True)))


def expert_half(both: Source, index: int, alternate: bool = False) -> Source:
    """The gate's rows of each expert, or up's."""
    size = both.shape[1] // 2
    rows = np.s_[index::2] if alternate else np.s_[index * size : (index + 1) * size]
    shape = (both.shape[0], size, *both.shape[2:])
    return Source(shape, lambda: (expert[rows] for bank in both.read() for expert in bank))


def row_range(source: Source, start: int, end: int) -> Source:
    return Source((end - start, *source.shape[1:]), lambda: (piece[start:end] for piece in source.read()))


def transposed(bank: Source) -> Source:
    experts, columns, rows = bank.shape
    return Source((experts, rows, columns), lambda: (piece.swapaxes(-1, -2) for piece in bank.read()))


def interleaved(source: Source, head_size: int) -> Source:
    """Transformers rotates row i of a head with row i + half. This makes the two neighbours."""

    def reorder(rows: NDArray[Any]) -> NDArray[Any]:
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    return Source(source.shape, lambda: map(reorder, source.read()))


def mapped(source: Source, function: Callable[[NDArray[np.float32]], NDArray[Any]]) -> Source:
    return Source(source.shape, lambda: (function(piece.astype(np.float32)) for piece in source.read()))


def with_decay_rates(name: str, source: Source) -> Source:
    """A recurrent layer's `ssm_a` is stored as a logarithm. GGUF has the negative rate itself."""
    return mapped(source, lambda logarithms: -np.exp(logarithms)) if name.endswith(".ssm_a") else source


def permuted(name: str, source: Source, order: NDArray[np.intp], axis: int = 0) -> Source:
    require(
        source.shape[axis : axis + 1] == (len(order),),
        f"tensor {name} has shape {list(source.shape)}, but must have {len(order)} along axis {axis}",
    )
    return Source(source.shape, lambda: (piece.take(order, axis) for piece in source.read()))
