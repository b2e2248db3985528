"""The `spillway` command: its subcommands, and how it starts and ends."""

import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from .. import provider
from ..errors import SpillwayError
from . import measuring, planning, storage
from .flag_groups import expand_groups
from .notes import describe, note
from .run import run
from .serve import serve

__all__ = ["main"]

app = typer.Typer(
    help="Runs Mixture-of-Experts models that are larger than the GPU's memory.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        try:
            print(f"spillway {metadata.version('onnxruntime-ep-spillway')}")
        except metadata.PackageNotFoundError:
            print("spillway, from a source tree that is not installed")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Typer takes the flags that come before a subcommand from this signature."""


def devices() -> None:
    """List the devices that models can run on."""
    for device in provider.devices():
        memory = f"{device.free_bytes / 2**30:.1f} of {device.total_bytes / 2**30:.1f} GiB free"
        print(f"{device.kind} {device.index}  {device.name}  {memory}")


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run,
    "serve": serve,
    "pull": storage.pull,
    "list": storage.list_models,
    "rm": storage.remove,
    "convert": storage.convert,
    "plan": planning.plan,
    "profile": measuring.profile,
    "bench": measuring.bench,
    "perplexity": measuring.perplexity,
    "devices": devices,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(expand_groups(_command))


def main() -> None:
    # An exception removes partial files. A signal that is ignored, as SIGHUP is under nohup, stays so.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    # A stream is None if its descriptor is closed.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name that is not UTF-8 goes out as it came in
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app(prog_name="spillway")
    except (SpillwayError, OSError, MemoryError) as error:
        note(f"spillway: {describe(error)}")
        # What could not be written would fail again, loudly, when Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
