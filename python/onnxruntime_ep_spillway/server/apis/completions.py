"""OpenAI's /v1/completions, which continues a text without a template."""

from itertools import accumulate

from ...events import Done, Event, Logprob, Text
from ...sources.checks import require
from ..bodies import parse, refuse_parameters
from ..query import Json, Query, Writer
from .common import ChunkWriter, Completion, finite_logprob, token_text


class _Request(Completion, kw_only=True):
    prompt: str | list[int]
    logprobs: int | None = None


def read(body: Json, model: str) -> tuple[Query, Writer]:
    refuse_parameters(body, n=1, best_of=1, echo=False, suffix="")
    prompts = body.get("prompt")
    if prompts and isinstance(prompts, list) and isinstance(prompts[0], str | list):
        require(len(prompts) == 1, f"the parameter 'prompt' has {len(prompts)} prompts; send one a request")
        body["prompt"] = prompts[0]
    request, ignored = parse(body, _Request)
    options = request.settings() | {"logprobs": request.logprobs}
    query = Query(prompt=request.prompt, options=options, stream=request.stream, ignored=ignored)
    return query, _Writer(request, model)


class _Writer(ChunkWriter):
    def __init__(self, request: _Request, model: str) -> None:
        super().__init__(request, model, "cmpl-", "text_completion")
        self._text: list[str] = []
        self._offset = 0  # in the reply, of the next token whose logprob is shown

    def write(self, event: Event) -> bytes:
        match event:
            case Text(text):
                self._text.append(text)
                return self._chunk(text=text)
            case Logprob():
                self._logprobs.append(event)
            case Done():
                return self._finish(event, "stop", text="")
        return b""

    def keep_alive(self) -> bytes:
        return self._chunk(text="")

    def whole(self) -> Json:
        self._offset = 0
        return self._whole("text_completion", text="".join(self._text))

    def _show_logprobs(self, tokens: list[Logprob]) -> Json:
        texts = list(map(token_text, tokens))
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset)
        return {
            "tokens": texts,
            "token_logprobs": list(map(finite_logprob, tokens)),
            "top_logprobs": [
                # Parts of characters all read the same, and the likeliest of them should win.
                {token_text(other): finite_logprob(other) for other in reversed(each.alternatives)}
                for each in tokens
            ],
            "text_offset": offsets,
        }
