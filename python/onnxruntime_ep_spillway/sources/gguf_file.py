"""Reads the header of a GGUF model, which may be split over several files. No weight is touched.

`gguf.GGUFReader` makes arrays for every string, which takes seconds on a large vocabulary.
"""

import math
import mmap
import struct
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, dequantize
from numpy.typing import NDArray

from ..errors import SpillwayError
from .checks import Fields, blaming, require
from .file_names import SHARD_SUFFIX, shard_name

Shape = tuple[int, ...]


# struct's codes, by GGUFValueType
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")

# The largest vocabularies have 262,144 tokens and half a million merges, in a header of 15 MB.
MOST_ENTRIES = 2**20  # of one array
_LONGEST_STRING, _LONGEST_NAME = 2**25, 2**10
_TOTALS = {"bytes": 2**26, "values": 3 * 10**6, "keys": 2**16, "tensors": 2**16}  # of all shards together


@dataclass(frozen=True)
class TensorType:
    id: int
    name: str
    block_elements: int
    block_bytes: int


_TYPES = {int(kind): TensorType(int(kind), kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | {
    41: TensorType(41, "Q1_0", 128, 18),
    42: TensorType(42, "Q2_0", 64, 18),
    43: TensorType(43, "F8_E4M3", 1, 1),
}
FLOAT32 = _TYPES[GGMLQuantizationType.F32]


def _dequantize(rows: NDArray[np.uint8], kind: TensorType) -> NDArray[Any]:
    """`gguf` lacks the newest types."""
    if kind.name == "F8_E4M3":
        return np.asarray(rows.view(ml_dtypes.float8_e4m3fn), np.float32)
    if kind.name not in ("Q1_0", "Q2_0"):
        return dequantize(rows, GGMLQuantizationType(kind.id))
    blocks = rows.reshape(-1, kind.block_bytes)
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.int8)
    codes = 2 * bits if kind.name == "Q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2]
    return np.asarray(scales * (codes - 1))


@dataclass(frozen=True)
class Tensor:
    name: str
    type: TensorType
    shape: tuple[int, ...]  # outermost first, the reverse of the file's order
    file: Path  # free of symlinks
    offset: int

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """The shape with each row counted in bytes."""
        return (*self.shape[:-1], self.shape[-1] // self.type.block_elements * self.type.block_bytes)

    @property
    def size(self) -> int:
        return math.prod(self.packed_shape)

    def rows(self, name: str, start: int, count: int) -> "Tensor":
        """A range of the outermost axis, as a tensor of its own in the same place of the file."""
        require(
            len(self.shape) > 1 or self.type.block_elements == 1,
            f"tensor {self.name} cannot be {self.type.name}",
        )
        offset = self.offset + self.size // self.shape[0] * start
        return replace(self, name=name, shape=(count, *self.shape[1:]), offset=offset)

    def read(self) -> NDArray[np.uint8]:
        return np.fromfile(self.file, np.uint8, self.size, offset=self.offset).reshape(self.packed_shape)

    def decode_rows(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Some of its rows, which need not be finite."""
        with np.errstate(all="ignore"):
            return _dequantize(rows, self.type).reshape(*rows.shape[:-1], self.shape[-1])

    def decode(self) -> NDArray[np.float32]:
        values = self.decode_rows(self.read())
        require(np.isfinite(values).all(), f"tensor {self.name} holds values that are not finite")
        return values


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _Cursor:
    def __init__(self, data: mmap.mmap, totals: Counter[str]) -> None:
        self.data = data
        self.position = 0
        self._totals = totals

    def count(self, what: str, amount: int) -> None:
        self._totals[what] += amount
        require(
            self._totals[what] <= _TOTALS[what],
            f"the header's counts are damaged, or it passes the limit of {_TOTALS[what]:,} {what}",
        )

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self.data, self.position)
        self.position += count * struct.calcsize(code)
        self.count("bytes", count * struct.calcsize(code))
        return values

    def strings(self, subject: str, count: int, longest: int) -> list[str]:
        data, end, size, values = self.data, self.position, len(self.data), []
        last = end + _TOTALS["bytes"] - self._totals["bytes"]
        for _ in range(count):
            start = end + 8
            length = _LENGTH.unpack_from(data, end)[0]
            end = start + length
            if end > size:
                raise EOFError
            if length > longest:
                raise SpillwayError(f"{subject} has a string of {length:,} bytes; the limit is {longest:,}")
            if end > last:
                break  # for `count` to refuse
            values.append(data[start:end].decode(errors="replace"))
        self.count("bytes", end - self.position)
        self.position = end
        return values

    def values(self, key: str, kind: int, count: int) -> list[Any]:
        require(count <= MOST_ENTRIES, f"{key} has {count:,} entries; the limit is {MOST_ENTRIES:,}")
        self.count("values", count)
        if kind == GGUFValueType.STRING:
            return self.strings(key, count, _LONGEST_STRING)
        require(kind != GGUFValueType.ARRAY, f"{key} is an array of arrays, which is not supported")
        require(kind in _SCALARS, f"{key} has the unknown value type {kind}")
        return list(self.numbers(_SCALARS[kind], count))

    def field(self) -> tuple[str, Any]:
        (key,), (kind,) = self.strings("a key", 1, _LONGEST_NAME), self.numbers("I", 1)
        if kind == GGUFValueType.ARRAY:
            return key, self.values(key[:80], *self.numbers("I", 1), *self.numbers("Q", 1))
        return key, self.values(key[:80], kind, 1)[0]

    def tensor(self) -> tuple[str, TensorType, tuple[int, ...], int]:
        (name,), (rank,) = self.strings("a tensor's name", 1, _LONGEST_NAME), self.numbers("I", 1)
        require(1 <= rank <= 4, f"tensor {name:.80} has {rank} dimensions")
        shape, (code,), (offset,) = self.numbers("Q", rank)[::-1], self.numbers("I", 1), self.numbers("Q", 1)
        require(all(shape), f"tensor {name} has a zero dimension: {list(shape)}")
        require(code in _TYPES, f"tensor {name} has the unknown type {code}")
        kind = _TYPES[code]
        require(
            shape[-1] % kind.block_elements == 0,
            f"tensor {name} has rows of {shape[-1]} elements, which is not whole {kind.name} blocks",
        )
        return name, kind, shape, offset


def _parse(cursor: _Cursor, file: Path) -> GgufFile:
    (version,) = cursor.numbers("I", 2)[1:]
    require(version & 0xFFFF or not version, "big-endian GGUF files are not supported")
    require(version in (2, 3), f"GGUF version {version} is not supported; versions 2 and 3 are")
    tensor_count, field_count = cursor.numbers("Q", 2)
    cursor.count("tensors", tensor_count)
    cursor.count("keys", field_count)
    metadata = dict(cursor.field() for _ in range(field_count))
    require(len(metadata) == field_count, "a metadata key appears twice")
    entries = [cursor.tensor() for _ in range(tensor_count)]

    alignment = Fields(metadata).count("general.alignment", 32)
    start = cursor.position + -cursor.position % alignment
    tensors: dict[str, Tensor] = {}
    for name, kind, shape, offset in entries:
        require(name not in tensors, f"tensor {name} appears twice")
        require(offset % alignment == 0, f"tensor {name} is not aligned to {alignment} bytes")
        tensor = tensors[name] = Tensor(name, kind, shape, file, start + offset)
        require(
            tensor.offset + tensor.size <= len(cursor.data),
            f"the file is cut short: it has {len(cursor.data)} bytes, "
            f"but tensor {name} ends at {tensor.offset + tensor.size}",
        )
    for first, second in pairwise(sorted(tensors.values(), key=lambda tensor: tensor.offset)):
        gap = second.offset - first.offset - first.size
        require(gap >= 0, f"tensors {first.name} and {second.name} overlap")
        require(  # forks of llama.cpp gave this type's number to formats with a scale in each block
            first.type.name != "F8_E4M3" or gap < alignment,
            f"tensor {first.name} has the type {first.type.id}, but is too large for F8_E4M3",
        )
    return GgufFile(metadata, tensors)


def _read_one(path: Path, totals: Counter[str]) -> GgufFile:
    with blaming(path), path.open("rb") as file:
        magic = file.read(4)
        require(magic == b"GGUF", f"not a GGUF file: it starts with {magic!r}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(_Cursor(data, totals), path.resolve())
            except (EOFError, struct.error):
                raise SpillwayError("the header is cut short or damaged") from None


def read_gguf(path: Path) -> GgufFile:
    """`path` is a whole model or any one of its shards."""
    totals: Counter[str] = Counter()
    given = _read_one(path, totals)
    with blaming(path):
        count = Fields(given.metadata).count("split.count", 0, least=0, most=99999)
        if count <= 1:
            return given
        # In a hub cache only the links bear the shards' names.
        named = path if SHARD_SUFFIX.search(path.name) else path.resolve()
        require(
            SHARD_SUFFIX.search(named.name),
            f"one of {count} shards, but not named NAME-0000N-of-{count:05}.gguf",
        )

    metadata: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for index in range(count):
        file = named.with_name(shard_name(named.name, index + 1))
        require(file.exists(), f"{file}: shard {index + 1} of {count} is missing")
        shard = given if file == named else _read_one(file, totals)
        place = shard.metadata.get("split.no"), shard.metadata.get("split.count")
        require(
            place == (index, count),
            f"{file}: its header does not say that it is shard {index + 1} of {count}",
        )
        repeated = [name for name in shard.tensors if name in tensors]
        require(not repeated, f"{file}: tensor {min(repeated, default='')} is in an earlier shard too")
        metadata = metadata or shard.metadata
        tensors |= shard.tensors
    expected = metadata.get("split.tensors.count", len(tensors))
    require(len(tensors) == expected, f"{path}: the shards hold {len(tensors)} tensors, not {expected}")
    return GgufFile(metadata, tensors)
