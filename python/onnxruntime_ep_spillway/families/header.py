"""What is known of a GGUF model before any weight is read."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._binding import check_weight_format
from ..graph.builder import Builder
from ..graph.footprint import ExpertLayers, Footprint
from ..graph.interface import Attached, Target
from ..sources.checks import blaming, require
from ..sources.gguf_file import GgufFile, Tensor, read_gguf
from ..sources.writers import standardize
from . import registry

USUAL_CONTEXT = 4096  # for what cannot follow the memory: an export's cache, and the chunks of measurements
LONGEST_CONTEXT = 2**20
ANY_TARGET = Target(False, np.dtype(np.float32), np.dtype(np.float32))  # for a build that only checks


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    context: int
    vocabulary: int
    experts: ExpertLayers | None
    drafter: Attached = None  # one whose keys and tensors are among these
    may_shorten: bool = False  # nobody chose the context, so it is the model's own, and yields to the memory

    def build(self, target: Target) -> Builder:
        return registry.build(self.metadata, self.tensors, replace(target, drafter=self.drafter))


def choose_context(context: int | None, longest: int, usual: int = USUAL_CONTEXT) -> int:
    longest = min(longest, LONGEST_CONTEXT)
    chosen = min(usual, longest) if context is None else context
    require(1 < chosen <= longest, f"context is {context}, but must be 2 to {longest}")
    return chosen


def check_file(file: GgufFile, drafter: Attached = None) -> Footprint:
    checked = registry.build(file.metadata, file.tensors, replace(ANY_TARGET, drafter=drafter))
    for tensor in checked.weights.used.values():
        subject = f"the type of tensor {tensor.name}, {tensor.type.name},"
        if tensor.name in checked.weights.integer_names:
            require(tensor.type.name == "I32", f"{subject} must be I32")
        else:
            check_weight_format(tensor.type.id, subject)
    return checked.footprint


def standardize_model(file: GgufFile) -> GgufFile:
    return standardize(file, {name: family.own_keys for name, family in registry.BY_ARCHITECTURE.items()})


def read_gguf_header(path: Path, context: int | None = None) -> Header:
    file = read_gguf(path)
    with blaming(path):
        file = standardize_model(file)
        sizes = check_file(file)
        chosen = choose_context(context, sizes.longest_context, LONGEST_CONTEXT)
    return Header(
        path, file.metadata, file.tensors, chosen, sizes.vocabulary, sizes.experts, None, context is None
    )
