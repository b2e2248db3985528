"""Folders in the form that onnxruntime-genai's builder writes, made here from the loader's own graphs."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway.families.header import read_header
from onnxruntime_ep_spillway.graph.decoder import build_graph
from onnxruntime_ep_spillway.graph.nodes import Target
from support.harness import BF16, DEVICES, F16, F32, assert_close
from support.tiny_models import (
    CONTEXT,
    EXPORTS,
    VOCABULARY,
    random_tokens,
    spillway_command,
    teacher_forced,
    tiny,
)
from support.tools import command

TOKENS = random_tokens(60)
BOUNDS = {"cpu": 1e-4, "gpu": 0.01}  # FP32 and FP16
PARTS = {"key": "keys", "value": "values", "conv": "history", "recurrent": "state"}


def _take_a_mask(graph, only_last):
    """Lengths come from a mask, positions are an input, and the head sees every token or the last."""
    node, declare = helper.make_node, helper.make_tensor_value_info
    graph.initializer.remove(next(tensor for tensor in graph.initializer if tensor.name == "context"))
    for name, value in {"one": 1, "[1]": [1], "last": -1}.items():
        graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
    nodes = [
        node("ReduceSum", ["attention_mask", "[1]"], ["lengths"], keepdims=0),
        node("Sub", ["lengths", "[1]"], ["ends"]),
        node("Cast", ["ends"], ["seqlens_k"], to=TensorProto.INT32),
        node("Shape", ["attention_mask"], ["sizes"]),
        node("Gather", ["sizes", "one"], ["size"]),
        node("Cast", ["size"], ["total"], to=TensorProto.INT32),
    ]
    for each in graph.node:
        each.input[:] = ["input_ids" if name == "tokens" else name for name in each.input]
        if each.op_type == "GroupQueryAttention":
            each.input[5:10] = ["seqlens_k", "total", "cosines", "sines", "position_ids"]
        if each.name != "wanted":
            nodes.append(each)
        elif only_last:
            nodes.append(node("Gather", [each.input[0], "last"], ["final"], axis=1))
            nodes.append(node("Unsqueeze", ["final", "[1]"], ["every"]))
        else:
            nodes.append(node("Identity", [each.input[0]], ["every"]))
        each.input[:] = ["every" if name == "wanted" else name for name in each.input]

    inputs = [declare(name, TensorProto.INT64, ["batch", "length"]) for name in ("input_ids", "position_ids")]
    inputs += [declare("attention_mask", TensorProto.INT64, ["batch", "total"]), *graph.input[3:]]
    for value in [*inputs[3:], *graph.output[1:]]:
        dims = value.type.tensor_type.shape.dim
        dims[0].dim_param = "batch"
        if ".keys" in value.name or ".values" in value.name:
            dims[2].dim_param, dims[3].dim_param = "total" if ".out" in value.name else "past", "width"
    return helper.make_graph(nodes, "export", inputs, graph.output, graph.initializer)


def export(folder, name, dtype=F32, only_last=False):
    """Its weights are a link, as in a hub's cache."""
    header = read_header(tiny(name).gguf)
    built = build_graph(header.config, header.tensors, Target(dtype), CONTEXT)
    model = onnx.load_from_string(built.model)
    model.graph.CopyFrom(_take_a_mask(model.graph, only_last))
    for tensor in model.graph.initializer:
        for location in tensor.external_data[:1]:
            location.value = "model.onnx.data"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "model.onnx.data").symlink_to(header.path)
    for file in tiny(name).folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    decoder = {
        "filename": "model.onnx",
        "head_size": header.config.head_size,
        "num_hidden_layers": header.config.layers,
        "inputs": {f"past_{kind}_names": f"blk.%d.{part}" for kind, part in PARTS.items()},
        "outputs": {f"present_{kind}_names": f"blk.%d.{part}.out" for kind, part in PARTS.items()}
        | {"logits": "logits"},
    }
    settings = {
        "context_length": CONTEXT,
        "vocab_size": VOCABULARY,
        "eos_token_id": [2, 77],
        "decoder": decoder,
    }
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    return folder


def edit(folder, change):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    change(model.graph)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "only_last"), [("llama", False), ("granite", True), ("qwen35moe", False)])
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
    model = Model(export(tmp_path, "qwen35moe", F16), device="cpu")
    assert_close(teacher_forced(model, TOKENS, 37), tiny("qwen35moe").expected(TOKENS), BOUNDS["gpu"])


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
