"""How large a model's caches are, and the options that its session gets."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from .. import _binding
from ..graph.footprint import Footprint
from ..graph.interface import PAGE_TOKENS, PagePool
from ..options import OffloadOptions
from ..sources.checks import require

KEY = "session.moe.offload."
PROFILE_KEY = KEY + "popularity_file"
_GROUP_KEY, _RESERVE_KEY = KEY + "budget_group", KEY + "reserve_device_bytes"
_SHARED_KEYS = (_GROUP_KEY, KEY + "gpu_device_mem_limit", "ep.spillway.deterministic")  # with a drafter

# The most tokens of a run. On the GPU every chunk of a prompt streams the cold experts once, so chunks are
# long.
CHUNK = {"gpu": 4096, "cpu": 512}
STEP_ROWS = 64  # the most that the plugin's expert step takes
MOST_SEQUENCES = STEP_ROWS
USUAL_SEQUENCES = 16

_SPARE_SLOTS = 2  # for checkpoints, while every sequence is running
_MOST_HOST_BYTES = 8 << 30
_DRAFTERS_SHARE = 1 / 8
_USUAL_RESERVE = 512 << 20  # that the plugin leaves for activations
_HEADROOM = 2 << 30  # for activations and the experts' working memory, before anything counts as spare


@dataclass(frozen=True)
class Limits:
    """What the user has chosen. None leaves it to the memory that is free."""

    sequences: int | None = None
    cache_tokens: int | None = None
    host_cache_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, least, most in (
            ("sequences", 1, MOST_SEQUENCES),
            ("cache_tokens", 1, 2**30),
            ("host_cache_bytes", 0, 2**62),
        ):
            value = getattr(self, name)
            valid = value is None or (isinstance(value, int) and least <= value <= most)
            require(valid, f"{name} is {value!r}, but must be {least} to {most}")


@dataclass(frozen=True)
class Sizes:
    context: int
    sequences: int
    tokens: int  # that a pool without a window holds
    pools: tuple[PagePool, ...]
    pages: tuple[int, ...]  # of each pool
    state_floats: int
    slots: int
    recurrent: bool  # else the slots hold only what a drafter carries from token to token
    host_bytes: int

    @property
    def page_bytes(self) -> int:
        return sum(pool.page_bytes * count for pool, count in zip(self.pools, self.pages, strict=True))

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_floats * self.slots


def pages_in(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def choose_sizes(
    model: Footprint, context: int, limits: Limits, kind: str, free_bytes: int, spare_bytes: int = 0
) -> Sizes:
    """`spare_bytes` of `free_bytes` would stay unused with the whole model on the device.

    Every byte that is not spare comes out of the expert cache. So the KV cache then holds one context and a
    page for each sequence, and the recurrent states take a small share.
    """
    state_bytes = 4 * model.state_floats
    affordable = (
        max(free_bytes // 32, spare_bytes // 4) // state_bytes - _SPARE_SLOTS
        if state_bytes
        else USUAL_SEQUENCES
    )
    sequences = limits.sequences or min(max(affordable, 2), USUAL_SEQUENCES)
    if limits.cache_tokens:
        require(
            limits.cache_tokens >= context,
            f"cache_tokens is {limits.cache_tokens}, but must hold the context of {context}",
        )
        pages = (
            pages_in(limits.cache_tokens) + 1
        )  # the last page of a text is copied when another goes on from it
    else:
        spare_pages = spare_bytes // 2 // sum(pool.page_bytes for pool in model.pools)
        pages = min(pages_in(context) + spare_pages, pages_in(context) * sequences) + sequences

    def pages_of(pool: PagePool) -> int:
        windows = pages_in(min(CHUNK[kind], context)) + sequences * (pages_in(pool.window) + 2)
        return min(pages, windows) if pool.window else pages

    host_bytes = limits.host_cache_bytes
    if host_bytes is None:
        host_bytes = min(_binding.memory(_binding.DEVICE_CPU).free_bytes // 8, _MOST_HOST_BYTES)
    slots = sequences + _SPARE_SLOTS if state_bytes else 0
    return Sizes(
        context,
        sequences,
        pages * PAGE_TOKENS,
        model.pools,
        tuple(map(pages_of, model.pools)),
        model.state_floats,
        slots,
        model.recurrent,
        host_bytes,
    )


def longest_run(kind: str) -> int:
    """In tokens: a prompt's chunk, beside the steps of other sequences."""
    return CHUNK[kind] + STEP_ROWS


def spare_on(kind: str, model: Footprint, offload: OffloadOptions, free_bytes: int) -> int:
    """For `choose_sizes`. The CPU's memory has other users, but is only taken as it is filled."""
    if kind == "cpu":
        return free_bytes // 4
    limit = offload.extra.get(KEY + "gpu_device_mem_limit", "0")
    if limit != "0":  # the user wants the rest of the device left alone
        return 0
    experts = model.experts.simulate({}).expert_bytes if model.experts else 0
    return max(free_bytes - model.dense_bytes - model.drafter_bytes - experts - _HEADROOM, 0)


def has_room_for_drafter(model: Footprint, offload: OffloadOptions, free_bytes: int) -> bool:
    """Whether its memory would be unused, or is little of an expert cache that takes what is left."""
    if not model.experts:
        return model.dense_bytes + model.drafter_bytes + _HEADROOM <= free_bytes
    plan = model.experts.simulate(gpu_options(offload).entries(), None, free_bytes, model.dense_bytes)
    unused = plan.available_bytes - plan.cache_bytes - _HEADROOM
    yielded = plan.cache_bytes * _DRAFTERS_SHARE if plan.reserved_bytes else 0
    return bool(model.drafter_bytes <= max(unused, yielded))


def with_reserve(offload: OffloadOptions, model: Footprint, context: int, free_bytes: int) -> OffloadOptions:
    """A wide model needs more than the usual for a chunk's activations. It may take half of what is free."""
    needed = min(model.token_bytes * min(context, CHUNK["gpu"]), (free_bytes - model.dense_bytes) // 2)
    if needed <= _USUAL_RESERVE or offload.extra.get(_RESERVE_KEY, "auto") != "auto":
        return offload
    return replace(offload, extra={**offload.extra, _RESERVE_KEY: str(needed)})


def paired_options(offload: OffloadOptions, kind: str) -> tuple[OffloadOptions, OffloadOptions]:
    """For a drafter's session, which is resident, and for the model's beside it."""
    if kind == "gpu":
        shared = {_GROUP_KEY: offload.extra.get(_GROUP_KEY) or uuid.uuid4().hex}
    else:  # each session has its own threads, which would spin while the other's work
        shared = {"session.force_spinning_stop": "1"}
    inherited = {key: value for key, value in offload.extra.items() if key in _SHARED_KEYS}
    resident = OffloadOptions(mode="disabled", cpu_threads=offload.cpu_threads, extra=inherited | shared)
    return resident, replace(offload, extra={**offload.extra, **shared})


def gpu_options(offload: OffloadOptions) -> OffloadOptions:
    """Adds what the user left open."""
    given = dict(offload.extra)
    if given.get(PROFILE_KEY) and not given.get(KEY + "source_root"):  # the plugin looks beside the model
        given[PROFILE_KEY] = str(Path(given[PROFILE_KEY]).absolute())
    return replace(offload, extra={KEY + "async_max_tokens": str(STEP_ROWS)} | given)


def step_rows(offload: OffloadOptions) -> int:
    """Of options that a session has accepted."""
    return min(max(int(offload.extra.get(KEY + "async_max_tokens") or STEP_ROWS), 1), STEP_ROWS)
