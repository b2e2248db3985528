"""How many threads the CPU device gets, and whether they can have cores to themselves."""

import functools
import os
import time

import psutil

from ..provider import Device

_WATCH_SECONDS, _VALID_SECONDS = 0.05, 5


@functools.lru_cache(maxsize=1)
def _count_free(_period: float) -> float:
    """Of the cores that this process may use, those that no other does."""
    started, own = time.monotonic(), time.process_time()
    percents = psutil.cpu_percent(_WATCH_SECONDS, percpu=True)
    own_cores = (time.process_time() - own) / (time.monotonic() - started)
    allowed = os.sched_getaffinity(0)
    return own_cores + len(allowed) - sum(used for core, used in enumerate(percents) if core in allowed) / 100


def default_threads(device: Device) -> int:
    """One on each physical core, unless the process is held to fewer."""
    return int(device.ep_device.ep_metadata.get("core_limit", 0)) or psutil.cpu_count(logical=False) or 1


def are_crowded(threads: int) -> bool:
    """Whether a quarter of so many threads would lack a core."""
    return threads > 1 and _count_free(time.monotonic() // _VALID_SECONDS) < 0.75 * threads
