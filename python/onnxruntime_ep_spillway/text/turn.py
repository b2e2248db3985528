"""One request for a reply: its prompt, what steers its tokens, and how those become events."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..sources.checks import require
from .calls.events import CallFinder, Part, harmony_events
from .calls.harmony import final_header
from .chat import Message, choose_syntax, encode_chat
from .grammar import Grammars
from .harmony import read_messages, stream_reply
from .json_values import copy_as_json
from .lark import Lark, either
from .reasoning import TAGS, left_open, separate
from .schemas import read_schema
from .steering import Steering
from .thinking import HarmonyThinking, Thinking
from .tokenizer import Tokenizer
from .tools import Tools

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_log = logging.getLogger(__name__)
_HARMONY_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # it knows three
_OURS = ("messages", "tools", "add_generation_prompt")
_PROMPT_END = 32  # tokens enough to spell a reasoning tag a byte at a time


@functools.lru_cache(maxsize=64)
def _warn_once(message: str, template: str) -> None:
    """Clients send the same settings with every request."""
    _log.warning(message)


def _after(opening: str, pieces: Iterator[str]) -> Iterator[str]:
    """With the first piece, so that a reader who has any text finds the prompt's work in `usage`."""
    yield opening + next(pieces, "")
    yield from pieces


class Turn:
    """The arguments are those of `Model.chat`. Only the `most` first tokens of the prompt are made."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        messages: Sequence[Message],
        tools: Tools,
        think: bool | str | None,
        template_arguments: Mapping[str, Any] | None,
        most: int | None,
    ) -> None:
        require(template, "the model has no chat template, so it can only continue a plain prompt")
        self._tokenizer, self._template, self.tools = tokenizer, template, tools
        self._harmony, self._think = tokenizer.special.harmony, False if think == "none" else think
        self._has_schema = False
        variables = self._thinking_variables() | self._read_arguments(template_arguments)
        self.prompt = encode_chat(tokenizer, template, messages, most, tools.definitions, variables)
        self._prompt_end = "".join(tokenizer.stream(self.prompt[-_PROMPT_END:]))
        self._opening = "" if self._harmony else left_open(self._prompt_end)

    def _read_arguments(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        arguments = copy_as_json(given or {}, "template_arguments")
        require(isinstance(arguments, dict), "template_arguments must map names to values")
        for name in arguments:
            require(name not in _OURS, f"template_arguments cannot set '{name}'")
            if name not in self._template:
                _warn_once(
                    f"The chat template does not read '{name:.80}', which has no effect.", self._template
                )
        return dict(arguments)

    def _thinking_variables(self) -> dict[str, Any]:
        think = self._think
        require(
            think is None or isinstance(think, bool) or think in EFFORTS,
            f"think is {think!r:.80}, but must be True, False, or one of none, {', '.join(EFFORTS)}",
        )
        if think is None:
            return {}
        switch = "enable_thinking" if "enable_thinking" in self._template else "thinking"
        variables: dict[str, Any] = {switch: bool(think)}
        effort = "low" if self._harmony and not think else think
        if isinstance(effort, str):
            variables["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort) if self._harmony else effort
        if think and not (self._harmony or self._reasoning_tag()):
            _warn_once("The model does not reason, so asking it to has no effect.", self._template)
        elif isinstance(think, str) and "reasoning_effort" not in self._template:
            _warn_once(
                "The model has no levels of effort; only a budget limits its reasoning.", self._template
            )
        return variables

    def _reasoning_tag(self) -> str:
        known = (tag for tag in TAGS if tag in self._template or self._tokenizer.find(tag) is not None)
        return next(known, "")

    def thinking(self) -> Thinking:
        """At the start of the reply."""
        if self._harmony:
            return HarmonyThinking(self._tokenizer)
        return Thinking(self._tokenizer, self._opening.strip())

    def steer(
        self, grammars: Grammars, schema: Mapping[str, Any] | None, budget: int | None
    ) -> Steering | None:
        """None if the model may say what it wants."""
        require(
            budget is None or (type(budget) is int and budget >= 0),
            f"reasoning_budget is {budget!r:.80}, but must be a number of tokens, 0 or more",
        )
        budget = 0 if self._think is False else budget  # not every template has a switch
        self._has_schema, matcher = schema is not None, None
        if self._has_schema or self.tools.required:
            subjects = ["the schema"] * self._has_schema + ["the tools"] * bool(self.tools.parameters)
            source = self._grammar(None if schema is None else read_schema(schema), budget != 0)
            matcher = grammars.compile(source, " or ".join(subjects))
        if budget is None:
            return Steering(matcher) if matcher else None
        return Steering(matcher, self.thinking(), budget)

    def _grammar(self, schema: Mapping[str, Any] | None, may_reason: bool) -> str:
        lark, answers = Lark(self._tokenizer), []
        for name, parameters in self.tools.parameters.items():
            read_schema(parameters, f"the parameters of '{name}'")
        if self.tools.parameters:
            answers.append(choose_syntax(self._tokenizer, self._template).grammar(lark, self.tools))
        if schema is not None and not self.tools.required:
            answers.append(f"{final_header(lark) if self._harmony else ''} {lark.answer(schema)}")
        closed = self._prompt_end.rstrip().endswith(tuple(TAGS.values()))
        reasoning = self.thinking().grammar(lark, self._reasoning_tag() if may_reason and not closed else "")
        space = '" "?' if self._tokenizer.adds_space else ""
        return lark.source(f"{reasoning} {space} {either(answers)}")

    def text(self, tokens: Iterator[int]) -> Iterator[str]:
        """The reply with its reasoning between tags."""
        if self._harmony:
            return stream_reply(self._tokenizer, tokens)
        pieces = self._tokenizer.stream(tokens)
        if self._opening:
            return _after(self._opening, pieces)
        if self._tokenizer.adds_space:
            return (piece if index else piece.removeprefix(" ") for index, piece in enumerate(pieces))
        return pieces

    def events(self, tokens: Iterator[int], was_cut: Callable[[], bool]) -> Iterator[Part]:
        if self._harmony:
            return harmony_events(read_messages(self._tokenizer, tokens), self.tools)
        parts = separate(self.text(tokens), self._prompt_end.endswith(tuple(TAGS.values())))
        if not self.tools.parameters:
            return parts
        syntax = choose_syntax(self._tokenizer, self._template)
        return CallFinder(syntax, self.tools, was_cut, self._has_schema).events(parts)
