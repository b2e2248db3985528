"""The other families that benchmarks/random_gguf.py writes, at small size."""

import math

import pytest

from onnxruntime_ep_spillway import Model
from support.harness import DEVICES, assert_close
from support.tiny_models import random_tokens, teacher_forced
from support.tools import benchmark_script


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["qwen3.5", "gpt-oss", "gemma4", "glm-flash", "nemotron", "flash-next", "deepseek4", "glm5"]
)
def test_logits_are_well_scaled_and_decode_agrees_with_prefill(name, device, tmp_path):
    script, path, tokens = benchmark_script("random_gguf"), tmp_path / "small.gguf", random_tokens(40)
    script["write_model"](path, script["SMALL"], name)
    expected = Model(path, device="cpu").logits(tokens, 40)
    assert expected.std() == pytest.approx(2, rel=0.1)
    assert_close(teacher_forced(Model(path, device=device), tokens, 30), expected, 0.03)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3", 30.5),
        ("qwen3.5", 34.7),
        ("gpt-oss", 20.9),
        ("gemma4", 25.2),
        ("glm-flash", 29.9),
        ("nemotron", 31.6),
        ("flash-next", 125.7 + 0.5),  # and a hundredth of the table
        ("deepseek4", 284.3),
        ("glm5", 320.8 - 7.45),  # without its layer for prediction
    ],
)
def test_the_full_shape_has_the_published_number_of_weights(name, billions):
    """Without parts for images and for drafting. Gemma's published model has no output matrix of its own."""
    script = benchmark_script("random_gguf")
    _, tensors = script["describe"](name, script["MODELS"][name][1])
    counted = [shape for key, (_, shape, _) in tensors.items() if (name, key) != ("gemma4", "output.weight")]
    assert sum(map(math.prod, counted)) / 1e9 == pytest.approx(billions, abs=0.06)


@pytest.mark.parametrize("name", ["qwen3.5", "glm-flash", "flash-next", "deepseek4", "glm5"])
def test_a_layer_for_prediction_may_be_added(name, tmp_path):
    script, path = benchmark_script("random_gguf"), tmp_path / "small.gguf"
    script["write_model"](path, script["SMALL"], name, mtp=True)
    assert Model(path, device="cpu", draft="mtp").logits(random_tokens(9)).std() == pytest.approx(2, rel=0.2)
