"""Reads the text that a command is given on standard input or in files."""

import contextlib
import io
import os
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..sources.checks import blaming, require
from ..text.sandbox import LONGEST_PROMPT
from .notes import note


def _read_whole(stream: TextIO) -> str:
    text = stream.read(LONGEST_PROMPT + 1)
    require(len(text) <= LONGEST_PROMPT, f"is longer than the limit of {LONGEST_PROMPT:,} characters")
    return text.rstrip("\n") if text.strip() else ""


def file_text(path: Path) -> str:
    with blaming(path, ValueError), path.open(encoding="utf-8-sig") as file:
        text = _read_whole(file)
        require(text, "is empty")
    return text


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def piped_lines() -> Iterator[str]:
    with blaming("standard input", UnicodeError):
        for line in sys.stdin:
            if line.strip():
                yield line.removesuffix("\n")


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
        return _read_whole(sys.stdin)
