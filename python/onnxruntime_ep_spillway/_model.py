"""The public class that generates text."""

import logging
import operator
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._drafting import open_engine
from ._opening import open_tokenizer, read_model
from ._reply import Reply
from .engine.perplexity import measure_perplexity
from .engine.requests import Generation
from .engine.sampling import MOST_ALTERNATIVES, Sampler, Sampling
from .engine.sampling_defaults import read_sampling
from .engine.sizes import Limits
from .errors import ContextError
from .events import Events, Load, Usage
from .families.header import USUAL_CONTEXT
from .options import OffloadOptions, Statistics
from .provider import Device, choose_device
from .sources.checks import blaming, require
from .sources.naming import short_name
from .text.chat import Message
from .text.grammar import Grammars
from .text.lark import SPACE, Lark
from .text.markers import read_stops
from .text.schemas import read_schema
from .text.steering import Steering
from .text.templates import choose_template, choose_tool_template
from .text.tools import Tools, read_tools
from .text.turn import Turn

_log = logging.getLogger(__name__)

# Templates open a reply with a few tokens, such as <think>, that they omit once it is an earlier turn.
_REPLY_OPENING = 8
# A prompt that is too long is counted only this far, to tell by how much.
_COUNTED_PAST_CONTEXT = 2**15


class Model:
    """A language model on one device. Any number of threads may call it, and their replies run as one batch.

    `source` is a GGUF file, a safetensors folder or a hub id, the last two with an optional `:QUANT`;
    or a folder that onnxruntime-genai's builder wrote.
    `context` is the most tokens of prompt and reply together: by default the model's own, or what memory
    allows. `kv_cache` is "int8" or "int4" to store them in less. `dtype` is "bf16" or "fp16" on the GPU.
    `draft` speculates: "mtp" with the model's own layer for multi-token prediction, which is the default
    where it has one; "ngram" from the text so far; "none" not at all. Or it names a DFlash file, or a small
    model of the same vocabulary.
    `chat_template` replaces the model's. It is a file, a template's text, or the name of a format.
    `sequences` is the most replies that run at once, and `cache_tokens` the size of the KV cache that they
    share. `host_cache_bytes` bounds what is kept of earlier texts once that is full.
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
        sequences: int | None = None,
        cache_tokens: int | None = None,
        host_cache_bytes: int | None = None,
        kv_cache: str = "auto",
    ) -> None:
        self.device = choose_device(device)
        limits = Limits(sequences, cache_tokens, host_cache_bytes, kv_cache)
        header = read_model(source, context)
        self.name = short_name(header.path)
        self._tokenizer = open_tokenizer(header)
        with blaming(header.path):
            self.chat_template = choose_template(header.metadata, chat_template)
            self._tool_template = choose_tool_template(header.metadata, chat_template)
        self._grammars = Grammars(self._tokenizer)
        self._sampling = read_sampling(header.metadata)
        self._engine = open_engine(header, draft, self.device, offload or OffloadOptions(), dtype, limits)
        self.context = self._engine.context
        self._measured_chunk = context or min(self.context, USUAL_CONTEXT)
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
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        think: bool | str | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """Yields the reply in pieces, and updates `usage`. A temperature of 0 is greedy.

        `prompt` is a user's message, or a conversation of {"role": ..., "content": ...}. With `raw`, or
        without a chat template, the model continues the text instead. Whatever begins like an earlier call
        comes from the cache. A sampling setting that is not given is the model's own.
        """
        raw = raw or (isinstance(prompt, str) and not self.chat_template and system is None and not think)
        require(
            not raw or (isinstance(prompt, str) and system is None), "raw text has no messages, and no system"
        )
        require(not (raw and think), "raw text has no template, so it cannot be asked to think")
        turn = None if raw else self._turn(prompt, system, Tools(), think)
        return self._reply(
            turn.prompt if turn else self._encode_text(str(prompt)),
            turn,
            turn.steer(self._grammars, None, None) if turn else None,
            max_tokens=max_tokens,
            stop=stop,
            seed=seed,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
        ).text()

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        reasoning_budget: int | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        progress: bool = False,
        **settings: Any,
    ) -> Events:
        """Answers a conversation in events: Reasoning, Text and ToolCall, and last Done.

        `messages` and `tools` have the form of OpenAI's API. `tool_choice` is "auto", "none", "required" or
        {"name": ...}. The answer keeps to `schema`, a JSON schema. `think` turns reasoning on or off, or
        names an effort, and after `reasoning_budget` tokens the reasoning is closed. `template_arguments` are
        variables for the chat template. With `progress`, Progress events tell how far the prompt has run.

        It takes the settings of `generate`. With `logprobs`, a number of alternatives, each token is a
        Logprob too.
        """
        offered = read_tools(tools, tool_choice, parallel_tool_calls)
        turn = self._turn(messages, system, offered, think, template_arguments)
        steering = turn.steer(self._grammars, schema, reasoning_budget)
        reply = self._reply(turn.prompt, turn, steering, progress=progress, **settings)
        return reply.open()

    def count_tokens(
        self,
        messages: str | Sequence[Message],
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        think: bool | str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> int:
        """The length of the prompt that `chat` would make of these."""
        offered = read_tools(tools, tool_choice)
        return len(self._turn(messages, system, offered, think, template_arguments, whole=True).prompt)

    def load(self) -> Load:
        """How many requests are running, and how many wait for their turn."""
        return self._engine.load()

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        schema: Mapping[str, Any] | None = None,
        progress: bool = False,
        **settings: Any,
    ) -> Events:
        """Like `chat`, but continues a text or a list of tokens, without a template."""
        tokens = self._encode_text(prompt) if isinstance(prompt, str) else list(map(operator.index, prompt))
        steering = None
        if schema is not None:
            lark = Lark(self._tokenizer)
            source = lark.source(f"{SPACE} {lark.answer(read_schema(schema))}")
            steering = Steering(self._grammars.compile(source, "the schema"))
        reply = self._reply(tokens, None, steering, progress=progress, **settings)
        return reply.open()

    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, after the BOS token if the model uses one."""
        return self._tokenizer.start + self._tokenizer.encode(text)

    def logits(self, tokens: Sequence[int], rows: int = 1) -> NDArray[np.float32]:
        """[rows, vocabulary]: the scores of the token after each of the last `rows`."""
        return self._engine.logits(list(map(operator.index, tokens)), rows)

    def perplexity(self, text: str, chunks: int | None = None) -> float:
        """Over the first `chunks` of the text, or all, by llama.cpp's method.

        A chunk is the context that the model was opened with, or else 4,096 tokens.
        """
        encode = partial(self._tokenizer.encode, text)
        return measure_perplexity(self._engine, self._measured_chunk, self._tokenizer.start, encode, chunks)

    def statistics(self) -> Statistics:
        """The expert cache's counters since the model was opened."""
        return self._engine.statistics()

    def _encode_text(self, text: str) -> list[int]:
        most = self.context + _COUNTED_PAST_CONTEXT
        return (self._tokenizer.start + self._tokenizer.encode(text, most))[:most]

    def _turn(
        self,
        prompt: str | Sequence[Message],
        system: str | None,
        tools: Tools,
        think: bool | str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        *,
        whole: bool = False,
    ) -> Turn:
        """Unless the `whole` prompt is wanted, one that is far too long is cut."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        require(messages, "the conversation is empty")
        opening = [] if system is None else [{"role": "system", "content": system}]
        template = self._tool_template if tools.definitions and self._tool_template else self.chat_template
        most = None if whole else self.context + _COUNTED_PAST_CONTEXT
        return Turn(self._tokenizer, template, [*opening, *messages], tools, think, template_arguments, most)

    def _choose_sampling(self, settings: Mapping[str, Any]) -> Sampling:
        given = {name: value for name, value in settings.items() if value is not None}
        sampling = replace(self._sampling, **given)
        idle = [name for name in ("top_k", "top_p", "min_p") if name in given]
        if idle and not sampling.temperature and "temperature" not in given:
            _log.warning("Without a temperature, %s has no effect: the model's own is 0.", " and ".join(idle))
        return sampling

    def _reply(
        self,
        tokens: list[int],
        turn: Turn | None,
        steering: Steering | None,
        /,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        logprobs: int | None = None,
        progress: bool = False,
        **sampling: Any,
    ) -> Reply:
        """All checks come before the first token is asked for."""
        settings, stops = self._choose_sampling(sampling), read_stops(stop)
        require(max_tokens is None or max_tokens > 0, f"max_tokens is {max_tokens}, but must be 1 or more")
        require(
            logprobs is None or 0 <= logprobs <= MOST_ALTERNATIVES,
            f"logprobs is {logprobs}, but must be 0 to {MOST_ALTERNATIVES}",
        )
        require(tokens, "the prompt is empty")
        if len(tokens) >= self.context:
            raise ContextError(len(tokens), self.context, len(tokens) != self.context + _COUNTED_PAST_CONTEXT)
        self._engine.check(tokens)
        full_at = len(tokens) + (max_tokens or self.context)
        request = Generation(
            tokens,
            Sampler(settings, seed, tokens, self._engine.backend.vocabulary),
            min(full_at, self.context),
            self._tokenizer.stops,
            marks=[len(tokens) - (_REPLY_OPENING if turn else 1)],
            alternatives=logprobs,
            constraint=steering,
            progress=progress,
        )
        reply = Reply(
            self._engine,
            self._tokenizer,
            request,
            turn=turn,
            stops=stops,
            full_at=full_at,
            on_token=partial(setattr, self, "usage"),
        )
        self.usage = reply.usage
        return reply
