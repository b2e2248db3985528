"""Times a prompt and decode steps on real text, beside the ceilings of the machine."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import _binding
from .._drafting import open_engine
from .._opening import open_tokenizer
from ..engine.batch import Scores
from ..engine.drafters import Drafter
from ..engine.engine import Engine, open_backend
from ..engine.pacing import Offer, Pacer
from ..engine.requests import Drawn, Generation, Request
from ..engine.sampling import Sampler, Sampling
from ..engine.sizes import Limits
from ..engine.speculation import Speculator
from ..errors import SpillwayError
from ..families.header import Header
from ..graph.interface import MOST_TENTATIVE, PAGE_TOKENS
from ..options import OffloadOptions
from ..provider import Device
from ..sources.checks import require
from ..sources.exports import Export
from ..sources.naming import short_name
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
    tokenizer = open_tokenizer(header)
    tokens = tokenizer.start + tokenizer.encode(text, count)
    require(
        len(tokens) >= count,
        f"{path or 'the default text'}: has {len(tokens)} tokens, but {count} are needed",
    )
    return tokens[:count]


class _Reciting(Sampler):
    """A token is sampled, as in any reply, but the text's own follows."""

    def __init__(self, text: list[int], vocabulary: int) -> None:
        super().__init__(Sampling(), 0, [], vocabulary)
        self.text = text

    def choose(self, scores: Scores, position: int) -> int:
        super().choose(scores, position)
        return self.text[position]


@dataclass(frozen=True)
class Drafts:
    source: str  # as for --draft
    acceptance: float


class _Simulated:
    """A drafter does all its work, but each guess is then the text's own token with this chance."""

    def __init__(self, drafter: Drafter | None, chance: float) -> None:
        """Without a drafter, guesses cost nothing."""
        self._drafter, self._chance, self._random = drafter, chance, random.Random(0)

    def take_in(self, request: Generation, length: int) -> None:
        if self._drafter:
            self._drafter.take_in(request, length)

    def offer(self, request: Generation, most: int) -> Offer:
        return self._drafter.offer(request, most) if self._drafter else Offer(most)

    def guess(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        if self._drafter:
            self._drafter.guess(counts)
        return {request: [self._token(request, n) for n in range(count)] for request, count in counts.items()}

    def _token(self, request: Generation, depth: int) -> int:
        """A wrong guess is another token of the text, so that it routes as words do."""
        assert isinstance(request.sampler, _Reciting)
        text = request.sampler.text
        right = text[len(request.tokens) + depth]
        if self._random.random() < self._chance:
            return right
        other = self._random.choice(text)
        return other if other != right else int(not right)

    def release(self, request: Request) -> None:
        if self._drafter:
            self._drafter.release(request)


class _Longest(Speculator):
    """Each step of its one sequence takes the longest draft."""

    def _choose(self, pacer: Pacer, offers: Sequence[Offer], most: int) -> list[int]:
        return [min(offer.tokens, most) for offer in offers]


def _recite(engine: Engine, texts: Sequence[list[int]], prompt: int) -> tuple[list[float], list[float]]:
    """The seconds of each text's prompt, run alone; then those of each step that all take together."""
    engine.forget()
    prefills, requests = [], []
    for text in texts:
        request = Generation(
            text[:prompt], _Reciting(text, engine.backend.vocabulary), len(text), marks=[prompt - 1]
        )
        request.allowed = prompt + 1
        started = time.perf_counter()
        engine.submit(request)
        engine.receive(request)
        prefills.append(time.perf_counter() - started)
        requests.append(request)

    def release() -> float:
        for request in requests:
            request.allowed = request.end
        return time.perf_counter()

    times = {engine.between_steps(release)}
    for request in requests:
        drawn: Drawn | None
        while drawn := engine.receive(request):
            times.add(drawn.time)
            request.rest_after(drawn)
    return prefills, np.diff(sorted(times)).tolist()


def _time_longest_drafts(
    engine: Engine, drafter: Drafter | None, text: list[int], prompt: int, step_seconds: float
) -> dict[str, Any] | None:
    """Of steps whose guesses are all right."""
    rows = min(MOST_TENTATIVE, engine.backend.step_rows)
    if not 1 < rows < len(text) - prompt:
        return None
    engine.scheduler.speculator = _Longest(_Simulated(drafter, 1))
    whole_steps = (len(text) - prompt - 1) // rows
    median = float(np.median(_recite(engine, [text[: prompt + 1 + whole_steps * rows]], prompt)[1]))
    return {"rows": rows, "median_ms": median * 1e3, "steps": median / step_seconds}


def _warm_up(engine: Engine, texts: Sequence[list[int]], prompt: int) -> None:
    with engine.backend.session.warming_up():
        _recite(engine, [each[: prompt + 1 + _WARM_UP_STEPS] for each in texts], prompt)


def _time_drafting(
    engine: Engine, acceptance: float, texts: Sequence[list[int]], prompt: int, plain: Sequence[float]
) -> dict[str, Any]:
    """The lengths of the drafts are chosen as in any reply. `plain` has the seconds of steps without them."""
    speculator = engine.scheduler.speculator
    if not speculator:
        raise SpillwayError("--acceptance needs a drafter")
    drafter = speculator.drafter
    speculator.drafter = _Simulated(drafter, acceptance)
    _warm_up(engine, texts, prompt)
    steps = _recite(engine, texts, prompt)[1]
    cycle = _time_longest_drafts(engine, drafter, texts[0], prompt, float(np.median(plain)))
    return {
        "simulated_acceptance": acceptance,
        "tokens_per_second": len(texts) * len(plain) / sum(steps),
        "tokens_per_step": len(plain) / len(steps),
        "times_plain": sum(plain) / sum(steps),
        "cycle": cycle,
    }


def bench(
    header: Header | Export,
    device: Device,
    offload: OffloadOptions,
    dtype: str,
    prompt: int,
    steps: int,
    text: Path | None,
    sequences: int = 1,
    drafts: Drafts | None = None,
    kv_cache: str = "auto",
) -> dict[str, Any]:
    """Each sequence has its own part of the text."""
    length, on_gpu = prompt + steps, device.kind == "gpu"
    require(
        length <= header.context,
        f"{prompt} + {steps} tokens do not fit the context of {header.context}; see --context",
    )
    limits = Limits(sequences, kv_cache=kv_cache)
    if isinstance(header, Header):
        needed = sequences * (length + 2 * PAGE_TOKENS)
        usual = header.may_shorten and sequences == 1
        limits = Limits(
            sequences,
            None if usual else max(needed, 0 if header.may_shorten else header.context),
            0,
            kv_cache,
        )
    tokens = _read_tokens(header, text, sequences * length)
    # The last step draws one more token, which does not run.
    texts = [[*tokens[start : start + length], 0] for start in range(0, len(tokens), length)]
    ceilings = _binding.ceilings(device.index if on_gpu else _binding.DEVICE_CPU)  # while memory is free
    engine = Engine(header, open_backend(header, device, offload, dtype, limits, speculative=True))
    require(
        length <= engine.context,
        f"{prompt} + {steps} tokens do not fit in memory, which holds {engine.context}",
    )
    _warm_up(engine, texts, prompt)
    prefills, decode = _recite(engine, texts, prompt)
    prefill = float(np.mean(prefills))

    counters, experts = engine.statistics(), None
    if on_gpu and counters.expert_bytes:
        experts = {"resident": counters.resident_bytes / counters.expert_bytes, "hit_rate": counters.hit_rate}
        if counters.read_bytes:
            experts["read_gb_per_second"] = counters.read_bytes / max(counters.read_microseconds, 1) / 1e3
    verify = drafted = None
    if sequences == 1:
        verify = _time_longest_drafts(engine, None, texts[0], prompt, float(np.median(decode)))
    if drafts:
        del engine  # a drafter takes memory from the experts, so the model opens again
        engine = open_engine(header, drafts.source, device, offload, dtype, limits)
        drafted = _time_drafting(engine, drafts.acceptance, texts, prompt, decode)
    return {
        "version": VERSION,
        "model": str(header.path),
        "device": device.kind,
        "device_name": device.name,
        "prefill": {"tokens": prompt, "tokens_per_second": prompt / prefill, "ms": prefill * 1e3},
        "decode": {
            "tokens": steps,
            "sequences": sequences,
            "tokens_per_second": sequences * steps / sum(decode),
            "median_ms": float(np.median(decode)) * 1e3,
            "p99_ms": float(np.percentile(decode, 99)) * 1e3,
        },
        "verify": verify,
        "drafted": drafted,
        "experts": experts,
        "ceilings_gb_per_second": {name: getattr(ceilings, name) / 1e9 or None for name in _CEILINGS},
    }


def tabulate(result: dict[str, Any]) -> str:
    prefill, decode, experts = result["prefill"], result["decode"], result["experts"] or {}
    lines = [
        f"{short_name(Path(result['model']))} on {result['device']} ({result['device_name']})",
        "",
        "prefill         {tokens_per_second:10,.1f} tokens/s  {tokens} tokens in {ms:,.1f} ms".format(
            **prefill
        ),
        "decode          {tokens_per_second:10,.1f} tokens/s  {tokens} tokens".format(**decode)
        + (f" in each of {decode['sequences']} sequences; " if decode["sequences"] > 1 else "; ")
        + "median {median_ms:.2f} ms, p99 {p99_ms:.2f} ms".format(**decode),
    ]
    steps = "{0:16}{steps:10.2f} steps     {rows} rows in a median of {median_ms:.2f} ms".format
    if verify := result["verify"]:
        lines.append(steps("verify", **verify))
    if drafted := result["drafted"]:
        lines.append(
            "drafted         {tokens_per_second:10,.1f} tokens/s  {times_plain:.2f} times plain; simulated, "
            "at an acceptance of {simulated_acceptance:g}".format(**drafted)
        )
        lines += [steps("draft and verify", **drafted["cycle"])] if drafted["cycle"] else []
    for key, name in (("resident", "experts resident"), ("hit_rate", "hit rate")):
        if experts.get(key) is not None:
            lines.append(f"{name:16}{experts[key] * 100:10.1f} %")
    if rate := experts.get("read_gb_per_second"):
        lines.append(f"{'reads of misses':16}{rate:10,.1f} GB/s")
    rates = result["ceilings_gb_per_second"]
    ceilings = [f"{name:16}{rates[key]:10,.1f} GB/s" for key, name in _CEILINGS.items() if rates[key]]
    return "\n".join([*lines, "", "Ceilings", *ceilings])
