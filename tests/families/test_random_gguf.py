"""The generated Qwen3-30B-A3B of benchmarks/random_gguf.py. SPILLWAY_TEST_FULL_SIZE=1 writes all 18.6 GB."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions
from onnxruntime_ep_spillway.sources.gguf_file import read_gguf
from support.harness import assert_close, relative_error
from support.tiny_models import random_tokens, spillway_command, teacher_forced

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "random_gguf.py"
FULL_SIZE = pytest.mark.skipif(
    os.environ.get("SPILLWAY_TEST_FULL_SIZE") != "1", reason="set SPILLWAY_TEST_FULL_SIZE=1"
)


@pytest.fixture
def path(request, tmp_path):
    file = tmp_path / "random.gguf"
    subprocess.run(
        [sys.executable, SCRIPT, file, *(["--small"] if request.param == "small" else [])], check=True
    )
    yield file
    file.unlink()


@pytest.mark.parametrize("path", ["small"], indirect=True)
def test_the_small_model_is_well_scaled_and_generates(path):
    tensors = read_gguf(path).tensors
    assert {tensor.type.name for tensor in tensors.values()} == {"F32", "Q4_K", "Q6_K"}
    for name in ("blk.0.attn_v.weight", "blk.0.ffn_up_exps.weight"):
        values = tensors[name].decode()
        assert values.std() == pytest.approx(256**-0.5, rel=0.05)
        assert abs(values.mean()) < values.std() / 100
    model = Model(path, device="cpu")
    assert model.logits(random_tokens(20), 20).std() == pytest.approx(2, rel=0.1)
    assert len("".join(model.generate("Why is the sky blue?", max_tokens=16, seed=0)).split()) > 8


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["small", pytest.param("full", marks=FULL_SIZE)], indirect=True)
def test_offloaded_logits_are_those_of_the_resident_model(path):
    prompt = "Why is the sky blue? " * 20
    for flags in (["--offload", "disabled"], ["--offload", "required", "--device-expert-bytes", "25%"]):
        done = spillway_command(
            "run", path, "--device", "gpu", "--prompt", prompt, "--max-tokens", 256, "--seed", 0, *flags
        )
        print(*flags, done.stderr.strip())
        assert done.returncode == 0, done.stderr
        assert done.stdout.strip()

    tokens = random_tokens(300, vocabulary=read_gguf(path).tensors["output.weight"].shape[0])
    resident = teacher_forced(Model(path, device="gpu", offload=OffloadOptions(mode="disabled")), tokens, 256)
    model = Model(path, device="gpu", offload=OffloadOptions(mode="required", device_expert_bytes="25%"))
    offloaded = teacher_forced(model, tokens, 256)
    for phase, rows in (("prefill", np.s_[:256]), ("decode", np.s_[256:])):
        print(f"{phase}: relative L2 {relative_error(offloaded[rows], resident[rows]):.4f}")
        assert_close(offloaded[rows], resident[rows], 0.03)
    assert model.statistics().misses > 0
