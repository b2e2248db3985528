"""How long a model's context is, and how large its caches are, in the memory that there is.

On the GPU, whatever the dense weights leave is one pool. The expert cache starts with all of it, and lends to
the KV cache and to a prompt's activations while they need it.
"""

import bisect
import math
from dataclasses import dataclass

from .. import _binding
from ..graph.footprint import Footprint
from ..graph.interface import PAGE_TOKENS, PagePool
from ..options import OffloadOptions
from ..sources.checks import require
from .offloading import KEY, STEP_ROWS, budget_of, gpu_options, is_budget_fixed

# The most tokens of a run. On the GPU every chunk of a prompt streams the cold experts once, so chunks are
# long.
CHUNK = {"gpu": 4096, "cpu": 512}
MOST_SEQUENCES = STEP_ROWS
USUAL_SEQUENCES = 16
CACHE_BITS = {"auto": 0, "int8": 8, "int4": 4}

DRIVER_BYTES = 192 << 20  # kDriverBytes in plugin/experts/policy/plan.h
_DEVICE_PAGE_BYTES = 2 << 20
_FEW_STEPS = 4  # a pool that grows by no more is not laid out for growing
_USUAL_ACTIVATIONS = 512 << 20
_SPARE_SLOTS = 2  # for checkpoints, while every sequence is running
_MOST_HOST_BYTES = 8 << 30
_DRAFTERS_SHARE = 1 / 8
_HEADROOM = 2 << 30  # for activations and the experts' working memory, before anything counts as spare
_USUAL_TEXT = 4096  # tokens of earlier texts, which may stay on the device even at the experts' expense
_RESIDENT_CONTEXT = 16384  # rather than offer less than this, a model that would just fit is offloaded
_LEAST_CONTEXT = 256  # that is chosen unasked


@dataclass(frozen=True)
class Limits:
    """What the user has chosen. None leaves it to the memory that is free."""

    sequences: int | None = None
    cache_tokens: int | None = None
    host_cache_bytes: int | None = None
    kv_cache: str = "auto"

    def __post_init__(self) -> None:
        for name, least, most in (
            ("sequences", 1, MOST_SEQUENCES),
            ("cache_tokens", 1, 2**30),
            ("host_cache_bytes", 0, 2**62),
        ):
            value = getattr(self, name)
            valid = value is None or (isinstance(value, int) and least <= value <= most)
            require(valid, f"{name} is {value!r}, but must be {least} to {most}")
        known = str(self.kv_cache).lower() in CACHE_BITS
        require(known, f"kv_cache is {self.kv_cache!r}; it takes {', '.join(CACHE_BITS)}")

    @property
    def cache_bits(self) -> int:
        return CACHE_BITS[self.kv_cache.lower()]


@dataclass(frozen=True)
class Room:
    """What a device has for a model's caches."""

    free_bytes: int  # before the weights
    spare_bytes: int  # that would stay unused with the whole model on the device
    # The most that caches may take: beside all experts, and with the experts making way where they may.
    resident_bytes: int
    most_bytes: int
    running_bytes: int = 0  # more that a run would like, which caches may take if they must
    is_elastic: bool = True  # pages take memory only while they are used


@dataclass(frozen=True)
class Sizes:
    context: int
    sequences: int
    tokens: int  # that a pool without a window can hold
    pools: tuple[PagePool, ...]
    pages: tuple[int, ...]  # of each pool, at most
    first_pages: int  # that have memory from the start
    kept_pages: int  # that keep theirs once they have it
    state_floats: int
    slots: int
    recurrent: bool  # else the slots hold only what a drafter carries from token to token
    host_bytes: int
    is_resident: bool  # all of this fits beside the experts

    def page_bytes(self, most: int = 2**62) -> int:
        """With up to `most` pages in each pool."""
        pairs = zip(self.pools, self.pages, strict=True)
        return sum(pool.page_bytes * min(count, most) for pool, count in pairs)

    @property
    def growth_bytes(self) -> int:
        """Of the pages that take memory only once texts need them."""
        return self.page_bytes() - self.page_bytes(self.first_pages)

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_floats * self.slots


def pages_in(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _mebibytes(size: int) -> str:
    return f"{max(size, 0) / 2**20:,.0f} MiB"


def longest_run(kind: str) -> int:
    """In tokens: a prompt's chunk, beside the steps of other sequences."""
    return CHUNK[kind] + STEP_ROWS


def growth_step(pool: PagePool, count: int) -> tuple[int, int]:
    """The pages that fill one of the device's in each plane, and a count that starts each plane on one."""
    run = pool.page_bytes // pool.planes
    step, aligned = max(_DEVICE_PAGE_BYTES // run, 1), _DEVICE_PAGE_BYTES // math.gcd(_DEVICE_PAGE_BYTES, run)
    return step, -(-count // aligned) * aligned if count > _FEW_STEPS * step else count


def activation_bytes(model: Footprint, context: int) -> int:
    """Of a whole chunk on the GPU."""
    return max(model.token_bytes * min(context, CHUNK["gpu"]), _USUAL_ACTIVATIONS)


def room_on_cpu(model: Footprint, free_bytes: int) -> Room:
    """Its memory has other users, but is only taken as it is filled."""
    experts = model.experts.simulate({}).expert_bytes if model.experts else 0
    most = max((free_bytes - model.dense_bytes - experts) // 2, free_bytes // 4)
    return Room(free_bytes, free_bytes // 4, most, most, running_bytes=2**62)


def room_on_gpu(
    model: Footprint, context: int, offload: OffloadOptions, free_bytes: int, is_elastic: bool = True
) -> Room:
    free = min(free_bytes - DRIVER_BYTES, budget_of(offload).limit or free_bytes)
    weights = model.dense_bytes + model.drafter_bytes
    least = model.token_bytes * STEP_ROWS + 3 * 4 * STEP_ROWS * model.vocabulary + (16 << 20)  # for a run
    needed = _mebibytes(weights + least + DRIVER_BYTES)
    require(
        weights + least <= free,
        f"out of device memory: the dense weights take {_mebibytes(weights)}, and {_mebibytes(free)} are "
        f"free for them. This file needs {needed} and room for its context. A smaller quantization may "
        "fit, or the device cpu can run it",
    )
    pool, experts, working, must_stay, may_stay = free - weights, 0, 0, True, True
    if model.experts:
        entries = gpu_options(offload).entries()
        unbounded = model.experts.simulate(entries | {KEY + "gpu_device_mem_limit": "0"})
        experts, working = unbounded.expert_bytes, min(unbounded.working_bytes, pool // 4)
        may_stay = unbounded.cache_bytes == experts
        must_stay = may_stay and is_budget_fixed(entries)
    activations = max(min(activation_bytes(model, context), pool // 4), least)
    resident = pool - experts - working - activations if may_stay else 0
    most, running = pool - working - activations, activations - least
    if must_stay:  # its working memory then shrinks with the chunks too
        require(
            experts + least <= pool,
            f"out of device memory: the experts take {_mebibytes(experts)}, and {_mebibytes(pool - least)} "
            "are free for them; set session.moe.offload.mode to auto, and leave their budget open",
        )
        most, running = resident, running + working
    return Room(free, max(pool - experts - _HEADROOM, 0), resident, most, running, is_elastic)


def _count_pages(model: Footprint, kind: str, context: int, sequences: int, pages: int) -> tuple[int, ...]:
    """Of each pool, where one without a window has `pages`."""
    return tuple(
        min(pages, pages_in(min(CHUNK[kind], context)) + sequences * (pages_in(pool.window) + 2))
        if pool.window
        else pages
        for pool in model.pools
    )


def choose_sizes(
    model: Footprint, context: int, may_shorten: bool, limits: Limits, kind: str, room: Room
) -> Sizes:
    """If it `may_shorten` the context, it takes the longest that has room."""
    state_bytes = 4 * model.state_floats
    for_states = max(room.free_bytes // 32, room.spare_bytes // 4)
    affordable = for_states // state_bytes - _SPARE_SLOTS if state_bytes else USUAL_SEQUENCES
    sequences = limits.sequences or min(max(affordable, 2), USUAL_SEQUENCES)
    slots = sequences + _SPARE_SLOTS if state_bytes else 0
    # The last page of a text is copied when another goes on from it.
    extra_pages = 1 if limits.cache_tokens else sequences

    def bytes_for(pages: int) -> int:
        counts = _count_pages(model, kind, context, sequences, pages + extra_pages)
        size = slots * state_bytes
        for pool, count in zip(model.pools, counts, strict=True):
            step = growth_step(pool, count)[0]
            size += pool.page_bytes * (count + step * (count > _FEW_STEPS * step))  # for rounding
        return size

    def pages_within(size: int) -> int:
        return bisect.bisect_right(range(1, 2**24), size, key=bytes_for)

    if limits.cache_tokens:
        context = min(context, max(limits.cache_tokens, 2)) if may_shorten else context
        require(
            limits.cache_tokens >= context,
            f"cache_tokens is {limits.cache_tokens}, but must hold the context of {context}",
        )
    wanted = limits.cache_tokens or (min(context, _RESIDENT_CONTEXT) if may_shorten else context)
    is_resident = bytes_for(pages_in(wanted)) <= room.resident_bytes or room.resident_bytes == room.most_bytes
    size = (
        room.resident_bytes if is_resident else room.most_bytes if room.is_elastic else room.most_bytes // 4
    )
    if may_shorten:
        context = min(context, max(pages_within(size) * PAGE_TOKENS, _LEAST_CONTEXT))
    needed, possible = limits.cache_tokens or context, pages_within(room.most_bytes + room.running_bytes)
    require(
        pages_in(needed) <= possible,
        f"out of device memory: the KV cache for {needed:,} tokens takes "
        f"{_mebibytes(bytes_for(pages_in(needed)))}, and there is room for {possible * PAGE_TOKENS:,} "
        "tokens. Ask for fewer tokens or sequences, or set kv_cache to int8",
    )

    pages = pages_in(needed)
    if not limits.cache_tokens and (room.is_elastic or is_resident):  # room for others beside a long text
        pages = min(max(pages, pages_within(size // 2)), pages * sequences)
    pages += extra_pages
    kept = pages_in(_USUAL_TEXT) + pages_within(room.spare_bytes // 2) + extra_pages
    kept = pages if (limits.cache_tokens and is_resident) or not room.is_elastic else min(kept, pages)
    first = min(kept, pages_in(_USUAL_TEXT) * sequences + extra_pages) if is_resident else 0

    host_bytes = limits.host_cache_bytes
    if host_bytes is None:
        host_bytes = min(_binding.memory(_binding.DEVICE_CPU).free_bytes // 8, _MOST_HOST_BYTES)
    return Sizes(
        context=context,
        sequences=sequences,
        tokens=pages * PAGE_TOKENS,
        pools=model.pools,
        pages=_count_pages(model, kind, context, sequences, pages),
        first_pages=first if room.is_elastic else pages,
        kept_pages=kept,
        state_floats=model.state_floats,
        slots=slots,
        recurrent=model.recurrent,
        host_bytes=host_bytes,
        is_resident=is_resident,
    )


def lendable_bytes(model: Footprint, sizes: Sizes, room: Room) -> int:
    """For the plugin's planner, which keeps every expert resident if there is this much beside them."""
    if sizes.is_resident:  # that is settled, so small errors in the estimates must not change it
        return min(max(room.running_bytes // 4, 1), _USUAL_ACTIVATIONS // 2)
    activations = min(activation_bytes(model, sizes.context), room.free_bytes // 4)
    return sizes.growth_bytes + activations


def has_room_for_drafter(model: Footprint, offload: OffloadOptions, free_bytes: int) -> bool:
    """Whether its memory would be unused, or is little of an expert cache that takes what is left."""
    if not model.experts:
        return model.dense_bytes + model.drafter_bytes + _HEADROOM <= free_bytes
    plan = model.experts.simulate(gpu_options(offload).entries(), None, free_bytes, model.dense_bytes)
    unused = plan.available_bytes - plan.cache_bytes - _HEADROOM
    yielded = plan.cache_bytes * _DRAFTERS_SHARE if plan.reserved_bytes else 0
    return bool(model.drafter_bytes <= max(unused, yielded))
