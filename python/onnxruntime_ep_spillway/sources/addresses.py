"""Reads the ways in which people name a repository on the hub, or a model in one."""

import re
from urllib.parse import parse_qs, unquote, urlsplit

from ..errors import SpillwayError
from .checks import require

_HUB_ID = r"\w[\w.-]*/[\w.-]+"
# As Ollama spells a hub id, or as a browser shows it.
_HOST = re.compile(r"hf://(models/)?|(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_PLACE = re.compile(
    rf"(?P<repo>{_HUB_ID})"
    r"(:(?P<quant>.+)|/(?P<view>tree|blob|resolve)/(?P<revision>[^/]+)(/(?P<path>.+))?)?"
)
# The files of a safetensors model, or a repository's front page. A link to one stands for the repository.
_PART_OF_REPOSITORY = re.compile(r"[^/]+\.(safetensors|json|md)", re.IGNORECASE)


def split_quant(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+):([^:]+)", name)
    return (match[1], match[2]) if match else (name, "")


def _read_address(rest: str) -> tuple[str, str]:
    url = urlsplit(f"/{rest}")
    place = _PLACE.fullmatch(url.path.strip("/"))
    if not place or place["repo"].startswith(("datasets/", "spaces/")):
        raise SpillwayError("is not the address of a model's repository, or of a folder or a file in one")
    require(
        place["revision"] in (None, "main"),
        f"names the revision {place['revision']}, but only main can be fetched; "
        "download it with `hf download --revision`, and give its path",
    )
    path = unquote(place["path"] or "")
    if shown := parse_qs(url.query).get("show_file_info"):  # the page's panel about one file
        path = shown[0]
    elif path and place["view"] == "tree":
        path += "/"
    return place["repo"], place["quant"] or ("" if _PART_OF_REPOSITORY.fullmatch(path) else path)


def read_hub_name(given: str) -> tuple[str, str] | None:
    """The repository, and what to choose in it: a type, a file, a folder with a slash, or nothing."""
    if host := _HOST.match(given):
        return _read_address(given[host.end() :])
    require(not re.match(r"(?i)https?://", given), "only addresses on huggingface.co can be fetched")
    name, quant = split_quant(given)
    is_file_name = name.lower().endswith((".gguf", ".safetensors", ".onnx"))
    return (name, quant) if re.fullmatch(_HUB_ID, name) and not is_file_name else None
