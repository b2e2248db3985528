"""GGUF tensors that are merged, scaled, or stored in the newest types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from gguf import GGMLQuantizationType, dequantize

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from onnxruntime_ep_spillway._opening import convert, read_header
from onnxruntime_ep_spillway.graph.interface import Target
from support import packed
from support.harness import BF16, DEVICES, F16, assert_close
from support.tiny_models import (
    VOCABULARY,
    as_published,
    as_tensor,
    llama_cpp_logits,
    load_gguf,
    random_tokens,
    save_gguf,
    save_packed,
    teacher_forced,
    tiny,
)
from support.tools import command

TOKENS = random_tokens(30)
BOUNDS = {"cpu": 1e-4, "gpu": 0.03}  # FP32 and BF16
MERGES = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def logits(path, device="cpu", **settings):
    return teacher_forced(Model(path, device=device, **settings), TOKENS, 26)


def merge(tensors, names=("attn_qkv", "attn_qkv_gate", "ssm_beta_alpha"), suffixes=("weight", "bias")):
    result = dict(tensors)
    for block in ("blk.0", "blk.1", "blk.2"):
        for merged, suffix in ((name, suffix) for name in names for suffix in suffixes):
            parts = [f"{block}.{part}.{suffix}" for part in MERGES[merged]]
            if set(parts) <= tensors.keys():
                kinds, shapes, data = zip(*map(result.pop, parts), strict=True)
                axis = int("exps" in merged)
                shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
                result[f"{block}.{merged}.{suffix}"] = kinds[0], shape, np.concatenate(data, axis)
    assert len(result) < len(tensors)
    return result


def matrices(tensors):
    """The names, without a suffix, of those that llama.cpp may scale."""
    names = [name for name, (_, shape, _) in tensors.items() if name.endswith(".weight") and len(shape) > 1]
    exact = ("token_embd", "gate_inp", "conv1d")
    return [name.removesuffix(".weight") for name in names if not any(part in name for part in exact)]


def with_scales(tensors, rng, alike=False):
    """The same model: each matrix is divided by its scale, which is as small as those of FP8 are."""
    result = dict(tensors)
    for name in matrices(tensors):
        _, shape, values = tensors[f"{name}.weight"]
        scale = rng.uniform(1, 1 if alike else 3, shape[:-2] or 1) * 2e-5
        result[f"{name}.weight"] = as_tensor(values / scale.reshape(*shape[:-2], 1, 1))
        result[f"{name}.scale"] = as_tensor(scale)
        if "gate_up" not in name and "ssm_ba" not in name:
            result[f"{name}.input_scale"] = as_tensor(scale * 7)
        if name.endswith(("attn_k", "attn_v")):
            result[f"{name}.{name[-1]}_scale"] = as_tensor(scale * 5)
    return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama-biases", "qwen3moe", "olmoe", "gpt-oss", "qwen35", "qwen35moe"])
def test_merged_matrices(name, device, tmp_path):
    metadata, tensors = as_published(name)
    path = save_gguf(tmp_path / "merged.gguf", metadata, merge(tensors))
    assert_close(logits(path, device), tiny(name).expected(TOKENS), BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
def test_merged_matrices_whose_biases_stayed_apart(device, tmp_path):
    metadata, tensors = as_published("qwen2moe")
    path = save_gguf(tmp_path / "merged.gguf", metadata, merge(tensors, suffixes=["weight"]))
    assert_close(logits(path, device), tiny("qwen2moe").expected(TOKENS), BOUNDS[device])


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35"])
def test_merged_quantized_matrices_cost_what_separate_ones_do(name, tmp_path):
    convert(tiny(name).folder, tmp_path / "apart.gguf", "Q4_0")
    metadata, tensors = load_gguf(tmp_path / "apart.gguf")
    paths = [tmp_path / "apart.gguf", save_gguf(tmp_path / "merged.gguf", metadata, merge(tensors))]

    def operators(path):
        graph = onnx.load_from_string(read_header(path).build(Target(True, BF16, F16)).graph().model).graph
        return [node.op_type for node in graph.node]

    np.testing.assert_array_equal(*map(logits, paths))
    assert operators(paths[0]) == operators(paths[1])
    plans = [command("plan", path, "--gpu-memory", "8GiB").split("\n", 1)[1] for path in paths]
    assert plans[0] == plans[1]


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("blk.0.attn_qkv.weight", (768, 256), r"attn_qkv.weight has shape \[768, 256\], but must have \[512"),
        ("blk.0.attn_q.weight", (256, 256), "attn_q.weight is not supported"),
        ("blk.0.attn_q.scale", (1,), "attn_q.scale is not supported"),
        ("blk.0.attn_qkv.scale", (512,), r"attn_qkv.scale has shape \[512\], but must have \[1\]"),
        ("blk.0.ffn_up_exps.scale", (1,), r"ffn_up_exps.scale has shape \[1\], but must have \[8\]"),
        ("blk.0.ffn_gate_inp.scale", (1,), "ffn_gate_inp.scale is not supported"),
        ("token_embd.scale", (1,), "token_embd.scale is not supported"),
        ("blk.0.ffn_gate.0.weight", (96, 256), "old layout with a tensor for each expert"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, shape, cause, tmp_path):
    metadata, tensors = as_published("mixtral")
    with pytest.raises(SpillwayError, match=cause):
        logits(save_gguf(tmp_path / "bad.gguf", metadata, merge(tensors) | {name: as_tensor(np.ones(shape))}))


@pytest.mark.parametrize("device", DEVICES)
def test_a_head_with_a_bias_beside_a_classifier(device, tmp_path, rng):
    (metadata, tensors), bias = as_published("granite"), rng.normal(size=VOCABULARY)
    tensors |= {"output.bias": as_tensor(bias), "cls.output.weight": as_tensor(np.ones((2, 256)))}
    expected = tiny("granite").expected(TOKENS) + bias / metadata["granite.logit_scale"]
    assert_close(
        logits(save_gguf(tmp_path / "biased.gguf", metadata, tensors), device), expected, BOUNDS[device]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["apart", "alike", "merged"])
@pytest.mark.parametrize("name", ["llama-biases", "qwen35"])
def test_scaled_dense_matrices(name, form, device, tmp_path, rng):
    metadata, tensors = as_published(name)
    tensors = with_scales(merge(tensors) if form == "merged" else tensors, rng, form == "alike")
    path = save_gguf(tmp_path / "scaled.gguf", metadata, tensors)
    assert_close(logits(path, device), tiny(name).expected(TOKENS), BOUNDS[device])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "fused"),
    [("gpt-oss", False), ("qwen2moe", False), ("qwen35moe", True), ("glm4moe", True), ("glm4moe", False)],
)
def test_scaled_experts(name, fused, device, tmp_path, rng):
    metadata, tensors = as_published(name)
    tensors = with_scales(merge(tensors, ["ffn_gate_up_exps"]) if fused else tensors, rng)
    path, expected = save_gguf(tmp_path / "scaled.gguf", metadata, tensors), tiny(name).expected(TOKENS)
    assert_close(logits(path, device), expected, BOUNDS[device])
    if device == "gpu":
        offload = OffloadOptions(mode="required", device_expert_bytes="25%")
        assert_close(logits(path, device, offload=offload), expected, BOUNDS[device])


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "merged"),
    [("llama-biases", ["attn_qkv"]), ("qwen3moe", []), ("gpt-oss", []), ("qwen35moe", ["ffn_gate_up_exps"])],
)
def test_llama_cpp_scales_alike(name, merged, tmp_path, rng):
    metadata, tensors = as_published(name)
    tensors = with_scales(merge(tensors, merged) if merged else tensors, rng)
    path = save_gguf(
        tmp_path / "scaled.gguf",
        metadata | {f"{name}.rope.scaling.yarn_truncate": True if name == "gpt-oss" else None},
        tensors,
    )
    assert_close(logits(path), llama_cpp_logits(path, TOKENS), 1e-3)


@pytest.mark.llama_cpp
def test_llama_cpp_merges_alike(tmp_path):
    metadata, tensors = as_published("qwen35")
    path = save_gguf(tmp_path / "merged.gguf", metadata, merge(tensors))
    assert_close(logits(path), llama_cpp_logits(path, TOKENS), 1e-3)


def random_weights(rng, format_name, shape):
    """The type's id, bytes that use its whole range as a checkpoint's do, and their values."""
    if format_name == "F8_E4M3":
        values = rng.normal(0, 100, shape).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        return 43, values.view(np.uint8), values.astype(np.float32)
    if format_name == "Q1_0":  # a float16 scale, and the signs of 128 weights
        signs = rng.integers(0, 2, (np.prod(shape) // 128, 128))
        scales = rng.uniform(0.5, 1.5, (len(signs), 1)).astype(np.float16)
        blocks = np.hstack([scales.view(np.uint8), np.packbits(signs, axis=1, bitorder="little")])
        return 41, blocks.reshape(*shape[:-1], -1), (scales * (2 * signs - 1)).reshape(shape)
    data = packed.random_packed(rng, format_name, shape)
    if format_name == "NVFP4":  # four scales in FP8 begin each block
        blocks = data.reshape(-1, 36)
        blocks[:, :4] = rng.uniform(100, 448, (len(blocks), 4)).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return 40, data, dequantize(data, GGMLQuantizationType.NVFP4)
    return packed.format_id(format_name), data, packed.decode(data, format_name)


def requantized(folder, name, format_name, rng):
    """A model with random scaled matrices in this format, and the same model in F32."""
    metadata, tensors = as_published(name)
    quantized, plain = {}, dict(tensors)
    for matrix in matrices(tensors):
        _, shape, original = tensors[f"{matrix}.weight"]
        if shape[-1] % 128 == 0:
            kind, data, values = random_weights(rng, format_name, shape)
            scale = rng.uniform(0.7, 1.3, shape[:-2] or 1) * original.std() / values.std()
            quantized[f"{matrix}.weight"] = kind, shape, data
            tensors[f"{matrix}.scale"] = as_tensor(scale)
            plain[f"{matrix}.weight"] = as_tensor(values * scale.reshape(*shape[:-2], 1, 1))
    path = save_packed(folder / "packed.gguf", metadata, tensors, quantized)
    return path, save_gguf(folder / "plain.gguf", metadata, plain)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format_name", ["NVFP4", "F8_E4M3", "Q1_0", "Q2_0"])
@pytest.mark.parametrize("name", ["llama-biases", "qwen3moe"])
def test_newer_types_match_their_decoded_weights(name, format_name, device, tmp_path, rng):
    path, plain = requantized(tmp_path, name, format_name, rng)
    assert_close(logits(path, device), logits(plain), 1e-3 if device == "cpu" else BOUNDS[device])


@pytest.mark.gpu
@pytest.mark.parametrize("format_name", ["NVFP4", "F8_E4M3"])
def test_an_unscaled_product_does_not_overflow_fp16(format_name, tmp_path, rng):
    path, plain = requantized(tmp_path, "qwen3moe", format_name, rng)
    assert_close(logits(path, "gpu", dtype="fp16"), logits(plain), 0.01)


@pytest.mark.parametrize("format_name", ["F8_E4M3", "Q1_0", "Q2_0"])
def test_a_norm_in_a_type_that_the_gguf_package_lacks(format_name, tmp_path, rng):
    metadata, tensors = as_published("llama")
    kind, data, values = random_weights(rng, format_name, (256,))
    path = save_packed(
        tmp_path / "packed.gguf", metadata, tensors, {"output_norm.weight": (kind, (256,), data)}
    )
    plain = save_gguf(tmp_path / "plain.gguf", metadata, tensors | {"output_norm.weight": as_tensor(values)})
    np.testing.assert_array_equal(logits(path), logits(plain))


def test_a_forks_format_with_the_number_of_fp8_is_refused(tmp_path):
    metadata, tensors = as_published("llama")
    with_block_scales = {"blk.0.attn_q.weight": (43, (256, 256), np.ones((256, 256 // 32 * 33), np.uint8))}
    with pytest.raises(SpillwayError, match=r"attn_q\.weight has the type 43, but is too large for F8_E4M3"):
        logits(save_packed(tmp_path / "fork.gguf", metadata, tensors, with_block_scales))
