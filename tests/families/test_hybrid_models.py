"""Models with Gated DeltaNet layers: their states, the forms of their files, and the tools on them."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import convert, open_tokenizer, read_header
from onnxruntime_ep_spillway.engine.sizes import CHUNK
from onnxruntime_ep_spillway.tools.traces import read_trace
from support.harness import DEVICES, assert_close
from support.instruction_sets import AVAILABLE
from support.tiny_models import (
    TEMPLATE,
    TEXT,
    as_tensor,
    load_gguf,
    random_tokens,
    save_gguf,
    teacher_forced,
    tiny,
)
from support.tools import command

NAMES = ["qwen3next", "qwen35moe"]
TOKENS = random_tokens(60)
BOUNDS = {"cpu": 1e-4, "gpu": 0.03}  # FP32 and BF16


def check(name, path, device="cpu"):
    actual = teacher_forced(Model(path, device=device), TOKENS, 50)
    assert_close(actual, tiny(name).expected(TOKENS), BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("chunk", "length", "rows"), [(2, 7, 7), (16, 49, 20), (150, 303, 303)])
def test_chunked_prefill(chunk, length, rows, name, device, monkeypatch):
    monkeypatch.setitem(CHUNK, device, chunk)
    tokens, model = random_tokens(length), Model(tiny(name).gguf, device=device)
    assert_close(model.logits(tokens, rows), tiny(name).expected(tokens)[-rows:], BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
def test_a_later_turn_resumes_before_the_reply_that_the_template_rewrote(device, tmp_path):
    metadata, tensors = load_gguf(tiny("qwen35moe").gguf)
    metadata["tokenizer.chat_template"] = TEMPLATE + "<think>\n"
    model = Model(save_gguf(tmp_path / "thinks.gguf", metadata, tensors), device=device)
    messages, prompts = [], [0]
    for question in ("the water that the dam can't hold", "the river", "the flood"):
        messages.append({"role": "user", "content": question})
        reply = "".join(model.generate(messages, max_tokens=5, temperature=0))
        assert model.usage.reused_tokens == max(prompts[-1] - 8, 0)
        prompts.append(model.usage.reused_tokens + model.usage.prefill_tokens)
        messages.append({"role": "assistant", "content": reply})


@pytest.mark.parametrize("device", DEVICES)
def test_each_chunk_of_a_perplexity_starts_afresh(device):
    model = Model(tiny("qwen35moe").gguf, device=device, context=16)
    tokens, losses = model.encode(TEXT), []
    for chunk in (tokens[:16], tokens[16:32], tokens[32:48]):
        logits = tiny("qwen35moe").expected(chunk).astype(np.float64)
        losses += [np.log(np.exp(logits[n]).sum()) - logits[n, chunk[n + 1]] for n in range(8, 15)]
    assert model.perplexity(TEXT, 3) == pytest.approx(np.exp(np.mean(losses)), rel=BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
def test_early_qwen3next_files_keep_the_projection_of_transformers(device, tmp_path):
    metadata, tensors = load_gguf(tiny("qwen3next").gguf)
    for n in (0, 2):
        whole = tiny("qwen3next").reference.model.layers[n].linear_attn.in_proj_qkvz.weight
        tensors |= {f"blk.{n}.attn_qkv.weight": None, f"blk.{n}.attn_gate.weight": None}
        tensors[f"blk.{n}.ssm_in.weight"] = as_tensor(whole.detach().numpy())
    check("qwen3next", save_gguf(tmp_path / "early.gguf", metadata, tensors), device)


def test_a_file_with_a_draft_layer_and_only_an_interval(tmp_path):
    metadata, tensors = load_gguf(tiny("qwen35moe").gguf)
    changes = {"block_count": 4, "nextn_predict_layers": 1, "full_attention_interval": 2}
    changes |= dict.fromkeys(("attention.recurrent_layers", "feed_forward_length", "vocab_size"))
    metadata |= {f"qwen35moe.{key}": value for key, value in changes.items()}
    tensors |= {name.replace("blk.1.", "blk.3."): t for name, t in tensors.items()}
    tensors["blk.3.nextn.eh_proj.weight"] = as_tensor(np.ones((256, 512)))
    path = save_gguf(tmp_path / "drafts.gguf", metadata, tensors)
    check("qwen35moe", path)
    plans = [
        command("plan", each, "--gpu-memory", "8GiB").split(":", 1)[1]
        for each in (path, tiny("qwen35moe").gguf)
    ]
    assert plans[0] == plans[1]


def test_the_text_model_is_taken_from_one_that_also_sees(tmp_path):
    text = tiny("qwen35moe")
    for file in text.folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    inner = json.loads((text.folder / "config.json").read_text())
    inner["rope_parameters"] |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    outer = {"model_type": "qwen3_5_moe", "text_config": inner, "vision_config": {"depth": 1}}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    tensors = {
        re.sub(r"^model\.", "model.language_model.", name): values.numpy()
        for name, values in text.reference.state_dict().items()
    }
    tensors |= {
        name: np.ones((4, 4), np.float32) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")
    }
    save_file(tensors, tmp_path / "model.safetensors")
    convert(tmp_path, tmp_path / "text.gguf", "F32")
    check("qwen35moe", tmp_path / "text.gguf")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_a_quantized_conversion(name, device, tmp_path):
    convert(tiny(name).folder, tmp_path / "packed.gguf", "Q8_0")
    actual = teacher_forced(Model(tmp_path / "packed.gguf", device=device), TOKENS, 50)
    assert_close(actual, tiny(name).expected(TOKENS), 0.04)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("ssm.group_count", 4, "6 value heads cannot share 4 key heads"),
        ("ssm.inner_size", 96, "inner_size must be 384"),
        ("ssm.conv_kernel", 3, r"ssm_conv1d.weight has shape \[640, 4\]"),
        ("attention.recurrent_layers", [True], "1 entries for 3 layers"),
        ("attention.recurrent_layers", [True] * 3, "no attention layer"),
        ("attention.recurrent_layers", [True, False, False], r"blk.2.attn_qkv.weight has shape \[640, 256\]"),
        ("nextn_predict_layers", 3, "nextn_predict_layers is 3"),
        ("rope.dimension_count", 24, "dimension_count 24 is not supported"),
    ],
)
def test_unsupported_metadata(key, value, cause, tmp_path):
    metadata, tensors = load_gguf(tiny("qwen3next").gguf)
    with pytest.raises(SpillwayError, match=cause):
        Model(save_gguf(tmp_path / "bad.gguf", metadata | {f"qwen3next.{key}": value}, tensors), device="cpu")


def test_a_state_that_would_grow_is_refused(tmp_path):
    metadata, tensors = load_gguf(tiny("qwen3next").gguf)
    tensors["blk.2.ssm_a"] = as_tensor(np.ones(6))
    with pytest.raises(SpillwayError, match=r"blk\.2\.ssm_a must be negative"):
        Model(save_gguf(tmp_path / "bad.gguf", metadata, tensors), device="cpu")


def test_the_plan_counts_what_a_model_allocates():
    path = tiny("qwen35moe").gguf
    text = command("plan", path, "--gpu-memory", "8GiB", "--context", 512, "--sequences", 3)
    rows = dict(re.findall(r"^  (\S.*?) +([\d.]+) MiB", text, re.MULTILINE))
    # Of the one layer with attention: each sequence's context and a page.
    assert float(rows["KV cache"]) == pytest.approx(2 * 2 * 3 * (512 + 64) * 256 * 2 / 2**20, abs=0.05)
    layer = 4 * (6 * 128 * 128 + 3 * 10 * 128)
    assert float(rows["recurrent states"]) == pytest.approx((3 + 2) * 2 * layer / 2**20, abs=0.05)


@pytest.mark.parametrize("device", DEVICES)
def test_a_profile_has_the_routes_of_transformers(device, tmp_path):
    import torch

    model = tiny("qwen3next")
    (tmp_path / "text").write_text(TEXT)
    flags = ["--device", device, "--context", 32, "--max-tokens", 64, "--trace", tmp_path / "trace.npz"]
    command("profile", model.gguf, tmp_path / "text", "--output", tmp_path / "profile.bin", *flags)
    tokens = open_tokenizer(read_header(model.gguf)).encode((tmp_path / "text").read_text())[:64]
    scores = model.reference(torch.tensor(tokens).view(2, 32), output_router_logits=True).router_logits
    best = read_trace(tmp_path / "trace.npz")[0][..., 0]
    assert (best == torch.stack(scores, 1).argmax(-1).numpy()).mean() >= (1 if device == "cpu" else 0.95)


@pytest.mark.parametrize("instruction_set", AVAILABLE)
def test_each_instruction_set_runs_the_recurrences_and_latent_attention(instruction_set, tmp_path):
    names = ["qwen35moe", "nemotron", "nemotron-latent", "glm4-flash"]
    code = f"""
import sys, numpy, onnxruntime_ep_spillway as spillway
models = [spillway.Model(path, device="cpu") for path in sys.argv[2:]]
numpy.save(sys.argv[1], [model.logits({TOKENS}, {len(TOKENS)}) for model in models])
"""
    arguments = [sys.executable, "-c", code, tmp_path / "logits.npy", *(tiny(name).gguf for name in names)]
    subprocess.run(arguments, env=os.environ | {"SPILLWAY_CPU_ISA": instruction_set}, check=True)
    for name, logits in zip(names, np.load(tmp_path / "logits.npy"), strict=True):
        assert_close(logits, tiny(name).expected(TOKENS), BOUNDS["cpu"])
