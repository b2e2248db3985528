"""One reply on its way from the engine's tokens to text and events."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain

from .engine.engine import Engine
from .engine.requests import Drawn, Generation
from .events import Done, Event, Events, Logprob, Progress, Text, ToolCall, Usage
from .text.calls.events import Part
from .text.markers import MarkerFinder
from .text.tokenizer import Tokenizer
from .text.turn import Turn


class Reply:
    """Without a `turn`, a text is continued. `on_token` is shown the usage whenever that has changed."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        request: Generation,
        *,
        turn: Turn | None,
        stops: Sequence[str],
        full_at: int,
        on_token: Callable[[Usage], None],
    ) -> None:
        """`full_at` is the length at which `max_tokens` is reached."""
        self._engine, self._tokenizer, self._request, self._turn = engine, tokenizer, request, turn
        self._thinking = turn.thinking() if turn else None
        self._stops, self._full_at, self._on_token = stops, full_at, on_token
        self._logprobs: deque[Logprob] = deque()  # of the tokens whose events are yet to come
        self.usage = Usage()

    def text(self) -> Generator[str, None, None]:
        """With its reasoning between tags. A stop string counts anywhere in it."""
        with closing(self._engine.generate(self._request)) as answers:
            show = self._turn.text if self._turn else self._tokenizer.stream
            for event in self._until_stop(map(Text, show(self._tokens(answers)))):
                if isinstance(event, Text):
                    yield event.text

    def open(self) -> Events:
        cancel = partial(self._engine.cancel, self._request)
        return Events(self._events(), cancel, partial(setattr, self._request, "interval"))

    def _events(self) -> Generator[Event, None, None]:
        """A token's Logprob comes before any text that it adds. A stop string counts in the answer alone."""
        with closing(self._engine.generate(self._request)) as answers:
            while isinstance(first := next(answers, None), Progress):
                yield first
            tokens = self._tokens(chain([first] if first else [], answers))
            for event in self._until_stop(self._parts(tokens)):
                if isinstance(event, Done):
                    answers.close()
                while self._logprobs:
                    yield self._logprobs.popleft()
                yield event

    def _parts(self, tokens: Iterator[int]) -> Iterator[Part]:
        if not self._turn:
            yield from map(Text, self._tokenizer.stream(tokens))
            return
        for part in self._turn.events(tokens, lambda: self.usage.stop not in (None, "end")):
            yield part
            if isinstance(part, ToolCall) and not (self._turn.tools.parallel or self._turn.tools.required):
                self.usage.stop = "end"  # a second call is not wanted
                return

    def _until_stop(self, events: Iterator[Part]) -> Iterator[Event]:
        finder = MarkerFinder(self._stops)
        for event in events:
            if isinstance(event, ToolCall) and finder.held:
                yield Text(finder.held)
                finder.held = ""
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
        if self._thinking and drawn.stop != "end":
            self._thinking.accept(drawn.token)
            usage.reasoning_tokens = self._thinking.tokens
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
