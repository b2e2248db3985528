"""The lists of a revision's files that are kept in a repository's folder of the hub's cache."""

import json
from contextlib import suppress
from pathlib import Path


def listing_path(repository: Path, revision: str) -> Path:
    return repository / "spillway" / f"{revision}.json"


def recorded_names(repository: Path, revision: str) -> list[str] | None:
    ours = listing_path(repository, revision)
    for listing in (ours, repository / "trees" / ours.name):  # the second is the library's
        with suppress(OSError, ValueError, KeyError, TypeError):
            return list(json.loads(listing.read_bytes())["files"])
    return None
