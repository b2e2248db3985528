"""How a model's publisher wants it sampled: `general.sampling.*`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import SpillwayError
from ..sources.sampling_keys import NAMES, PREFIX, UNSUPPORTED, WHOLE_TEXT
from .sampling import Sampling

_log = logging.getLogger(__name__)


def _apply(sampling: Sampling, name: str, value: object) -> Sampling:
    if not isinstance(value, int | float) or not abs(value) < 2**32:
        raise SpillwayError("it is not a usable number")
    if name == "penalty_window":
        return replace(sampling, penalty_window=WHOLE_TEXT if value < 0 else int(value))
    # llama.cpp reads a negative value as zero. The shortest decimal of a float32 is what the publisher typed.
    number: Any = int(value) if name == "top_k" else float(str(np.float32(value)))
    signed = name in ("presence_penalty", "frequency_penalty")
    return replace(sampling, **{name: number if signed else max(number, 0)})


def read_sampling(metadata: Mapping[str, Any]) -> Sampling:
    """What cannot be honoured is logged, since the model runs without it."""
    sampling = Sampling()
    for key, name in NAMES.items():
        if (value := metadata.get(PREFIX + key)) is not None:
            try:
                sampling = _apply(sampling, name, value)
            except SpillwayError as error:
                _log.warning("The model's %s%s has no effect: %s.", PREFIX, key, error)
    lacking = {PREFIX + key: off for key, off in UNSUPPORTED.items()} | {"tokenizer.ggml.suppress_tokens": []}
    for key, off in lacking.items():
        if metadata.get(key, off) != off:
            _log.warning("The model's %s has no effect: Spillway does not sample in that way.", key)
    return sampling
