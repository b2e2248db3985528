"""`spillway pull`, `list` and `rm`, and the names by which a model is found."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import find_gguf
from onnxruntime_ep_spillway.sources.naming import short_name
from support.genai_export import export
from support.harness import F32
from support.mock_hub import REPO
from support.tiny_models import tiny
from support.tools import command

from .test_hub import DOWN, GGUF_FILES, download_elsewhere, shards

pytestmark = pytest.mark.usefixtures("hub")
PAGE = f"https://huggingface.co/{REPO}"


def pull(source):
    return Path(command("pull", source).strip())


def listed():
    return [line.rsplit(None, 3)[0].split() for line in command("list").splitlines()[1:]]


def contents(folder):
    return {path for path in folder.rglob("*") if not path.is_dir() and ".locks" not in path.parts}


@pytest.fixture
def ggufs(hub):
    hub.publish({name: name.encode() for name in GGUF_FILES})
    return hub


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny("mixtral").folder, tmp_path / "mine")


@pytest.mark.parametrize(
    ("address", "wanted"),
    [
        (f"{PAGE}/blob/main/m.F16.gguf#top", [3]),
        (f"{PAGE}/resolve/main/Q8_0%2Fm-Q8_0-00002-of-00002.gguf", [5, 6]),
        (f"{PAGE}/tree/main/Q8_0/", [5, 6]),
        (f"{PAGE}?show_file_info=m-UD-Q4_K_M.gguf", [1]),
        (f"HTTPS://www.HuggingFace.co/{REPO}:q4_k_m", [0]),
        (f"hf://{REPO}:F16", [3]),
    ],
)
def test_an_address_chooses_a_model(ggufs, address, wanted):
    assert pull(address).read_text() == GGUF_FILES[wanted[0]]
    assert ggufs.downloaded == [GGUF_FILES[index] for index in wanted]


def test_addresses_of_a_repository(hub, files):
    hub.publish(files)
    endings = ("", "/", "/tree/main", "?library=transformers", "/blob/main/config.json")
    assert {pull(PAGE + ending) for ending in endings} == {pull(f"hf.co/{REPO}")} == {pull(REPO)}


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        (f"{PAGE}/tree/dev", "revision dev"),
        (f"{PAGE}/tree/main/absent", "no GGUF file in absent/"),
        (f"{PAGE}/discussions/3", "is not the address of a model"),
        (f"https://huggingface.co/datasets/{REPO}", "is not the address of a model"),
        ("https://example.invalid/m.gguf", "only addresses on huggingface.co"),
    ],
)
def test_another_address_is_refused(ggufs, address, cause):
    with pytest.raises(SpillwayError, match=cause):
        pull(address)
    assert not ggufs.downloaded


def test_listed_names_open_their_models_and_remove_only_them(ggufs, tmp_path):
    assert listed() == []
    paths = {f"{REPO}:{quant}": pull(f"{REPO}:{quant}") for quant in ("Q4_K_M", "Q8_0", "UD-Q4_K_M")}
    assert listed() == [[name, "gguf"] for name in paths]
    with pytest.raises(SpillwayError, match="stands for several models"):
        command("rm", REPO)
    with pytest.raises(SpillwayError, match="F16: is not in the caches"):
        command("rm", f"{REPO}:Q8_0", f"{REPO}:F16")
    for name in list(paths):
        assert all(path.is_file() for path in paths.values())
        assert command("rm", name.lower()).startswith(f"removed {name} ")
        assert not paths.pop(name).exists()
    assert not list(tmp_path.glob("hf/hub/models--*"))


def test_rm_takes_every_revision_but_no_blob_that_another_file_shares(hub):
    hub.publish({"m-Q4_0.gguf": b"old", "m-Q8_0.gguf": b"same"})
    old, other = pull(f"{REPO}:Q4_0").resolve(), pull(f"{REPO}:Q8_0")
    hub.publish({"m-Q4_0.gguf": b"same"})
    new = pull(REPO)
    command("rm", new)
    assert not old.exists() and not new.is_symlink()
    assert other.read_bytes() == b"same"


def test_rm_leaves_a_user_s_own_files_wherever_they_are(hub, files, tmp_path):
    hub.publish(files)
    converted, own = pull(REPO), tmp_path / "own.gguf"
    snapshot = next(tmp_path.glob("hf/hub/*/snapshots/*"))
    mine = {
        own,
        snapshot / "my-Q4_K_M.gguf",
        snapshot / "tuned.safetensors",
        converted.with_name("my-Q8_0.gguf"),
    }
    for path in mine:
        path.write_text("mine")
    links = {snapshot / "linked-Q4_0.gguf": own, tmp_path / "shortcut.gguf": converted}
    for link, target in links.items():
        link.symlink_to(target)
    assert listed() == [[REPO, "safetensors"], [f"{REPO}:Q8_0", "converted"]]
    for name in (*mine, *links, snapshot, tmp_path, f"{REPO}:Q4_K_M", f"{REPO}:Q4_0"):
        with pytest.raises(SpillwayError, match=r"so it stays|is not in the caches"):
            command("rm", name)
    command("rm", REPO)
    assert listed() == []
    assert all(path.read_text() == "mine" for path in mine) and all(link.is_symlink() for link in links)
    assert not contents(snapshot.parents[1] / "blobs")
    assert contents(converted.parent) <= mine


def test_another_program_s_safetensors_model_is_not_ours_to_remove(hub, files):
    hub.publish(files)
    download_elsewhere(files)
    assert listed() == []
    with pytest.raises(SpillwayError, match="is not in the caches"):
        command("rm", REPO)


def test_rm_of_a_folder_removes_only_its_conversions(folder):
    before, first, second = contents(folder), pull(folder), pull(f"{folder}:F16")
    assert listed() == [[f"{folder}:{kind}", "converted"] for kind in ("F16", "Q8_0")]
    command("rm", f"{folder}:q8_0")
    assert not first.exists() and second.exists()
    command("rm", f"{folder}/")
    assert not contents(first.parent) and contents(folder) == before


@pytest.mark.parametrize("removal", ["source only", "the hub's tool"])
def test_a_hub_model_opens_without_its_weights_until_they_change(hub, files, removal, tmp_path):
    hub.publish(files)
    converted = pull(REPO)
    if removal == "source only":
        command("rm", REPO, "--source-only")
    else:
        huggingface_hub.scan_cache_dir(tmp_path / "hf/hub").delete_revisions(hub.revision).execute()
    assert listed() == [[f"{REPO}:Q8_0", "converted"]]
    hub.downloaded.clear()
    for faults in ({"listing": DOWN}, {}):
        hub.faults = faults
        assert (
            find_gguf(REPO)
            == find_gguf(f"{REPO}:q8_0")
            == Path(command("convert", REPO).strip())
            == converted
        )
    assert not hub.downloaded

    hub.publish(files | {"chat_template.jinja": b"{# new #}"})
    assert b"{# new #}" in find_gguf(REPO).read_bytes()
    assert shards(hub.downloaded) == shards(files)
    command("rm", PAGE)
    assert not list(tmp_path.glob("hf/hub/models--*")) and not contents(converted.parent)


def test_a_folder_opens_without_its_weights_unless_the_rest_has_changed(folder, caplog):
    converted = pull(folder)
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    assert find_gguf(folder) == converted
    assert "using the converted copy" in caplog.text
    with pytest.raises(SpillwayError, match="No such file"):
        find_gguf(f"{folder}:F16")
    (folder / "config.json").write_text("{}")
    with pytest.raises(SpillwayError, match="No such file"):
        find_gguf(folder)
    shutil.rmtree(folder)
    assert find_gguf(f"{folder}:Q8_0") == converted


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/models/Qwen3-30B-A3B-Q4_K_M-00002-of-00003.GGUF", "Qwen3-30B-A3B-Q4_K_M"),
        ("/cache/granite-3.1-1b-Q8_0-0123456789ab-v2-ba9876543210.gguf", "granite-3.1-1b-Q8_0"),
        ("/hub/models--some--Big-GGUF/snapshots/0a1b/ggml-model-f16.gguf", "Big-GGUF-ggml-model-f16"),
        ("/models/granite/model.gguf", "granite-model"),
        ("/models/caf\udce9\x1b.gguf", "caf\ufffd"),
    ],
)
def test_a_short_name(path, name):
    assert short_name(Path(path)) == name


def test_a_converted_model_answers_to_its_short_name_while_that_is_its_own(folder, tmp_path):
    converted = pull(f"{folder}:F16")
    assert find_gguf("Mine-f16") == converted
    twin = shutil.copytree(folder, tmp_path / "other" / folder.name)
    pull(f"{twin}:F16")
    with pytest.raises(SpillwayError, match="is the name of several models"):
        find_gguf("mine-F16")
    command("rm", twin)
    command("rm", "mine-F16")
    assert listed() == []


def test_a_title_has_the_model_s_name(folder):
    assert command("plan", folder, "--gpu-memory", "8G").startswith("mine-Q8_0: ")


def test_an_export_opens_by_its_graph(tmp_path):
    folder = export(tmp_path, "llama", F32)
    by_folder, by_graph = (Model(source, device="cpu") for source in (folder, folder / "model.onnx"))
    assert by_graph.name == by_folder.name == folder.name
    assert (by_graph.logits([1, 2, 3]) == by_folder.logits([1, 2, 3])).all()
    with pytest.raises(SpillwayError, match="is not the export's decoder"):
        Model(shutil.copy(folder / "model.onnx", folder / "vision.onnx"), device="cpu")
    (folder / "genai_config.json").unlink()
    with pytest.raises(SpillwayError, match=r"needs an export's genai_config\.json"):
        Model(folder / "model.onnx", device="cpu")
