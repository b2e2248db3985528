"""How fast a model should be on a machine. The constants are fitted to the rows of docs/performance.md."""

from typing import NamedTuple

from ..graph.footprint import Footprint
from ..graph.interface import PAGE_TOKENS
from .machines import Rates

# The shares of the ceilings that are reached.
_DEVICE_EFFICIENCY, _MISS_EFFICIENCY, _DISK_EFFICIENCY = 0.8, 0.64, 0.8
_CPU_IN_PROMPTS = 0.2  # of what the combined rate has beyond the upload
_ACTIVATION_BYTES = 16  # that a node moves in a prompt, for each element of the residual streams
# Fixed costs of a step, of each node of its graph, and further of each expert layer, resident or offloaded.
_STEP_SECONDS, _NODE_SECONDS, _RESIDENT_SECONDS, _OFFLOADED_SECONDS = 70e-6, 3e-6, 8e-6, 10e-6
_NODE_SECONDS_BY_WIDTH = 0.2e-9  # a node takes longer for each element of the residual streams


class Traffic(NamedTuple):
    """The bytes of experts that a run takes from each tier. Those from the disk pass through RAM too."""

    device: float = 0
    host: float = 0
    disk: float = 0


def typical_hit_rate(resident: float, experts: int, top_k: int) -> float:
    """Of the adaptive cache: a curve through random routers, which trained ones should beat."""
    return float(1 - (1 - min(resident, 1)) ** ((experts / top_k) ** 0.4))


def decode_seconds(model: Footprint, past: int, experts: Traffic, rates: Rates) -> float:
    """Of one token after `past` others."""
    cached = sum(pool.page_bytes / PAGE_TOKENS * min(pool.window or past, past) for pool in model.pools)
    read = model.dense_bytes - model.looked_up_bytes + cached + 2 * 4 * model.state_floats + experts.device
    layers = len(model.experts.formats) if model.experts else 0
    return (
        _STEP_SECONDS
        + model.nodes * (_NODE_SECONDS + model.stream_width * _NODE_SECONDS_BY_WIDTH)
        + layers * (_OFFLOADED_SECONDS if experts.host else _RESIDENT_SECONDS)
        + read / (rates.device * 1e9 * _DEVICE_EFFICIENCY)
        + experts.host / (rates.combined * 1e9 * _MISS_EFFICIENCY)
        + experts.disk / (rates.disk * 1e9 * _DISK_EFFICIENCY)
    )


def prefill_seconds(model: Footprint, rows: int, experts: Traffic, rates: Rates) -> float:
    """The device's work and the streaming overlap."""
    arithmetic = 2 * rows * (model.multiplied + model.query_width * rows) / (rates.compute * 1e12)
    activations = rows * model.nodes * model.stream_width * _ACTIVATION_BYTES / (rates.device * 1e9)
    host_rate = rates.upload + _CPU_IN_PROMPTS * max(rates.combined - rates.upload, 0)
    streaming = experts.host / (host_rate * 1e9) + experts.disk / (rates.disk * 1e9 * _DISK_EFFICIENCY)
    return max(arithmetic + activations, streaming)
