"""Records which experts a text uses, ranks them, and finds what a cache of each size would hit."""

import struct
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._opening import open_tokenizer
from ..engine.engine import Engine
from ..engine.offloading import KEY, PROFILE_KEY
from ..engine.paged import PagedBackend
from ..engine.sizes import Limits
from ..errors import SpillwayError
from ..families.header import USUAL_CONTEXT, Header
from ..graph.footprint import ExpertLayers
from ..options import OffloadOptions
from ..provider import Device
from ..sources.checks import blaming, require
from ..sources.files import replacing, require_new
from ..sources.naming import short_name
from ..text.tokenizer import read_enough
from .picture import draw
from .traces import Trace, count_uses, hit_rate, write_trace

_MAGIC, _VERSION = 0x50525453, 1
_PERCENTS = (5, 10, 15, 25, 35, 50, 65, 80, 100)
_PRINTED = (10, 25, 50, 80)


def record(engine: Engine, start: list[int], tokens: list[int]) -> Trace:
    """Runs the tokens a context at a time, each time after `start`, whose own routes are left out."""
    room, pieces = engine.context - len(start), []
    for first in range(0, len(tokens), room):
        pieces.append(engine.routes(start + tokens[first : first + room])[len(start) :])
    return np.concatenate(pieces)


def encode_profile(uses: NDArray[np.int64]) -> bytes:
    """Experts that were never used are not ranked."""
    order = np.argsort(-uses, axis=None, kind="stable")[: np.count_nonzero(uses)]
    pairs = np.stack(np.unravel_index(order, uses.shape), axis=1).astype("<u2")
    return struct.pack("<6I", _MAGIC, _VERSION, *uses.shape, uses.size, len(order)) + pairs.tobytes()


def _curves(layers: ExpertLayers, trace: Trace, profile: Path) -> dict[str, dict[int, float]]:
    """For each way to run, the hit rate by the percentage of expert bytes that is resident."""
    ranked = {PROFILE_KEY: str(profile)}
    ways = {
        "adaptive": {},
        "adaptive, from the profile": ranked,
        "static, from the profile": ranked | {KEY + "placement": "static"},
    }
    # A budget must hold one expert.
    percents = [percent for percent in _PERCENTS if percent * layers.experts * len(layers.formats) > 100]

    def rate(percent: int, extra: dict[str, str]) -> float:
        options = OffloadOptions(device_expert_bytes=f"{percent}%", extra=extra)
        return hit_rate(layers.simulate(options.entries(), trace))

    return {way: {percent: rate(percent, extra) for percent in percents} for way, extra in ways.items()}


def profile(
    header: Header,
    text: Path,
    device: Device,
    offload: OffloadOptions,
    dtype: str,
    max_tokens: int | None,
    outputs: dict[str, Path],
) -> str:
    """Writes the `outputs` named profile, picture and, if given, trace. Returns a summary."""
    if not (layers := header.experts):
        raise SpillwayError(f"{header.path}: the model has no experts to profile")
    distinct = len({path.resolve() for path in outputs.values()}) == len(outputs)
    require(distinct, "the profile, the picture and the trace need different names")
    tokenizer = open_tokenizer(header)
    tokens = tokenizer.encode(read_enough(text, max_tokens), max_tokens)
    require(tokens, f"{text}: the text is empty")

    with ExitStack() as stack:
        partial = {}
        for name, path in outputs.items():  # before the long run, in case one cannot be written
            require_new(path)
            partial[name] = stack.enter_context(replacing(path))
            with blaming(path):
                partial[name].touch()
        with blaming(header.path):
            if header.may_shorten:
                header = replace(header, context=min(header.context, USUAL_CONTEXT))
            backend = PagedBackend(header, device, offload, dtype, Limits(sequences=1), routers=True)
        trace = record(Engine(header, backend), tokenizer.start, tokens)
        uses = count_uses(trace, layers.experts)
        partial["profile"].write_bytes(encode_profile(uses))
        curves = _curves(layers, trace, partial["profile"])
        title = f"{short_name(header.path)} on {text.name}: {len(trace):,} tokens"
        partial["picture"].write_bytes(draw(title, uses / len(trace), curves))
        if "trace" in partial:
            write_trace(partial["trace"], trace, layers.experts)

    shown = [percent for percent in _PRINTED if percent in curves["adaptive"]]
    lines = [f"{len(trace):,} tokens used {np.count_nonzero(uses):,} of {uses.size:,} experts.", ""]
    lines.append(f"{'Hit rate with resident':28}" + "".join(f"{percent:7}%" for percent in shown))
    lines += [f"  {way:26}" + "".join(f"{rates[p]:8.1%}" for p in shown) for way, rates in curves.items()]
    return "\n".join([*lines, "", *(f"{name}: {path}" for name, path in outputs.items())])
