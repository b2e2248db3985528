"""Tiny models with transformers' recorded logits, as safetensors and as llama.cpp's converter wrote them."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model
from onnxruntime_ep_spillway._opening import convert
from support.harness import assert_close, relative_error
from support.tiny_models import teacher_forced

NAMES = [
    *("deepseek2", "gemma4", "glm4moe", "gpt-oss", "granitehybrid", "minimax-m2", "nemotron_h_moe"),
    *("qwen2", "qwen35moe", "qwen3moe"),
]
WITHOUT_A_FILE = ["deepseek4", "glm5-next", "qwen4exp"]  # of llama.cpp's


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for path in (Path(__file__).parents[1] / "data").glob("*families.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return folder


def run_recorded(folder, path=None, **settings):
    """Our logits, and transformers'."""
    record = np.load(folder / "expected.npz")
    model = Model(path or folder / "converted" / "model.gguf", **settings)
    return teacher_forced(model, record["tokens"].ravel().tolist(), 70), record["logits"]


@pytest.mark.parametrize(
    ("device", "dtype", "bound"),
    [("cpu", "fp32", 1e-4), pytest.param("gpu", "fp16", 0.003, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(
    ("name", "writer"),
    [*((name, "llama.cpp") for name in NAMES), *((name, "spillway") for name in NAMES + WITHOUT_A_FILE)],
)
def test_matches_the_record(name, writer, device, dtype, bound, families, tmp_path):
    path = tmp_path / "model.gguf" if writer == "spillway" else None
    if path:
        convert(families / name, path, "F32")
    assert_close(*run_recorded(families / name, path, device=device, dtype=dtype), bound)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_matches_the_record_in_bf16_but_where_a_route_flips(name, families):
    """Its rounding can swap two experts of close scores, which moves the logits of a few tokens."""
    errors = np.array(list(map(relative_error, *run_recorded(families / name, device="gpu"))))
    assert np.isfinite(errors).all()
    assert np.median(errors) <= 0.015
    assert np.mean(errors <= 0.03) >= 0.8
