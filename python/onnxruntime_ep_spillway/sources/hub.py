"""Downloads a model from the Hugging Face hub, or finds the newest whole copy when the hub fails."""

import json
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled

from ..errors import SpillwayError
from .cache import DEFAULT_TYPE, Converted
from .checks import require
from .convert import check_type
from .file_names import (
    TIKTOKEN,
    choose_gguf,
    choose_prediction_file,
    description_names,
    names_in,
    weight_names,
)
from .listings import listing_path, recorded_names

T = TypeVar("T")

_SECONDS = 10  # for the list of a repository's files
_SECONDS_WITH_COPY = 5  # for any answer, when a copy could run instead
_SMALL_FILE = 2**18  # bytes that any connection brings within a deadline
_ADVICE = {
    401: "the repository does not exist or is private, or the token is invalid; check the name and HF_TOKEN",
    403: "access is denied; check what HF_TOKEN may read",
    404: "check the name, and HF_TOKEN if the repository is private",
    429: "wait and try again, or set HF_TOKEN for a higher limit",
}


def _within(seconds: float, call: Callable[[], T]) -> T:
    """The library's timeouts start again with every byte, and do not cover looking up the host."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds} s")
    return outcome.result()


def _explain(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, HfHubHTTPError):
        error = error.__cause__  # the library reports many failures as a file that its cache lacks
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        advice = "try again later" if status >= 500 else _ADVICE.get(status, error.server_message)
        if isinstance(error, GatedRepoError):
            advice = "the repository is gated; ask for access on its page, and set HF_TOKEN"
        return f"the hub answered {status} {error.response.reason_phrase}" + (f": {advice}" if advice else "")
    if isinstance(error, json.JSONDecodeError):
        return f"{constants.ENDPOINT} does not answer as a hub does"
    cause = " ".join(str(error).split()) or type(error).__name__
    return f"downloading from {constants.ENDPOINT} failed: {cause}"


def _repository_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


class _Snapshot:
    """One revision in the hub's cache. It holds whichever files some program has asked for."""

    def __init__(self, repo: str, revision: str) -> None:
        self.repo, self.revision = repo, revision
        self._root = _repository_folder(repo)
        self.folder = self._root / "snapshots" / revision
        self._listing = listing_path(self._root, revision)

    def record(self, names: list[str]) -> None:
        """Keeps the list of the revision's files, which tells later whether the snapshot is whole."""
        if self.folder.is_dir():
            with suppress(OSError):  # the cache may be read-only
                self._listing.parent.mkdir(exist_ok=True)
                self._listing.write_text(json.dumps({"files": names}))

    def last_current(self) -> int:
        """When a file of it was last downloaded, or the hub last named it as the main revision."""
        evidence = [self._listing, *(self.folder / name for name in names_in(self.folder))]
        main = self._root / "refs" / "main"
        if main.is_file() and main.read_bytes().strip() == self.revision.encode():
            evidence.append(main)
        return max((path.stat().st_mtime_ns for path in evidence if path.exists()), default=0)

    def published_names(self, older: list["_Snapshot"]) -> list[str]:
        """The files that the revision has on the hub, as far as the cache tells."""
        if (recorded := recorded_names(self._root, self.revision)) is not None:
            return recorded
        # Nearly every model has these, and a repository rarely loses the others.
        likely = ["tokenizer.json", "tokenizer_config.json"]
        for name in ("chat_template.jinja", "generation_config.json"):
            if any((snapshot.folder / name).exists() for snapshot in older):
                likely.append(name)
        absent = self._root / ".no_exist" / self.revision  # where the library notes each "404"
        return [*{*names_in(self.folder), *(name for name in likely if not (absent / name).exists())}]

    def require_files(self, names: list[str]) -> None:
        missing = [name for name in names if not (self.folder / name).is_file()]
        require(not missing, f"lacks {', '.join(missing)}")

    def download(self, names: list[str], seconds: float) -> None:
        for name in names:
            if (self.folder / name).is_file():
                continue
            # Asked first because the download would retry for minutes when the hub is silent or refuses.
            url = huggingface_hub.hf_hub_url(self.repo, name, revision=self.revision)
            size = _within(
                seconds, partial(huggingface_hub.get_hf_file_metadata, url, timeout=seconds + 1)
            ).size
            download = partial(huggingface_hub.hf_hub_download, self.repo, name, revision=self.revision)
            if size is not None and size <= _SMALL_FILE:
                _within(seconds, download)
            else:  # in this thread, so that Ctrl-C stops it; the library ends it if it stalls
                download()


@dataclass(frozen=True)
class Wanted:
    quant: str
    check_config: Callable[[Path], object]  # refuses a safetensors model from its config.json alone
    converted: Converted | None  # which spares downloading the weights of its revision again


def _gather(folder: Path, names: list[str], wanted: Wanted, obtain: Callable[[list[str]], None]) -> Path:
    """Has `obtain` bring those of the published `names` that the model needs into `folder`."""

    def need(files: list[str]) -> None:
        missing = sorted(set(files) - set(names))
        require(not missing, f"lacks {', '.join(missing)}")
        obtain(files)

    if shards := choose_gguf(names, wanted.quant):
        need(shards)
        return folder / shards[0]
    converted = wanted.converted
    if converted and converted.stamp.revision == folder.name and converted.stands_in_for(folder):
        return converted.path
    # What cannot be converted is refused before its weights are downloaded.
    check_type(wanted.quant.upper() or DEFAULT_TYPE)
    need(["config.json"])
    wanted.check_config(folder)
    need(sorted({TIKTOKEN if TIKTOKEN in names else "tokenizer.json", *description_names(names)}))
    need(weight_names(folder, names))
    return folder


def _newest_copy(repo: str, wanted: Wanted) -> Path:
    folders = [path for path in _repository_folder(repo).glob("snapshots/*") if path.is_dir()]
    snapshots = sorted((_Snapshot(repo, path.name) for path in folders), key=_Snapshot.last_current)
    faults = []
    while snapshots:
        newest = snapshots.pop()
        try:
            return _gather(newest.folder, newest.published_names(snapshots), wanted, newest.require_files)
        except SpillwayError as error:
            faults.append(f"the downloaded copy cannot be used: {error}")
    if wanted.converted and wanted.converted.stamp.revision not in (folder.name for folder in folders):
        return wanted.converted.path  # it has outlived its snapshot
    raise SpillwayError(faults[0] if faults else "there is no downloaded copy")


def _download(repo: str, wanted: Wanted, has_copy: bool) -> Path:
    seconds = _SECONDS_WITH_COPY if has_copy else _SECONDS
    info = _within(seconds, partial(huggingface_hub.model_info, repo, timeout=seconds + 1))
    if not re.fullmatch(r"\w+", info.sha or ""):
        raise ValueError("it names no revision")
    snapshot, names = _Snapshot(repo, str(info.sha)), [file.rfilename for file in info.siblings or ()]
    # A mirror may fetch a file before it answers, for which its users raise this variable.
    seconds = _SECONDS_WITH_COPY if has_copy else constants.HF_HUB_ETAG_TIMEOUT
    try:
        return _gather(snapshot.folder, names, wanted, partial(snapshot.download, seconds=seconds))
    finally:
        snapshot.record(names)


def fetch(repo: str, wanted: Wanted) -> Path:
    """The model's GGUF file, or its safetensors folder, in the hub's cache; or `wanted.converted`."""
    has_copy = False
    with suppress(SpillwayError):
        has_copy = bool(_newest_copy(repo, wanted))
    try:
        return _download(repo, wanted, has_copy)
    except SpillwayError:
        raise  # the hub works, and what it holds is not what was asked for
    except Exception as error:  # the library's errors, and those of its HTTP client, share no narrower base
        try:
            copy = _newest_copy(repo, wanted)  # again, as the hub may have shown that a copy is not whole
        except SpillwayError as no_copy:
            raise SpillwayError(f"{_explain(error)} ({no_copy})") from error
        if not isinstance(error, OfflineModeIsEnabled):
            logging.getLogger(__name__).warning("%s: using the downloaded copy, as %s", repo, _explain(error))
        return copy


def fetch_prediction_file(model: Path) -> None:
    """If the model is in the hub's cache, this brings the `mtp-` file that its revision has for it."""
    folder = next((each for each in model.parents if each.parent.name == "snapshots"), None)
    if not folder or folder.parents[2] != _repository_folder("").parent:
        return
    snapshot = _Snapshot(folder.parents[1].name.removeprefix("models--").replace("--", "/", 1), folder.name)
    if name := choose_prediction_file(snapshot.published_names([]), str(model.relative_to(folder))):
        try:
            snapshot.download([name], constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            raise SpillwayError(f"{name}: {_explain(error)}") from error
