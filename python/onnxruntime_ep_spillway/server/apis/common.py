"""What several of the APIs share."""

import time
from abc import abstractmethod
from typing import Any

from msgspec import Struct

from ...events import Done, Logprob, Usage
from ...sources.checks import blaming
from ..bodies import refuse_content
from ..conversation import BETWEEN_PARTS
from ..failures import Failure
from ..query import Json, Writer, new_id, server_event

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Part(Struct):
    """Of a message's content, in OpenAI's APIs."""

    type: str
    text: str = ""
    refusal: str = ""


def text_of(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in (
            "text",
            "input_text",
            "output_text",
            "reasoning_text",
            "summary_text",
            "refusal",
        ):
            refuse_content(part.type)
    return BETWEEN_PARTS.join(part.text or part.refusal for part in content)


class Sampled(Struct, kw_only=True):
    """Every API takes these, although none defines them all."""

    model: str = ""  # there is one model, whatever it is called
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None

    def sampling(self) -> Json:
        names = set(Sampled.__struct_fields__) - {"model", "stream"}
        return {name: getattr(self, name) for name in names}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Completion(Sampled, kw_only=True):
    """The fields of both chat completions and plain ones."""

    max_tokens: int | None = None
    stop: str | list[str] | None = None
    logit_bias: dict[str, float] = {}
    stream_options: StreamOptions | None = None

    def settings(self) -> Json:
        with blaming("logit_bias takes token ids", ValueError):
            bias = {int(token): value for token, value in self.logit_bias.items()}
        return self.sampling() | {
            "max_tokens": self.max_tokens,
            "stop": self.stop,
            "logit_bias": bias or None,
        }


def prompt_tokens(usage: Usage) -> int:
    return usage.reused_tokens + usage.prefill_tokens


def was_cut_off(done: Done) -> bool:
    return done.usage.stop in ("max_tokens", "context")


def token_text(token: Logprob) -> str:
    return token.data.decode(errors="replace")


def finite_logprob(token: Logprob) -> float:
    return max(token.logprob, _LEAST_LOGPROB)


class ChunkWriter(Writer):
    """Both kinds of completion have one choice, which streams in chunks and ends with [DONE]."""

    def __init__(self, request: Completion, model: str, id_prefix: str, chunk_kind: str) -> None:
        self._head = {
            "id": new_id(id_prefix),
            "object": chunk_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._usage: Json | None = None
        self._finish_reason: str | None = None
        self._logprobs: list[Logprob] = []
        self._logprobs_sent = 0

    @abstractmethod
    def _show_logprobs(self, tokens: list[Logprob]) -> Json: ...

    def _choice(self, tokens: list[Logprob], fields: Json) -> list[Json]:
        logprobs = self._show_logprobs(tokens) if tokens else None
        return [{"index": 0, **fields, "logprobs": logprobs, "finish_reason": self._finish_reason}]

    def _chunk(self, **fields: Any) -> bytes:
        tokens, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return server_event(self._head | {"choices": self._choice(tokens, fields)})

    def _finish(self, done: Done, reason: str, **fields: Any) -> bytes:
        usage = done.usage
        self._finish_reason = "length" if was_cut_off(done) else reason
        self._usage = {
            "prompt_tokens": prompt_tokens(usage),
            "completion_tokens": usage.output_tokens,
            "total_tokens": prompt_tokens(usage) + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.reused_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        counts = server_event(self._head | {"choices": [], "usage": self._usage})
        return self._chunk(**fields) + (counts if self._streams_usage else b"") + b"data: [DONE]\n\n"

    def _whole(self, kind: str, **fields: Any) -> Json:
        choices = self._choice(self._logprobs, fields)
        return self._head | {"object": kind, "choices": choices, "usage": self._usage}

    def fail(self, failure: Failure) -> bytes:
        return server_event(failure.for_openai())
