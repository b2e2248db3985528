"""Downloads from a hub that works or fails, and what runs without one."""

import time
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import find, find_gguf
from support.drafters import split_off_prediction
from support.mock_hub import REPO
from support.tiny_models import load_gguf, spillway_command, tiny
from text.test_tokenizer import save_tiktoken

DOWN = (503, {})
GGUF_FILES = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    "m.F16.gguf",
    "dflash-m-Q8_0.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr("onnxruntime_ep_spillway.sources.hub._SECONDS", 1)
    monkeypatch.setattr("onnxruntime_ep_spillway.sources.hub._SECONDS_WITH_COPY", 1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)


def shards(files):
    return sorted(name for name in files if name.endswith(".safetensors"))


def without(files, *names):
    return {name: data for name, data in files.items() if name not in names}


def download_elsewhere(names):
    """As another program does, which leaves no list of the repository's files."""
    folder = [Path(huggingface_hub.hf_hub_download(REPO, name)) for name in names][-1].parent
    time.sleep(0.02)  # files' times are coarse
    return folder


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (f"{REPO}:Q4_K_M", [0]),
        (f"{REPO}:f16", [3]),
        (f"{REPO}:Q8_0", [5, 6]),
        (f"{REPO}:dflash-m-Q8_0.gguf", [4]),
        (f"hf.co/{REPO}:UD-Q4_K_M", [1]),
        (f"https://huggingface.co/{REPO}/resolve/main/{GGUF_FILES[6]}?download=true", [5, 6]),
    ],
)
def test_only_the_chosen_files_are_downloaded_and_then_work_offline(source, wanted, hub):
    hub.publish({name: name.encode() for name in GGUF_FILES})
    path = find_gguf(source)
    assert hub.downloaded == [GGUF_FILES[index] for index in wanted]
    assert path.read_text() == hub.downloaded[0]
    hub.faults["listing"] = DOWN
    assert find_gguf(source) == path


@pytest.mark.parametrize(("quant", "cause"), [("", "add :QUANT"), (":Q2_K", "no GGUF file is Q2_K")])
def test_an_unclear_choice_downloads_nothing(quant, cause, hub):
    hub.publish(dict.fromkeys(GGUF_FILES, b"x"))
    with pytest.raises(SpillwayError, match=f"hub model {REPO}: {cause}.*m-Q4_K_M.gguf"):
        find_gguf(REPO + quant)
    assert not hub.downloaded


def test_all_that_conversion_reads_is_downloaded_and_nothing_else(hub, files):
    files = {
        name.replace("model-", "part-"): data.replace(b'"model-', b'"part-') for name, data in files.items()
    }
    for name in ("special_tokens_map.json", "added_tokens.json", "chat_template.json"):
        files[name] = name.encode()
    files["additional_chat_templates/tool_use.jinja"] = b"tools"
    others = ("consolidated.safetensors", "model-old.safetensors", "params.json", "original/config.json")
    hub.publish(files | dict.fromkeys(others, b"x"))
    find(REPO)
    assert sorted(hub.downloaded) == sorted(files)


@pytest.mark.parametrize(
    ("quant", "changes", "cause"),
    [
        ("", {"config.json": b'{"model_type": "gpt2"}'}, "config.json: model_type 'gpt2'"),
        ("", {"tokenizer.json": None}, "lacks tokenizer.json"),
        ("", {"model.safetensors.index.json": b'{"weight_map": {"a": "../b"}}'}, r"lacks \.\./b"),
        (":Q2_K", {}, "cannot convert"),
    ],
)
def test_weights_that_cannot_be_converted_are_not_downloaded(quant, changes, cause, hub, files):
    hub.publish({name: data for name, data in (files | changes).items() if data})
    with pytest.raises(SpillwayError, match=cause):
        find_gguf(REPO + quant)
    assert not shards(hub.downloaded)


def test_kimis_tiktoken_file_is_downloaded_in_place_of_tokenizer_json(hub, files, tmp_path):
    save_tiktoken(tmp_path)
    kimis = {name: (tmp_path / name).read_bytes() for name in ("tiktoken.model", "tokenizer_config.json")}
    hub.publish(without(files, "tokenizer.json") | kimis)
    assert load_gguf(find_gguf(REPO))[0]["tokenizer.ggml.pre"] == "kimi-k2"


def test_a_new_revision_is_converted_only_if_the_model_differs(hub, files):
    hub.publish(files)
    first = find_gguf(REPO)
    hub.publish(files | {"README.md": b"New words."})
    assert find_gguf(REPO) == first
    hub.publish(files | {"chat_template.jinja": files["chat_template.jinja"] + b"{# new #}"})
    assert b"{# new #}" in find_gguf(REPO).read_bytes()


@pytest.mark.parametrize("downloader", ["spillway", "another"])
@pytest.mark.parametrize(
    "missing", ["tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "shard", "all but config"]
)
def test_offline_the_newest_whole_snapshot_runs(missing, downloader, hub, files):
    def download(version):
        hub.publish(files | {"config.json": files["config.json"] + b" " * version})
        return find(REPO).path if downloader == "spillway" else download_elsewhere(files)

    _, whole, newest = download(1), download(2), download(3)
    lost = {"shard": shards(files)[-1:], "all but config": without(files, "config.json")}
    for name in lost.get(missing, [missing]):
        (newest / name).unlink()
    hub.faults["listing"] = DOWN
    assert find(REPO).path == whole


def test_offline_a_revision_that_was_restored_is_the_newest(hub):
    for content in (b"good", b"bad", b"good"):
        hub.publish({"m.gguf": content})
        find_gguf(REPO)
        time.sleep(0.02)
    hub.faults["listing"] = DOWN
    assert find_gguf(REPO).read_bytes() == b"good"


def test_offline_an_older_snapshot_may_have_the_type_or_all_its_shards(hub):
    hub.publish(dict.fromkeys(GGUF_FILES, b"old"))
    download_elsewhere(GGUF_FILES)
    hub.publish(dict.fromkeys(GGUF_FILES, b"new"))
    download_elsewhere(["m.F16.gguf", GGUF_FILES[5]])
    hub.faults["listing"] = DOWN
    found = [find_gguf(f"{REPO}:{quant}").read_bytes() for quant in ("F16", "Q4_K_M", "Q8_0")]
    assert found == [b"new", b"old", b"old"]


def test_offline_another_edition_does_not_stand_in(hub):
    hub.publish(dict.fromkeys(GGUF_FILES, b"x"))
    find_gguf(f"{REPO}:UD-Q4_K_M")
    hub.faults["listing"] = DOWN
    with pytest.raises(SpillwayError, match=r"503.*lacks m-Q4_K_M\.gguf"):
        find_gguf(f"{REPO}:Q4_K_M")


def test_a_download_that_was_cut_off_does_not_run(hub, files):
    hub.publish(files)
    download_elsewhere(without(files, "chat_template.jinja"))
    hub.faults["chat_template.jinja"] = DOWN
    with pytest.raises(SpillwayError, match="503"):
        find(REPO)
    hub.faults["listing"] = DOWN
    with pytest.raises(SpillwayError, match=r"lacks chat_template\.jinja"):
        find(REPO)


def test_a_file_that_the_repository_lacks_is_not_missed(hub, files):
    hub.publish(without(files, "tokenizer_config.json", "chat_template.jinja"))
    folder = find(REPO).path
    hub.faults["listing"] = DOWN
    assert find(REPO).path == folder


def test_another_program_s_snapshot_needs_the_tokenizer_s_settings_or_a_note_of_their_absence(hub, files):
    hub.publish(without(files, "tokenizer_config.json"))
    folder = download_elsewhere(hub.files)
    hub.faults["listing"] = DOWN
    with pytest.raises(SpillwayError, match=r"lacks tokenizer_config\.json"):
        find(REPO)
    hub.files["tokenizer_config.json"] = b""
    hub.faults["tokenizer_config.json"] = (
        404,
        {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.revision},
    )
    with pytest.raises(errors.EntryNotFoundError):
        download_elsewhere(["tokenizer_config.json"])
    assert find(REPO).path == folder


@pytest.mark.parametrize("where", ["listing", "m.gguf"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((401, {}), "401 Unauthorized.*private.*HF_TOKEN"),
        ((401, {"X-Error-Code": "GatedRepo"}), "401.*gated"),
        ((403, {"X-Error-Code": "GatedRepo"}), "403.*gated"),
        ((403, {}), "403 Forbidden.*denied"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "404 Not Found"),
        ((429, {"Retry-After": "300"}), "429 Too Many Requests"),
        (DOWN, "503 Service Unavailable"),
        ("silent", "no answer within 1 s"),
        ("trickle", "no answer within 1 s"),
    ],
)
def test_a_failing_hub_gives_its_cause_or_the_copy_runs(fault, cause, where, hub, hasty, caplog):
    hub.publish({"m.gguf": b"old" * 100})
    copy = find_gguf(REPO)
    hub.publish({"m.gguf": b"new" * 100, "other.gguf": b"x"})
    hub.faults[where] = fault
    assert find_gguf(f"{REPO}:m.gguf") == copy
    assert "using the downloaded copy" in caplog.text
    copy.unlink()
    with pytest.raises(SpillwayError, match=f"^hub model {REPO}: [^\n]*{cause}[^\n]*$"):
        find_gguf(f"{REPO}:m.gguf")


def test_no_hub_at_all(hub, monkeypatch):
    hub.faults["listing"] = "login page"
    with pytest.raises(SpillwayError, match="does not answer as a hub does"):
        find_gguf(REPO)
    hub.close()
    with pytest.raises(SpillwayError, match=f"{hub.address} failed: .*refused"):
        find_gguf(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpillwayError, match=r"HF_HUB_OFFLINE is set \(there is no downloaded copy\)"):
        find_gguf(REPO)


def test_a_download_that_stalls_ends(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the library's tries
    hub.publish({"m.gguf": bytes(2**20)})
    hub.faults["m.gguf"] = "stall"
    with pytest.raises(SpillwayError, match=r"failed: .*timed out"):
        find_gguf(REPO)


def test_the_command_runs_a_copy_within_15_seconds_of_a_silent_hub(hub):
    hub.publish({"m.gguf": tiny("mixtral").gguf.read_bytes()})
    find_gguf(REPO)
    hub.faults["listing"] = "silent"
    done = spillway_command("run", REPO, "--prompt", "the water", "--device", "cpu", "--max-tokens", 2)
    assert done.returncode == 0, done.stderr
    assert time.monotonic() - hub.last_asked < 15
    assert "no answer within 5 s" in done.stderr


def test_the_file_for_multi_token_prediction_is_downloaded_only_when_asked_for(hub, tmp_path):
    def drafts(**settings):
        return bool(Model(REPO, device="cpu", **settings)._engine.scheduler.speculator)

    split_off_prediction("glm4moe", tmp_path / "published")
    hub.publish({path.name: path.read_bytes() for path in (tmp_path / "published").iterdir()})
    assert not drafts()
    assert hub.downloaded == ["X-F32.gguf"]
    assert drafts(draft="mtp") and drafts()
    assert hub.downloaded == ["X-F32.gguf", "mtp-X-F32.gguf"]
