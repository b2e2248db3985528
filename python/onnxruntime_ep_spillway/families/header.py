"""What is known of a model before any weight is read."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import TokenType

from .._binding import check_weight_format
from ..sources.checks import Fields, blaming, require
from ..sources.gguf_file import Tensor, read_gguf
from ..sources.locate import find_gguf
from ..sources.writers import standardize
from ..text.tokenizer import Tokenizer
from .architectures import Config, read_config

DEFAULT_CONTEXT = 4096
LONGEST_CONTEXT = 2**20


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    config: Config
    context: int

    def tokenizer(self) -> Tokenizer:
        with blaming(self.path):
            return Tokenizer(self.metadata | _padded_vocabulary(self.metadata, self.config.vocabulary))


def _padded_vocabulary(metadata: dict[str, Any], embeddings: int) -> dict[str, Any]:
    """Rows that only round up the embedding's size get unused tokens, as most writers give them."""
    fields = Fields(metadata, "tokenizer.ggml.")
    fields.get("model", str)  # the first thing to miss in a file with no tokenizer
    tokens = fields.items("tokens", str)
    known, missing = len(tokens), embeddings - len(tokens)
    require(0 <= missing < known, f"there are {known} tokens but {embeddings} embeddings")
    if not missing:
        return {}
    padded: dict[str, Any] = {
        "tokens": tokens + [f"[PAD{index}]" for index in range(known, embeddings)],
        "token_type": fields.items("token_type", int, [1] * known) + [int(TokenType.UNUSED)] * missing,
    }
    if "scores" in fields:
        padded["scores"] = fields.items("scores", float) + [0.0] * missing
    return {f"tokenizer.ggml.{key}": values for key, values in padded.items()}


def _split_merged(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replaces each merged matrix by views of its parts, which the graph joins again where that is faster."""
    tensors = dict(tensors)
    for layer in range(config.layers):
        for merged, parts in config.merges(layer).items():
            for suffix in ("weight", "bias", "scale"):
                if not (whole := tensors.pop(f"blk.{layer}.{merged}.{suffix}", None)):
                    continue
                start = 0
                for part, rows in parts.items():
                    name = f"blk.{layer}.{part}.{suffix}"
                    if suffix == "scale":  # one for all parts
                        tensors[name] = replace(whole, name=name)
                    else:
                        tensors[name] = whole.rows(name, start, rows)
                    start += rows
    return tensors


def choose_context(context: int | None, longest: int) -> int:
    longest = min(longest, LONGEST_CONTEXT)
    chosen = min(DEFAULT_CONTEXT, longest) if context is None else context
    require(1 < chosen <= longest, f"context is {context}, but must be 2 to {longest}")
    return chosen


def read_header(source: str | os.PathLike[str], context: int | None = None) -> Header:
    path = find_gguf(source)
    file = read_gguf(path)
    with blaming(path):
        file = standardize(file)
        config = read_config(file.metadata, {name: tensor.shape for name, tensor in file.tensors.items()})
        chosen = choose_context(context, config.rotary.longest_context)
        tensors = {name: tensor for name, tensor in file.tensors.items() if config.uses(name)}
        for tensor in tensors.values():
            check_weight_format(tensor.type.id, f"the type of tensor {tensor.name}, {tensor.type.name},")
        tensors = _split_merged(config, tensors)
    return Header(path, file.metadata, tensors, config, chosen)
