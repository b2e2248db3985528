"""What is known of a model before any weight is read."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._binding import check_weight_format
from .architectures import Config, read_config
from .checks import blaming, require
from .gguf_file import Tensor, read_gguf
from .sources import find_gguf
from .tokenizer import Tokenizer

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
            tokenizer, embeddings = Tokenizer(self.metadata), self.config.vocabulary
            known = len(tokenizer.tokens)
            require(known == embeddings, f"there are {known} tokens but {embeddings} embeddings")
        return tokenizer


def choose_context(context: int | None, longest: int) -> int:
    longest = min(longest, LONGEST_CONTEXT)
    chosen = min(DEFAULT_CONTEXT, longest) if context is None else context
    require(1 < chosen <= longest, f"context is {context}, but must be 2 to {longest}")
    return chosen


def read_header(source: str | os.PathLike[str], context: int | None = None) -> Header:
    path = find_gguf(source)
    file = read_gguf(path)
    with blaming(path):
        config = read_config(file.metadata, {name: tensor.shape for name, tensor in file.tensors.items()})
        chosen = choose_context(context, config.rotary.longest_context)
        tensors = {name: tensor for name, tensor in file.tensors.items() if config.uses(name)}
        for tensor in tensors.values():
            check_weight_format(tensor.type.id, f"the type of tensor {tensor.name}, {tensor.type.name},")
    return Header(path, file.metadata, tensors, config, chosen)
