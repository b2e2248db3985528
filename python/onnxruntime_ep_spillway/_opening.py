"""From a model's name to its header and its tokenizer. A safetensors model is converted on the way."""

import os
from functools import partial
from pathlib import Path

from .families.conversion import describe_checkpoint, read_settings
from .families.header import Header, choose_context, read_gguf_header
from .sources.cache import DEFAULT_TYPE
from .sources.checkpoint import Checkpoint
from .sources.checks import blaming
from .sources.convert import Conversion, convert_cached
from .sources.exports import Export, read_export
from .sources.locate import Located, find_export, locate
from .text.tokenizer import Tokenizer, padded_vocabulary
from .text.vocabulary import read_vocabulary


def read_checkpoint(folder: Path) -> Checkpoint:
    model = describe_checkpoint(folder)
    vocabulary = read_vocabulary(folder, model.tensors["token_embd.weight"].shape[0])
    return Checkpoint(model.metadata | vocabulary, model.tensors)


def convert(folder: Path, output: Path, weight_type: str = DEFAULT_TYPE) -> None:
    Conversion(read_checkpoint, folder, weight_type).write(output)


def converted(found: Located, weight_type: str) -> Path:
    """The file in the cache, which is made on first use."""
    return convert_cached(read_checkpoint, found.path, found.origin, weight_type)


def find(source: str | os.PathLike[str], *, or_converted: bool = False) -> Located:
    return locate(source, read_settings, or_converted=or_converted)


def find_gguf(source: str | os.PathLike[str]) -> Path:
    found = find(source, or_converted=True)
    return converted(found, found.quant or DEFAULT_TYPE) if found.path.is_dir() else found.path


def read_header(source: str | os.PathLike[str], context: int | None = None) -> Header:
    return read_gguf_header(find_gguf(source), context)


def read_model(source: str | os.PathLike[str], context: int | None = None) -> Header | Export:
    if not (folder := find_export(source)):
        return read_header(source, context)
    with blaming(source):
        return read_export(folder, partial(choose_context, context), read_vocabulary)


def open_tokenizer(model: Header | Export) -> Tokenizer:
    with blaming(model.path):
        return Tokenizer(model.metadata | padded_vocabulary(model.metadata, model.vocabulary))
