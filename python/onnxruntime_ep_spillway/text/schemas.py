"""The limits of a JSON schema. Past them llguidance would take seconds, or overflow its stack."""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from ..sources.checks import blaming, require
from .json_values import copy_as_json

LONGEST = 2**18  # in characters of JSON
DEEPEST = 100
MOST_PROPERTIES, MOST_IN_AN_OBJECT = 5000, 1000
MOST_REFERENCE_LEVELS = 3000
LARGEST_MULTIPLE = 100_000


def _objects(schema: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its depth."""
    level: list[Any] = [schema]
    for depth in range(1, DEEPEST + 1):
        yield from ((depth, each) for each in level if isinstance(each, dict))
        inner = (each for value in level for each in (value.values() if isinstance(value, dict) else value))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return
    require(False, f"it nests deeper than the limit of {DEEPEST} levels")


def _count_properties(part: dict[str, Any]) -> int:
    listed = (part.get("properties"), part.get("required"))
    return max(len(each) if isinstance(each, dict | list) else 0 for each in listed)


def _digits(part: dict[str, Any]) -> int:
    """Its multipleOf without the decimal point, which is how many states the test takes."""
    number = part.get("multipleOf")
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        return 1
    return Decimal(str(number + 0)).as_integer_ratio()[0]


def read_schema(given: Mapping[str, Any], subject: str = "the schema") -> dict[str, Any]:
    schema = copy_as_json(given, subject, LONGEST)
    require(isinstance(schema, dict), f"{subject} must be a JSON object, but is {schema!r:.80}")
    with blaming(subject):
        parts = list(_objects(schema))
        counts = [_count_properties(part) for _, part in parts]
        require(
            sum(counts) <= MOST_PROPERTIES and max(counts) <= MOST_IN_AN_OBJECT,
            f"it is over the limit of {MOST_PROPERTIES:,} properties, or {MOST_IN_AN_OBJECT:,} in one object",
        )
        require(
            sum(depth for depth, part in parts if "$ref" in part) <= MOST_REFERENCE_LEVELS,
            f"the depths at which it has a $ref add up to over the limit of {MOST_REFERENCE_LEVELS:,}",
        )
        require(
            math.lcm(*(_digits(part) for _, part in parts)) <= LARGEST_MULTIPLE,
            f"its values of multipleOf have no common multiple within the limit of {LARGEST_MULTIPLE:,}",
        )
    return dict(schema)
