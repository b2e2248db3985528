"""Registers the plugin with ONNX Runtime and lists its devices."""

import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from . import _binding
from ._schemas import offer_packed_schemas
from .errors import SpillwayError

_registration = threading.Lock()


@dataclass(frozen=True)
class Device:
    """A device of the provider, with its memory at the time it was listed."""

    kind: Literal["gpu", "cpu"]
    index: int  # a GPU's CUDA ordinal; 0 for the CPU
    name: str
    total_bytes: int
    free_bytes: int
    ep_device: Any = field(repr=False, compare=False)  # an `onnxruntime.OrtEpDevice`


def get_ep_name() -> str:
    """The provider's name in ONNX Runtime."""
    return "SpillwayExecutionProvider"


def get_library_path() -> str:
    """The plugin library, for `onnxruntime.register_execution_provider_library`."""
    path = _binding.find_library()
    if onnxruntime := sys.modules.get("onnxruntime"):  # every registration from Python passes here
        offer_packed_schemas(onnxruntime.InferenceSession, path)
    return path


def get_include() -> str:
    """The folder of `spillway.h`."""
    return str(Path(_binding.find_library()).with_name("include"))


def get_cmake_dir() -> str:
    """The folder of the CMake package, for `spillway_DIR` or `CMAKE_PREFIX_PATH`."""
    return str(Path(_binding.find_library()).with_name("cmake"))


def register() -> None:
    """Makes the provider known to ONNX Runtime. Further calls do nothing."""
    _ep_devices()


def register_as_cuda() -> None:
    """Offers the GPUs under the name CUDAExecutionProvider, for programs that ask for that provider."""
    onnxruntime, name = _runtime(), "CUDAExecutionProvider"
    with _registration:
        taken = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
        if any(device.ep_vendor != "Spillway" for device in taken):
            raise SpillwayError(
                f"this ONNX Runtime has a {name} of its own; install the `onnxruntime` wheel instead"
            )
        try:
            if not taken:
                onnxruntime.register_execution_provider_library(name, get_library_path())
        except Exception as error:  # the runtime's exceptions share no other base
            raise SpillwayError(str(error)) from error


def devices() -> list[Device]:
    """The usable GPUs, then the CPU. Reading a GPU's free memory creates its CUDA context."""
    return [_describe(ep_device) for ep_device in _ep_devices()]


def choose_device(wanted: str | Device) -> Device:
    """The first device of a kind; `auto` prefers a GPU. No other GPU is touched."""
    if isinstance(wanted, Device):
        return wanted
    if wanted not in ("auto", "gpu", "cpu"):
        raise ValueError(f"device is {wanted!r}; it takes 'auto', 'gpu', 'cpu' or a Device")
    for ep_device in _ep_devices():
        if wanted in ("auto", _kind(ep_device)):
            return _describe(ep_device)
    raise SpillwayError(
        "no GPU is usable: Spillway needs an NVIDIA GPU of compute capability 8.0 or later, "
        "visible to CUDA, and a driver for CUDA 13"
    )


def _runtime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise SpillwayError(
            "onnxruntime is not installed: install onnxruntime-ep-spillway with the extra `cpu` "
            "(onnxruntime, which is enough to drive a GPU) or `gpu` (onnxruntime-gpu)"
        ) from error
    return onnxruntime


def _ep_devices() -> list[Any]:
    onnxruntime = _runtime()

    def ours() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == get_ep_name()]

    with _registration:
        if not ours():
            onnxruntime.register_execution_provider_library(get_ep_name(), get_library_path())
        return ours()


def _kind(ep_device: Any) -> Literal["gpu", "cpu"]:
    return "gpu" if "cuda_device_id" in ep_device.ep_metadata else "cpu"


def _describe(ep_device: Any) -> Device:
    kind, metadata = _kind(ep_device), ep_device.ep_metadata
    index = int(metadata.get("cuda_device_id", 0))
    memory = _binding.memory(index if kind == "gpu" else _binding.DEVICE_CPU)
    return Device(kind, index, metadata["device_name"], memory.total_bytes, memory.free_bytes, ep_device)
