"""What a GPU session of a model would hold, by the plugin's own planner, and how fast it should be."""

import math
from dataclasses import dataclass
from pathlib import Path

from .._binding import Forecast
from .._drafting import with_usual_drafter
from ..engine.session import choose_dtypes
from ..engine.sizes import CHUNK, KEY, Limits, Sizes, choose_sizes, gpu_options, spare_on, with_reserve
from ..families.header import Header
from ..graph.footprint import ExpertLayers, Footprint
from ..graph.interface import PAGE_TOKENS, Target
from ..options import OffloadOptions
from ..sources.checks import blaming, require
from ..sources.naming import short_name
from . import traces

CUDA_CONTEXT_BYTES = 512 << 20

# Fitted to an H100: the shares of the ceilings that decode reaches, and fixed costs a step and a layer.
_DEVICE_EFFICIENCY, _MISS_EFFICIENCY = 0.5, 0.67
_STEP_SECONDS, _ATTENTION_SECONDS, _RESIDENT_SECONDS, _OFFLOADED_SECONDS = 120e-6, 36e-6, 8e-6, 27e-6


@dataclass(frozen=True)
class Rates:
    """In GB/s, and TFLOP/s."""

    device: float
    upload: float
    combined: float
    compute: float


@dataclass(frozen=True)
class Session:
    """What `Model` would hold on a GPU."""

    model: Footprint
    sizes: Sizes
    forecast: Forecast


def expert_step_seconds(
    layers: int, routed_bytes: float, hit_rate: float, device: float, miss: float
) -> float:
    """A decode step's time in the expert layers. The rates are in GB/s."""
    fixed = layers * (_RESIDENT_SECONDS if hit_rate == 1 else _OFFLOADED_SECONDS)
    per_gigabyte = hit_rate / (device * _DEVICE_EFFICIENCY) + (1 - hit_rate) / (miss * _MISS_EFFICIENCY)
    return fixed + routed_bytes / 1e9 * per_gigabyte


def typical_hit_rate(resident: float, experts: int, top_k: int) -> float:
    """Of the adaptive cache: a curve through recorded routes, which rises faster the sparser the model."""
    return float(1 - (1 - resident) ** (1.1 * math.sqrt(experts / top_k)))


def _row(name: str, size: float, remark: str = "") -> str:
    return f"  {name:22}{size / 2**20:10,.1f} MiB  {remark}".rstrip()


def _expert_rows(layers: ExpertLayers, forecast: Forecast, entries: dict[str, str]) -> list[str]:
    count, cold = len(layers.formats) * layers.experts, forecast.expert_bytes - forecast.cache_bytes
    share = f"{forecast.cache_bytes / forecast.expert_bytes:.1%}"
    spare = forecast.available_bytes - forecast.cache_bytes - forecast.working_bytes - forecast.reserved_bytes
    rows = [
        _row("cached experts", forecast.cache_bytes, f"{forecast.cached_experts:,} of {count:,}, {share}"),
        _row("working memory", forecast.working_bytes, "a prompt's workspace, and experts passing through"),
        _row("reserve", forecast.reserved_bytes, "for activations"),
        _row("left over", max(spare, 0), "" if forecast.reserved_bytes else "activations must fit in this"),
        "",
        "Host",
        _row("offloaded experts", cold, f"{count - forecast.cached_experts:,} of {count:,} at any time"),
    ]
    bound = entries.get(KEY + "host_expert_bytes", "auto")
    if not cold:
        return rows
    if bound.isdigit() and int(bound) < forecast.expert_bytes:
        return [
            *rows,
            _row("host memory", int(bound), "the rest is read from disk, which the speeds leave out"),
        ]
    return [
        *rows,
        _row("host memory", forecast.expert_bytes, "all experts, mapped; with less, the disk slows it"),
    ]


def _hit_rate(
    c: ExpertLayers, forecast: Forecast, entries: dict[str, str], given: float | None
) -> tuple[float, str]:
    resident = forecast.cache_bytes / forecast.expert_bytes
    if resident in (0, 1):
        return resident, "every expert is resident" if resident else "no expert is resident"
    if given is not None:
        return given, "as given"
    if forecast.hits + forecast.misses:
        promotions = forecast.promotions * len(c.formats) * c.top_k / (forecast.hits + forecast.misses)
        return traces.hit_rate(forecast), f"simulated on the trace, with {promotions:.1f} promotions a token"
    if entries[KEY + "placement"].lower() == "static":
        return resident, "the resident share; give --trace or --hit-rate"
    return typical_hit_rate(resident, c.experts, c.top_k), "a rough guess; give --trace or --hit-rate"


def _speed_rows(session: Session, entries: dict[str, str], rates: Rates, given: float | None) -> list[str]:
    model, context, forecast = session.model, session.sizes.context, session.forecast
    rows = min(context, CHUNK["gpu"])
    cached = sum(
        pool.page_bytes / PAGE_TOKENS * min(pool.window or context, context / 2) for pool in model.pools
    )
    read = model.dense_bytes - model.looked_up_bytes + cached + 2 * 4 * model.state_floats
    decode = (
        _STEP_SECONDS + model.layers * _ATTENTION_SECONDS + read / (rates.device * 1e9 * _DEVICE_EFFICIENCY)
    )
    prefill = 2 * rows * (model.multiplied + model.query_width * rows) / (rates.compute * 1e12)

    assumed = [f"  {rates.device:g} GB/s of device memory and {rates.compute:g} TFLOP/s in a prompt"]
    if layers := model.experts:
        hit_rate, origin = _hit_rate(layers, forecast, entries, given)
        alone = entries[KEY + "cpu_execution"].lower() in ("disabled", "0")
        alone |= entries.get("ep.spillway.deterministic", "").lower() in ("1", "true")
        miss = rates.upload if alone else rates.combined
        routed = forecast.expert_bytes * layers.top_k / layers.experts
        decode += expert_step_seconds(len(layers.formats), routed, hit_rate, rates.device, miss)
        prefill = max(prefill, (forecast.expert_bytes - forecast.cache_bytes) / (rates.upload * 1e9))
        assumed.append(f"  a hit rate of {hit_rate:.1%}: {origin}")
        if forecast.cache_bytes < forecast.expert_bytes:
            assumed.append(
                f"  {miss:g} GB/s for misses, by PCIe {'alone' if alone else 'and the CPU at once'}"
            )
            assumed.append(
                f"  {rates.upload:g} GB/s of upload, over which a prompt streams each offloaded expert once"
            )
    return [
        "Expected speed",
        f"  decode  {1 / decode:10,.0f} tokens/s  {decode * 1e3:.2f} ms a token, with the context half full",
        f"  prefill {rows / prefill:10,.0f} tokens/s  {prefill * 1e3:,.0f} ms for {rows:,} tokens",
        "",
        "Assuming",
        *assumed,
        "The default rates are an H100 machine's. `spillway bench` measures another's.",
    ]


def forecast_session(
    header: Header,
    offload: OffloadOptions,
    free_bytes: int,
    trace: traces.Trace | None = None,
    limits: Limits | None = None,
) -> Session:
    """For `Model` on a GPU with this much free."""
    header = with_usual_drafter(header, offload, free_bytes)
    model = header.build(Target(True, *choose_dtypes("gpu"), speculative=bool(header.drafter))).footprint
    spare = spare_on("gpu", model, offload, free_bytes)
    sizes = choose_sizes(model, header.context, limits or Limits(), "gpu", free_bytes, spare)
    dense, cache = model.dense_bytes + model.drafter_bytes, sizes.page_bytes + sizes.state_bytes
    require(
        dense + cache <= free_bytes,
        f"out of device memory: the dense weights take {dense / 2**20:,.0f} MiB and the KV cache for a "
        f"context of {header.context} takes {cache / 2**20:,.0f}, but {free_bytes / 2**20:,.0f} are free",
    )
    if not model.experts:
        return Session(model, sizes, Forecast(available_bytes=free_bytes - cache - dense))
    entries = gpu_options(with_reserve(offload, model, header.context, free_bytes)).entries()
    return Session(model, sizes, model.experts.simulate(entries, trace, free_bytes - cache, dense))


def _read_trace(layers: ExpertLayers | None, path: Path) -> traces.Trace:
    trace, experts = traces.read_trace(path)
    describe = "{} layers that use {} of {} experts".format
    theirs = describe(*trace.shape[1:], experts)
    ours = describe(len(layers.formats), layers.top_k, layers.experts) if layers else "no experts"
    with blaming(path):
        require(theirs == ours, f"it is for {theirs}, but the model has {ours}")
    return trace


def plan(
    header: Header,
    offload: OffloadOptions,
    memory_bytes: int,
    context_bytes: int,
    rates: Rates,
    hit_rate: float | None,
    trace: Path | None,
    limits: Limits,
) -> str:
    """`context_bytes` of `memory_bytes` go to the CUDA context."""
    for kind, rate in vars(rates).items():
        require(1e-3 <= rate <= 1e9, f"--{kind}-rate is {rate}, but must be 0.001 to 1e9")
    require(hit_rate is None or 0 <= hit_rate <= 1, f"--hit-rate is {hit_rate}, but must be 0 to 1")
    require(hit_rate is None or trace is None, "give --hit-rate or --trace, not both")
    routes = _read_trace(header.experts, trace) if trace else None
    session = forecast_session(header, offload, memory_bytes - context_bytes, routes, limits)

    layers, sizes, entries = header.experts, session.sizes, offload.entries()
    experts = f"{layers.top_k} of {layers.experts} experts a token" if layers else "no experts"
    lines = [f"{short_name(header.path)}: {session.model.layers} layers, {experts}", ""]
    lines.append(f"GPU, {memory_bytes / 2**20:,.0f} MiB" + ("" if context_bytes else " free"))
    if context_bytes:
        lines.append(_row("CUDA context", context_bytes, "assumed"))
    lines.append(_row("dense weights", session.model.dense_bytes))
    if session.model.drafter_bytes:
        lines.append(_row("drafter", session.model.drafter_bytes, "whose gain the speeds leave out"))
    lines.append(
        _row("KV cache", sizes.page_bytes, f"{sizes.tokens:,} tokens, for up to {sizes.sequences} sequences")
    )
    if sizes.slots:
        lines.append(_row("recurrent states", sizes.state_bytes, f"{sizes.slots} of them, at any length"))
    if layers:
        lines += _expert_rows(layers, session.forecast, entries)
    else:
        lines.append(_row("left over", session.forecast.available_bytes))
    return "\n".join([*lines, "", *_speed_rows(session, entries, rates, hit_rate)])
