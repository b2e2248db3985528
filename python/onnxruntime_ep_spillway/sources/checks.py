"""Turns bad input, and the failures of libraries that were given it, into errors that name the source."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from ..errors import SpillwayError

T = TypeVar("T")


def require(condition: object, message: str) -> None:
    if not condition:
        raise SpillwayError(message)


@contextmanager
def blaming(subject: object, *kinds: type[Exception]) -> Iterator[None]:
    """Puts `subject` before the message of our errors, the system's and those of `kinds`."""
    caught: tuple[type[Exception], ...] = (SpillwayError, OSError, *kinds)
    try:
        yield
    except caught as error:
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise SpillwayError(f"{subject}: {cause}") from error


class Fields:
    """Typed access to GGUF metadata or a JSON object. A field with no default is required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()
        self._prefix = prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def is_null(self, key: str) -> bool:
        """Otherwise a null counts as absent."""
        return self._prefix + key in self._nulls

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        key = self._prefix + key
        self._read.add(key)
        value = self._values.get(key, default)
        require(value is not None, f"{key} is missing")
        if kind is int and isinstance(value, list) and value:
            counts = [count for count in value if count != 0] or [0]
            if counts.count(counts[0]) == len(counts):
                value = counts[0]  # one entry a layer, alike in all the layers that have such a thing
        if kind is float and type(value) is int:
            value = float(value) if abs(value) < 1e300 else math.inf  # JSON's integers have no bound
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, kind):
            raise SpillwayError(f"{key} must be one {kind.__name__}, but is {value!r:.80}")
        return value

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, list, default)
        require(set(map(type, values)) <= {kind}, f"{self._prefix}{key} must be a list of {kind.__name__}")
        return values

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, int, default)
        require(
            least <= value <= most, f"{self._prefix}{key} is {value!r:.80}, but must be {least} to {most}"
        )
        return value

    def by_layer(self, key: str, layers: int) -> list[int]:
        """Counts, of which one may stand for all."""
        if not isinstance(self._values.get(self._prefix + key), list):
            return [self.count(key)] * layers
        counts = self.items(key, int)
        require(len(counts) == layers and min(counts) > 0, f"{self._prefix}{key} must have a count a layer")
        return counts

    def positive(self, key: str, default: float | None = None) -> float:
        """Zero stands for the default, as it does in llama.cpp."""
        value = self.get(key, float, default) or default or 0.0
        require(1e-30 < value < 1e30, f"{self._prefix}{key} is {value}, but must be positive and finite")
        return value

    def skip(self, *keys: str) -> None:
        """These may hold anything."""
        self._read.update(self._prefix + key for key in keys)

    def skip_all(self, start: str) -> None:
        """So may all whose names start so."""
        self._read.update(key for key in self._values if key.startswith(self._prefix + start))

    def allow(self, key: str, *values: object) -> None:
        """The key is absent, or holds one of these values."""
        self.skip(key)
        value = self._values.get(self._prefix + key)
        require(value is None or value in values, f"{self._prefix}{key} = {value!r:.80} is not supported")

    def refuse_unread(self, neutral: Mapping[str, tuple[object, ...]]) -> None:
        """Every key under the prefix was read, or holds one of its `neutral` values."""
        for key, value in self._values.items():
            if key.startswith(self._prefix) and key not in self._read:
                harmless = value in neutral.get(key.removeprefix(self._prefix), ())
                require(harmless, f"{key} = {value!r:.80} is not supported")
