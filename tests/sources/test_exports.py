"""Folders in the form that onnxruntime-genai's builder writes."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from onnxruntime_ep_spillway import Model, SpillwayError
from support.genai_export import edit, export
from support.harness import BF16, DEVICES, F16, F32, assert_close
from support.tiny_models import (
    EXPORTS,
    random_tokens,
    spillway_command,
    teacher_forced,
    tiny,
)
from support.tools import command

TOKENS = random_tokens(60)
BOUNDS = {"cpu": 1e-4, "gpu": 0.01}  # FP32 and FP16


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "only_last"), [("llama", False), ("qwen3", True), ("qwen35", False)])
def test_matches_transformers(name, only_last, device, tmp_path):
    model, expected = (
        Model(export(tmp_path, name, F32 if device == "cpu" else F16, only_last), device=device),
        tiny(name).expected(TOKENS),
    )
    assert_close(teacher_forced(model, TOKENS, 37), expected, BOUNDS[device])
    assert_close(model.logits(TOKENS[:20], 3), expected[17:20], BOUNDS[device])


@pytest.mark.skipif(not EXPORTS[0], reason="needs SPILLWAY_TEST_EXPORTS")
@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: Path(folder).name)
@pytest.mark.parametrize("device", DEVICES)
def test_the_builders_own_exports_match_transformers(folder, device):
    """On the GPU, `Model` allows no node on the CPU."""
    reference = np.load(Path(folder, "reference.npz"))
    actual = teacher_forced(Model(folder, device=device, context=256), reference["tokens"].tolist(), 13)
    assert_close(actual, reference["logits"], BOUNDS["gpu"])


def test_an_export_in_fp16_runs_on_the_cpu_too(tmp_path):
    model = Model(export(tmp_path, "qwen35", F16), device="cpu")
    assert_close(teacher_forced(model, TOKENS, 37), tiny("qwen35").expected(TOKENS), BOUNDS["gpu"])


def test_a_sliding_cache_is_kept_whole(tmp_path):
    def slide(graph):
        for node in graph.node:
            if node.op_type == "GroupQueryAttention":
                node.attribute.append(helper.make_attribute("sliding_window_cache", 1))

    edit(export(tmp_path, "mistral-window"), slide)
    model, expected = Model(tmp_path, device="cpu"), tiny("mistral-window").expected(TOKENS)
    assert_close(teacher_forced(model, TOKENS, 37), expected, BOUNDS["cpu"])
    assert_close(model.logits(TOKENS[:20]), expected[19:20], BOUNDS["cpu"])


def test_the_commands(tmp_path):
    flags = ["--device", "cpu", "--prompt", "the water", "--max-tokens", 12, "--temperature", 0]
    done = spillway_command("run", export(tmp_path, "llama"), *flags)
    assert done.returncode == 0, done.stderr
    assert done.stdout == command("run", tiny("llama").gguf, *flags) != "\n"
    assert 77 in Model(tmp_path, device="cpu")._tokenizer.stops
    timed = command("bench", tmp_path, "--device", "cpu", "--prompt-tokens", 8, "--tokens", 4, "--json")
    assert json.loads(timed)["decode"]["tokens"] == 4
    with pytest.raises(SpillwayError, match="onnxruntime-genai export, which only run"):
        command("plan", tmp_path, "--gpu-memory", "8GiB")


def _embeddings_as_input(graph):
    graph.input[0].name = "inputs_embeds"
    next(node for node in graph.node if node.name == "token_embd").input[1] = "inputs_embeds"


def _paged(graph):
    for node in graph.node:
        node.op_type = node.op_type.replace("GroupQuery", "Paged")


def _weights_elsewhere(graph):
    next(tensor for tensor in graph.initializer if tensor.external_data).external_data[0].value = "../weights"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda folder: (folder / "genai_config.json").write_text("{}"),
            "genai_config.json: model is missing",
        ),
        (lambda folder: (folder / "model.onnx").unlink(), "model.onnx: No such file"),
        (lambda folder: (folder / "model.onnx").write_text("version https://git-lfs"), "model.onnx: "),
        (lambda folder: (folder / "model.onnx.data").unlink(), "model.onnx.data: No such file"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json: No such file"),
        (lambda folder: edit(folder, _embeddings_as_input), "inputs_embeds.*without exclude_embeds"),
        (lambda folder: edit(folder, _paged), "only exports whose attention is GroupQueryAttention"),
        (lambda folder: edit(folder, _weights_elsewhere), "weights is outside the folder"),
    ],
)
def test_what_cannot_run_is_named(damage, cause, tmp_path):
    damage(export(tmp_path, "llama"))
    with pytest.raises(SpillwayError, match=f"{tmp_path.name}: .*{cause}"):
        Model(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("dtype", "settings", "cause"),
    [
        (BF16, {"device": "cpu"}, "the export is bf16, but the CPU runs fp32 or fp16"),
        pytest.param(F32, {"device": "gpu"}, "the export is fp32, but the GPU", marks=pytest.mark.gpu),
        (F32, {"device": "cpu", "dtype": "bf16"}, "dtype is 'bf16', but the export is fp32"),
        (F32, {"device": "cpu", "context": 513}, "context is 513, but must be 2 to 512"),
    ],
)
def test_settings_that_the_export_does_not_allow(dtype, settings, cause, tmp_path):
    with pytest.raises(SpillwayError, match=cause):
        Model(export(tmp_path, "llama", dtype), **settings)
