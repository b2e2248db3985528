"""The other families that benchmarks/random_gguf.py writes, at small size."""

import pytest

from onnxruntime_ep_spillway import Model
from support.harness import DEVICES, assert_close
from support.tiny_models import random_tokens, teacher_forced
from support.tools import benchmark_script


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss"])
def test_logits_are_well_scaled_and_decode_agrees_with_prefill(name, device, tmp_path):
    script, path, tokens = benchmark_script("random_gguf"), tmp_path / "small.gguf", random_tokens(40)
    script["write_model"](path, script["SMALL"], script["MODELS"][name][0])
    expected = Model(path, device="cpu").logits(tokens, 40)
    assert expected.std() == pytest.approx(2, rel=0.1)
    assert_close(teacher_forced(Model(path, device=device), tokens, 30), expected, 0.03)
