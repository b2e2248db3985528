"""Opens and runs an ONNX Runtime session for the engine."""

import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnxruntime as ort

from .. import _binding
from ..errors import SpillwayError
from ..graph.nodes import onnx_type
from ..options import OffloadOptions
from ..provider import Device
from ..sources.checks import require
from .cores import are_crowded, default_threads

DTYPES: dict[str, dict[str, type[np.generic]]] = {
    "gpu": {"bf16": ml_dtypes.bfloat16, "fp16": np.float16},
    "cpu": {"fp32": np.float32},
}
# Attention needs FP16's precision. Feed-forward layers need BF16's range: some values pass 10,000.
_AUTOMATIC = {"gpu": ("bf16", "fp16"), "cpu": ("fp32", "fp32")}
UNCAPTURED = -1

_CAN_CAPTURE = tuple(int(part) for part in ort.__version__.split(".")[:2]) >= (1, 26)
_NVIDIA = 0x10DE


def choose_dtypes(kind: str, dtype: str = "auto") -> tuple[np.dtype[Any], np.dtype[Any]]:
    """That of activations, and that within attention layers."""
    choices = DTYPES[kind]
    general, attention = _AUTOMATIC[kind] if dtype.lower() == "auto" else (dtype.lower(),) * 2
    require(general in choices, f"dtype is '{dtype}', but the {kind.upper()} runs {' or '.join(choices)}")
    return np.dtype(choices[general]), np.dtype(choices[attention])


def failure(doing: str, error: Exception) -> SpillwayError:
    """ONNX Runtime's exceptions share no base class but Exception."""
    cause = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()
    return SpillwayError(f"{doing} failed: {cause or 'out of memory'}")


def _choose_pool(options: Any, threads: int, exported: bool) -> int:
    """The CPU device runs on the runtime's threads or the plugin's quicker ones, whose number it returns."""
    crowded = are_crowded(threads)
    if crowded:  # a spinning thread would take a working one's turn
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = threads if crowded or exported else 1
    return 0 if crowded or exported else threads


class Bound(NamedTuple):
    """A tensor in the memory of the session's device."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Call(NamedTuple):
    """A run with all its tensors at fixed addresses."""

    binding: Any
    options: Any


class Session:
    def __init__(
        self, model: bytes, folder: Path, device: Device, offload: OffloadOptions, exported: bool = False
    ) -> None:
        """In an `exported` graph, the runtime's own kernels may have much of the work."""
        self.device, self.options, on_gpu = device, ort.SessionOptions(), device.kind == "gpu"
        options = self.options
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        folder_key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder_key, os.fsencode(folder))  # its name need not be UTF-8
        if on_gpu:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            options.enable_mem_pattern = False  # it would add a block for every prompt length
            options.intra_op_num_threads = 1
        else:
            threads = offload.cpu_threads or default_threads(device)
            offload = replace(offload, cpu_threads=_choose_pool(options, threads, exported))
        self.captures = on_gpu and _CAN_CAPTURE
        self.attachment = offload.apply(options, device, {"enable_cuda_graph": "1"} if self.captures else {})
        if not on_gpu:  # named, so that the runtime does not warn of the nodes that it runs itself
            builtin = [each for each in ort.get_ep_devices() if each.ep_name == "CPUExecutionProvider"]
            options.add_provider_for_devices(builtin[:1], {})
        try:
            self._session = ort.InferenceSession(model, options, enable_fallback=0)
        except Exception as error:
            raise failure("loading", error) from error

    def prepare(
        self,
        inputs: Mapping[str, Bound],
        outputs: Mapping[str, Bound],
        graph_id: int = UNCAPTURED,
        new_turn: bool = False,
        prompt: bool = False,
    ) -> Call:
        """With a `graph_id`, the first run captures a CUDA graph that the later ones replay.

        After a `new_turn`, the expert cache counts earlier use for less. A `prompt` streams its experts.
        """
        binding, options, on_gpu = self._session.io_binding(), ort.RunOptions(), self.device.kind == "gpu"
        # Through the inner object, since the outer one of an older runtime cannot name a GPU's vendor.
        place = (
            ort.OrtDevice.make("gpu", self.device.index, _NVIDIA) if on_gpu else ort.OrtDevice.make("cpu", 0)
        )._get_c_device()
        for bind, tensors in (
            (binding._iobinding.bind_input, inputs),
            (binding._iobinding.bind_output, outputs),
        ):
            for name, tensor in tensors.items():
                bind(name, place, onnx_type(tensor.dtype), tensor.shape, tensor.address)
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        if new_turn and on_gpu:
            options.add_run_config_entry("ep.cuda.qmoe_prefill_new_turn", "1")
        if prompt and on_gpu:
            options.add_run_config_entry("ep.spillway.prompt", "1")
        options.log_severity_level = 4  # a failure is raised, and need not be logged too
        return Call(binding, options)

    def run(self, call: Call, address: int | None = None, inputs: bytes = b"") -> None:
        """First the `inputs` are written to this address of the device."""
        if self.device.kind == "gpu":
            _binding.write_before_run(address, inputs)
        elif address:
            ctypes.memmove(address, inputs, len(inputs))
        try:
            self._session.run_with_iobinding(call.binding, call.options)
        except Exception as error:
            if self.device.kind == "gpu":  # it may have failed before the copy
                _binding.write_before_run(None, b"")
            raise failure("a run", error) from error

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Its runs feed neither the statistics nor the expert cache. A replay sees no run entry."""

        def mark(value: str) -> None:
            if self.device.kind == "gpu":
                self._session.set_ep_dynamic_options({"ep.cuda.qmoe_in_warmup": value})

        mark("1")
        try:
            yield
        finally:
            mark("0")
