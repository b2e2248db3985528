"""`spillway run`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ..sources.checks import require
from .conversation import Conversation, Turn
from .display import is_terminal
from .inputs import file_text, join_texts, piped_lines, piped_text
from .model_flags import ModelFlags, Source
from .replies import Replier
from .reply_flags import ReplyFlags


def run(
    source: Source,
    prompt: Annotated[
        str | None,
        Option(metavar="TEXT", help="Answer this, after any piped text, and exit. Without it, chat."),
    ] = None,
    files: Annotated[
        list[Path] | None,
        Option("--file", metavar="FILE", help="Answer this text, before any other, and exit; repeatable."),
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the text, without a chat template, and exit.")
    ] = False,
    *,
    reply: ReplyFlags,
    flags: ModelFlags,
) -> None:
    """Answer a prompt, or chat. Text goes to stdout, speed and hit rate to stderr.

    Sampling follows the model's own settings, unless a flag says otherwise.
    """
    for flag, value in (
        ("--system", system),
        ("--think", reply.think),
        ("--chat-template", flags.chat_template),
    ):
        require(not raw or value is None, f"{flag} does not apply to --raw, which uses no chat template")
    settings, texts = reply.settings(), [file_text(path) for path in files or ()]
    replier = Replier(flags.open(source), settings)
    if prompt is None and not texts and not raw:
        _chat(replier, system)
        return
    text = join_texts(*texts, piped_text(), prompt or "")
    require(
        text or prompt is not None, "--raw needs a text to continue: give --prompt or --file, or pipe it in"
    )
    replier.answer_once(text, system, raw)


def _chat(replier: Replier, system: str | None) -> None:
    require(sys.stdin and sys.stdout, "a chat needs standard input and output; give --prompt")
    if sys.stdin.isatty() and is_terminal():
        from .chat import Chat  # slow to import

        replier.check(system)
        Chat(replier, system).run()
        return
    conversation = Conversation(system)
    for line in piped_lines():
        replier.answer(conversation, Turn(line))
