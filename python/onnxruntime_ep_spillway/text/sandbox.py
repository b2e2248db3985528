"""Renders chat templates in a process of their own, where time and memory can be limited.

A template is a stranger's program. Jinja's sandbox keeps it from the system, but no check inside this
process could stop a single operation such as 9 ** 9 ** 9. One worker serves all models, and starts on
first use.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from ..errors import SpillwayError
from ..sources.checks import require

LONGEST_TEMPLATE, LONGEST_PROMPT = 2**20, 2**24  # in characters
_MEMORY = 512 * 2**20
# Of processor time, so that neither a busy machine nor Ctrl-Z counts.
_SECONDS, _SECONDS_A_MESSAGE = 1.5, 0.002


class TemplateError(SpillwayError):
    """The template failed on these variables, and passed no limit of time."""


class _Worker:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, and waits
                process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        script = Path(__file__).with_name("sandbox_worker.py")
        return subprocess.Popen(
            [sys.executable, "-P", script, str(_MEMORY), str(LONGEST_PROMPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(entry) for entry in sys.path if entry)},
            start_new_session=True,  # out of reach of Ctrl-C; it ends when its input does
        )

    def ask(self, request: bytes) -> bytes | int:
        """The answer, or the worker's exit status if it gave none."""
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self.stop()
                self._process = self._start()
            process, answer = self._process, b""
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(request)
                    process.stdin.flush()
                answer = process.stdout.readline()
                return answer if answer.endswith(b"\n") else process.wait()
            finally:
                if not answer.endswith(b"\n"):  # after Ctrl-C, its answer would pass for the next one
                    self.stop()


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.reset)


def render(source: str, variables: dict[str, Any]) -> str:
    """`variables` are JSON values, with the `messages` among them."""
    require(
        len(source) <= LONGEST_TEMPLATE, f"it is longer than the limit of {LONGEST_TEMPLATE:,} characters"
    )
    seconds = _SECONDS + _SECONDS_A_MESSAGE * len(variables["messages"])
    request = json.dumps({"source": source, "variables": variables, "seconds": seconds})
    answer = _worker.ask(request.encode() + b"\n")
    require(answer != -signal.SIGPROF, f"it takes longer than the limit of {seconds:.1f} s")
    if isinstance(answer, int):
        raise SpillwayError(f"the process that renders it, {sys.executable}, ended with status {answer}")
    result: dict[str, str] = json.loads(answer)
    if "error" in result:
        raise TemplateError(result["error"])
    return result["text"]
