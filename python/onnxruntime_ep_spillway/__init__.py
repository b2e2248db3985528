"""An ONNX Runtime execution provider for Mixture-of-Experts models larger than the GPU's memory."""

from ._binding import get_library_path
from .errors import SpillwayError
from .options import Attachment, OffloadOptions, OptionInfo, Statistics, option_table
from .provider import Device, devices, get_ep_name, register

__all__ = [
    "Attachment",
    "Device",
    "OffloadOptions",
    "OptionInfo",
    "SpillwayError",
    "Statistics",
    "devices",
    "get_ep_name",
    "get_library_path",
    "option_table",
    "register",
]
