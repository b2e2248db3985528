"""The commands that put models on this machine, list them and remove them."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..sources.cache import DEFAULT_TYPE
from ..sources.checks import require
from ..sources.files import require_new
from .notes import harmless, note


def pull(
    source: Annotated[
        str, Argument(metavar="MODEL", help="A hub id with an optional :QUANT, or an address.")
    ],
) -> None:
    """Download a model, convert it if need be, and print its path."""
    from .._opening import find_gguf

    print(find_gguf(source))


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def list_models() -> None:
    """List the models that were downloaded or converted."""
    from ..sources.inventory import Inventory

    rows = [("NAME", "KIND", "SIZE", "MODIFIED")]
    for model in Inventory().models:
        day = time.strftime("%Y-%m-%d", time.localtime(model.modified()))
        rows.append((harmless(shlex.quote(model.name)), model.kind, _size(model.size()), day))
    if len(rows) == 1:
        note("There are no models yet. `spillway pull MODEL` downloads one.")
        return
    width = max(len(row[0]) for row in rows)
    for name, kind, size, day in rows:
        print(f"{name:{width}}  {kind:11}  {size:>10}  {day}")


def remove(
    sources: Annotated[list[str], Argument(metavar="MODEL", help="As `spillway list` shows it.")],
    source_only: Annotated[
        bool, Option("--source-only", help="Remove only the downloaded weights of a converted model.")
    ] = False,
) -> None:
    """Remove models from the caches. Your own files stay."""
    from ..sources.inventory import Inventory

    inventory = Inventory()
    choose = inventory.choose_source if source_only else inventory.choose
    sizes = {model: model.size() for source in sources for model in choose(source)}
    inventory.remove(list(sizes))
    for model, size in sizes.items():
        print(harmless(f"removed {model.name} ({model.kind}, {_size(size)})"))


def convert(
    source: Annotated[str, Argument(metavar="MODEL", help="A safetensors folder or hub id.")],
    output: Annotated[
        Path | None, Argument(metavar="[OUTPUT]", help="A new file; the cache if not given.")
    ] = None,
    weight_type: Annotated[
        str | None, Option("--type", metavar="Q8_0|Q4_0|BF16|F16|F32", help="Q8_0 if not given.")
    ] = None,
) -> None:
    """Convert a safetensors model to GGUF, and print its path."""
    from .. import _opening

    if output:
        require_new(output)
    found = _opening.find(source, or_converted=not (output or weight_type))
    if found.is_converted:
        print(found.path)
        return
    require(found.path.is_dir(), f"{found.path}: is not a safetensors folder; GGUF files run as they are")
    chosen = (weight_type or found.quant or DEFAULT_TYPE).upper()
    require(found.quant in ("", chosen), f"--type {chosen} contradicts :{found.quant}")
    if output:
        _opening.convert(found.path, output, chosen)
    print(output or _opening.converted(found, chosen))
