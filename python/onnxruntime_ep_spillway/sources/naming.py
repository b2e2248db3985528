"""Short names for models, as titles and lists show them."""

import os
import re
from pathlib import Path

from .cache import CONVERTED_NAME, converted_files, read_stamp
from .checks import require
from .file_names import SHARD_SUFFIX

# In the hub's cache: models--OWNER--REPO/snapshots/REVISION/...
_DOWNLOADED = re.compile(r"/models--[^/]+?--(?P<repo>[^/]+)/snapshots/")
# Names that fit any model, so that its folder says more.
_ANONYMOUS = re.compile(r"(ggml-)?(model)?[-._]?([it]?q\d\w*|b?f(16|32))?", re.IGNORECASE)


def short_name(path: Path) -> str:
    """For the GGUF file or the folder that a model was read from. It is printable text."""
    if converted := CONVERTED_NAME.fullmatch(path.name):
        name = f"{converted['title']}-{converted['type']}"
    else:
        path = Path(os.path.abspath(path))  # noqa: PTH100  (resolving would follow a link to a nameless blob)
        downloaded = _DOWNLOADED.search(f"{path}/")
        name = re.sub(r"(?i)\.gguf$", "", SHARD_SUFFIX.sub("", path.name))
        if path.is_dir() and downloaded:
            name = downloaded["repo"]
        elif _ANONYMOUS.fullmatch(name):
            name = "-".join(filter(None, [downloaded["repo"] if downloaded else path.parent.name, name]))
    return "".join(filter(str.isprintable, os.fsencode(name).decode(errors="replace"))) or "model"


def find_by_short_name(name: str) -> tuple[str, str] | None:
    """The origin and the type of the converted model that has this name."""
    found = set()
    for path in converted_files():
        if short_name(path).lower() == name.lower() and (stamp := read_stamp(path)):
            found.add((stamp.origin, short_name(path).rpartition("-")[2]))
    require(len(found) < 2, f"is the name of several models: {', '.join(map(':'.join, sorted(found)))}")
    return found.pop() if found else None
