"""One reply on its way from the engine's tokens to text and events."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain

from .engine.engine import Engine
from .engine.requests import Drawn, Generation
from .events import Done, Event, Logprob, Progress, Reasoning, Text, Usage
from .text.harmony import stream_reply
from .text.markers import MarkerFinder
from .text.reasoning import left_open, separate
from .text.tokenizer import Tokenizer

_PROMPT_END = 32  # tokens enough to spell a reasoning tag a byte at a time


def _after(opening: str, pieces: Iterator[str]) -> Iterator[str]:
    """With the first piece, so that a reader who has any text finds the prompt's work in `usage`."""
    yield opening + next(pieces, "")
    yield from pieces


class Reply:
    """`raw` text is continued, and not answered. `on_token` is shown the usage whenever that has changed."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        request: Generation,
        *,
        raw: bool,
        stops: Sequence[str],
        full_at: int,
        on_token: Callable[[Usage], None],
    ) -> None:
        """`full_at` is the length at which `max_tokens` is reached."""
        self._engine, self._tokenizer, self._request, self._raw = engine, tokenizer, request, raw
        self._stops, self._full_at, self._on_token = stops, full_at, on_token
        self._logprobs: deque[Logprob] = deque()  # of the tokens whose events are yet to come
        self.usage = Usage()

    def text(self) -> Generator[str, None, None]:
        """With its reasoning between tags. A stop string counts anywhere in it."""
        with closing(self._engine.generate(self._request)) as answers:
            for event in self._until_stop(map(Text, self._show(self._tokens(answers)))):
                if isinstance(event, Text):
                    yield event.text

    def events(self) -> Generator[Event, None, None]:
        """A token's Logprob comes before any text that it adds. A stop string counts in the answer alone."""
        with closing(self._engine.generate(self._request)) as answers:
            while isinstance(first := next(answers, None), Progress):
                yield first
            pieces = self._show(self._tokens(chain([first] if first else [], answers)))
            for event in self._until_stop(map(Text, pieces) if self._raw else separate(pieces)):
                if isinstance(event, Done):
                    answers.close()
                while self._logprobs:
                    yield self._logprobs.popleft()
                yield event

    def _until_stop(self, events: Iterator[Text | Reasoning]) -> Iterator[Event]:
        finder = MarkerFinder(self._stops)
        for event in events:
            if not (self._stops and isinstance(event, Text)):
                yield event
                continue
            text, marker, _ = finder.feed(event.text)
            if marker:
                self.usage.stop = "stop"
                self._engine.cancel(self._request)
            if text:
                yield Text(text)
            if marker:
                yield Done(self.usage, marker)
                return
        if finder.held:
            yield Text(finder.held)
        yield Done(self.usage)

    def _show(self, reply: Iterator[int]) -> Iterator[str]:
        tokenizer, prompt = self._tokenizer, self._request.prompt
        if self._raw:
            return tokenizer.stream(reply)
        if tokenizer.special.harmony:
            return stream_reply(tokenizer, reply)
        pieces = tokenizer.stream(reply)
        if opening := left_open(
            "".join(tokenizer.stream(self._request.tokens[max(prompt - _PROMPT_END, 0) : prompt]))
        ):
            return _after(opening, pieces)
        if tokenizer.adds_space:
            return (piece if index else piece.removeprefix(" ") for index, piece in enumerate(pieces))
        return pieces

    def cancel(self) -> None:
        self._engine.cancel(self._request)

    def _tokens(self, answers: Iterator[Drawn | Progress]) -> Iterator[int]:
        for index, drawn in enumerate(each for each in answers if isinstance(each, Drawn)):
            self._count(index, drawn)
            if drawn.stop == "end":
                return
            if chances := drawn.likelihood:
                others = tuple(self._logprob(*each) for each in chances.alternatives)
                self._logprobs.append(self._logprob(drawn.token, chances.logprob, others))
            yield drawn.token

    def _logprob(self, token: int, logprob: float, alternatives: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(token, self._tokenizer.token_bytes(token), logprob, alternatives)

    def _count(self, index: int, drawn: Drawn) -> None:
        usage, request = self.usage, self._request
        usage.output_tokens += 1
        if index == 0:
            usage.reused_tokens, usage.prefill_tokens = request.reused, request.prompt - request.reused
            usage.prefill_seconds = drawn.time - (request.admitted or 0)
        else:
            usage.decode_tokens += 1
            usage.decode_seconds += drawn.seconds
            usage.drafted_tokens += drawn.drafted
            usage.accepted_tokens += drawn.accepted
        if drawn.stop:
            usage.stop = (
                "end" if drawn.stop == "end" else "max_tokens" if request.end == self._full_at else "context"
            )
        self._on_token(usage)
