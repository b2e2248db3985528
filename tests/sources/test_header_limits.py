"""Headers and JSON files past the limits, odd numbers in a header, and names that are not UTF-8."""

import os
import random
import shutil
import struct
import sys
import time
import tracemalloc

import numpy as np
import pytest
from gguf import GGUFValueType, GGUFWriter

from onnxruntime_ep_spillway import Model, SpillwayError
from support.harness import DEVICES, assert_close
from support.tiny_models import load_gguf, random_tokens, spillway_command, tiny

TOKENS = random_tokens(8)
MIB = 2**20


def text(value):
    return struct.pack("<Q", len(value)) + value


def string_field(key, length):
    """A field is its bytes, and how many zeros follow them."""
    return text(key) + struct.pack("<IQ", GGUFValueType.STRING, length), length


def array_field(key, kind, count, size):
    return text(key) + struct.pack("<IIQ", GGUFValueType.ARRAY, kind, count), count * size


def write_header(path, fields, keys=None, tensors=0):
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys or len(fields)))
        for start, zeros in fields:
            file.write(start)
            file.seek(zeros, os.SEEK_CUR)
        file.truncate(file.tell() + 32)
    return path


def assert_quickly_refused(source, cause):
    start = time.process_time()
    with pytest.raises(SpillwayError, match=cause):
        Model(source, device="cpu")
    assert time.process_time() - start < 5


def many(field, count, *arguments):
    return [field(b"general.x%d" % number, *arguments) for number in range(count)]


@pytest.mark.parametrize(
    ("fields", "counts", "cause"),
    [
        (many(string_field, 1, 60 * 10**6), {}, "general.x0 has a string of 60,000,000 bytes"),
        (many(string_field, 100, 30 * MIB), {}, "limit of 67,108,864 bytes"),
        (many(array_field, 1, GGUFValueType.FLOAT32, 2**26, 4), {}, "general.x0 has 67,108,864 entries"),
        (many(array_field, 500, GGUFValueType.FLOAT32, MIB, 4), {}, "limit of 3,000,000 values"),
        (many(array_field, 500, GGUFValueType.STRING, MIB, 8), {}, "limit of 3,000,000 values"),
        (many(array_field, 1, GGUFValueType.ARRAY, 1000, 12), {}, "general.x0 is an array of arrays"),
        ([string_field(b"k" * 10**5, 1)], {}, "a key has a string of 100,000 bytes"),
        ([], {"keys": MIB}, "limit of 65,536 keys"),
        ([], {"tensors": MIB}, "limit of 65,536 tensors"),
    ],
)
def test_a_header_past_a_limit(fields, counts, cause, tmp_path):
    assert_quickly_refused(write_header(tmp_path / "large.gguf", fields, **counts), cause)


def test_shards_share_the_limits(tmp_path):
    for index in range(9):
        place = {b"split.no": index, b"split.count": 9}
        fields = [(text(key) + struct.pack("<II", GGUFValueType.UINT32, n), 0) for key, n in place.items()]
        path = write_header(
            tmp_path / f"m-{index + 1:05}-of-00009.gguf", fields + many(string_field, 1, 30 * MIB)
        )
    assert_quickly_refused(path, "limit of 67,108,864 bytes")


@pytest.mark.parametrize(
    ("start", "middle", "count", "cause"),
    [
        ('{"a": ', "[", 10**5, "nested more than 64 deep"),
        ('{"a": ' + "[" * 64 + "]" * 64, "}", 1, "nested more than 64 deep"),
        ('{"a": [', "{},", 2 * 10**7, "limit of 3,000,000 values"),
        ('{"a": "', "x", 7 * 10**7, "limit of 67,108,864 bytes"),
    ],
    ids=["endless", "deep", "many", "long"],
)
def test_json_past_a_limit(start, middle, count, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    (folder / "config.json").write_text(start + middle * count)
    tracemalloc.start()
    try:
        assert_quickly_refused(folder, f"config.json: .*{cause}")
        assert tracemalloc.get_traced_memory()[1] < 200 * MIB
    finally:
        tracemalloc.stop()


ODD = [
    *((GGUFValueType.UINT64, value) for value in (0, 1, 2**31 - 1, 2**32 - 1, 2**64 - 1)),
    *((GGUFValueType.FLOAT64, value) for value in (-1.0, 1e-29, 1e29, 1e308, float("inf"), float("nan"))),
    *((GGUFValueType.ARRAY, value) for value in ([0], [0, 0, 0], [1.5], ["x"])),
    (GGUFValueType.INT64, -(2**63)),
    (GGUFValueType.BOOL, True),
    (GGUFValueType.STRING, "x"),
]


def save_with_field(path, metadata, tensors, odd_key, odd_kind, odd_value):
    writer = GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key not in ("general.architecture", odd_key):
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    writer.add_key_value(odd_key, odd_value, odd_kind)
    for name, (_, _, data) in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["granitemoe-shared", "gpt-oss", "qwen35"])
def test_an_odd_value_under_any_key_runs_or_gives_our_error(name, tmp_path):
    (metadata, tensors), refusals = load_gguf(tiny(name).gguf), 0
    prefix = metadata["general.architecture"]
    keys = [key for key in metadata if key.startswith(prefix)]
    keys += [f"{prefix}.rope.scaling.{key}" for key in ("attn_factor", "factor", "yarn_beta_slow")]
    for key, odd in random.Random(name).sample([(key, odd) for key in keys for odd in ODD], 40):
        path = save_with_field(tmp_path / "odd.gguf", metadata, tensors, key, *odd)
        try:
            assert np.isfinite(Model(path, device="cpu").logits(TOKENS)).all(), (key, odd)
        except SpillwayError:
            refusals += 1
    assert 0 < refusals < 40


latin_1 = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")


@latin_1
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [b"mod\xe8le.gguf", b"mod\xe8les/model.gguf", b"\xe8" * 200])
def test_a_name_in_latin_1(name, device, tmp_path):
    path = tmp_path / os.fsdecode(name)
    path.parent.mkdir(exist_ok=True)
    shutil.copy(tiny("mixtral").gguf, path)
    actual = Model(path, device=device).logits(TOKENS, len(TOKENS))
    assert_close(actual, tiny("mixtral").expected(TOKENS), 1e-4 if device == "cpu" else 0.03)


@latin_1
def test_the_plan_of_a_file_named_in_latin_1(tmp_path):
    path = shutil.copy(tiny("mixtral").gguf, tmp_path / os.fsdecode(b"mod\xe8le.gguf"))
    result = spillway_command("plan", path, "--gpu-memory", "8GiB", PYTHONIOENCODING="utf-8")
    assert result.stdout.startswith("mod\ufffdle: 2 layers"), result.stderr
