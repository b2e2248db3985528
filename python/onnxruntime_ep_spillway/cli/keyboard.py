"""The editor in which a chat's messages are typed."""

from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle, prompt

KEYS = {
    "Enter": "Send the message. Pasted lines wait for it.",
    "Alt-Enter": "Start a new line. So does Enter after a backslash.",
    "Up, Down": "Go through earlier messages.",
    "Tab": "Complete a command or a file's name.",
    "Ctrl-C": "Stop the reply, or discard what is typed.",
    "Ctrl-D": "End the chat.",
}


class _CommandCompleter(Completer):
    def __init__(self, commands: Iterable[str]) -> None:
        self._commands, self._paths = list(commands), PathCompleter(expanduser=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if space and word in self._commands:
            yield from self._paths.get_completions(Document(rest), complete_event)
        elif word and not space:
            yield from (Completion(name, -len(word)) for name in self._commands if name.startswith(word))


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def _send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    return bindings


class Keyboard:
    """What was typed is remembered for this chat only, and never written to disk."""

    def __init__(self, commands: Iterable[str]) -> None:
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation=". ",
            key_bindings=_bindings(),
            completer=_CommandCompleter(commands),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
        )

    def read(self) -> str:
        """Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C with nothing typed."""
        try:
            return self._session.prompt()
        except KeyboardInterrupt:
            if self._session.default_buffer.text:
                return ""
            raise


def confirm(question: str) -> bool:
    try:
        return prompt(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
