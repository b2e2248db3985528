"""How large a model's caches are, and the options that its session gets."""

from dataclasses import dataclass, replace
from pathlib import Path

from .. import _binding
from ..graph.footprint import Footprint
from ..graph.interface import PAGE_TOKENS, PagePool
from ..options import OffloadOptions
from ..sources.checks import require

KEY = "session.moe.offload."
PROFILE_KEY = KEY + "popularity_file"

# The most tokens of a run. On the GPU every chunk of a prompt streams the cold experts once, so chunks are
# long.
CHUNK = {"gpu": 4096, "cpu": 512}
STEP_ROWS = 64  # the most that the plugin's expert step takes
MOST_SEQUENCES = STEP_ROWS
USUAL_SEQUENCES = 16

_SPARE_SLOTS = 2  # for checkpoints, while every sequence is running
_MOST_HOST_BYTES = 8 << 30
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
        host_bytes,
    )


def spare_on(kind: str, model: Footprint, offload: OffloadOptions, free_bytes: int) -> int:
    """For `choose_sizes`. The CPU's memory has other users, but is only taken as it is filled."""
    if kind == "cpu":
        return free_bytes // 4
    limit = offload.extra.get(KEY + "gpu_device_mem_limit", "0")
    if limit != "0":  # the user wants the rest of the device left alone
        return 0
    experts = model.experts.simulate({}).expert_bytes if model.experts else 0
    return max(free_bytes - model.dense_bytes - experts - _HEADROOM, 0)


def gpu_options(offload: OffloadOptions) -> OffloadOptions:
    """Adds what the user left open."""
    given = dict(offload.extra)
    if given.get(PROFILE_KEY) and not given.get(KEY + "source_root"):  # the plugin looks beside the model
        given[PROFILE_KEY] = str(Path(given[PROFILE_KEY]).absolute())
    return replace(offload, extra={KEY + "async_max_tokens": str(STEP_ROWS)} | given)


def step_rows(offload: OffloadOptions) -> int:
    """Of options that a session has accepted."""
    return min(max(int(offload.extra.get(KEY + "async_max_tokens") or STEP_ROWS), 1), STEP_ROWS)
