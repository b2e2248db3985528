"""Turns what a caller gives into plain JSON values."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ..sources.checks import blaming, require
from .sandbox import LONGEST_PROMPT


def _plain(value: Any) -> Any:
    """For the objects that are no JSON values, such as the messages of OpenAI's client."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    dumps = hasattr(value, "model_dump") and not isinstance(value, type)
    require(dumps, f"it holds {value!r:.80}, which is not a JSON value")
    return value.model_dump()


def copy_as_json(value: Any, subject: str, longest: int = LONGEST_PROMPT) -> Any:
    with blaming(subject, TypeError, ValueError, RecursionError):
        text = json.dumps(value, default=_plain, ensure_ascii=False)
        require(len(text) <= longest, f"it is longer than the limit of {longest:,} characters")
        return json.loads(text)
