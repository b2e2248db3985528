"""Lets several commands share flags, which are declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


def _parameters(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            yield from _parameters(parameter.annotation)  # type: ignore[arg-type]
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_group = dataclasses.is_dataclass(parameter.annotation)
        arguments[name] = _call(parameter.annotation, values) if is_group else values[name]
    return function(**arguments)


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a flag for each field, wherever the command or one of its groups takes a dataclass."""

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        _call(command, values)

    parameters = list(_parameters(command))
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
