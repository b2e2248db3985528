"""What the commands say on standard error."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._model import Model


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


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
