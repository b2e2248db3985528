"""Asks the model for replies, and shows each as it comes."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..events import Event, Events, Reasoning, Text
from .conversation import Conversation, Messages, Turn
from .display import PipeDisplay, TerminalDisplay, is_terminal
from .notes import note, report

if TYPE_CHECKING:
    from .._model import Model

Reply = Events | Generator[Event, None, None]


@dataclass(frozen=True)
class Replier:
    model: "Model"
    settings: dict[str, Any]  # keyword arguments of `Model.chat`

    def check(self, system: str | None) -> None:
        """Refuses now what would fail at every turn of a chat. A reply that nobody reads does not run."""
        self.model.chat("?", system=system, **self.settings).cancel()

    def answer_once(self, prompt: str, system: str | None, raw: bool) -> None:
        raw = raw or (not self.model.chat_template and system is None and not self.settings.get("think"))
        self._show(self._start(prompt, system, raw), Turn(prompt))

    def answer(self, conversation: Conversation, turn: Turn) -> None:
        """Fills in the turn, and adds it to the conversation once it is whole or has a part of an answer."""
        dropped = conversation.turns_to_drop(turn.question, lambda prompt: self._fits(prompt, conversation))
        events = self._start(conversation.prompt(turn.question, dropped), conversation.system, raw=False)
        if count := dropped - conversation.dropped:
            oldest = "turn" if count == 1 else f"{count} turns"
            note(f"The context of {self.model.context} tokens is full: dropped the oldest {oldest}.")
        whole = False
        try:
            self._show(events, turn)
            whole = True
        finally:
            if whole or turn.answer:
                conversation.turns.append(turn)
                conversation.dropped = dropped

    def _fits(self, prompt: Messages, conversation: Conversation) -> bool:
        """A quarter of the context is left for the reply, unless that is to be shorter."""
        context = self.model.context
        room = min(self.settings.get("max_tokens", context), max(context // 4, 1))
        tokens = self.model.count_tokens(prompt, system=conversation.system, think=self.settings.get("think"))
        return tokens + room <= context

    def _start(self, prompt: str | Messages, system: str | None, raw: bool) -> Reply:
        """A pipe gets the reasoning between its tags, unless the answer is to be JSON."""
        if not is_terminal() and "schema" not in self.settings:
            return (
                Text(piece) for piece in self.model.generate(prompt, system=system, raw=raw, **self.settings)
            )
        if raw:
            return self.model.complete(str(prompt), progress=is_terminal(), **self.settings)
        return self.model.chat(prompt, system=system, progress=is_terminal(), **self.settings)

    def _show(self, events: Reply, turn: Turn) -> None:
        display = TerminalDisplay() if is_terminal() else PipeDisplay()
        try:
            with closing(events):
                for event in events:
                    if isinstance(event, Text):
                        turn.answer += event.text
                    elif isinstance(event, Reasoning):
                        turn.reasoning += event.text
                    display.show(event)
        finally:
            display.finish()
        if "schema" in self.settings and self.model.usage.stop != "end":
            note("The reply was cut off, so it may not be whole JSON.")
        report(self.model)
