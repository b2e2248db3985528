"""Small random models of each architecture against transformers: a prefill, then decode steps."""

import copy
import shutil

import numpy as np
import onnx
import pytest
from gguf import dequantize

from onnxruntime_ep_spillway import Model, OffloadOptions
from onnxruntime_ep_spillway._opening import convert, read_header
from onnxruntime_ep_spillway.engine import session
from onnxruntime_ep_spillway.engine.requests import Scoring
from onnxruntime_ep_spillway.engine.sizes import CHUNK
from onnxruntime_ep_spillway.graph.interface import Target
from support.engine import watch_runs
from support.harness import DEVICES, F16, assert_close, relative_error
from support.tiny_models import MODELS, as_tensor, load_gguf, random_tokens, save_gguf, teacher_forced, tiny

TOKENS, PROMPT = random_tokens(60), 37
BOUNDS = {"cpu": 1e-4, "gpu": 0.03}  # FP32 and BF16
WITH_EXPERTS = [
    *("granitemoe", "mixtral", "qwen3moe", "qwen2moe", "qwen3next", "qwen35moe", "olmoe", "gpt-oss"),
    *("minimax-m2", "glm4moe", "gemma4", "deepseek3", "nemotron", "nemotron-latent", "granitehybrid"),
    *("qwen4exp", "deepseek4", "glm5"),
]


def check(name, bound, path=None, **settings):
    model = Model(path or tiny(name).gguf, **settings)
    actual, expected = teacher_forced(model, TOKENS, PROMPT), tiny(name).expected(TOKENS)
    assert_close(actual[:PROMPT], expected[:PROMPT], bound)
    assert_close(actual[PROMPT:], expected[PROMPT:], bound)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers(name, device):
    assert check(name, BOUNDS[device], device=device).device.kind == device


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_in_fp16(name):
    check(name, 0.01, device="gpu", dtype="fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_matches_transformers_offloaded(name, cpu_execution):
    offload = OffloadOptions(mode="required", device_expert_bytes="25%", cpu_execution=cpu_execution)
    statistics = check(name, BOUNDS["gpu"], device="gpu", offload=offload).statistics()
    assert statistics.misses > 0
    assert statistics.resident_bytes <= statistics.expert_bytes / 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_a_core_without_cuda_graphs_matches_too(name, monkeypatch):
    monkeypatch.setattr(session, "_CAN_CAPTURE", False)
    check(name, BOUNDS["gpu"], device="gpu")


def test_gpt_oss_limits_large_activations(tmp_path):
    large = copy.deepcopy(tiny("gpt-oss"))
    for layer in large.reference.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 6
    large.reference.save_pretrained(tmp_path)
    shutil.copy(large.folder / "tokenizer.json", tmp_path)
    convert(tmp_path, tmp_path / "large.gguf", "F32")
    actual = Model(tmp_path / "large.gguf", device="cpu").logits(TOKENS, len(TOKENS))
    assert_close(actual, large.expected(TOKENS), BOUNDS["cpu"])


def test_early_gpt_oss_files_do_not_say_that_yarn_is_not_truncated(tmp_path):
    metadata, tensors = load_gguf(tiny("gpt-oss").gguf)
    del metadata["gpt-oss.rope.scaling.yarn_truncate"]
    check("gpt-oss", BOUNDS["cpu"], save_gguf(tmp_path / "early.gguf", metadata, tensors), device="cpu")


def test_early_qwen2moe_files_give_one_size(tmp_path):
    metadata, tensors = load_gguf(tiny("qwen2moe").gguf)
    metadata |= {f"qwen2moe.{kind}feed_forward_length": None for kind in ("expert_", "expert_shared_")}
    metadata["qwen2moe.feed_forward_length"] = 256
    for name in (f"blk.{layer}.ffn_gate_inp_shexp.weight" for layer in range(2)):
        tensors[name] = as_tensor(tensors[name][2].ravel())
    check("qwen2moe", BOUNDS["cpu"], save_gguf(tmp_path / "early.gguf", metadata, tensors), device="cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weight_type", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_a_quantized_file_matches_its_decoded_weights(weight_type, device, tmp_path):
    convert(tiny("mixtral").folder, tmp_path / "packed.gguf", weight_type)
    metadata, tensors = load_gguf(tmp_path / "packed.gguf")
    assert tensors["blk.0.ffn_up_exps.weight"][0].name == weight_type
    decoded = {name: as_tensor(dequantize(data, kind)) for name, (kind, _, data) in tensors.items()}
    expected = Model(save_gguf(tmp_path / "decoded.gguf", metadata, decoded), device="cpu").logits(TOKENS, 60)
    assert_close(
        teacher_forced(Model(tmp_path / "packed.gguf", device=device), TOKENS, PROMPT), expected, 0.03
    )
    assert_close(expected, tiny("mixtral").expected(TOKENS), 0.3 if weight_type == "Q4_0" else 0.03)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama-biases", "qwen3moe"])
def test_the_order_of_tensors_does_not_matter(name, device, tmp_path):
    metadata, tensors = load_gguf(tiny(name).gguf)
    path = save_gguf(tmp_path / "sorted.gguf", metadata, dict(sorted(tensors.items())))
    check(name, BOUNDS[device], path, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_fused_gate_and_up(device, tmp_path):
    metadata, tensors = load_gguf(tiny("mixtral").gguf)
    for block in ("blk.0", "blk.1"):
        halves = [tensors.pop(f"{block}.ffn_{part}_exps.weight")[2] for part in ("gate", "up")]
        tensors[f"{block}.ffn_gate_up_exps.weight"] = as_tensor(np.concatenate(halves, axis=1))
    check("mixtral", BOUNDS[device], save_gguf(tmp_path / "fused.gguf", metadata, tensors), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_equal_experts_with_biases_match_the_dense_model(device, tmp_path):
    metadata, tensors = load_gguf(tiny("llama-biases").gguf)
    metadata |= {"llama.expert_count": 4, "llama.expert_used_count": 2}
    for block in ("blk.0", "blk.1"):
        tensors[f"{block}.ffn_gate_inp.weight"] = as_tensor(np.random.default_rng(0).normal(0, 0.1, (4, 256)))
        for part in (f"ffn_{name}.{kind}" for name in ("gate", "up", "down") for kind in ("weight", "bias")):
            copies = np.stack([tensors.pop(f"{block}.{part}")[2]] * 4)
            tensors[f"{block}.{part.replace('.', '_exps.')}"] = as_tensor(copies)
    check(
        "llama-biases", BOUNDS[device], save_gguf(tmp_path / "biased.gguf", metadata, tensors), device=device
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("length", "rows"), [(50, 1), (49, 1), (49, 20), (64, 64), (2, 2), (1, 1)])
def test_chunked_prefill(length, rows, device, monkeypatch):
    monkeypatch.setitem(CHUNK, device, 16)
    tokens, model = random_tokens(length), Model(tiny("llama").gguf, device=device, context=64)
    assert_close(model.logits(tokens, rows), tiny("llama").expected(tokens)[-rows:], BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
def test_the_cache_follows_a_sequence_that_branches(device):
    model, branch = Model(tiny("qwen3").gguf, device=device), TOKENS[:20] + random_tokens(400, seed=1)
    for tokens in (
        TOKENS[:30],
        TOKENS[:31],
        branch[:25],
        branch[:26],
        branch[:419],
        branch,
        TOKENS,
        TOKENS[:9],
    ):
        assert_close(model.logits(tokens), tiny("qwen3").expected(tokens)[-1:], BOUNDS[device])


@pytest.mark.parametrize(
    ("name", "key"), [("rope-yarn", "qwen3.rope.scaling.factor"), ("granite", "granite.attention.scale")]
)
def test_the_comparison_sees_a_dropped_setting(name, key, tmp_path):
    metadata, tensors = load_gguf(tiny(name).gguf)
    model = Model(save_gguf(tmp_path / "other.gguf", metadata | {key: None}, tensors), device="cpu")
    assert relative_error(model.logits(TOKENS, len(TOKENS)), tiny(name).expected(TOKENS)) > BOUNDS["gpu"]


@pytest.mark.parametrize(
    ("name", "nodes"), [("qwen3moe", 6), ("granitemoe", 6), ("qwen3", 8), ("qwen35moe", 10)]
)
def test_gpu_graphs_have_few_nodes_and_hold_no_matrix(name, nodes):
    model = read_header(tiny(name).gguf).build(Target(True, F16, F16)).graph().model
    assert sum(node.name.startswith("blk.0.") for node in onnx.load_from_string(model).graph.node) == nodes
    assert len(model) < 60_000


def test_a_graph_does_not_depend_on_the_context():
    short, long = (
        read_header(tiny("rope-yarn").gguf, context).build(Target(True, F16, F16)).graph()
        for context in (2, 512)
    )
    assert short == long


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_in_a_mixed_batch(name, device, monkeypatch):
    """Prompts in chunks, and single tokens after 2, 64 and 130, share each run."""
    monkeypatch.setitem(CHUNK, device, 96)
    engine, runs = Model(tiny(name).gguf, device=device)._engine, watch_runs(monkeypatch)
    texts = [random_tokens(length, seed) for seed, length in enumerate((3, 65, 131, 200, 40))]
    for text in texts[:3]:
        engine.logits(text[:-1])
    requests = [Scoring(text, rows) for text, rows in zip(texts, (1, 1, 1, 200, 40), strict=True)]
    engine.between_steps(lambda: list(map(engine.scheduler.add, requests)))
    actual = [np.concatenate(list(engine.answers(each))) for each in requests]
    assert any(len(run.pieces) == 5 for run in runs)
    expected = [tiny(name).expected(text)[-len(rows) :] for text, rows in zip(texts, actual, strict=True)]
    assert_close(np.concatenate(actual[:3]), np.concatenate(expected[:3]), BOUNDS[device])
    assert_close(np.concatenate(actual[3:]), np.concatenate(expected[3:]), BOUNDS[device])
