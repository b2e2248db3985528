"""Shows how far a model's experts have been loaded, if that takes a while."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from .. import _binding
from ..provider import Device

_QUIET_SECONDS = 0.5


@contextmanager
def showing_load(device: Device) -> Iterator[None]:
    """The runtime keeps Python's lock while it opens a session, so the bar is drawn from within that call."""
    console = Console(stderr=True)
    if device.kind != "gpu" or not console.is_terminal:
        yield
        return
    columns = "Loading experts", BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task, times = bar.add_task(""), list[float]()

    def show(done: int, total: int) -> None:
        times.append(time.monotonic())
        bar.update(task, completed=done, total=total)
        if times[-1] - times[0] > _QUIET_SECONDS:
            bar.start()
            bar.refresh()

    try:
        with _binding.watching_load(show):
            yield
    finally:
        if bar.live.is_started:
            bar.stop()
