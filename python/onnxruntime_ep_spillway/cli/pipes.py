"""Reads what is piped to a command."""

import contextlib
import io
import os
import select
import stat
import sys
from collections.abc import Iterator

from ..sources.checks import blaming, require
from ..text.sandbox import LONGEST_PROMPT
from .notes import note


def typed_lines() -> Iterator[str]:
    require(sys.stdin and sys.stdout, "a chat needs standard input and output; give --prompt")
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        note("Type a message. Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError), blaming("standard input", UnicodeError):
        while True:
            if (line := input("> " if interactive else "")).strip():
                yield line


def _wait_for_input() -> bool:
    """False if standard output is closed first, so that nobody would read the reply."""
    events = select.poll()
    events.register(sys.stdin, select.POLLIN)
    if sys.stdout:
        events.register(sys.stdout, select.POLLERR)
    if not events.poll(1000):
        note("Waiting for the text on standard input. If there is none, run with </dev/null.")
    return sys.stdin.fileno() in dict(events.poll())


def piped_text() -> str:
    """All of standard input, unless that is a terminal or another device, such as the one nohup leaves."""
    if not sys.stdin:
        return ""
    with contextlib.suppress(io.UnsupportedOperation):  # a caller's own stream may have no descriptor
        if stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
            return ""
        if not _wait_for_input():
            return ""
    with blaming("standard input", UnicodeError):
        text = sys.stdin.read(LONGEST_PROMPT + 1)
        require(len(text) <= LONGEST_PROMPT, f"is longer than the limit of {LONGEST_PROMPT:,} characters")
    return text.rstrip("\n") if text.strip() else ""
