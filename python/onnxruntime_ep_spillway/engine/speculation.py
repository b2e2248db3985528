"""Speculative decoding: a drafter guesses the next tokens, and the model checks them all in one step."""

import os
import time
import uuid
from dataclasses import replace

from ..errors import SpillwayError
from ..families.header import Header
from ..graph.exports import Export, read_model
from ..options import OffloadOptions
from ..provider import Device
from ..sources.checks import blaming
from ..text.tokenizer import Tokenizer
from .decoder import Decoder
from .drafters import Drafter, Lookup, SmallModel
from .pacing import Pacer
from .placement import KEY
from .sampling import Sampler

_GROUP_KEY = KEY + "budget_group"
_SHARED_KEYS = (_GROUP_KEY, KEY + "gpu_device_mem_limit", "ep.spillway.deterministic")


class Speculator:
    """Serves one reply at a time, and remembers what drafts were worth in earlier ones."""

    def __init__(self, decoder: Decoder, drafter: Drafter) -> None:
        self.decoder, self._drafter = decoder, drafter
        self._pacer = Pacer(redoes=bool(decoder.states.values))
        self._text: list[int] | None = None
        self._known = 0

    def begin(self, tokens: list[int], keep: int, room: int) -> None:
        """`tokens` is the list that the reply will extend, by at most `room`."""
        self._text = None
        self._drafter.begin(tokens, keep)
        self._pacer.begin(room)
        self._text, self._known = tokens, len(tokens)

    def step(self, tokens: list[int], sampler: Sampler, room: int) -> tuple[list[int], int]:
        """One to `room` tokens that follow, and how many were drafted. All but the last were accepted."""
        if tokens is not self._text:  # another reply came between
            self.begin(tokens, 0, room)
        started = time.perf_counter()
        self._drafter.extend(tokens[self._known :])
        self._known = len(tokens)
        certain = len(tokens) - self.decoder.reusable(tokens) if self.decoder.states.values else 1
        offer = self._drafter.offer(max(min(self.decoder.most_rows - certain, room - 1), 0))
        count = self._pacer.choose(offer, certain)
        guesses = self._drafter.guess(count, sampler)

        # Each token is drawn as in plain decoding. A row counts if the guesses before it were right.
        drafted, chosen = time.perf_counter(), []
        for token in self.decoder.samples(tokens + guesses[:count], count + 1, sampler, guessed=count):
            chosen.append(token)
            if chosen != guesses[: len(chosen)]:
                break
        step_seconds = time.perf_counter() - drafted
        self._pacer.compare(offer, guesses, chosen)
        self._pacer.settle(certain + count, len(chosen), step_seconds, time.perf_counter() - started)
        return chosen, count


def _require_same_vocabulary(draft: Tokenizer, target: Tokenizer, target_name: object) -> None:
    ours, theirs = draft.unpadded(), target.unpadded()
    if ours == theirs:
        return
    cause = f"it has {len(ours)} tokens, not {len(theirs)}"
    if len(ours) == len(theirs):
        index = next(index for index, token in enumerate(ours) if token != theirs[index])
        cause = f"its token {index} is {ours[index]!r}, not {theirs[index]!r}"
    raise SpillwayError(f"its vocabulary is not that of {target_name}: {cause}")


def open_speculator(
    header: Header | Export,
    tokenizer: Tokenizer,
    draft: str | os.PathLike[str],
    device: Device,
    offload: OffloadOptions,
    dtype: str,
) -> Speculator:
    """A draft model is resident, and opens first: the target's expert cache takes what is left."""
    if isinstance(draft, str) and draft.lower() == "ngram":
        return Speculator(Decoder(header, device, offload, dtype, speculative=True), Lookup())

    if device.kind == "gpu":
        shared = {_GROUP_KEY: offload.extra.get(_GROUP_KEY) or uuid.uuid4().hex}
    else:  # each session has its own threads, which would spin while the other's work
        shared = {"session.force_spinning_stop": "1"}
    inherited = {key: value for key, value in offload.extra.items() if key in _SHARED_KEYS}
    resident = OffloadOptions(mode="disabled", cpu_threads=offload.cpu_threads, extra=inherited | shared)
    with blaming("the draft model"):
        small = read_model(draft, header.context)
        spelling = small.tokenizer()
        with blaming(small.path):
            _require_same_vocabulary(spelling, tokenizer, header.path)
        drafter = SmallModel(Decoder(small, device, resident, dtype, speculative=True), len(tokenizer.tokens))
    offload = replace(offload, extra={**offload.extra, **shared})
    return Speculator(Decoder(header, device, offload, dtype, speculative=True), drafter)
