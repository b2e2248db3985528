"""Lists the models in Spillway's cache and in the hub's, and removes them from there."""

import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, constants, scan_cache_dir

from ..errors import SpillwayError
from .addresses import read_hub_name
from .cache import CONVERTED_NAME, converted_files, digest, read_stamp
from .checks import blaming, require
from .file_names import choose_gguf, description_names, gguf_models, shard_name, shortest_choice
from .listings import recorded_names
from .locate import split_local
from .naming import find_by_short_name


@dataclass(frozen=True)
class Stored:
    name: str  # which `run` and `rm` take
    kind: Literal["converted", "gguf", "safetensors"]
    origin: str  # a digest of the hub id or of the folder's path, which is all that a file's name tells
    choice: str  # the type of a conversion, or the first shard of a GGUF model
    files: tuple[Path, ...]

    def size(self) -> int:
        """Revisions share the files that have not changed."""
        return sum(path.stat().st_size for path in {path.resolve() for path in self.files} if path.exists())

    def modified(self) -> float:
        return max((path.stat().st_mtime for path in self.files if path.exists()), default=0)


def _conversions() -> Iterator[Stored]:
    for path in converted_files():
        parts, stamp = CONVERTED_NAME.fullmatch(path.name), read_stamp(path)
        assert parts
        name = f"{stamp.origin}:{parts['type']}" if stamp else str(path)
        yield Stored(name, "converted", parts["origin"], parts["type"], (path, path.with_suffix(".stamp")))


def _downloads(repo: CachedRepoInfo) -> tuple[dict[str, list[Path]], set[str]]:
    """The files that came from the hub, by name, and the names that it is known to publish.

    Users put files and links of their own into snapshots. A download is a link to one of the repository's
    blobs or, on a file system without links, a file that the hub lists.
    """
    files, published = defaultdict(list), set()
    for revision in repo.revisions:
        listed = set(recorded_names(repo.repo_path, revision.commit_hash) or ())
        published |= listed
        for file in revision.files:
            name = file.file_path.relative_to(revision.snapshot_path).as_posix()
            if _is_in_blobs(file, repo) if file.file_path.is_symlink() else name in listed:
                files[name].append(file.file_path)
    return files, published | set(files)


def _is_in_blobs(file: CachedFileInfo, repo: CachedRepoInfo) -> bool:
    return file.blob_path.parent.resolve() == (repo.repo_path / "blobs").resolve()


def _models_in(repo: CachedRepoInfo) -> Iterator[Stored]:
    (files, published), origin = _downloads(repo), digest(repo.repo_id)
    shards: dict[str, list[Path]] = defaultdict(list)
    for name in files:
        shards[shard_name(name, 1)] += files[name]
    for first in gguf_models(published):
        if first in shards:
            name = f"{repo.repo_id}:{shortest_choice(published, first)}"
            yield Stored(name, "gguf", origin, first, tuple(shards[first]))
    # Other programs keep all kinds of safetensors models here. Spillway leaves its folder in those it
    # fetched.
    weights = [
        name for name in files if re.fullmatch(r"(?i)(?!consolidated|adapter)[^/]+\.safetensors", name)
    ]
    if (repo.repo_path / "spillway").is_dir() and weights:
        paths = tuple(path for name in weights for path in files[name])
        yield Stored(repo.repo_id, "safetensors", origin, "", paths)


def _scan() -> HFCacheInfo | None:
    folder = Path(constants.HF_HUB_CACHE).expanduser()
    with blaming(folder):
        return scan_cache_dir(folder) if folder.is_dir() else None


class Inventory:
    def __init__(self) -> None:
        self._hub = _scan()
        repos = self._hub.repos if self._hub else ()
        self._repos = {repo.repo_id: repo for repo in repos if repo.repo_type == "model"}
        downloaded = [model for repo in self._repos.values() for model in _models_in(repo)]
        self.models = sorted([*_conversions(), *downloaded], key=lambda model: model.name.lower())
        for fault in self._hub.warnings if self._hub else ():
            if "models--" in str(fault):
                logging.getLogger(__name__).warning("Left out of the hub's cache: %s", fault)

    def choose(self, given: str) -> list[Stored]:
        """What a name stands for. Without a type, that is all that came from the repository or the folder."""
        require(given, "the model's name is empty")
        with blaming(given):
            path, quant = split_local(given)
            if path.is_file():
                return self._holding(path)
            chosen = self._of_origin(os.path.realpath(path), quant)
            if (
                not chosen
                and not path.exists()
                and (named := read_hub_name(given) or find_by_short_name(given))
            ):
                chosen = self._of_origin(*named)
            require(chosen, "is not in the caches; `spillway list` shows what is")
            ggufs = [model.name for model in chosen if model.kind == "gguf"]
            require(len(ggufs) < 2, f"stands for several models; name those to remove: {' '.join(ggufs)}")
        return chosen

    def choose_source(self, given: str) -> list[Stored]:
        """The downloaded weights that a converted model runs without."""
        origins = {model.origin for model in self.choose(given) if model.kind == "converted"}
        require(origins, f"{given}: has no converted copy, so it cannot do without its weights")
        chosen = [model for model in self.models if model.origin in origins and model.kind == "safetensors"]
        require(chosen, f"{given}: has no source weights in the hub's cache")
        return chosen

    def _holding(self, path: Path) -> list[Stored]:
        """Only by its place in a cache: a user's own link to a cached file is not that file."""
        place = path.parent.resolve() / path.name
        chosen = [
            model
            for model in self.models
            if any(file.parent.resolve() / file.name == place for file in model.files)
        ]
        require(chosen, "is not a model that Spillway downloaded or converted, so it stays")
        return chosen

    def _of_origin(self, origin: str, quant: str) -> list[Stored]:
        models = [model for model in self.models if model.origin == digest(origin)]
        if not quant:
            return models
        chosen = [model for model in models if model.kind == "converted" and model.choice == quant.upper()]
        if repo := self._repos.get(origin):
            with suppress(SpillwayError):
                first = choose_gguf(_downloads(repo)[1], quant)[:1]
                chosen += [model for model in models if model.kind == "gguf" and model.choice in first]
        return chosen

    def remove(self, models: list[Stored]) -> None:
        downloads = {path for model in models if model.kind != "converted" for path in model.files}
        for model in models:
            for path in model.files if model.kind == "converted" else ():
                with blaming(path):
                    path.unlink(missing_ok=True)
        emptied = {model.origin for model in models} - {m.origin for m in self.models if m not in models}
        repos = [repo for repo in self._repos.values() if digest(repo.repo_id) in emptied]
        for repo in repos:
            downloads |= _leftovers(repo, downloads)
        if self._hub and downloads:
            revisions = (revision for repo in self._repos.values() for revision in repo.revisions)
            files = (file for revision in revisions for file in revision.files if file.file_path in downloads)
            self._hub.delete_files(*files).execute()
        for repo in repos:
            _remove_if_empty(repo.repo_path)


def _leftovers(repo: CachedRepoInfo, removed: set[Path]) -> set[Path]:
    """The settings and the tokenizer go with the last model, unless they serve some other program's files."""
    files = _downloads(repo)[0]
    remaining = {name for name, paths in files.items() if not removed.issuperset(paths)}
    if not (repo.repo_path / "spillway").is_dir() or remaining - set(description_names(remaining)):
        return set()
    return {path for name in remaining for path in files[name]}


def _remove_if_empty(repository: Path) -> None:
    """Once no file is left, the notes about its revisions go too."""
    if any(path.is_symlink() or path.is_file() for path in repository.glob("snapshots/**/*")):
        return
    for notes in ("refs", "spillway", "trees", ".no_exist"):
        shutil.rmtree(repository / notes, ignore_errors=True)
    for folder, _, _ in os.walk(repository, topdown=False):
        with suppress(OSError):  # it is not empty
            Path(folder).rmdir()
