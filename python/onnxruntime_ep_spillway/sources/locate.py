"""Finds the files of a model given as a path or a hub id, with an optional `:QUANT`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from .checks import blaming, require
from .file_names import EXPORT_CONFIG as EXPORT_CONFIG
from .file_names import choose_gguf, names_in

_HUB_ID = r"\w[\w.-]*/[\w.-]+"
# As Ollama spells a hub id, or as a browser shows a repository or one of its files.
_HUB_ADDRESS = re.compile(
    rf"(?:hf://|(?:https?://)?(?:hf|huggingface)\.co/)(?P<repo>{_HUB_ID})"
    r"(?:/|/tree/main|(?::|/(?:blob|resolve)/main/)(?P<quant>[^?]+)(?:\?.*)?)?"
)


@dataclass(frozen=True)
class Located:
    path: Path  # a GGUF file, or a safetensors folder
    origin: str  # the same for every revision of a model
    quant: str = ""


def _local(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's method fails on a name like `~old.gguf`)


def _in_folder(folder: Path, quant: str) -> Located:
    shards = choose_gguf(names_in(folder), quant)
    missing = [name for name in shards if not (folder / name).is_file()]
    require(not missing, f"lacks {', '.join(missing)}")
    return Located(folder / shards[0] if shards else folder, str(folder.resolve()), quant.upper())


def _on_hub(repo: str, quant: str, check_config: Callable[[Path], object]) -> Located:
    from .hub import Wanted, fetch  # slow to import, and not needed for local files

    with blaming(f"hub model {repo}"):
        return Located(fetch(repo, Wanted(quant, check_config)), repo, quant.upper())


def is_export(source: str | os.PathLike[str]) -> bool:
    """Whether it is a folder from onnxruntime-genai's builder."""
    with blaming(source):
        return bool(os.fspath(source)) and (_local(source) / EXPORT_CONFIG).is_file()


def locate(source: str | os.PathLike[str], check_config: Callable[[Path], object] = bool) -> Located:
    """Downloads what is on the hub. A local path wins over a hub id of the same spelling.

    `check_config` is shown a folder with config.json before any safetensors file is downloaded into it.
    """
    given = os.fspath(source)
    require(given, "the model's name is empty")
    name, quant = given, ""
    with blaming(given):
        if not _local(given).exists() and (match := re.fullmatch(r"(.+):([^:]+)", given)):
            name, quant = match[1], match[2]
        path = _local(name)
        if path.is_dir():
            return _in_folder(path, quant)
        if path.exists():
            require(path.is_file(), "is not a regular file")
            require(not quant, f"is one file, so :{quant.upper()} has nothing to choose from")
            require(path.suffix.lower() != ".safetensors", "give the folder that holds it and config.json")
            return Located(path, name)
        address = _HUB_ADDRESS.fullmatch(given)
        is_hub_id = re.fullmatch(_HUB_ID, name) and path.suffix.lower() not in (".gguf", ".safetensors")
        require(isinstance(source, str) and (address or is_hub_id), "no such file or folder")
    if address:
        name, quant = address["repo"], unquote(address["quant"] or "")
    return _on_hub(name, quant, check_config)
