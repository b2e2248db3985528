"""The real granite model, against transformers in FP32, llama.cpp, and a float64 formula."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions
from onnxruntime_ep_spillway.engine.decoder import choose_target, open_session
from onnxruntime_ep_spillway.graph.decoder import add_experts
from onnxruntime_ep_spillway.graph.nodes import Nodes, serialize
from onnxruntime_ep_spillway.provider import choose_device
from onnxruntime_ep_spillway.sources.convert import convert
from onnxruntime_ep_spillway.sources.gguf_file import read_gguf
from onnxruntime_ep_spillway.sources.locate import find_gguf, locate
from support.harness import DEVICES, assert_close, run
from support.tiny_models import spillway_command, teacher_forced

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "granite-reference.json").read_text())
GRANITE = REFERENCE["model"]
GPL = Path("/usr/share/common-licenses/GPL-3")
LLAMA_CPP_PERPLEXITY = 2.098  # of its own Q8_0 file, on GPL, 4 chunks of 512

# A GGUF file holding the router and experts of blk.0, for a machine that cannot download the model.
LAYER_FILE = os.environ.get("SPILLWAY_TEST_LAYER")


def agreement(model):
    """The share of steps at which the likeliest token is the reference's."""
    agreed = []
    for case in REFERENCE["cases"]:
        prompt, continuation = case["prompt_ids"], case["continuation_ids"]
        logits = teacher_forced(model, prompt + continuation[:-1], len(prompt))
        agreed += list(logits[len(prompt) - 1 :].argmax(axis=1) == continuation)
    print(f"agreement: {sum(agreed)} of {len(agreed)}")
    return np.mean(agreed)


@pytest.mark.real_model
@pytest.mark.parametrize("device", DEVICES)
def test_q8_0_follows_the_reference(device):
    assert agreement(Model(GRANITE, device=device)) >= 0.95


@pytest.mark.real_model
def test_the_command_answers():
    system, user = (message["content"] for message in REFERENCE["cases"][0]["messages"])
    done = spillway_command(
        "run", GRANITE, "--system", system, "--prompt", user, "--temperature", 0, "--max-tokens", 8
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == "The capital of France is Paris.\n"
    assert f"prompt: {len(REFERENCE['cases'][0]['prompt_ids'])} tokens" in done.stderr


@pytest.mark.real_model
@pytest.mark.skipif(not GPL.exists(), reason=f"needs {GPL}")
def test_perplexity_is_that_of_llama_cpp():
    done = spillway_command("perplexity", GRANITE, GPL, "--context", 512, "--chunks", 4)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert float(done.stdout.split()[-1]) == pytest.approx(LLAMA_CPP_PERPLEXITY, rel=0.02)


@pytest.mark.real_model
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
def test_a_q4_k_m_file_from_llama_quantize(tmp_path):
    whole, small = tmp_path / "bf16.gguf", tmp_path / "q4_k_m.gguf"
    convert(locate(GRANITE).path, whole, "BF16")
    subprocess.run(["llama-quantize", whole, small, "Q4_K_M"], check=True, capture_output=True)
    whole.unlink()
    assert {tensor.type.name for tensor in read_gguf(small).tensors.values()} == {"F32", "Q4_K", "Q6_K"}
    assert agreement(Model(small)) >= 0.85  # llama.cpp reaches 0.92


def experts_formula(weights, values, scores, used):
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, :used]
    shares = np.exp(np.take_along_axis(scores, chosen, axis=1))
    shares /= shares.sum(axis=1, keepdims=True)
    result = np.zeros_like(values)
    for expert in np.unique(chosen):
        rows, ranks = np.nonzero(chosen == expert)
        gate, up = (values[rows] @ weights[f"{part}_exps"][expert].T for part in ("gate", "up"))
        gated = gate / (1 + np.exp(-gate)) * up
        result[rows] += shares[rows, ranks, None] * (gated @ weights["down_exps"][expert].T)
    return result


@pytest.mark.parametrize("source", [LAYER_FILE or pytest.param(GRANITE, marks=pytest.mark.real_model)])
@pytest.mark.parametrize(
    ("device", "budget"),
    [("cpu", None), *(pytest.param("gpu", b, marks=pytest.mark.gpu) for b in (None, "25%"))],
)
def test_a_real_layer_matches_the_formula(source, device, budget):
    tensors, target = read_gguf(find_gguf(source)).tensors, choose_target(device)
    parts = ("norm", "gate_inp", "gate_exps", "up_exps", "down_exps")
    weights = {part: tensors[f"blk.0.ffn_{part}.weight"].decode() for part in parts}
    graph = Nodes(tensors, target)
    outputs = [add_experts(graph, "blk.0", "x", used=8, normalize=True), "blk.0.ffn_gate_inp"]
    inputs = {"x": (graph.element_type, [1, "rows", 1024])}
    model = serialize(graph, inputs, dict.fromkeys(outputs, (graph.element_type, None)))
    offload = OffloadOptions(mode="required", device_expert_bytes=budget) if budget else OffloadOptions()
    session, attachment = open_session(model, graph.folder, choose_device(device), offload, capture=False)

    for rows in (1, 5, 200, 1):
        values = (np.random.default_rng(rows).normal(size=(1, rows, 1024)) * weights["norm"]).astype(
            target.dtype
        )
        actual, scores, values = (a[0].astype(np.float64) for a in (*run(session, {"x": values}), values))
        assert_close(scores, values @ weights["gate_inp"].T, 0.01)
        # Routed by the rounded scores, which settle near ties.
        assert_close(actual, experts_formula(weights, values, scores, used=8), 0.02)
    assert (attachment.statistics().misses > 0) == bool(budget)
