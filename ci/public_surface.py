"""Rewrites tests/data/public-surface.txt from the installed package: all that users' programs rely on."""

import dataclasses
import inspect
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

import onnxruntime_ep_spillway as spillway
from onnxruntime_ep_spillway.cli import commands

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "data" / "public-surface.txt"


def signature(name: str, function: Any) -> Iterator[str]:
    """Names, kinds and defaults. Each keyword has a line, since a new one breaks nothing."""
    whole = inspect.signature(function)
    # Python versions differ in how they print annotations.
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    keywords = [each for each in parameters if each.kind == each.KEYWORD_ONLY]
    yield f"python {name}{inspect.Signature([each for each in parameters if each not in keywords])}"
    yield from sorted(f"python {name}(*, {each})" for each in keywords)


def python_names() -> Iterator[str]:
    for name in sorted(spillway.__all__):
        value = getattr(spillway, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        yield from [f"python {name}"] if is_error else signature(name, value)
        if inspect.isclass(value):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            members = vars(value).keys() - {field.name for field in fields}
            for member in sorted(each for each in members if not each.startswith("_")):
                path, held = f"{name}.{member}", getattr(value, member)
                yield from signature(path, held) if inspect.isfunction(held) else [f"python {path}"]


def flags() -> Iterator[str]:
    group: Any = typer.main.get_command(commands.app)
    for name, command in sorted(group.commands.items()):
        yield f"command {name} {' '.join(p.name for p in command.params if p.param_type_name == 'argument')}"
        spellings = (p.opts + p.secondary_opts for p in command.params if p.param_type_name == "option")
        yield from sorted(f"command {name} {' '.join(each)}" for each in spellings)


def c_api() -> Iterator[str]:
    table = subprocess.check_output(
        ["readelf", "--wide", "--dyn-syms", spillway.get_library_path()], text=True
    )
    yield from sorted(
        f"symbol {name}"
        for name in re.findall(r"(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (?!spillway_private_)(\S+)", table)
    )
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include" / "spillway.h").read_text(), flags=re.DOTALL)
    for declaration in re.findall(r"^SPILLWAY_EXPORT (.*?);", header, re.DOTALL | re.MULTILINE):
        yield f"function {' '.join(declaration.split())}"
    for name, members in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        yield from (f"struct {name}: {member.strip()}" for member in members.split(";")[:-1])


def surface() -> list[str]:
    options = sorted(f"option {option.key}={option.default}" for option in spillway.option_table())
    return [line.strip() for line in (*python_names(), *flags(), *options, *c_api())]


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
