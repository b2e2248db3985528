"""What the safetensors of the families with Mamba-2 layers have in common."""

import math

from ..sources.checkpoint import Source, with_decay_rates
from ..sources.checks import Fields, require
from .family import Tensors
from .settings import Settings

MAMBA, ATTENTION = "linear_attention", "full_attention"
_EARLIER_NAMES = {"mamba": MAMBA, "attention": ATTENTION}


def mamba_names(mixer: str) -> dict[str, str]:
    parts = {
        "in": "in_proj",
        "conv1d": "conv1d",
        "dt": "dt",
        "a": "A_log",
        "d": "D",
        "norm": "norm",
        "out": "out_proj",
    }
    return {f"ssm_{name}": rf"{mixer}\.{part}" for name, part in parts.items()}


def layer_kinds(config: Settings, key: str, known: set[str]) -> list[str]:
    kinds = [_EARLIER_NAMES.get(kind, kind) for kind in config.items(key, str)]
    require(kinds and set(kinds) <= known, f"{key} must be a list of {', '.join(sorted(known))}")
    return kinds


def refuse_step_limits(config: Settings) -> None:
    """GGUF has no key for them. Newer writers spell infinity as an object."""
    config.allow("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])


def arrange_mamba(tensors: Tensors, keys: Fields) -> Tensors:
    groups, arranged = keys.count("ssm.group_count"), {}
    for name, source in tensors.items():
        shape = source.shape
        if name.endswith((".ssm_a", ".ssm_d")):
            shape = (*shape, 1)
        elif name.endswith(".ssm_conv1d.weight") and shape[1:-1] == (1,):
            shape = shape[::2]
        elif name.endswith(".ssm_norm.weight") and len(shape) == 1 and shape[0] % groups == 0:
            shape = (groups, shape[0] // groups)
        arranged[name] = Source(shape, with_decay_rates(name, source).read)
    return arranged
