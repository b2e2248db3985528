"""Tiny models with transformers' recorded logits, as safetensors and as llama.cpp's converter wrote them."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model
from onnxruntime_ep_spillway._opening import convert
from support.harness import DEVICES, assert_close
from support.tiny_models import teacher_forced

NAMES = ["gpt-oss", "qwen35moe", "qwen3moe"]
BOUNDS = {"cpu": 1e-4, "gpu": 0.03}  # FP32 and BF16


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    with tarfile.open(Path(__file__).parents[1] / "data" / "families.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("writer", ["llama.cpp", "spillway"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_the_record(name, writer, device, families, tmp_path):
    path, expected = families / name / "converted" / "model.gguf", np.load(families / name / "expected.npz")
    if writer == "spillway":
        convert(families / name, path := tmp_path / "model.gguf", "F32")
    actual = teacher_forced(Model(path, device=device), expected["tokens"].ravel().tolist(), 70)
    assert_close(actual, expected["logits"], BOUNDS[device])
