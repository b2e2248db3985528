"""The keys under which a file says how its publisher wants it sampled, and the JSON that becomes them."""

from collections.abc import Mapping
from typing import Any

PREFIX = "general.sampling."

# By GGUF's name: ours, which is also that of transformers.
NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "penalty_window",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
WHOLE_TEXT = 2**20  # as a window; no context is longer

# What Spillway lacks, with the value at which it changes nothing.
UNSUPPORTED = {
    **dict.fromkeys(("xtc_probability", "mirostat"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("typical_p", "num_beams"), 1),
    "sequence": "",
}


def describe_sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF keys for generation_config.json, or for the `search` section of an export."""
    given = {
        key: value for key, value in settings.items() if type(value) in (int, float) and abs(value) < 2**31
    }
    values = {key: float(given[name]) for key, name in NAMES.items() if name in given}
    values |= {key: float(given[key]) for key, off in UNSUPPORTED.items() if given.get(key, off) != off}
    if "top_k" in values:
        values["top_k"] = max(int(values["top_k"]), 0)
    if values.get("penalty_repeat", 1) != 1:  # transformers counts every token; llama.cpp, the last 64
        values["penalty_last_n"] = WHOLE_TEXT
    if settings.get("do_sample") is False:
        values["temp"] = 0.0
        if values.get("top_k") == 1:  # it would keep a user's temperature from having an effect
            del values["top_k"]
    return {PREFIX + key: value for key, value in values.items()}
