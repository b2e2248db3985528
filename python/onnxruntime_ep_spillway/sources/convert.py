"""Converts a safetensors model to GGUF, a tensor at a time, and keeps the results in a cache."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_VERSION,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    LlamaFileType,
    quant_shape_to_byte_shape,
    quantize,
)
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from ..errors import SpillwayError
from .cache import Stamp, cache_folder, digest, find_converted, hash_descriptions, name_ending
from .checkpoint import Checkpoint, Source
from .checks import blaming, require
from .file_names import description_names, names_in, weight_names
from .files import remove_abandoned, replacing, require_space
from .gguf_file import Shape

Reader = Callable[[Path], Checkpoint]  # knows the families, and refuses what they cannot run

FILE_TYPES = {
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": LlamaFileType.MOSTLY_Q4_0,
    "BF16": LlamaFileType.MOSTLY_BF16,
    "F16": LlamaFileType.MOSTLY_F16,
    "F32": LlamaFileType.ALL_F32,
}
_ROWS_AT_ONCE = 1024
_EXACT = (
    *("ffn_gate_inp", "ffn_gate_inp_shexp"),
    *("ssm_a", "ssm_alpha", "ssm_ba", "ssm_beta", "ssm_conv1d", "ssm_d", "ssm_norm"),
    *("hc_attn_inject", "hc_ffn_inject", "ple_conv1d"),
    *("hc_attn_fn", "hc_ffn_fn", "output_hc_fn", "attn_compressor_ape", "indexer_compressor_ape", "proj"),
    *("ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"),
)
_LONG_INTEGERS = (".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes")  # lists, by key


def start_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, tuple[GGMLQuantizationType, Shape]]
) -> GGUFWriter:
    """Writes the header. The caller writes each tensor's data in this order, and closes the writer."""
    writer = GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value not in ("", []):
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, kind, GGUFValueType.UINT64 if key.endswith(_LONG_INTEGERS) else None
            )
    for name, (stored, shape) in tensors.items():
        packed = quant_shape_to_byte_shape(shape, stored)
        writer.add_tensor_info(name, packed, np.dtype(np.uint8), math.prod(packed), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def check_type(weight_type: str) -> None:
    require(weight_type in FILE_TYPES, f"cannot convert to {weight_type}, only to {', '.join(FILE_TYPES)}")


def _stored_type(name: str, shape: Shape, weight_type: str) -> GGMLQuantizationType:
    if name.endswith(".ffn_gate_tid2eid.weight"):
        return GGMLQuantizationType.I32
    exact = len(shape) == 1 or name.endswith(".bias") or name.removesuffix(".weight").split(".")[-1] in _EXACT
    if weight_type == "Q4_0" and not name.startswith("blk."):
        weight_type = "Q8_0"  # the head suffers most from four bits
    return GGMLQuantizationType["F32" if exact else weight_type]


def _encode(name: str, source: Source, stored: GGMLQuantizationType) -> Iterator[NDArray[np.uint8]]:
    """In pieces, since one tensor may be larger than the memory."""
    for piece in source.read():
        if stored.name == "I32":
            yield np.ascontiguousarray(piece, np.int32).view(np.uint8)
            continue
        rows = piece.reshape(-1, source.shape[-1])
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            values = rows[start : start + _ROWS_AT_ONCE].astype(np.float32, order="C")
            # Block scales, like F16 itself, are half precision.
            largest = np.inf if stored.name in ("F32", "BF16") else 65504
            require(
                np.abs(values).max() < largest,
                f"tensor {name} holds values that are not finite in {stored.name}",
            )
            yield quantize(values, stored).view(np.uint8)


def _progress() -> Progress:
    return Progress(console=Console(stderr=True), redirect_stdout=False)


def _source_files(folder: Path) -> dict[str, os.stat_result]:
    """The files that conversion reads."""
    with blaming(folder, ValueError):
        names, files = names_in(folder), {}
        for name in description_names(names) + weight_names(folder, names):
            with blaming(name):
                files[name] = (folder / name).stat()
                require((folder / name).is_file(), "is not a regular file")
    return files


def _stamp(folder: Path) -> str:
    """Reads no weights, yet changes whenever they do: a program can set a file's mtime, but not its ctime."""
    files = _source_files(folder).items()
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in files])


def _checksum(folder: Path) -> str:
    files, sums = _source_files(folder), {}
    with _progress() as progress:
        task = progress.add_task("Reading the source", total=sum(s.st_size for s in files.values()))
        for name, status in files.items():
            with blaming(folder / name), (folder / name).open("rb") as file:
                sums[name] = hashlib.file_digest(file, "sha256").digest()
            progress.advance(task, status.st_size)
    return digest(sums)


class Conversion:
    """Making one refuses what cannot be converted, before any weight is read."""

    def __init__(self, read: Reader, folder: Path, weight_type: str) -> None:
        self.folder, self.weight_type, self.stamp = folder, weight_type, _stamp(folder)
        with blaming(folder):
            check_type(weight_type)
            checkpoint = read(folder)
        self.metadata, self.sources = dict(checkpoint.metadata), checkpoint.tensors
        self.metadata["general.file_type"] = int(FILE_TYPES[weight_type])
        self.metadata["general.quantization_version"] = GGML_QUANT_VERSION

    def write(self, output: Path) -> None:
        """`output` appears whole or not at all, and never in place of another file."""
        layout = {n: (_stored_type(n, s.shape, self.weight_type), s.shape) for n, s in self.sources.items()}
        size = sum(math.prod(quant_shape_to_byte_shape(shape, stored)) for stored, shape in layout.values())
        with replacing(output) as partial, blaming(f"converting {self.folder} to {output}"):
            start_gguf(partial, self.metadata, layout).close()
            require_space(partial.parent, size)
            # Not through the writer, whose error on a full disk gives only a count of bytes.
            with partial.open("ab") as file, _progress() as progress:
                task = progress.add_task(f"Converting to {self.weight_type}", total=size)
                file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
                for name, source in self.sources.items():
                    for piece in _encode(name, source, layout[name][0]):
                        progress.advance(task, file.write(piece.data))
                    file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
            require(_stamp(self.folder) == self.stamp, "the source changed meanwhile; try again")


def convert_cached(read: Reader, folder: Path, origin: str, weight_type: str) -> Path:
    """`origin` is the hub id or the folder's real path. A new conversion replaces the outdated ones.

    A file is named by its source's checksum. The stamp beside it saves computing that at every start.
    """
    with blaming(folder):
        check_type(weight_type)
    cache, status, revision = cache_folder(), _stamp(folder), folder.resolve().name
    remove_abandoned(cache)
    with blaming(cache):
        cache.mkdir(parents=True, exist_ok=True)
        known = find_converted(origin, weight_type)
    if known and known.stamp.status == status:
        if known.stamp.revision != revision:
            with suppress(OSError):  # the cache may be read-only
                replace(known.stamp, revision=revision).write(known.path)
        return known.path

    conversion = Conversion(read, folder, weight_type)
    with blaming(folder):
        stamp = Stamp(origin, revision, conversion.stamp, hash_descriptions(folder))
    title = re.sub(r"[^\w.-]", "_", Path(origin).name[:40])
    path = cache / f"{title}-{name_ending(origin, weight_type)}-{_checksum(folder)}.gguf"
    try:
        conversion.write(path)
    except SpillwayError:
        if not path.is_file():  # else only the stamp was new, or another process was quicker
            raise

    ours = re.compile(
        rf".*-{weight_type}-{digest(origin)}-v\d+-\w{{12}}\.(gguf|stamp|gguf\.\w{{8}}\.partial)"
    )  # the last of version 1
    with suppress(OSError):
        stamp.write(path)
        for other in cache.iterdir():
            if ours.fullmatch(other.name) and other.stem != path.stem:
                other.unlink(missing_ok=True)
    return path
