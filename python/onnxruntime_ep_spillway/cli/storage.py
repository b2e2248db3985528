"""The commands that put models on this machine, list them and remove them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..sources.checks import require
from ..sources.files import require_new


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
    from ..sources.convert import DEFAULT_TYPE

    if output:
        require_new(output)
    found = _opening.find(source)
    require(found.path.is_dir(), f"{found.path}: is not a safetensors folder; GGUF files run as they are")
    chosen = (weight_type or found.quant or DEFAULT_TYPE).upper()
    require(found.quant in ("", chosen), f"--type {chosen} contradicts :{found.quant}")
    if output:
        _opening.convert(found.path, output, chosen)
    print(output or _opening.converted(found, chosen))
