"""Reads users' text, and writes files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .checks import blaming, require


def read_text(path: Path) -> str:
    with blaming(path, UnicodeError):
        return path.read_text(encoding="utf-8-sig")


def require_new(path: Path) -> None:
    with blaming(path):
        require(not path.exists(), "already exists; remove it or choose another name")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` unless the block fails."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
