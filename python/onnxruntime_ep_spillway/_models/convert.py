"""Converts a safetensors model to GGUF, a tensor at a time, and keeps the results in a cache."""

import glob
import hashlib
import math
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_VERSION,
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

from .architectures import Shape
from .checkpoint import Source, read_checkpoint
from .checks import blaming, require
from .files import replacing
from .vocabulary import read_vocabulary

# Part of every cached file's key. Raise it whenever the same source would be written differently.
CACHE_VERSION = 1

FILE_TYPES = {
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": LlamaFileType.MOSTLY_Q4_0,
    "BF16": LlamaFileType.MOSTLY_BF16,
    "F16": LlamaFileType.MOSTLY_F16,
    "F32": LlamaFileType.ALL_F32,
}
DEFAULT_TYPE = "Q8_0"
_ROWS_AT_ONCE = 1024
_EXACT = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_ba", "ssm_beta", "ssm_conv1d")


def start_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, tuple[GGMLQuantizationType, Shape]]
) -> GGUFWriter:
    """Writes the header. The caller writes each tensor's data in this order, and closes the writer."""
    writer = GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value not in ("", []):
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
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
    exact = len(shape) == 1 or name.endswith(".bias") or name.split(".")[-2] in _EXACT
    if weight_type == "Q4_0" and not name.startswith("blk."):
        weight_type = "Q8_0"  # the head suffers most from four bits
    return GGMLQuantizationType["F32" if exact else weight_type]


def _encode(name: str, source: Source, stored: GGMLQuantizationType) -> NDArray[np.uint8]:
    packed = quant_shape_to_byte_shape(source.shape, stored)
    output, done = np.empty((math.prod(packed[:-1]), packed[-1]), np.uint8), 0
    for piece in source.read():
        rows = piece.reshape(-1, source.shape[-1])
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            values = rows[start : start + _ROWS_AT_ONCE].astype(np.float32, order="C")
            # Block scales, like F16 itself, are half precision.
            largest = np.inf if stored.name in ("F32", "BF16") else 65504
            require(
                np.abs(values).max() < largest,
                f"tensor {name} holds values that are not finite in {stored.name}",
            )
            output[done : done + len(values)] = quantize(values, stored).view(np.uint8)
            done += len(values)
    return output


def convert(folder: Path, output: Path, weight_type: str = DEFAULT_TYPE) -> None:
    """`output` appears whole or not at all."""
    with blaming(folder):
        check_type(weight_type)
        metadata, config, sources = read_checkpoint(folder)
        metadata |= read_vocabulary(folder, config.vocabulary)
    metadata["general.file_type"] = int(FILE_TYPES[weight_type])
    metadata["general.quantization_version"] = GGML_QUANT_VERSION
    layout = {name: (_stored_type(name, s.shape, weight_type), s.shape) for name, s in sources.items()}

    with blaming(f"converting {folder} to {output}"), replacing(output) as partial:
        progress = Progress(console=Console(stderr=True), redirect_stdout=False)
        with closing(start_gguf(partial, metadata, layout)) as writer, progress:
            total = sum(math.prod(source.shape) for source in sources.values())
            task = progress.add_task(f"Converting to {weight_type}", total=total)
            for name, source in sources.items():
                writer.write_tensor_data(_encode(name, source, layout[name][0]))
                progress.advance(task, math.prod(source.shape))


def _cache_folder() -> Path:
    if chosen := os.environ.get("SPILLWAY_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spillway"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def convert_cached(folder: Path, origin: str, weight_type: str) -> Path:
    """`origin` is the hub id or the folder's real path. A new conversion replaces the outdated ones."""
    with blaming(folder):
        files = [
            f for f in sorted(folder.iterdir()) if f.suffix.lower() in (".safetensors", ".json", ".jinja")
        ]
        state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    stem = f"{Path(origin).name[:40]}-{weight_type}-{_digest(origin)}"
    path = _cache_folder() / f"{stem}-v{CACHE_VERSION}-{_digest(state)}.gguf"
    with blaming(path.parent):
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
    convert(folder, path, weight_type)
    for outdated in set(path.parent.glob(f"{glob.escape(stem)}-v*.gguf")) - {path}:
        outdated.unlink(missing_ok=True)
    return path
