"""How a model's publisher wants it sampled: `general.sampling.*`, and the JSON that becomes those keys."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import SpillwayError
from .sampling import Sampling

_log = logging.getLogger(__name__)
_PREFIX = "general.sampling."

# By GGUF's name: ours, which is also that of transformers.
_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "penalty_window",
}
_WHOLE_TEXT = 2**20  # as a window; no context is longer

# What Spillway lacks, with the value at which it changes nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("xtc_probability", "mirostat", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("typical_p", "num_beams"), 1),
    "sequence": "",
}


def describe_sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF keys for generation_config.json, or for the `search` section of an export."""
    given = {
        key: value for key, value in settings.items() if type(value) in (int, float) and abs(value) < 2**31
    }
    values = {key: float(given[name]) for key, name in _NAMES.items() if name in given}
    values |= {key: float(given[key]) for key, off in _UNSUPPORTED.items() if given.get(key, off) != off}
    if "top_k" in values:
        values["top_k"] = max(int(values["top_k"]), 0)
    if values.get("penalty_repeat", 1) != 1:  # transformers counts every token; llama.cpp, the last 64
        values["penalty_last_n"] = _WHOLE_TEXT
    if settings.get("do_sample") is False:
        values["temp"] = 0.0
        if values.get("top_k") == 1:  # it would keep a user's temperature from having an effect
            del values["top_k"]
    return {_PREFIX + key: value for key, value in values.items()}


def _apply(sampling: Sampling, name: str, value: object) -> Sampling:
    if not isinstance(value, int | float) or not abs(value) < 2**32:
        raise SpillwayError("it is not a usable number")
    if name == "penalty_window":
        return replace(sampling, penalty_window=_WHOLE_TEXT if value < 0 else int(value))
    # llama.cpp reads a negative value as zero. The shortest decimal of a float32 is what the publisher typed.
    number: Any = int(value) if name == "top_k" else float(str(np.float32(value)))
    return replace(sampling, **{name: max(number, 0)})


def read_sampling(metadata: Mapping[str, Any]) -> Sampling:
    """What cannot be honoured is logged, since the model runs without it."""
    sampling = Sampling()
    for key, name in _NAMES.items():
        if (value := metadata.get(_PREFIX + key)) is not None:
            try:
                sampling = _apply(sampling, name, value)
            except SpillwayError as error:
                _log.warning("The model's %s%s has no effect: %s.", _PREFIX, key, error)
    lacking = {_PREFIX + key: off for key, off in _UNSUPPORTED.items()} | {
        "tokenizer.ggml.suppress_tokens": []
    }
    for key, off in lacking.items():
        if metadata.get(key, off) != off:
            _log.warning("The model's %s has no effect: Spillway does not sample in that way.", key)
    return sampling
