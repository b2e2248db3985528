"""Opens a model's engine with the drafter that the user has named."""

import os
import uuid
from dataclasses import replace

from ._opening import open_tokenizer, read_model
from .engine.drafters import Drafter, Lookup, SmallModel
from .engine.engine import Engine, open_backend
from .engine.sizes import KEY, Limits
from .engine.speculation import Speculator
from .errors import SpillwayError
from .families.header import Header
from .options import OffloadOptions
from .provider import Device
from .sources.checks import blaming
from .sources.exports import Export
from .text.tokenizer import Tokenizer

_GROUP_KEY = KEY + "budget_group"
_SHARED_KEYS = (_GROUP_KEY, KEY + "gpu_device_mem_limit", "ep.spillway.deterministic")


def _require_same_vocabulary(draft: Tokenizer, target: Tokenizer, target_name: object) -> None:
    ours, theirs = draft.unpadded(), target.unpadded()
    if ours == theirs:
        return
    cause = f"it has {len(ours)} tokens, not {len(theirs)}"
    if len(ours) == len(theirs):
        index = next(index for index, token in enumerate(ours) if token != theirs[index])
        cause = f"its token {index} is {ours[index]!r}, not {theirs[index]!r}"
    raise SpillwayError(f"its vocabulary is not that of {target_name}: {cause}")


def open_engine(
    model: Header | Export,
    tokenizer: Tokenizer,
    draft: str | os.PathLike[str] | None,
    device: Device,
    offload: OffloadOptions,
    dtype: str,
    limits: Limits,
) -> Engine:
    """A draft model is resident, and opens first: the target's expert cache takes what is left."""
    if draft is None:
        return Engine(model, open_backend(model, device, offload, dtype, limits))
    drafter: Drafter = Lookup()
    if not (isinstance(draft, str) and draft.lower() == "ngram"):
        if device.kind == "gpu":
            shared = {_GROUP_KEY: offload.extra.get(_GROUP_KEY) or uuid.uuid4().hex}
        else:  # each session has its own threads, which would spin while the other's work
            shared = {"session.force_spinning_stop": "1"}
        inherited = {key: value for key, value in offload.extra.items() if key in _SHARED_KEYS}
        resident = OffloadOptions(mode="disabled", cpu_threads=offload.cpu_threads, extra=inherited | shared)
        with blaming("the draft model"):
            small = read_model(draft, model.context)
            spelling = open_tokenizer(small)
            with blaming(small.path):
                _require_same_vocabulary(spelling, tokenizer, model.path)
            own = limits if isinstance(small, Header) else Limits()
            backend = open_backend(small, device, resident, dtype, own, speculative=True, modest=True)
            drafter = SmallModel(backend, model.vocabulary, model.context)
        offload = replace(offload, extra={**offload.extra, **shared})
    backend = open_backend(model, device, offload, dtype, limits, speculative=True)
    return Engine(model, backend, Speculator(drafter, redoes=isinstance(model, Export) and backend.recurrent))
