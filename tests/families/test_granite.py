"""The real granite model, against transformers in FP32, llama.cpp, and a float64 formula."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxruntime_ep_spillway import Attachment, Model, OffloadOptions
from onnxruntime_ep_spillway._opening import convert, find, find_gguf
from onnxruntime_ep_spillway.engine.session import choose_dtypes
from onnxruntime_ep_spillway.graph.builder import Builder
from onnxruntime_ep_spillway.graph.interface import Target
from onnxruntime_ep_spillway.graph.values import Value
from onnxruntime_ep_spillway.layers.experts import Experts
from onnxruntime_ep_spillway.layers.stream import Residual
from onnxruntime_ep_spillway.provider import choose_device
from onnxruntime_ep_spillway.sources.checks import Fields
from onnxruntime_ep_spillway.sources.gguf_file import read_gguf
from support.harness import DEVICES, F32, assert_close, open_session, run
from support.tiny_models import spillway_command, teacher_forced

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "granite-reference.json").read_text())
GRANITE = REFERENCE["model"]
GPL = Path("/usr/share/common-licenses/GPL-3")
LLAMA_CPP_PERPLEXITY = 2.098  # of its own Q8_0 file, on GPL, 4 chunks of 512

# A GGUF file holding the router and experts of blk.0, for a machine that cannot download the model.
LAYER_FILE = os.environ.get("SPILLWAY_TEST_LAYER")
Q4_K_M_FILE = os.environ.get("SPILLWAY_TEST_Q4_K_M")  # the whole model, from llama-quantize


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
    convert(find(GRANITE).path, whole, "BF16")
    subprocess.run(["llama-quantize", whole, small, "Q4_K_M"], check=True, capture_output=True)
    whole.unlink()
    assert {tensor.type.name for tensor in read_gguf(small).tensors.values()} == {"F32", "Q4_K", "Q6_K"}
    assert agreement(Model(small)) >= 0.85  # llama.cpp reaches 0.92


@pytest.mark.gpu
@pytest.mark.skipif(not Q4_K_M_FILE, reason="needs SPILLWAY_TEST_Q4_K_M")
def test_the_gpus_default_decode_stays_near_the_cpu_devices():
    """The mean KL divergence, over the reference's replies and over a page of prose and code."""
    from pydoc_data.topics import topics

    models = [Model(Q4_K_M_FILE, device=device) for device in ("cpu", "gpu")]
    texts = [
        (case["prompt_ids"] + case["continuation_ids"], len(case["prompt_ids"]))
        for case in REFERENCE["cases"]
    ]
    divergences = []
    for tokens, prompt in [*texts, (models[0].encode(topics["calls"])[:512], 64)]:
        logits = [teacher_forced(model, tokens, prompt)[prompt:].astype(np.float64) for model in models]
        exact, rounded = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in logits)
        divergences += list((np.exp(exact) * (exact - rounded)).sum(axis=1))
    print(f"KL divergence: {np.mean(divergences):.5f} over {len(divergences)} tokens")
    assert np.mean(divergences) <= 0.0006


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
    file, dtype = read_gguf(find_gguf(source)), choose_dtypes(device)[0]
    parts = ("norm", "gate_inp", "gate_exps", "up_exps", "down_exps")
    weights = {part: file.tensors[f"blk.0.ffn_{part}.weight"].decode() for part in parts}
    g = Builder(file.tensors, Target(device == "gpu", dtype, dtype))
    start = Value(g.input("residual", F32, "rows", 1024), 1024)
    x = Residual(g, Fields({"attention.layer_norm_rms_epsilon": 1e-6}), start).norm("blk.0.ffn_norm")
    sizes = Fields({"expert_count": 32, "expert_used_count": 8, "feed_forward_length": 512})
    outputs = {Experts(g, sizes)("blk.0", x).name: (dtype, None), "blk.0.ffn_gate_inp": (F32, None)}
    model, folder, _ = g.serialize(g.needed_for(outputs), outputs)
    offload = OffloadOptions(mode="required", device_expert_bytes=budget) if budget else OffloadOptions()
    config = offload.entries() | {
        "session.model_external_initializers_file_folder_path": folder,
        "ep.spillway.session_id": f"layer {device} {budget}",
    }
    session = open_session(onnx.load_from_string(model), device, config)

    for rows in (1, 5, 200, 1):
        residual = np.random.default_rng(rows).normal(size=(rows, 1024)).astype(F32)
        exact = residual / np.sqrt((residual**2).mean(axis=1, keepdims=True) + 1e-6) * weights["norm"]
        actual, scores = run(session, {"residual": residual})
        assert_close(scores, exact @ weights["gate_inp"].T, 0.01 if rows > 64 else 1e-5)
        # Routed by the scores as they are, which settle near ties.
        values = exact.astype(dtype).astype(np.float64)
        assert_close(actual, experts_formula(weights, values, scores.astype(np.float64), used=8), 0.02)
    assert (
        Attachment(choose_device(device), config["ep.spillway.session_id"]).statistics().misses > 0
    ) == bool(budget)
