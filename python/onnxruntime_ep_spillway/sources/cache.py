"""The folder of converted models, and what is known there of each one's source."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .checks import blaming
from .file_names import description_names, names_in

# Part of every cached file's name. Raise it whenever the same source would be written differently.
CACHE_VERSION = 2
DEFAULT_TYPE = "Q8_0"
CONVERTED_NAME = re.compile(
    r"(?P<title>.*)-(?P<type>[A-Z0-9_]+)-(?P<origin>[0-9a-f]{12})-v\d+-[0-9a-f]{12}\.gguf"
)
_STAMP_VERSION = 1


def cache_folder() -> Path:
    with blaming("the cache needs SPILLWAY_CACHE to name a folder", RuntimeError):  # there may be no home
        if chosen := os.environ.get("SPILLWAY_CACHE"):
            return Path(chosen).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spillway"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def hash_descriptions(folder: Path) -> dict[str, str]:
    """Of the files besides the weights that conversion would read."""
    hashes = {}
    for name in description_names(names_in(folder)):
        with (folder / name).open("rb") as file:
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


@dataclass(frozen=True)
class Stamp:
    """The content of the `.stamp` file beside a converted model."""

    origin: str  # the hub id, or the folder's real path
    revision: str  # the name of the source's folder, which in the hub's cache is the commit
    status: str  # a hash of the sizes, times and inodes of the source's files
    descriptions: dict[str, str]

    def write(self, model: Path) -> None:
        model.with_suffix(".stamp").write_text(json.dumps({"version": _STAMP_VERSION} | asdict(self)))


def read_stamp(model: Path) -> Stamp | None:
    """None if it is absent, damaged or of another version. The next conversion writes it anew."""
    with suppress(OSError, ValueError, TypeError):
        fields = dict(json.loads(model.with_suffix(".stamp").read_bytes()))
        if fields.pop("version", None) == _STAMP_VERSION:
            return Stamp(**fields)
    return None


@dataclass(frozen=True)
class Converted:
    path: Path
    stamp: Stamp

    def stands_in_for(self, folder: Path) -> bool:
        """Whether the folder has lost its weights, and all that is left of it is as it was converted."""
        if not folder.exists():
            return True
        weights = [name for name in names_in(folder) if name.lower().endswith(".safetensors")]
        if any((folder / name).exists() for name in weights):
            return False
        with suppress(OSError):
            return hash_descriptions(folder).items() <= self.stamp.descriptions.items()
        return False


def name_ending(origin: str, weight_type: str) -> str:
    """What follows the title in the name of a conversion, up to the hash of its content."""
    return f"{weight_type}-{digest(origin)}-v{CACHE_VERSION}"


def find_converted(origin: str, weight_type: str) -> Converted | None:
    ending = name_ending(origin, weight_type)
    for path in converted_files():
        if f"-{ending}-" in path.name and (stamp := read_stamp(path)):
            return Converted(path, stamp)
    return None


def converted_files() -> list[Path]:
    """Of every version. Whatever else a user keeps in the folder is left out."""
    return sorted(path for path in cache_folder().glob("*.gguf") if CONVERTED_NAME.fullmatch(path.name))
