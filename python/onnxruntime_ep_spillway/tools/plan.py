"""What a GPU session of a model would hold, by the plugin's own planner, and how fast it should be."""

from dataclasses import dataclass, replace
from pathlib import Path

from .._binding import Forecast
from .._drafting import with_usual_drafter
from ..engine.offloading import KEY, gpu_options, lending
from ..engine.session import choose_dtypes
from ..engine.sizes import CHUNK, DRIVER_BYTES, Limits, Sizes, choose_sizes, lendable_bytes, room_on_gpu
from ..families.header import Header
from ..graph.footprint import ExpertLayers, Footprint
from ..graph.interface import Target
from ..options import OffloadOptions
from ..sources.checks import blaming, require
from ..sources.naming import short_name
from . import traces
from .estimates import Traffic, decode_seconds, prefill_seconds, typical_hit_rate
from .machines import Rates

CUDA_CONTEXT_BYTES = 512 << 20
_SHORT_CHAT = 1024  # tokens, after which the speed of decode is given


@dataclass(frozen=True)
class Machine:
    gpu_bytes: int
    context_bytes: int  # of those, for the CUDA context
    ram_bytes: int  # that are available
    rates: Rates
    origin: str  # of the rates


@dataclass(frozen=True)
class Session:
    """What `Model` would hold on a GPU."""

    model: Footprint
    sizes: Sizes
    forecast: Forecast


def _row(name: str, size: float, remark: str = "") -> str:
    return f"  {name:22}{size / 2**20:10,.1f} MiB  {remark}".rstrip()


def _bytes_in_ram(forecast: Forecast, entries: dict[str, str], available: int) -> int:
    """As plugin/experts/engine/host_tier.cc decides. All experts are mapped, or else slots hold some."""
    bound = entries.get(KEY + "host_expert_bytes", "auto")
    if bound.isdigit():
        return min(int(bound), int(forecast.expert_bytes))
    if forecast.expert_bytes <= available * 0.9:
        return int(forecast.expert_bytes)
    spare = available - min(available // 2, max(available // 8, 3 << 29))
    passing = forecast.working_bytes + forecast.expert_bytes // 16
    return int(min(spare, forecast.expert_bytes - forecast.cache_bytes + passing, forecast.expert_bytes))


def _gpu_rows(session: Session, machine: Machine) -> list[str]:
    model, sizes, forecast = session.model, session.sizes, session.forecast
    rows = [f"GPU, {machine.gpu_bytes / 2**20:,.0f} MiB" + ("" if machine.context_bytes else " free")]
    rows.append(_row("CUDA", machine.context_bytes + DRIVER_BYTES, "assumed"))
    rows.append(_row("dense weights", model.dense_bytes))
    if model.drafter_bytes:
        rows.append(_row("drafter", model.drafter_bytes, "whose gain the speeds leave out"))
    if sizes.slots:
        rows.append(_row("recurrent states", sizes.state_bytes, f"{sizes.slots} of them, at any length"))
    if layers := model.experts:
        count, share = len(layers.formats) * layers.experts, forecast.cache_bytes / forecast.expert_bytes
        remark = f"{forecast.cached_experts:,} of {count:,}, {share:.1%}"
        rows.append(_row("cached experts", forecast.cache_bytes, remark))
    left = forecast.available_bytes + sizes.page_bytes(sizes.first_pages) - forecast.cache_bytes
    rows.append(_row("left over", max(left, 0)))

    rows += [
        "",
        "Taken when needed, from what is left over" + (" and then from the experts" * forecast.lends),
    ]
    sequences = "one sequence" if sizes.sequences == 1 else f"up to {sizes.sequences} sequences"
    capacity = f"{sizes.tokens:,} tokens, for {sequences}"
    rows.append(_row("KV cache", sizes.page_bytes(), f"at most: {capacity}"))
    activations = model.token_bytes * min(sizes.context, CHUNK["gpu"])
    rows.append(_row("a prompt", activations + forecast.working_bytes, "activations and working memory"))
    return rows


def _host_rows(forecast: Forecast, in_ram: int) -> list[str]:
    cold = forecast.expert_bytes - forecast.cache_bytes
    remark = "all experts, mapped" if in_ram == forecast.expert_bytes else "the most used that the GPU lacks"
    return [
        "",
        "Host",
        _row("offloaded experts", cold, "at any time"),
        _row("in RAM", in_ram, remark),
        _row("on disk alone", max(cold - in_ram, 0)),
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
    return typical_hit_rate(resident, c.experts, c.top_k), "a cautious guess; give --trace or --hit-rate"


def _speed_rows(
    session: Session, entries: dict[str, str], machine: Machine, in_ram: int, given: float | None
) -> list[str]:
    model, forecast, rates = session.model, session.forecast, machine.rates
    rows, past = min(session.sizes.context, CHUNK["gpu"]), min(session.sizes.context, _SHORT_CHAT)
    step = prompt = Traffic()
    assumed = [f"  {rates.device:g} GB/s of device memory and {rates.compute:g} TFLOP/s in a prompt"]
    if layers := model.experts:
        total, cached = forecast.expert_bytes, forecast.cache_bytes
        hit_rate, origin = _hit_rate(layers, forecast, entries, given)
        assumed.append(f"  a hit rate of {hit_rate:.1%}: {origin}")
        alone = entries[KEY + "cpu_execution"].lower() in ("disabled", "0")
        alone |= entries.get("ep.spillway.deterministic", "").lower() in ("1", "true")
        rates = replace(rates, combined=rates.upload) if alone else rates
        misses = [
            1 - typical_hit_rate(held / total, layers.experts, layers.top_k)
            for held in (cached, cached + in_ram)
        ]
        from_disk = (1 - hit_rate) * misses[1] / misses[0] if misses[0] else 0
        routed = total * layers.top_k / layers.experts
        step = Traffic(routed * hit_rate, routed * (1 - hit_rate), routed * from_disk)
        prompt = Traffic(cached, total - cached, max(total - cached - in_ram, 0))
        if prompt.host:
            lanes = "alone" if alone else "and the CPU at once"
            assumed.append(f"  {rates.combined:g} GB/s for misses, by PCIe {lanes}")
            assumed.append(
                f"  {rates.upload:g} GB/s of upload, over which a prompt streams each offloaded expert once"
            )
        if prompt.disk:
            assumed.append(
                f"  {rates.disk:g} GB/s from the disk, for a guessed {from_disk:.1%} of the routes"
            )
    decode, prefill = decode_seconds(model, past, step, rates), prefill_seconds(model, rows, prompt, rates)
    return [
        "Estimated speed",
        f"  decode  {1 / decode:10,.0f} tokens/s  {decode * 1e3:.2f} ms a token, after {past:,} tokens",
        f"  prefill {rows / prefill:10,.0f} tokens/s  {prefill * 1e3:,.0f} ms for {rows:,} tokens",
        "",
        "Assuming",
        *assumed,
        machine.origin,
    ]


def forecast_session(
    header: Header,
    offload: OffloadOptions,
    free_bytes: int,
    trace: traces.Trace | None = None,
    limits: Limits | None = None,
) -> Session:
    """For `Model` on a GPU with this much free."""
    header, limits = with_usual_drafter(header, offload, free_bytes), limits or Limits()
    target = Target(
        True, *choose_dtypes("gpu"), speculative=bool(header.drafter), cache_bits=limits.cache_bits
    )
    model = header.build(target).footprint
    room = room_on_gpu(model, header.context, offload, free_bytes)
    sizes = choose_sizes(model, header.context, header.may_shorten, limits, "gpu", room)
    held = model.dense_bytes + model.drafter_bytes + sizes.state_bytes + sizes.page_bytes(sizes.first_pages)
    if not model.experts:
        return Session(model, sizes, Forecast(available_bytes=max(room.free_bytes - held, 0)))
    entries = gpu_options(lending(offload, lendable_bytes(model, sizes, room))).entries()
    return Session(model, sizes, model.experts.simulate(entries, trace, free_bytes, held))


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
    machine: Machine,
    hit_rate: float | None,
    trace: Path | None,
    limits: Limits,
) -> str:
    for kind, rate in vars(machine.rates).items():
        require(1e-3 <= rate <= 1e9, f"--{kind}-rate is {rate}, but must be 0.001 to 1e9")
    require(hit_rate is None or 0 <= hit_rate <= 1, f"--hit-rate is {hit_rate}, but must be 0 to 1")
    require(hit_rate is None or trace is None, "give --hit-rate or --trace, not both")
    routes = _read_trace(header.experts, trace) if trace else None
    session = forecast_session(header, offload, machine.gpu_bytes - machine.context_bytes, routes, limits)

    layers, forecast, entries = header.experts, session.forecast, offload.entries()
    experts = f"{layers.top_k} of {layers.experts} experts a token" if layers else "no experts"
    shape = f"{session.model.layers} layers, {experts}, a context of {session.sizes.context:,}"
    lines = [f"{short_name(header.path)}: {shape}", "", *_gpu_rows(session, machine)]
    in_ram = 0
    if forecast.lends:
        in_ram = _bytes_in_ram(forecast, entries, machine.ram_bytes)
        lines += _host_rows(forecast, in_ram)
    return "\n".join([*lines, "", *_speed_rows(session, entries, machine, in_ram, hit_rate)])
