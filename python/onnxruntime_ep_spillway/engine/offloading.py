"""The options that a model's sessions get, beside those that the user has given."""

import uuid
from dataclasses import replace
from pathlib import Path

from ..options import OffloadOptions
from .buffers import Budget

KEY = "session.moe.offload."
PROFILE_KEY = KEY + "popularity_file"
_GROUP_KEY, _LIMIT_KEY = KEY + "budget_group", KEY + "gpu_device_mem_limit"
_SHARED_KEYS = (_GROUP_KEY, _LIMIT_KEY, "ep.spillway.deterministic")  # with a drafter

STEP_ROWS = 64  # the most that the plugin's expert step takes


def with_group(offload: OffloadOptions) -> OffloadOptions:
    """A budget group joins a model's buffers to its sessions."""
    group = offload.extra.get(_GROUP_KEY) or uuid.uuid4().hex
    return replace(offload, extra={**offload.extra, _GROUP_KEY: group})


def budget_of(offload: OffloadOptions) -> Budget:
    """A limit that is no number is left for the session to refuse."""
    limit = offload.entries().get(_LIMIT_KEY, "0")
    is_number = limit.isascii() and limit.isdigit() and int(limit) < 2**63
    return Budget(offload.extra.get(_GROUP_KEY, ""), int(limit) if is_number else 0)


def is_budget_fixed(entries: dict[str, str]) -> bool:
    """Whether the size of the expert cache does not depend on what is free."""
    sized = (
        entries.get(key, "auto") for key in (KEY + "device_expert_bytes", "ep.spillway.device_expert_share")
    )
    return entries[KEY + "mode"].lower() == "disabled" or any(size not in ("auto", "") for size in sized)


def lending(offload: OffloadOptions, lendable_bytes: int) -> OffloadOptions:
    return replace(offload, extra={"ep.spillway.lendable_bytes": str(lendable_bytes), **offload.extra})


def paired_options(offload: OffloadOptions, kind: str) -> tuple[OffloadOptions, OffloadOptions]:
    """For a drafter's session, which is resident, and for the model's beside it."""
    # On the CPU each session has its own threads, which would spin while the other's work.
    shared = {} if kind == "gpu" else {"session.force_spinning_stop": "1"}
    offload = with_group(offload) if kind == "gpu" else offload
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
