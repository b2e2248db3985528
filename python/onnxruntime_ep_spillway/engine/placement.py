"""What a model takes on the GPU, the options that follow from that, and the plugin's plan for its experts."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import _binding
from ..errors import SpillwayError
from ..families.header import Header
from ..options import OffloadOptions

# On the GPU every chunk streams the cold experts once, so chunks are long.
PREFILL_CHUNK = {"gpu": 4096, "cpu": 512}

KEY = "session.moe.offload."
PROFILE_KEY = KEY + "popularity_file"
_ACTIVATION_BYTES = 2  # bf16 or fp16
_ROUTE_BYTES = 64  # a bound on a workspace's bookkeeping for one route


@dataclass(frozen=True)
class ExpertLayers:
    """A model's expert layers, as the plugin's planner sees them."""

    experts: int
    top_k: int
    width: int
    inner: int
    formats: Sequence[tuple[int, ...]]  # for each layer, the GGUF types of gate, up and down

    def simulate(
        self,
        entries: Mapping[str, str],
        routes: NDArray[np.integer] | None = None,
        free_bytes: int = 2**62,
        dense_bytes: int = 0,
    ) -> _binding.Forecast:
        """Plans a session with these entries, and decodes `routes` [tokens, layers, top_k] in it."""
        step = (len(self.formats), self.top_k)
        ids = np.ascontiguousarray(np.empty((0, *step)) if routes is None else routes, np.uint16)
        if ids.shape[1:] != step or (routes is not None and not np.array_equal(ids, routes)):
            raise SpillwayError(f"the routes must be expert ids for {step[0]} layers, {step[1]} in each")
        formats = np.array(self.formats, np.int32)
        return _binding.simulate(
            _binding.Scenario(
                entries=_binding.strings([text for entry in entries.items() for text in entry]),
                free_bytes=free_bytes,
                dense_bytes=dense_bytes,
                layers=step[0],
                experts=self.experts,
                top_k=self.top_k,
                width=self.width,
                inner=self.inner,
                names=_binding.strings([f"blk.{layer}.experts" for layer in range(step[0])]),
                formats=formats.ctypes.data,
                tokens=len(ids),
                routes=ids.ctypes.data,
            )
        )


def expert_layers(header: Header) -> ExpertLayers:
    """Of a model that has experts."""

    def type_of(layer: int, part: str) -> int:
        name = f"blk.{layer}.ffn_{{}}_exps.weight"
        return (header.tensors.get(name.format(part)) or header.tensors[name.format("gate_up")]).type.id

    c = header.config
    formats = [tuple(type_of(layer, part) for part in ("gate", "up", "down")) for layer in range(c.layers)]
    return ExpertLayers(c.experts, c.experts_used, c.hidden, c.intermediate, formats)


def kv_cache_bytes(header: Header) -> int:
    c = header.config
    return 2 * len(c.attention_layers) * c.kv_heads * header.context * c.head_size * _ACTIVATION_BYTES


def state_bytes(header: Header) -> int:
    """The recurrent states, and the copy of them that is kept."""
    if not (d := header.config.delta_net):
        return 0
    layer = math.prod(d.convolution_state) * _ACTIVATION_BYTES + math.prod(d.recurrent_state) * 4
    return 2 * len(d.layers) * layer


def dense_bytes(header: Header) -> int:
    """Matrices other than experts stay packed; vectors and rotary tables take the activations' type."""
    total = header.context * 2 * len(header.config.rotary.frequencies) * _ACTIVATION_BYTES
    for name, tensor in header.tensors.items():
        if not name.endswith("_exps.weight"):
            packed = len(tensor.shape) > 1 and not name.endswith(".ssm_conv1d.weight")
            total += tensor.size if packed else math.prod(tensor.shape) * _ACTIVATION_BYTES
    return total


def _working_bytes(layers: ExpertLayers, rows: int, expert_bytes: int) -> int:
    """Enough for `rows` to be one batch, whose workspace must leave a quarter, and three experts, free."""
    route = (layers.width + layers.inner) * _ACTIVATION_BYTES + _ROUTE_BYTES
    if any(gate != up for gate, up, _ in layers.formats):
        route += layers.inner * 4  # up's results wait in float32
    workspace = rows * layers.top_k * route + 4096
    return workspace + max(workspace // 3 + 1, 3 * expert_bytes)


def gpu_options(header: Header, offload: OffloadOptions, free_bytes: int) -> OffloadOptions:
    """Adds what the user left open. `free_bytes` is before the KV cache is allocated."""
    given, sizes = dict(offload.extra), {}
    if given.get(PROFILE_KEY) and not given.get(KEY + "source_root"):  # the plugin looks beside the model
        given[PROFILE_KEY] = str(Path(given[PROFILE_KEY]).absolute())
    if header.config.experts:
        layers = expert_layers(header)
        # What does not fit, or is not valid, is for the session to report.
        with contextlib.suppress(SpillwayError):
            limit = {key: value for key, value in given.items() if key == KEY + "gpu_device_mem_limit"}
            # The plugin's defaults if it leaves no room for the KV cache, which already exists.
            left = free_bytes - kv_cache_bytes(header) - state_bytes(header)
            usual = layers.simulate(limit | {KEY + "mode": "auto"}, None, left, dense_bytes(header))
            largest = max(
                replace(layers, formats=[each]).simulate({}).expert_bytes for each in {*layers.formats}
            )
            rows = min(header.context, PREFILL_CHUNK["gpu"])
            wanted = min(_working_bytes(layers, rows, largest // layers.experts), usual.available_bytes // 4)
            sizes[KEY + "reserve_device_bytes"] = str(usual.reserved_bytes)
            if wanted > usual.working_bytes:
                sizes[KEY + "device_working_bytes"] = str(wanted)
    return replace(offload, extra=sizes | given)
