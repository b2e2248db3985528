"""Finds the files of a model given as a path or a hub id, with an optional `:QUANT`."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import SpillwayError
from .addresses import read_hub_name, split_quant
from .cache import DEFAULT_TYPE, Converted, find_converted
from .checks import Fields, blaming, require
from .file_names import EXPORT_CONFIG as EXPORT_CONFIG
from .file_names import choose_gguf, names_in
from .json_files import read_json
from .naming import find_by_short_name


@dataclass(frozen=True)
class Located:
    path: Path  # a GGUF file, or a safetensors folder
    origin: str  # the same for every revision of a model
    quant: str = ""
    is_converted: bool = False  # `path` stands in for a folder that has lost its weights


def _local(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's method fails on a name like `~old.gguf`)


def split_local(given: str) -> tuple[Path, str]:
    """The path and the type. A colon may be a part of a name that exists."""
    name, quant = (given, "") if _local(given).exists() else split_quant(given)
    return _local(name), quant


def _converted(origin: str, quant: str) -> Converted | None:
    with suppress(SpillwayError, OSError):  # a GGUF model needs no cache
        return find_converted(origin, quant.upper() or DEFAULT_TYPE)
    return None


def _converted_in_place_of(folder: Path, quant: str) -> Located | None:
    if folder.is_dir() and any(name.lower().endswith(".gguf") for name in names_in(folder)):
        return None
    with suppress(ValueError):  # a name that no file can have
        converted = _converted(os.path.realpath(folder), quant)
        if converted and converted.stands_in_for(folder):
            logging.getLogger(__name__).warning(
                "%s: using the converted copy, as the weights are gone", folder
            )
            return Located(converted.path, converted.stamp.origin, quant.upper(), is_converted=True)
    return None


def _in_folder(folder: Path, quant: str) -> Located:
    shards = choose_gguf(names_in(folder), quant)
    missing = [name for name in shards if not (folder / name).is_file()]
    require(not missing, f"lacks {', '.join(missing)}")
    return Located(folder / shards[0] if shards else folder, str(folder.resolve()), quant.upper())


def _in_file(path: Path, quant: str) -> Located:
    require(path.is_file(), "is not a regular file")
    require(not quant, f"is one file, so :{quant.upper()} has nothing to choose from")
    require(path.suffix.lower() != ".safetensors", "give the folder that holds it and config.json")
    require(
        path.suffix.lower() != ".onnx",
        f"an ONNX file needs an export's {EXPORT_CONFIG} beside it; "
        "only run, serve, perplexity and bench take an export",
    )
    return Located(path, str(path))


def _on_hub(repo: str, quant: str, check_config: Callable[[Path], object], or_converted: bool) -> Located:
    from .hub import Wanted, fetch  # slow to import, and not needed for local files

    converted = _converted(repo, quant) if or_converted else None
    with blaming(f"hub model {repo}"):
        path = fetch(repo, Wanted(quant, check_config, converted))
    return Located(path, repo, quant.upper(), is_converted=bool(converted and converted.path == path))


def find_export(source: str | os.PathLike[str]) -> Path | None:
    """The folder from onnxruntime-genai's builder, if `source` is one, or is its graph or its settings."""
    path = _local(source)
    with blaming(source):
        if os.fspath(source) and (path / EXPORT_CONFIG).is_file():
            return path
        is_part = path.suffix.lower() == ".onnx" or path.name == EXPORT_CONFIG
        if not (is_part and path.is_file() and (path.parent / EXPORT_CONFIG).is_file()):
            return None
        model = Fields(Fields(read_json(path.parent / EXPORT_CONFIG)).get("model", dict))
        graph = Fields(model.get("decoder", dict)).get("filename", str)
        require(
            path.name in (EXPORT_CONFIG, Path(graph).name),
            f"is not the export's decoder: {EXPORT_CONFIG} names {graph}",
        )
        return path.parent


def locate(
    source: str | os.PathLike[str],
    check_config: Callable[[Path], object] = bool,
    *,
    or_converted: bool = False,
) -> Located:
    """Downloads what is on the hub. A local path wins over a hub id of the same spelling.

    `check_config` is shown a folder with config.json before any safetensors file is downloaded into it.
    With `or_converted`, a safetensors model whose weights are gone is found as its converted file.
    """
    given = os.fspath(source)
    require(given, "the model's name is empty")
    with blaming(given):
        path, quant = split_local(given)
        if path.exists() and not path.is_dir():
            return _in_file(path, quant)
        if or_converted and (found := _converted_in_place_of(path, quant)):
            return found
        if path.is_dir():
            return _in_folder(path, quant)
        on_hub = read_hub_name(given) if isinstance(source, str) else None
        named = None if on_hub or "/" in given else find_by_short_name(given)
    if on_hub:
        return _on_hub(*on_hub, check_config, or_converted)
    if not named:
        raise SpillwayError(f"{given}: no such file or folder")
    origin, quant = named
    # The default type is left out, as a GGUF file of that type beside the source would win.
    whole_name = origin if quant == DEFAULT_TYPE else f"{origin}:{quant}"
    return locate(whole_name, check_config, or_converted=or_converted)
