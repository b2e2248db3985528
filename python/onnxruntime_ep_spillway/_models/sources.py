"""Finds the files of a model given as a path or a hub id, with an optional `:QUANT`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from .checks import blaming, require
from .convert import DEFAULT_TYPE, check_type, convert_cached
from .gguf_file import SHARD_SUFFIX, shard_name
from .settings import read_settings

EXPORT_CONFIG = "genai_config.json"
_CHECKPOINT_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config)\.json|chat_template\.jinja"
    r"|model[^/]*\.safetensors(\.index\.json)?"
)


@dataclass(frozen=True)
class Located:
    path: Path  # a GGUF file, or a safetensors folder
    origin: str  # the same for every revision of a model
    quant: str = ""


def _choose_gguf(names: list[str], quant: str) -> list[str]:
    """All shards of the GGUF model that is meant; nothing if the safetensors model is."""
    ggufs = [n for n in sorted(names) if n.lower().endswith(".gguf") and "mmproj" not in n.lower()]
    models = {shard_name(name, 1): SHARD_SUFFIX.sub(".gguf", name) for name in ggufs}
    wanted = re.compile(rf"(^|[-._/]){re.escape(quant)}\.gguf$", re.IGNORECASE)
    matches = [first for first, whole in models.items() if not quant or wanted.search(whole)]
    convertible = "config.json" in names and any(
        n.lower().endswith(".safetensors") and "/" not in n for n in names
    )
    if convertible and not (quant and matches):
        return []
    require(
        models or EXPORT_CONFIG not in names,
        "is an onnxruntime-genai export, which only run, perplexity and bench take, as a local folder",
    )
    require(models, "holds neither a GGUF file nor config.json with safetensors weights")
    require(matches, f"no GGUF file is {quant}; there are {', '.join(models)}")
    require(len(matches) == 1, f"add :QUANT with the end of one of these names: {', '.join(matches)}")
    return [name for name in ggufs if shard_name(name, 1) == matches[0]]


def _choose_in(folder: Path, quant: str) -> Path:
    names = [str(file.relative_to(folder)) for pattern in ("*", "*/*") for file in folder.glob(pattern)]
    shards = _choose_gguf(names, quant)
    return folder / shards[0] if shards else folder


def _from_hub(repo: str, quant: str) -> Path:
    import huggingface_hub as hub  # slow to import, and not needed for local files

    try:
        info = hub.model_info(repo)
    except Exception:
        # Without the network, what was downloaded earlier still runs.
        cache = Path(hub.constants.HF_HUB_CACHE)
        repos = hub.scan_cache_dir(cache).repos if cache.is_dir() else ()
        cached = [revision for entry in repos if entry.repo_id == repo for revision in entry.revisions]
        if not cached:
            raise
        return _choose_in(max(cached, key=lambda revision: revision.last_modified).snapshot_path, quant)
    names = [file.rfilename for file in info.siblings or ()]
    shards = _choose_gguf(names, quant)
    if not shards:  # refused before the weights are downloaded, if it must be
        check_type(quant or DEFAULT_TYPE)
        read_settings(Path(hub.hf_hub_download(repo, "config.json", revision=info.sha)).parent)
    wanted = shards or [name for name in names if _CHECKPOINT_FILES.fullmatch(name)]
    files = [Path(hub.hf_hub_download(repo, name, revision=info.sha)) for name in wanted]
    return files[0] if shards else files[0].parent


def is_export(source: str | os.PathLike[str]) -> bool:
    """Whether it is a folder from onnxruntime-genai's builder."""
    with blaming(source):
        return bool(os.fspath(source)) and (Path(source).expanduser() / EXPORT_CONFIG).is_file()


def locate(source: str | os.PathLike[str]) -> Located:
    """Downloads what is on the hub. A local path wins over a hub id of the same spelling."""
    name, quant = os.fspath(source), ""
    require(name, "the model's name is empty")
    with blaming(name):
        if not Path(name).expanduser().exists() and (match := re.fullmatch(r"(.+):([\w.-]+)", name)):
            name, quant = match[1], match[2].upper()
        path = Path(name).expanduser()
        if path.is_dir():
            return Located(_choose_in(path, quant), str(path.resolve()), quant)
        if path.exists():
            require(path.is_file(), "is not a regular file")
            require(not quant, f"is one file, so :{quant} has nothing to choose from")
            require(path.suffix.lower() != ".safetensors", "give the folder that holds it and config.json")
            return Located(path, name)
        is_file_name = path.suffix.lower() in (".gguf", ".safetensors")
        is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_file_name
        require(is_hub_id, "no such file or folder")
    with blaming(f"hub model {name}", Exception):
        return Located(_from_hub(name, quant), name, quant)


def find_gguf(source: str | os.PathLike[str]) -> Path:
    """Converts a safetensors model on its first use."""
    found = locate(source)
    if not found.path.is_dir():
        return found.path
    return convert_cached(found.path, found.origin, found.quant or DEFAULT_TYPE)
