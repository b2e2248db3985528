"""An ONNX Runtime execution provider for Mixture-of-Experts models larger than the GPU's memory."""

from typing import TYPE_CHECKING

from .errors import ContextError, SpillwayError
from .events import Done, Events, Load, Logprob, Progress, Reasoning, Text, ToolCall, Usage
from .options import Attachment, OffloadOptions, OptionInfo, Statistics, option_table
from .provider import (
    Device,
    devices,
    get_cmake_dir,
    get_ep_name,
    get_include,
    get_library_path,
    register,
    register_as_cuda,
)

if TYPE_CHECKING:
    from ._model import Model

__all__ = [
    "Attachment",
    "ContextError",
    "Device",
    "Done",
    "Events",
    "Load",
    "Logprob",
    "Model",
    "OffloadOptions",
    "OptionInfo",
    "Progress",
    "Reasoning",
    "SpillwayError",
    "Statistics",
    "Text",
    "ToolCall",
    "Usage",
    "devices",
    "get_cmake_dir",
    "get_ep_name",
    "get_include",
    "get_library_path",
    "option_table",
    "register",
    "register_as_cuda",
]


def __getattr__(name: str) -> "type[Model]":
    """Loads `Model` on first use, so that programs with their own graphs do not pay for its imports."""
    if name != "Model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._model import Model

    return Model
