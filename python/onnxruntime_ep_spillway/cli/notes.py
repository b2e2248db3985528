"""What the commands say on standard error."""

import re
import sys
from typing import TYPE_CHECKING

from ..errors import SpillwayError

if TYPE_CHECKING:
    from .._model import Model


# Control characters but the tab and the line break, and the surrogates that stand for raw bytes.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spells out what a terminal would obey. A carriage return is dropped, as it mostly ends a line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def describe(error: Exception) -> str:
    if isinstance(error, SpillwayError | OSError | MemoryError):
        return str(error) or "out of memory"
    return f"{type(error).__name__}: {error}"


def report(model: "Model") -> None:
    usage, statistics = model.usage, model.statistics()
    if usage.stop == "context":
        note(f"The context of {model.context} tokens is full; raise --context for a longer reply.")
    parts = [f"prompt: {usage.prefill_tokens} tokens at {usage.prefill_tokens / usage.prefill_seconds:.1f}/s"]
    if usage.reused_tokens:
        parts[0] += f", {usage.reused_tokens} reused"
    if usage.decode_tokens:
        parts.append(
            f"decode: {usage.decode_tokens} tokens at {usage.decode_tokens / usage.decode_seconds:.1f}/s"
        )
    if usage.drafted_tokens:
        parts.append(f"draft: {usage.accepted_tokens} of {usage.drafted_tokens} accepted")
    if model.device.kind == "gpu" and statistics.expert_bytes:
        parts.append(f"experts resident: {statistics.resident_bytes / statistics.expert_bytes:.0%}")
        if statistics.hit_rate is not None:
            parts.append(f"hit rate: {statistics.hit_rate:.1%}")
    note(" | ".join([model.device.kind, *parts]))
