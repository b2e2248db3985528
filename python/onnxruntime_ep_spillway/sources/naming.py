"""Short names for models, as titles and lists show them."""

import os
import re
from pathlib import Path

from .cache import CONVERTED_NAME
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
