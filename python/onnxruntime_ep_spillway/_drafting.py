"""Opens a model's engine with the drafter that the user has named, or with the model's own."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from ._opening import find_gguf, open_tokenizer, read_model
from .engine.drafters import Drafter, Lookup, SmallModel
from .engine.engine import Engine, open_backend
from .engine.offloading import paired_options
from .engine.pacing import ATTACHED_ALLOWANCE
from .engine.paged import PagedBackend
from .engine.session import choose_dtypes
from .engine.sizes import Limits, has_room_for_drafter
from .engine.speculation import Speculator
from .errors import SpillwayError
from .families import attaching
from .families.header import Header
from .graph.interface import Target
from .options import OffloadOptions
from .provider import Device
from .sources.checks import Fields, blaming, require
from .sources.exports import Export
from .sources.file_names import find_prediction_file
from .sources.gguf_file import GgufFile, read_gguf
from .sources.locate import find_export
from .text.tokenizer import unpadded_tokens

_log = logging.getLogger(__name__)

Draft = str | os.PathLike[str] | None


def _require_same_vocabulary(ours: list[str], theirs: list[str], target_name: object) -> None:
    if ours == theirs:
        return
    cause = f"it has {len(ours)} tokens, not {len(theirs)}"
    if len(ours) == len(theirs):
        index = next(index for index, token in enumerate(ours) if token != theirs[index])
        cause = f"its token {index} is {ours[index]!r}, not {theirs[index]!r}"
    raise SpillwayError(f"its vocabulary is not that of {target_name}: {cause}")


def _attach(model: Header | Export, path: Path, file: GgufFile) -> Header:
    """Such a drafter need not have a vocabulary. If it has one, it may use the padding for its own tokens."""
    with blaming(path):
        if not isinstance(model, Header):
            raise SpillwayError("it reads a model's insides, which an export does not show")
        require(attaching.is_attachable(file), "it is a whole model, not a layer for multi-token prediction")
        if "tokenizer.ggml.tokens" in file.metadata:
            spelling = unpadded_tokens(model.metadata)
            tokens = Fields(file.metadata).items("tokenizer.ggml.tokens", str)
            _require_same_vocabulary(tokens[: len(spelling)], spelling, model.path)
        return attaching.with_drafter(model, file)


def _with_prediction(model: Header) -> Header | None:
    """The layer in its own file comes before one in a file beside it."""
    if attaching.has_prediction_layer(model):
        with blaming(model.path):
            return attaching.with_own_prediction(model)
    path = find_prediction_file(model.path)
    return _attach(model, path, read_gguf(path)) if path else None


def with_usual_drafter(model: Header, offload: OffloadOptions, gpu_bytes: int | None) -> Header:
    """With its layer for multi-token prediction, if it has one that works and that a GPU has room for."""
    try:
        joined = _with_prediction(model) if attaching.can_predict(model) else None
        if not joined or gpu_bytes is None:
            return joined or model
        sizes = joined.build(Target(True, *choose_dtypes("gpu"), speculative=True)).footprint
        require(
            has_room_for_drafter(sizes, offload, gpu_bytes),
            f"its {sizes.drafter_bytes / 2**20:,.0f} MiB are worth more to the model; --draft mtp takes them",
        )
    except SpillwayError as error:
        _log.warning("Multi-token prediction is off: %s", error)
        return model
    return joined


def _with_named_prediction(model: Header | Export) -> Header:
    if not (isinstance(model, Header) and attaching.can_predict(model)):
        raise SpillwayError(f"{model.path}: multi-token prediction is not supported for this kind of model")
    if not (attaching.has_prediction_layer(model) or find_prediction_file(model.path)):
        from .sources.hub import fetch_prediction_file  # slow to import

        fetch_prediction_file(model.path)
    if not (joined := _with_prediction(model)):
        raise SpillwayError(
            f"{model.path}: has no layer for multi-token prediction, and no mtp- file beside it"
        )
    return joined


def _open_small_model(
    source: str | os.PathLike[str],
    model: Header | Export,
    device: Device,
    resident: OffloadOptions,
    dtype: str,
    limits: Limits,
) -> SmallModel:
    small = read_model(source, None if isinstance(model, Header) and model.may_shorten else model.context)
    if isinstance(small, Header):
        small = replace(small, context=min(small.context, model.context))
    open_tokenizer(small)  # refuses a damaged vocabulary
    with blaming(small.path):
        _require_same_vocabulary(unpadded_tokens(small.metadata), unpadded_tokens(model.metadata), model.path)
    own = limits if isinstance(small, Header) else Limits()
    backend = open_backend(small, device, resident, dtype, own, speculative=True, modest=True)
    return SmallModel(backend, model.vocabulary)


def open_engine(
    model: Header | Export,
    draft: Draft,
    device: Device,
    offload: OffloadOptions,
    dtype: str,
    limits: Limits,
) -> Engine:
    """A draft model is resident, and opens first: the target's expert cache takes what is left."""
    word = draft.lower() if isinstance(draft, str) else ""
    drafter: Drafter | None = None
    beside_bytes = 0
    if draft is None:
        if isinstance(model, Header):
            gpu_bytes = device.free_bytes if device.kind == "gpu" else None
            model = with_usual_drafter(model, offload, gpu_bytes)
    elif word == "mtp":
        model = _with_named_prediction(model)
    elif word == "ngram":
        drafter = Lookup()
    elif word != "none":
        with blaming("the draft model"):
            path = None if find_export(draft) else find_gguf(draft)
            if path and attaching.is_attachable(file := read_gguf(path)):
                model = _attach(model, path, file)
            else:
                resident, offload = paired_options(offload, device.kind)
                drafter = small = _open_small_model(path or draft, model, device, resident, dtype, limits)
                if isinstance(model, Header):
                    model = replace(model, context=min(model.context, small.backend.context))
                if isinstance(small.backend, PagedBackend):
                    beside_bytes = small.backend.sizes.growth_bytes

    speculative = bool(drafter or (isinstance(model, Header) and model.drafter))
    backend = open_backend(model, device, offload, dtype, limits, speculative, beside_bytes=beside_bytes)
    if isinstance(backend, PagedBackend) and backend.drafter:
        return Engine(model, backend, Speculator(backend.drafter, allowance=ATTACHED_ALLOWANCE))
    redoes = isinstance(model, Export) and backend.recurrent
    return Engine(model, backend, Speculator(drafter, redoes) if drafter else None)
