"""The chat of `spillway run` on a terminal."""

import copy
import os
import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..sources.checks import blaming, require
from .conversation import Conversation, Turn
from .conversation_file import read_conversation, write_conversation
from .inputs import file_text, join_texts
from .keyboard import KEYS, Keyboard, confirm
from .notes import describe, harmless, note
from .replies import Replier

# One line that begins with a word after a slash. So a path, or a comment in pasted code, is a message.
_COMMAND = re.compile(r"(/[a-zA-Z?]+)(?:[ \t]+(.*?))?\s*")
_HELP = {
    "/help": "Show this list.",
    "/clear": "Start a new conversation.",
    "/regen": "Answer the last message again.",
    "/read FILE": "Put a text file before your next message.",
    "/save FILE": "Save the conversation.",
    "/load FILE": "Continue a saved conversation, in place of this one.",
    "/bye": "End the chat.",
}


def _path(argument: str) -> Path:
    """Quotes are optional. A terminal puts them around a file that is dropped on it."""
    quoted = re.fullmatch(r"""(['"])(.+)\1""", argument)
    return Path(os.path.expanduser(quoted[2] if quoted else argument))  # noqa: PTH111  (as `~old.txt` is a name)


def _turns(count: int) -> str:
    return f"{count} turn{'s' * (count != 1)}"


class Chat:
    def __init__(self, replier: Replier, system: str | None) -> None:
        self._replier, self._model, self._system = replier, replier.model, system
        self._commands: dict[str, Callable[[], None]] = {
            "/help": self._help,
            "/?": self._help,
            "/clear": self._clear,
            "/regen": self._regenerate,
            "/bye": self._end,
        }
        self._file_commands = {"/read": self._read, "/save": self._save, "/load": self._load}
        self._ended, self._retries = False, 0
        self._begin(Conversation(system))

    def _begin(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._attached: list[str] = []  # from /read
        self._unanswered: str | None = None  # the last message, if its reply failed or never began
        self._saved = copy.deepcopy(conversation)  # which /save may replace without asking

    def run(self) -> None:
        keyboard = Keyboard([*self._commands, *self._file_commands])
        note(f"{self._model.name} on the {self._model.device.kind.upper()}. Type a message, or /help.")
        while not self._ended:
            try:
                self._attempt(keyboard.read())
            except KeyboardInterrupt:
                note("Ctrl-D or /bye ends the chat.")
            except EOFError:
                self._end()

    def _attempt(self, text: str) -> None:
        try:
            if command := _COMMAND.fullmatch(text):
                self._obey(command[1].lower(), command[2])
            elif text.strip():
                question, self._attached = join_texts(*self._attached, text), []
                self._ask(question)
        except KeyboardInterrupt:
            note("Stopped." if self._unanswered is None else "Stopped. /regen sends the message again.")
        except Exception as error:  # whatever it is, the conversation can still be saved
            note(f"spillway: {describe(error)}")

    def _obey(self, name: str, argument: str | None) -> None:
        if name in self._file_commands:
            require(argument, f"{name} needs the name of a file")
            self._file_commands[name](_path(argument or ""))
            return
        require(
            name in self._commands, f"{name} is no command; see /help, or put a space before it to send it"
        )
        require(not argument, f"{name} takes nothing after it")
        self._commands[name]()

    def _ask(self, question: str) -> None:
        before = len(self._conversation.turns)
        try:
            self._replier.answer(self._conversation, Turn(question))
        finally:
            self._unanswered = None if len(self._conversation.turns) > before else question

    def _help(self) -> None:
        for table in (_HELP, KEYS):
            print("\n".join(f"  {name:12}{meaning}" for name, meaning in table.items()), end="\n\n")

    def _end(self) -> None:
        self._ended = True

    def _clear(self) -> None:
        self._begin(Conversation(self._system))
        note("The conversation is cleared.")

    def _regenerate(self) -> None:
        if self._unanswered is not None:
            self._ask(self._unanswered)
            return
        turns = self._conversation.turns
        require(turns, "there is no reply yet")
        last, count = turns.pop(), len(turns)
        try:
            self._replier_with_new_seed().answer(self._conversation, Turn(last.question))
        finally:
            if len(turns) == count:  # no new reply came, so the old one stays
                turns.append(last)

    def _replier_with_new_seed(self) -> Replier:
        """With the same seed, the reply would be the same."""
        settings = self._replier.settings
        if "seed" not in settings:
            return self._replier
        self._retries += 1
        return replace(self._replier, settings=settings | {"seed": settings["seed"] + self._retries})

    def _read(self, path: Path) -> None:
        text, context = file_text(path), self._model.context
        tokens = self._model.count_tokens(join_texts(*self._attached, text), system=self._conversation.system)
        require(tokens < context, f"{path}: does not fit the context of {context} tokens; raise --context")
        self._attached.append(text)
        note(f"{path} will go before your next message, which has {tokens} tokens so far.")

    def _save(self, path: Path) -> None:
        require(self._conversation.turns, "there is nothing to save yet")
        exists = path.exists()
        if exists and not (path.is_file() and path.stat().st_size == 0):
            with blaming("not saved"):
                old = read_conversation(path)
            if old != self._saved and not confirm(
                harmless(f"{path} holds another conversation. Replace it?")
            ):
                note("Not saved.")
                return
        write_conversation(self._conversation, path, self._model.name, overwrite=exists)
        self._saved = copy.deepcopy(self._conversation)
        note(f"Saved {_turns(len(self._conversation.turns))} to {path}.")

    def _load(self, path: Path) -> None:
        conversation = read_conversation(path)
        self._begin(conversation)
        note(f"Loaded {_turns(len(conversation.turns))} from {path}.")
        if self._system not in (None, conversation.system):
            conversation.system = self._system
            note("--system takes the place of the saved system message.")
        if conversation.turns:
            last = conversation.turns[-1]
            print(harmless(f"> {textwrap.shorten(last.question[:1000], 200)}\n{last.answer}"))
