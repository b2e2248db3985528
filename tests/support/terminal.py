"""Runs the `spillway` command in a pseudo-terminal, and shows its screen as an emulator draws it."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time
from contextlib import suppress

import pyte

from support.tiny_models import COMMAND

ENTER, ALT_ENTER, CTRL_C, CTRL_D, UP = "\r", "\x1b\r", "\x03", "\x04", "\x1b[A"
_ROWS, _COLUMNS = 120, 200


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class _Screen(pyte.Screen):
    def select_graphic_rendition(self, *attributes, **options):
        """pyte does not know dim text, so that is drawn in italics."""
        super().select_graphic_rendition(*([3] if attributes == (2,) else attributes), **options)


def _take_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class Terminal:
    def __init__(self, *arguments, folder=None):
        self._keyboard, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", _ROWS, _COLUMNS, 0, 0))
        self.screen = _Screen(_COLUMNS, _ROWS)
        self.screen.write_process_input = self.press  # its answers about where the cursor is
        self._stream = pyte.ByteStream(self.screen)
        environment = {key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), device),
            cwd=folder,
            env=environment | {"TERM": "xterm-256color"},
            start_new_session=True,
            preexec_fn=_take_terminal,
        )
        os.close(device)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip("\n")

    def dimmed(self):
        cells = (cell for row in self.screen.buffer.values() for cell in row.values())
        return "".join(cell.data for cell in cells if cell.italics)

    def press(self, keys):
        data = keys.encode()
        while data:  # read meanwhile, or a long paste and its echo would wait for each other
            data = data[os.write(self._keyboard, data[:1000]) :]
            if data:
                self._draw(0)

    def _draw(self, seconds):
        """False if nothing came."""
        with suppress(OSError):  # the command has ended
            if select.select([self._keyboard], [], [], seconds)[0]:
                self._stream.feed(os.read(self._keyboard, 2**16))
                return True
        return False

    def wait_for(self, pattern, seconds=90):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.text, re.DOTALL)):
            alive = self._draw(0.1) or self.process.poll() is None
            assert alive and time.monotonic() < deadline, f"no {pattern!r} on the screen:\n{self.text}"
        return found

    def wait_for_prompt(self):
        self.wait_for(r"\n>\Z")
        return self.text

    def start(self, keys):
        """Wipes the screen, types and presses Enter."""
        self.screen.erase_in_display(2)
        self.screen.cursor_position(1, 3)
        self.press(keys + ENTER)

    def send(self, keys):
        """The screen once the chat waits again."""
        self.start(keys)
        return self.wait_for_prompt()

    def wait_for_exit(self):
        while self._draw(60):
            pass
        return self.process.wait(60)
