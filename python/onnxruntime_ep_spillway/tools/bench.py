"""Times a prompt and decode steps on real text, beside the ceilings of the machine."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from .. import _binding
from ..engine.decoder import Decoder
from ..engine.sampling import TEMPERATURE, TOP_K, TOP_P, Sampler
from ..families.header import Header
from ..graph.exports import Export
from ..options import OffloadOptions
from ..provider import Device
from ..sources.checks import require
from ..text.tokenizer import read_enough

VERSION = 1  # of the JSON
_WARM_UP_STEPS = 4
_CEILINGS = {
    "device_memory": "device memory",
    "upload": "pinned upload",
    "host_read": "host read",
    "combined": "both at once",
}


def _read_tokens(header: Header | Export, path: Path | None, count: int) -> list[int]:
    """The hit rate depends on the text. Python's own manual is prose and code that every user has."""
    from pydoc_data.topics import topics

    text = read_enough(path, count) if path else "\n".join(topics.values())[: 16 * count + 1000]
    tokenizer = header.tokenizer()
    tokens = tokenizer.start + tokenizer.encode(text, count)
    require(
        len(tokens) >= count,
        f"{path or 'the default text'}: has {len(tokens)} tokens, but {count} are needed",
    )
    return tokens[:count]


def _time(decoder: Decoder, tokens: list[int], prompt: int) -> list[float]:
    """The seconds of the prompt, then of each later token. A token is sampled, but the text's own follows."""
    decoder.forget()
    seconds, sampler = [], Sampler(TEMPERATURE, TOP_K, TOP_P, 0)
    for end in range(prompt, len(tokens) + 1):
        sequence, started = tokens[:end], time.perf_counter()
        decoder.sample(sequence, sampler, new_turn=end == prompt)
        seconds.append(time.perf_counter() - started)
    return seconds


def _time_verifying(decoder: Decoder, tokens: list[int], prompt: int) -> list[float]:
    """The seconds of steps that take the tokens after the prompt as drafts of the greatest length."""
    seconds, sampler, rows = [], Sampler(TEMPERATURE, TOP_K, TOP_P, 0), decoder.most_rows
    decoder.sample(tokens[:prompt], sampler)
    for end in range(prompt + rows, len(tokens) + 1, rows):
        sequence, started = tokens[:end], time.perf_counter()
        list(decoder.samples(sequence, rows, sampler, guessed=rows - 1))
        seconds.append(time.perf_counter() - started)
    return seconds


def bench(
    header: Header | Export,
    device: Device,
    offload: OffloadOptions,
    dtype: str,
    prompt: int,
    steps: int,
    text: Path | None,
) -> dict[str, Any]:
    require(
        prompt + steps <= header.context,
        f"{prompt} + {steps} tokens do not fit the context of {header.context}; see --context",
    )
    tokens, on_gpu = _read_tokens(header, text, prompt + steps), device.kind == "gpu"
    ceilings = _binding.ceilings(device.index if on_gpu else _binding.DEVICE_CPU)  # while memory is free
    decoder = Decoder(header, device, offload, dtype, speculative=True)
    with decoder.warming_up():
        _time(decoder, tokens[: prompt + _WARM_UP_STEPS], prompt)
    prefill, *decode = _time(decoder, tokens, prompt)

    counters, experts = decoder.attachment.statistics(), None
    if on_gpu and counters.expert_bytes:
        experts = {"resident": counters.resident_bytes / counters.expert_bytes, "hit_rate": counters.hit_rate}
    verify = None
    if 1 < decoder.most_rows <= steps:
        median = float(np.median(_time_verifying(decoder, tokens, prompt)))
        verify = {
            "rows": decoder.most_rows,
            "median_ms": median * 1e3,
            "steps": median / float(np.median(decode)),
        }
    return {
        "version": VERSION,
        "model": str(header.path),
        "device": device.kind,
        "device_name": device.name,
        "prefill": {"tokens": prompt, "tokens_per_second": prompt / prefill, "ms": prefill * 1e3},
        "decode": {
            "tokens": steps,
            "tokens_per_second": steps / sum(decode),
            "median_ms": float(np.median(decode)) * 1e3,
            "p99_ms": float(np.percentile(decode, 99)) * 1e3,
        },
        "verify": verify,
        "experts": experts,
        "ceilings_gb_per_second": {name: getattr(ceilings, name) / 1e9 or None for name in _CEILINGS},
    }


def tabulate(result: dict[str, Any]) -> str:
    prefill, decode, experts = result["prefill"], result["decode"], result["experts"] or {}
    lines = [
        f"{Path(result['model']).name} on {result['device']} ({result['device_name']})",
        "",
        "prefill         {tokens_per_second:10,.1f} tokens/s  {tokens} tokens in {ms:,.1f} ms".format(
            **prefill
        ),
        "decode          {tokens_per_second:10,.1f} tokens/s  {tokens} tokens; ".format(**decode)
        + "median {median_ms:.2f} ms, p99 {p99_ms:.2f} ms".format(**decode),
    ]
    if verify := result["verify"]:
        lines.append(
            "verify          {steps:10.2f} steps     {rows} rows in a median of {median_ms:.2f} ms".format(
                **verify
            )
        )
    for key, name in (("resident", "experts resident"), ("hit_rate", "hit rate")):
        if experts.get(key) is not None:
            lines.append(f"{name:16}{experts[key] * 100:10.1f} %")
    rates = result["ceilings_gb_per_second"]
    ceilings = [f"{name:16}{rates[key]:10,.1f} GB/s" for key, name in _CEILINGS.items() if rates[key]]
    return "\n".join([*lines, "", "Ceilings", *ceilings])
