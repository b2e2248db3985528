"""The public class that generates text."""

import logging
import operator
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .engine.decoder import Decoder
from .engine.perplexity import measure_perplexity
from .engine.sampling import Sampler, Sampling
from .engine.sampling_defaults import read_sampling
from .engine.speculation import open_speculator
from .graph.exports import read_model
from .options import OffloadOptions, Statistics
from .provider import Device, choose_device
from .sources.checks import blaming, require
from .text.chat import Message, encode_chat
from .text.harmony import stream_reply
from .text.reasoning import left_open
from .text.templates import choose_template

_log = logging.getLogger(__name__)

# Templates open a reply with a few tokens, such as <think>, that they omit once it is an earlier turn.
_REPLY_OPENING = 8
_PROMPT_END = 32  # tokens enough to spell such a tag a byte at a time
# A prompt that is too long is counted only this far, to tell by how much.
_COUNTED_PAST_CONTEXT = 2**15


@dataclass
class Usage:
    """The work behind one reply. The prefill yields the first token, and decode steps the others."""

    reused_tokens: int = 0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    stop: Literal["end", "max_tokens", "context"] | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0


def _after(opening: str, pieces: Iterator[str]) -> Iterator[str]:
    """With the first piece, so that a reader who has any text finds the prompt's work in `usage`."""
    yield opening + next(pieces, "")
    yield from pieces


class Model:
    """A language model on one device, with one KV cache. Threads take turns, a step at a time.

    `source` is a GGUF file, a safetensors folder or a hub id, the last two with an optional `:QUANT`;
    or a folder that onnxruntime-genai's builder wrote.
    `context` is the most tokens of prompt and reply together. `dtype` is "bf16" or "fp16" on the GPU.
    `draft` speculates: with "ngram" from the text so far, or else with a small model of the same vocabulary.
    `chat_template` replaces the model's. It is a file, a template's text, or the name of a format.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: str | Device = "auto",
        context: int | None = None,
        offload: OffloadOptions | None = None,
        dtype: str = "auto",
        draft: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
    ) -> None:
        self.device = choose_device(device)
        header = read_model(source, context)
        self.context, self._tokenizer = header.context, header.tokenizer()
        with blaming(header.path):
            self._template = choose_template(header.metadata, chat_template)
        self._sampling = read_sampling(header.metadata)
        settings = self.device, offload or OffloadOptions(), dtype
        self._speculator = (
            None if draft is None else open_speculator(header, self._tokenizer, draft, *settings)
        )
        self._decoder = self._speculator.decoder if self._speculator else Decoder(header, *settings)
        self._lock = threading.Lock()  # for the decoder and the speculator; never held across a yield
        self._per_thread, self._latest_usage = threading.local(), Usage()

    @property
    def usage(self) -> Usage:
        """Of this thread's latest reply; for a thread that has had none, of the model's latest."""
        return getattr(self._per_thread, "usage", self._latest_usage)

    @usage.setter
    def usage(self, usage: Usage) -> None:
        self._per_thread.usage = self._latest_usage = usage

    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yields the reply in pieces, and updates `usage`. A temperature of 0 is greedy.

        `prompt` is a user's message, or a conversation of {"role": ..., "content": ...}. A model with no
        chat template continues the text instead. Whatever begins like the last call comes from the cache.
        A sampling setting that is not given is the model's own.
        """
        sampling = self._choose_sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        require(max_tokens is None or max_tokens > 0, f"max_tokens is {max_tokens}, but must be 1 or more")
        most = self.context + _COUNTED_PAST_CONTEXT
        tokens = self._encode_prompt(prompt, system, most)
        require(tokens, "the prompt is empty")
        count = f"{len(tokens)} tokens" + (" or more" if len(tokens) >= most else "")
        require(
            len(tokens) < self.context,
            f"the prompt has {count}: no room for a reply in the context of {self.context}",
        )
        sampler = sampling.sampler(seed, tokens)
        self.usage = Usage()
        keep = 0 if isinstance(prompt, str) else max(len(tokens) - _REPLY_OPENING, 0)
        return self._show(tokens, self._continue(tokens, sampler, max_tokens, self.usage, keep))

    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, after the BOS token if the model uses one."""
        return self._tokenizer.start + self._tokenizer.encode(text)

    def logits(self, tokens: Sequence[int], rows: int = 1) -> NDArray[np.float32]:
        """[rows, vocabulary]: the scores of the token after each of the last `rows`."""
        ids = list(map(operator.index, tokens))
        with self._lock:
            return self._decoder.logits(ids, rows)

    def perplexity(self, text: str, chunks: int | None = None) -> float:
        """Over the first `chunks` whole contexts of the text, or all, by llama.cpp's method."""
        with self._lock:
            return measure_perplexity(self._decoder, self._tokenizer, text, chunks)

    def statistics(self) -> Statistics:
        """The expert cache's counters since the model was opened."""
        return self._decoder.attachment.statistics()

    def _choose_sampling(self, **settings: Any) -> Sampling:
        given = {name: value for name, value in settings.items() if value is not None}
        sampling = replace(self._sampling, **given)
        idle = [name for name in ("top_k", "top_p", "min_p") if name in given]
        if idle and not sampling.temperature and "temperature" not in given:
            _log.warning("Without a temperature, %s has no effect: the model's own is 0.", " and ".join(idle))
        return sampling

    def _encode_prompt(self, prompt: str | Sequence[Message], system: str | None, most: int) -> list[int]:
        if isinstance(prompt, str):
            if not self._template and system is None:
                return (self._tokenizer.start + self._tokenizer.encode(prompt, most))[:most]
            prompt = [{"role": "user", "content": prompt}]
        require(self._template, "the model has no chat template, so it can only continue a plain prompt")
        require(prompt, "the conversation is empty")
        opening = [] if system is None else [{"role": "system", "content": system}]
        return encode_chat(self._tokenizer, self._template, [*opening, *prompt], most)

    def _show(self, prompt: list[int], reply: Iterator[int]) -> Iterator[str]:
        tokenizer = self._tokenizer
        if tokenizer.special.harmony:
            return stream_reply(tokenizer, reply)
        pieces = tokenizer.stream(reply)
        if not self._template:
            return pieces
        if opening := left_open("".join(tokenizer.stream(prompt[-_PROMPT_END:]))):
            return _after(opening, pieces)
        if tokenizer.adds_space:
            return (piece if index else piece.removeprefix(" ") for index, piece in enumerate(pieces))
        return pieces

    def _continue(
        self, tokens: list[int], sampler: Sampler, limit: int | None, usage: Usage, keep: int
    ) -> Iterator[int]:
        last = len(tokens) + (limit or self.context)
        for token in self._sample(tokens, sampler, min(last, self.context), usage, keep):
            self.usage = usage  # another reply may have come between
            if token in self._tokenizer.stops:
                usage.stop = "end"
                return
            tokens.append(token)
            if len(tokens) in (last, self.context):
                usage.stop = "max_tokens" if len(tokens) == last else "context"
            yield token

    def _sample(
        self, tokens: list[int], sampler: Sampler, end: int, usage: Usage, keep: int
    ) -> Iterator[int]:
        """Until there are `end` tokens. The caller appends each to `tokens`."""
        with self._lock:
            usage.reused_tokens, started = self._decoder.reusable(tokens), time.perf_counter()
            first = self._decoder.sample(tokens, sampler, True, keep)
            if self._speculator:
                self._speculator.begin(tokens, keep, end - len(tokens))
        usage.prefill_tokens = len(tokens) - usage.reused_tokens
        usage.prefill_seconds = time.perf_counter() - started
        yield first
        while len(tokens) < end:
            with self._lock:
                started = time.perf_counter()
                if self._speculator:
                    chosen, drafted = self._speculator.step(tokens, sampler, end - len(tokens))
                    usage.drafted_tokens += drafted
                    usage.accepted_tokens += len(chosen) - 1
                else:
                    chosen = [self._decoder.sample(tokens, sampler, keep=keep)]
            usage.decode_seconds += time.perf_counter() - started
            for token in chosen:
                usage.decode_tokens += 1
                yield token
