"""GGUF files as users keep them, and damaged or unsupported ones."""

import re
import shutil
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from hypothesis import given
from hypothesis import strategies as st

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from onnxruntime_ep_spillway.sources.gguf_file import read_gguf
from support.harness import DEVICES, assert_close
from support.tiny_models import as_tensor, load_gguf, random_tokens, save_gguf, teacher_forced, tiny

TOKENS = random_tokens(14)
BANK = "blk.1.ffn_up_exps.weight"


def assert_runs(source, device="cpu"):
    offload = OffloadOptions(mode="required", device_expert_bytes="25%") if device == "gpu" else None
    actual = teacher_forced(Model(source, device=device, offload=offload), TOKENS, 10)
    assert_close(actual, tiny("mixtral").expected(TOKENS), 1e-4 if device == "cpu" else 0.03)


def assert_refused(path, cause):
    with pytest.raises(SpillwayError, match=f"{re.escape(str(path))}: .*{cause}"):
        Model(path, device="cpu")


def split(folder, suffix="of-00003.gguf"):
    """The first shard holds no tensor, and a layer spans the other two."""
    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    entries, paths = list(tensors.items()), []
    for index, part in enumerate([[], entries[:8], entries[8:]]):
        place = {"split.no": index, "split.count": 3, "split.tensors.count": len(entries)}
        fields = {"general.architecture": "llama"} if index else metadata
        paths.append(save_gguf(folder / f"My Model-Q8_0-{index + 1:05}-{suffix}", fields | place, dict(part)))
    return paths


def move_behind_link(path, target):
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    path.symlink_to(target)


def test_the_reader_agrees_with_the_gguf_package():
    ours, (metadata, tensors) = read_gguf(tiny("qwen3moe").gguf), load_gguf(tiny("qwen3moe").gguf)
    assert ours.metadata == metadata
    assert list(ours.tensors) == list(tensors)
    for name, (_, _, data) in tensors.items():
        np.testing.assert_array_equal(ours.tensors[name].decode(), data)


def test_spaces_letter_case_and_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "Mes modèles").mkdir()
    shutil.copy(tiny("mixtral").gguf, tmp_path / "Mes modèles" / "Tiny [v1]..a:b.GGUF")
    monkeypatch.chdir(tmp_path)
    assert_runs("Mes modèles/Tiny [v1]..a:b.GGUF")
    assert_runs("Mes modèles")


@pytest.mark.parametrize("device", DEVICES)
def test_a_symlink_into_blobs(device, tmp_path):
    (tmp_path / "snapshot").mkdir()
    path = shutil.copy(tiny("mixtral").gguf, tmp_path / "snapshot" / "model.gguf")
    move_behind_link(path, tmp_path / "blobs" / "0a1b")
    assert_runs(path, device)


@pytest.mark.parametrize("suffix", ["of-00003.gguf", "OF-00003.GGUF"])
def test_split_files_open_from_any_shard_or_their_folder(suffix, tmp_path):
    for source in [*split(tmp_path, suffix), tmp_path, f"{tmp_path}:q8_0"]:
        assert_runs(source)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("folders", [["blobs"] * 3, ["a", "b", "c"]])
def test_shards_that_are_each_a_symlink(folders, device, tmp_path):
    (tmp_path / "snapshot").mkdir()
    shards = split(tmp_path / "snapshot")
    for index, shard in enumerate(shards):
        move_behind_link(shard, tmp_path / folders[index] / f"{index}f3e")
    assert_runs(shards[0], device)


def test_missing_swapped_and_renamed_shards(tmp_path):
    shards = split(tmp_path)
    assert_refused(shutil.copy(shards[0], tmp_path / "renamed.gguf"), "one of 3 shards")
    shards[2].replace(shards[1])
    with pytest.raises(SpillwayError, match=r"00002-of-00003\.gguf: .* shard 2 of 3"):
        Model(shards[0])
    shards[1].unlink()
    with pytest.raises(SpillwayError, match=r"00002-of-00003\.gguf: shard 2 of 3 is missing"):
        Model(shards[0])


def patch_bank(data, offset, code, value):
    """After a tensor's name come its rank (4 bytes), three dimensions (8 each), type (4) and offset (8)."""
    struct.pack_into(code, data, data.index(BANK.encode()) + len(BANK) + offset, value)
    return data


@pytest.mark.parametrize("device", DEVICES)
def test_offsets_past_4_gib(device, tmp_path):
    bank = read_gguf(tiny("mixtral").gguf).tensors[BANK]
    start = min(tensor.offset for tensor in read_gguf(tiny("mixtral").gguf).tensors.values())
    with (tmp_path / "sparse.gguf").open("wb") as file:
        file.write(patch_bank(bytearray(tiny("mixtral").gguf.read_bytes()), 32, "<Q", 2**32 + 64))
        file.seek(start + 2**32 + 64)
        file.write(bank.decode())
    assert_runs(tmp_path / "sparse.gguf", device)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "not a GGUF file"),
        (lambda data: data[:6], "header is cut short"),
        (lambda data: data[:3000], "header is cut short"),
        (lambda data: data[:-100], "file is cut short.*tensor blk.1"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "version 9"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "counts are damaged"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "cut short or damaged"),
        (lambda data: patch_bank(data, 0, "<I", 70000), "70000 dimensions"),
        (lambda data: patch_bank(data, 12, "<Q", 0), f"{BANK} has a zero dimension"),
        (lambda data: patch_bank(data, 12, "<Q", 2**63), f"cut short.*{BANK}"),
        (
            lambda data: patch_bank(data, 12, "<Q", 64),
            rf"{BANK} has shape \[8, 64, 256\], but must have \[8, 96",
        ),
        (lambda data: patch_bank(data, 28, "<I", 999), f"{BANK} has the unknown type 999"),
        (
            lambda data: patch_bank(data, 28, "<I", GGMLQuantizationType.Q8_K),
            f"{BANK}, Q8_K, .*not a supported",
        ),
        (lambda data: patch_bank(data, 32, "<Q", 64), "overlap"),
        (lambda data: patch_bank(data, 32, "<Q", 7), "not aligned"),
    ],
)
def test_damaged_files(damage, cause, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(damage(bytearray(tiny("mixtral").gguf.read_bytes())))
    assert_refused(tmp_path / "bad.gguf", cause)


def test_random_damage_to_the_header_raises_only_our_error(tmp_path):
    original = tiny("mixtral").gguf.read_bytes()
    end = min(tensor.offset for tensor in read_gguf(tiny("mixtral").gguf).tensors.values())

    @given(
        st.integers(0, 900) | st.integers(end - 2000, end) | st.integers(0, end),
        st.binary(min_size=1, max_size=4),
    )
    def check(position, noise):
        (tmp_path / "bad.gguf").write_bytes(original[:position] + noise + original[position + len(noise) :])
        try:
            assert np.isfinite(Model(tmp_path / "bad.gguf", device="cpu").logits(TOKENS)).all()
        except SpillwayError as error:
            assert "bad.gguf" in str(error)

    check()


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "architecture 'mamba' is not supported"),
        ("llama.block_count", None, "llama.block_count is missing"),
        ("llama.block_count", "two", "llama.block_count must be one int"),
        ("llama.block_count", 1, "tensor blk.1.* is not supported"),
        ("llama.block_count", 3, "tensor blk.2.* is missing"),
        ("llama.attention.head_count", 0, "head_count is 0"),
        ("llama.attention.head_count_kv", [2, 1], "head_count_kv must be one int"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("llama.expert_used_count", 9, "expert_used_count is 9"),
        ("llama.expert_weights_scale", 2.5, "expert_weights_scale = 2.5 is not supported"),
        ("llama.attn_logit_softcapping", 50.0, "attn_logit_softcapping = 50.0 is not supported"),
        ("llama.rope.scaling.type", "longrope", "rope scaling 'longrope' is not supported"),
        ("llama.rope.dimension_count", 32, "rope.dimension_count 32 is not supported"),
    ],
)
def test_unsupported_metadata(key, value, cause, tmp_path):
    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    assert_refused(save_gguf(tmp_path / "bad.gguf", metadata | {key: value}, tensors), cause)


def test_metadata_that_changes_nothing_is_accepted(tmp_path):
    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    metadata |= {"llama.expert_group_count": 1, "llama.attention.head_count_kv": [2, 2], "quantize.note": "x"}
    assert_runs(save_gguf(tmp_path / "model.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.0.ffn_up_shexp.weight", as_tensor(np.ones((32, 256))), "is not supported"),
        ("blk.0.attn_q_norm.weight", as_tensor(np.ones(64)), "is not supported"),
        ("blk.0.ffn_norm.weight", as_tensor(np.full(256, np.nan)), "holds values that are not finite"),
        (BANK, None, "is missing"),
    ],
)
def test_a_model_that_is_partly_understood_is_refused(name, tensor, cause, tmp_path):
    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    assert_refused(save_gguf(tmp_path / "bad.gguf", metadata, tensors | {name: tensor}), f"{name} {cause}")
    assert_runs(tiny("mixtral").gguf)


def test_paths_that_are_not_models(tmp_path):
    assert_refused(tmp_path, "neither a GGUF file nor")
    assert_refused(tmp_path / "absent.gguf", "no such file")
    assert_refused("models/absent.gguf", "no such file")
    for name in ("m-Q4_K.gguf", "m-Q4_K_M.gguf"):
        (tmp_path / name).touch()
    assert_refused(tmp_path, "add :QUANT .*m-Q4_K.gguf, m-Q4_K_M.gguf")
    assert_refused(f"{tmp_path}:Q2_K", "no GGUF file is Q2_K")
