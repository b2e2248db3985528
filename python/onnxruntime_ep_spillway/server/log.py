"""The server's log, on standard error. Nothing here writes a prompt or a reply."""

import logging
import re
import traceback
from collections.abc import Iterable

from ..errors import SpillwayError
from ..events import Usage
from .failures import Failure

_log = logging.getLogger(__package__)
_MOST_WARNINGS = 1000
_PARAMETER = re.compile(r"[\w.]{1,64}", re.ASCII)


class _OnlyOnce(logging.Filter):
    """A client repeats itself with every request, and so would the warnings about it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if record.getMessage() in self._seen:
            return False
        if len(self._seen) >= _MOST_WARNINGS:
            self._seen.clear()
        self._seen.add(record.getMessage())
        return True


def configure() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_OnlyOnce())
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler])
    _log.setLevel(logging.INFO)


def say(text: str) -> None:
    _log.info("%s", text)


def no_effect(route: str, parameters: Iterable[str]) -> None:
    """A malformed body can have its prompt in a key, so a name is shown only if it looks like one."""
    for name in list(parameters)[:_MOST_WARNINGS]:
        shown = f"'{name}'" if _PARAMETER.fullmatch(name) else "a parameter with an unusual name"
        _log.warning("%s: %s has no effect.", route, shown)


def finished(route: str, usage: Usage, seconds: float) -> None:
    speed = f" at {usage.decode_tokens / usage.decode_seconds:.1f}/s" if usage.decode_seconds else ""
    prompt = f"prompt: {usage.reused_tokens + usage.prefill_tokens} tokens, {usage.reused_tokens} reused"
    say(f"{route} 200 {usage.stop} | {prompt} | reply: {usage.output_tokens} tokens{speed} | {seconds:.2f} s")


def failed(route: str, failure: Failure) -> None:
    say(f"{route} {failure.status} {failure.code}")


def internal_failure(error: BaseException) -> Failure:
    """An exception's message may quote the prompt. The client gets it, and the log gets only its origin."""
    cause = error.__cause__ or error
    frames = "".join(traceback.format_tb(cause.__traceback__))
    _log.error(
        "A request failed with %s, whose message went to the client.\n%s", type(cause).__name__, frames
    )
    message = str(error) if isinstance(error, SpillwayError) else f"{type(error).__name__}: {error}"
    return Failure(500, "internal_error", message)
