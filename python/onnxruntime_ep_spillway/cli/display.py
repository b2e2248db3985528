"""Shows the events of one reply, on a terminal or in a pipe."""

import os
import sys
from typing import TYPE_CHECKING

import typer

from ..events import Event, Progress, Reasoning, Text
from .notes import harmless

if TYPE_CHECKING:
    from .prompt_bar import PromptBar

_LONG_PROMPT = 128  # tokens still to run


def is_terminal() -> bool:
    return bool(sys.stdout and sys.stdout.isatty())


class PipeDisplay:
    """Standard output gets the text and nothing else, exactly as the model wrote it."""

    def __init__(self) -> None:
        self._reasoned = False

    def show(self, event: Event) -> None:
        if isinstance(event, Text):
            print(event.text, end="", flush=True)
        elif isinstance(event, Reasoning):
            print(harmless(event.text), end="", file=sys.stderr, flush=True)
            self._reasoned = True

    def finish(self) -> None:
        if self._reasoned:
            print(file=sys.stderr, flush=True)
        print(flush=True)


class TerminalDisplay:
    """Text never passes through rich, so nothing in it counts as markup."""

    def __init__(self) -> None:
        self._bar: PromptBar | None = None
        self._was_reasoning = False

    def show(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._advance(event)
        elif isinstance(event, Reasoning | Text):
            self._remove_bar()
            text, is_reasoning = harmless(event.text), isinstance(event, Reasoning)
            if is_reasoning and os.environ.get("TERM") != "dumb":
                text = typer.style(text, dim=True)
            print(
                "\n\n" if self._was_reasoning and not is_reasoning else "", text, sep="", end="", flush=True
            )
            self._was_reasoning = is_reasoning

    def finish(self) -> None:
        self._remove_bar()
        print(flush=True)

    def _advance(self, progress: Progress) -> None:
        if not self._bar and progress.total - progress.done >= _LONG_PROMPT:
            from .prompt_bar import PromptBar  # slow to import

            self._bar = PromptBar(progress.total)
            self._bar.start()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=progress.done)

    def _remove_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
