"""The public class that generates text."""

import operator
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..options import OffloadOptions, Statistics
from ..provider import Device, choose_device
from .chat import Message, encode_chat
from .checks import Fields, blaming, require
from .decoder import Decoder
from .exports import read_model
from .harmony import speaks_harmony, stream_reply
from .perplexity import measure_perplexity
from .sampling import TEMPERATURE, TOP_K, TOP_P, Sampler
from .speculation import open_speculator

# Templates open a reply with a few tokens, such as <think>, that they omit once it is an earlier turn.
_REPLY_OPENING = 8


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


class Model:
    """A language model on one device, with one KV cache. Use it from one thread at a time.

    `source` is a GGUF file, a safetensors folder or a hub id, the last two with an optional `:QUANT`;
    or a folder that onnxruntime-genai's builder wrote.
    `context` is the most tokens of prompt and reply together. `dtype` is "bf16" or "fp16" on the GPU.
    `draft` speculates: with "ngram" from the text so far, or else with a small model of the same vocabulary.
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
    ) -> None:
        self.device = choose_device(device)
        header = read_model(source, context)
        self.context, self._tokenizer = header.context, header.tokenizer()
        with blaming(header.path):
            self._template = Fields(header.metadata).get("tokenizer.chat_template", str, "")
        settings = self.device, offload or OffloadOptions(), dtype
        self._speculator = (
            None if draft is None else open_speculator(header, self._tokenizer, draft, *settings)
        )
        self._decoder = self._speculator.decoder if self._speculator else Decoder(header, *settings)
        self.usage = Usage()

    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float = TEMPERATURE,
        top_k: int = TOP_K,
        top_p: float = TOP_P,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yields the reply in pieces, and updates `usage`. A temperature of 0 is greedy.

        `prompt` is a user's message, or a conversation of {"role": ..., "content": ...}. A model with no
        chat template continues the text instead. Whatever begins like the last call comes from the cache.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        require(max_tokens is None or max_tokens > 0, f"max_tokens is {max_tokens}, but must be 1 or more")
        tokens = self._encode_prompt(prompt, system)
        require(tokens, "the prompt is empty")
        require(
            len(tokens) < self.context,
            f"the prompt has {len(tokens)} tokens: no room for a reply in the context of {self.context}",
        )
        self.usage = Usage()
        keep = 0 if isinstance(prompt, str) else max(len(tokens) - _REPLY_OPENING, 0)
        reply = self._continue(tokens, sampler, max_tokens, self.usage, keep)
        if speaks_harmony(self._tokenizer):
            return stream_reply(self._tokenizer, reply)
        pieces = self._tokenizer.stream(reply)
        if self._template and self._tokenizer.adds_space:
            return (piece if index else piece.removeprefix(" ") for index, piece in enumerate(pieces))
        return pieces

    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, after the BOS token if the model uses one."""
        return self._tokenizer.start + self._tokenizer.encode(text)

    def logits(self, tokens: Sequence[int], rows: int = 1) -> NDArray[np.float32]:
        """[rows, vocabulary]: the scores of the token after each of the last `rows`."""
        return self._decoder.logits(list(map(operator.index, tokens)), rows)

    def perplexity(self, text: str, chunks: int | None = None) -> float:
        """Over the first `chunks` whole contexts of the text, or all, by llama.cpp's method."""
        return measure_perplexity(self._decoder, self.encode(text), self._tokenizer.start, chunks)

    def statistics(self) -> Statistics:
        """The expert cache's counters since the model was opened."""
        return self._decoder.attachment.statistics()

    def _encode_prompt(self, prompt: str | Sequence[Message], system: str | None) -> list[int]:
        if isinstance(prompt, str):
            if not self._template and system is None:
                return self.encode(prompt)
            prompt = [{"role": "user", "content": prompt}]
        require(self._template, "the model has no chat template, so it can only continue a plain prompt")
        require(prompt, "the conversation is empty")
        opening = [] if system is None else [{"role": "system", "content": system}]
        return encode_chat(self._tokenizer, self._template, [*opening, *prompt])

    def _continue(
        self, tokens: list[int], sampler: Sampler, limit: int | None, usage: Usage, keep: int
    ) -> Iterator[int]:
        last = len(tokens) + (limit or self.context)
        for token in self._sample(tokens, sampler, min(last, self.context), usage, keep):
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
        usage.reused_tokens, started = self._decoder.reusable(tokens), time.perf_counter()
        first = self._decoder.sample(tokens, sampler, True, keep)
        if self._speculator:
            self._speculator.begin(tokens, keep, end - len(tokens))
        usage.prefill_tokens = len(tokens) - usage.reused_tokens
        usage.prefill_seconds = time.perf_counter() - started
        yield first
        while len(tokens) < end:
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
