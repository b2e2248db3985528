"""Reads users' text, and writes files that appear whole or not at all."""

import fcntl
import os
import re
import shutil
import struct
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import SpillwayError
from .checks import blaming, require

_EXISTS = "already exists; remove it or choose another name"
_PARTIAL_NAME = re.compile(r"spillway-[0-9a-f]{32}\.partial")
# A `struct flock` for one byte far past any file's end: on SMB, a lock on the data would block its writer.
_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 2**62, 1, 0)


def read_text(path: Path) -> str:
    with blaming(path, UnicodeError):
        return path.read_text(encoding="utf-8-sig")


def require_new(path: Path) -> None:
    with blaming(path):
        require(not (path.exists() or path.is_symlink()), _EXISTS)


def require_space(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    require(
        size <= disk.free or not disk.total,  # some file systems do not tell
        f"not enough disk space: {size / 1e6:,.1f} MB are needed, and {disk.free / 1e6:,.1f} MB are free",
    )


def remove_abandoned(folder: Path) -> None:
    """Removes the partial files of killed processes. A live process holds a lock on each of its own."""
    with suppress(OSError):
        for path in folder.iterdir():
            if _PARTIAL_NAME.fullmatch(path.name):
                with suppress(OSError), path.open("r+b") as file:
                    fcntl.fcntl(file, fcntl.F_OFD_SETLK, _LOCK)
                    path.unlink()


def _open_partial(folder: Path) -> BinaryIO:
    while True:
        path = folder / f"spillway-{uuid.uuid4().hex}.partial"
        file = path.open("xb")
        with suppress(OSError):  # where there are no locks, nothing counts as abandoned either
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW, _LOCK)
        if path.exists():
            return file
        file.close()  # another process took it for abandoned, just before it was locked


def _publish(partial: Path, path: Path) -> None:
    """A rename alone would overwrite a file that has appeared meanwhile."""
    try:
        try:
            os.link(partial, path)
        except OSError:  # as on FAT, which has no hard links: claim the name, then take its place
            path.touch(exist_ok=False)
            partial.replace(path)
    except FileExistsError:
        raise SpillwayError(_EXISTS) from None


@contextmanager
def _writing(path: Path, publish: Callable[[Path, Path], object]) -> Iterator[Path]:
    remove_abandoned(path.parent)
    with blaming(path):
        file = _open_partial(path.parent)
    partial = Path(file.name)
    with file:
        try:
            yield partial
            with blaming(path):
                os.fsync(file.fileno())
                publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes the new file `path` unless the block fails."""
    require_new(path)
    with _writing(path, _publish) as partial:
        yield partial


@contextmanager
def overwriting(path: Path) -> Iterator[Path]:
    """The same for a file that exists, which stays whole until then.

    Its mode is kept, and a symlink to it.
    """
    target = path.resolve()
    require(os.access(target, os.W_OK), f"{path}: is read-only")
    with _writing(target, Path.replace) as partial:
        with blaming(path):
            shutil.copymode(target, partial)
        yield partial
