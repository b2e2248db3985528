"""Checks that the plugin's includes point one way."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

PLUGIN = Path(__file__).parents[1] / "plugin"

# A folder may include its own files, and those of the layers after its own.
LAYERS = [
    ["ort"],
    ["ops"],
    ["experts/engine"],
    ["experts/policy", "cuda"],
    ["cpu"],
    ["formats", "problems"],
    ["base"],
]
RANKS = {folder: rank for rank, folders in enumerate(LAYERS) for folder in folders}
APART = {("cuda", "cpu")}  # in the right order, but not to be joined


def folder_of(path: str) -> str | None:
    return next((folder for folder in RANKS if path.startswith(f"{folder}/")), None)


def faults() -> Iterator[str]:
    for file in sorted(PLUGIN.rglob("*")):
        if file.suffix not in (".h", ".cc", ".cu", ".cuh"):
            continue
        name = file.relative_to(PLUGIN).as_posix()
        if not (own := folder_of(name)):
            yield f"{name} is in no layer"
            continue
        for included in re.findall(r'^#include "(.+?)"', file.read_text(), re.MULTILINE):
            other = folder_of(included)
            if other and other != own and (RANKS[other] <= RANKS[own] or (own, other) in APART):
                yield f"{name} must not include {included}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
