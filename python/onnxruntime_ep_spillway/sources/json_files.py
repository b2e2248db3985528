"""Reads the JSON files that come with a model, within limits."""

import json
from pathlib import Path
from typing import Any

from ..errors import SpillwayError
from .checks import blaming, require

# The largest tokenizer.json files have 35 MB and two million values.
_JSON_BYTES, _JSON_VALUES, _JSON_DEPTH = 2**26, 3 * 10**6, 64


def _is_too_deep(values: dict[str, Any]) -> bool:
    level: list[Any] = [values]
    for _ in range(_JSON_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, (dict, list))]
    return bool(level)


def read_json(path: Path) -> dict[str, Any]:
    too_deep = f"its values are nested more than {_JSON_DEPTH} deep"
    with blaming(path.name, ValueError), path.open("rb") as file:
        data = file.read(_JSON_BYTES + 1)
        require(len(data) <= _JSON_BYTES, f"it passes the limit of {_JSON_BYTES:,} bytes")
        # Counted before parsing, where each value would take up to a hundred bytes.
        require(
            sum(map(data.count, b",[{")) <= _JSON_VALUES, f"it passes the limit of {_JSON_VALUES:,} values"
        )
        try:
            values: dict[str, Any] = json.loads(data.decode("utf-8-sig"))
        except RecursionError:
            raise SpillwayError(too_deep) from None
        require(isinstance(values, dict), "must hold a JSON object")
        require(not _is_too_deep(values), too_deep)
        return values
