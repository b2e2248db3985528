"""A trace is the experts that each token chose: ids [tokens, layers, top_k], best first."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._binding import Forecast
from ..sources.checks import blaming, require

Trace = NDArray[np.uint16]

VERSION = 1


def write_trace(path: Path, trace: Trace, experts: int) -> None:
    with path.open("wb") as file:
        ids = trace.astype(np.min_scalar_type(experts - 1))
        np.savez_compressed(file, version=VERSION, expert_count=experts, experts=ids)


def read_trace(path: Path) -> tuple[Trace, int]:
    """The trace, and how many experts a layer has."""
    with (
        blaming(path, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error),
        path.open("rb") as file,
    ):
        require(zipfile.is_zipfile(file), "is not a trace from `spillway profile`")
        file.seek(0)
        arrays = np.load(file)
        require({"version", "expert_count", "experts"} <= {*arrays}, "is not a trace from `spillway profile`")
        version, experts, ids = int(arrays["version"]), int(arrays["expert_count"]), arrays["experts"]
        require(version == VERSION, f"its version is {version}, and only {VERSION} is known")
        sound = ids.dtype in (np.uint8, np.uint16) and ids.ndim == 3 and ids.size and ids.max() < experts
        require(sound, f"it does not hold [tokens, layers, top_k] ids of {experts} experts")
    return ids.astype(np.uint16), experts


def count_uses(trace: Trace, experts: int) -> NDArray[np.int64]:
    """[layers, experts]."""
    return np.stack([np.bincount(layer.ravel(), minlength=experts) for layer in trace.swapaxes(0, 1)])


def hit_rate(forecast: Forecast) -> float:
    return float(forecast.hits / (forecast.hits + forecast.misses))
