"""Writes a GGUF file with random weights, of a real model's size and with its usual mix of types.

    python benchmarks/random_gguf.py OUTPUT [--model NAME] [--small]

qwen3 is Qwen3-30B-A3B at Q4_K_M, qwen3.5 is Qwen3.5-35B-A3B at Q4_K_M, and gpt-oss is gpt-oss-20b in MXFP4.

As in a trained model, each layer adds a small part to the residual stream, so that a route flipped by
rounding changes the logits little. Routing follows the token, and some experts are more popular.
"""

import argparse
import functools
import itertools
import math
import string
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType, TokenType, dequantize
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from onnxruntime_ep_spillway.sources.convert import start_gguf

FULL = {"layers": 48, "hidden": 2048, "heads": 32, "experts": 128, "inner": 768, "vocabulary": 151936}
SMALL = {"layers": 8, "hidden": 256, "heads": 4, "experts": 16, "inner": 256, "vocabulary": 2048}
KV_HEADS, HEAD_SIZE, EXPERTS_USED = 4, 128, 8

# The size of a matrix's output for an input of size 1.
ATTENTION_GAIN, EXPERT_GAIN, ROUTER_GAIN, LOGIT_GAIN = 0.03, 0.08, 2.0, 2.0

POOL_BLOCKS = 262147  # a prime above any row count, so that no two rows of a matrix are equal
ALIGNMENT = 32
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def block_pool(kind, deviation):
    """Valid blocks, whose weights have mean zero and this standard deviation."""
    blocks = np.random.default_rng(int(kind)).integers(
        0, 256, (POOL_BLOCKS, GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    if kind == Type.MXFP4:  # its scale is a power of two
        blocks[:, 0] = 127
        blocks[:, 0] = 127 + round(math.log2(deviation / dequantize(blocks[:256], kind).std()))
        return blocks
    if kind == Type.Q4_K:
        # Each group's minimum equals its scale, so dmin = 7.5 d centres the codes.
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
        scales, ratios = blocks[:, :4].view(np.float16), np.array([1, 7.5])
    else:
        scales, ratios = (
            (blocks[:, :2] if kind == Type.Q8_0 else blocks[:, -2:]).view(np.float16),
            np.array([1]),
        )
    scales[:] = ratios
    step = 2.0**-23  # twice half precision's smallest, which keeps 7.5 d exact where it has few bits
    scales[:] = ratios * max(round(deviation / dequantize(blocks[:256], kind).std() / step), 1) * step
    return blocks


def tokenizer_metadata(size):
    """Bytes, then every short word in lower case after a space, then the special tokens."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    spellings = (word for n in range(1, 5) for word in itertools.product(string.ascii_lowercase, repeat=n))
    words = ["\u0120" + "".join(word) for word in itertools.islice(spellings, size - 256 - len(specials))]
    values = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": sorted(ByteLevel.alphabet()) + words + specials,
        "token_type": [int(TokenType.NORMAL)] * (size - len(specials))
        + [int(TokenType.CONTROL)] * len(specials),
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "bos_token_id": size - 3,
        "eos_token_id": size - 1,
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }


def common_values(layers, hidden, heads, kv_heads, head_size, experts, used, inner):
    return {
        "block_count": layers,
        "embedding_length": hidden,
        "expert_feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": used,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }


def file_metadata(architecture, file_type, values, vocabulary):
    general = {"general.architecture": architecture, "general.file_type": int(file_type)}
    return (
        general
        | {f"{architecture}.{key}": value for key, value in values.items()}
        | tokenizer_metadata(vocabulary)
    )


def model_metadata(layers, hidden, heads, experts, inner, vocabulary):
    values = common_values(layers, hidden, heads, KV_HEADS, HEAD_SIZE, experts, EXPERTS_USED, inner) | {
        "context_length": 40960,
        "feed_forward_length": inner * EXPERTS_USED,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    return file_metadata("qwen3moe", LlamaFileType.MOSTLY_Q4_K_M, values, vocabulary)


def finer_type(layer, layers):
    """Of the matrices to which Q4_K_M gives more bits in some layers."""
    edge = layers // 8
    return Type.Q6_K if not edge <= layer < layers - edge or (layer - edge) % 3 == 2 else Type.Q4_K


def outer_tensors(hidden, vocabulary, head=Type.Q6_K, embedding=Type.Q4_K):
    return {
        "output": (head, (vocabulary, hidden), LOGIT_GAIN),
        "output_norm": (Type.F32, (hidden,), 1),
        "token_embd": (embedding, (vocabulary, hidden), math.sqrt(hidden)),
    }


def named(tensors):
    return {
        name if name.endswith((".bias", ".ssm_a")) else f"{name}.weight": entry
        for name, entry in tensors.items()
    }


def list_tensors(layers, hidden, heads, experts, inner, vocabulary):
    """Name to (type, shape, gain), in the order that llama-quantize writes."""
    tensors = outer_tensors(hidden, vocabulary)
    for n in range(layers):
        finer = finer_type(n, layers)
        layer = {
            "attn_k": (Type.Q4_K, (KV_HEADS * HEAD_SIZE, hidden), 1),
            "attn_k_norm": (Type.F32, (HEAD_SIZE,), 1),
            "attn_norm": (Type.F32, (hidden,), 1),
            "attn_output": (Type.Q4_K, (hidden, heads * HEAD_SIZE), ATTENTION_GAIN),
            "attn_q": (Type.Q4_K, (heads * HEAD_SIZE, hidden), 1),
            "attn_q_norm": (Type.F32, (HEAD_SIZE,), 1),
            "attn_v": (finer, (KV_HEADS * HEAD_SIZE, hidden), 1),
            "ffn_down_exps": (finer, (experts, hidden, inner), EXPERT_GAIN),
            "ffn_gate_exps": (Type.Q4_K, (experts, inner, hidden), 1),
            "ffn_gate_inp": (Type.F32, (experts, hidden), ROUTER_GAIN),
            "ffn_norm": (Type.F32, (hidden,), 1),
            "ffn_up_exps": (Type.Q4_K, (experts, inner, hidden), 1),
        }
        tensors |= {f"blk.{n}.{name}": entry for name, entry in layer.items()}
    return named(tensors)


def qwen3(**size):
    return model_metadata(**size), list_tensors(**size)


def qwen35(layers, hidden, heads, experts, inner, vocabulary):
    values = common_values(layers, hidden, heads, 2, 256, experts, 8, inner) | {
        "context_length": 262144,
        "expert_shared_feed_forward_length": inner,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": heads,
        "ssm.time_step_rank": 2 * heads,
        "ssm.inner_size": 256 * heads,
    }
    tensors, width = outer_tensors(hidden, vocabulary), 256 * heads
    for n in range(layers):
        finer = finer_type(n, layers)
        attention = {
            "attn_q": (Type.Q4_K, (2 * width, hidden), 1),
            "attn_k": (Type.Q4_K, (512, hidden), 1),
            "attn_v": (finer, (512, hidden), 1),
            "attn_output": (Type.Q4_K, (hidden, width), ATTENTION_GAIN),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (Type.F32, (256,), 1)),
        }
        delta_net = {
            "attn_qkv": (finer, (2 * width, hidden), 1),
            "attn_gate": (Type.Q4_K, (width, hidden), 1),
            "ssm_a": (Type.F32, (2 * heads,), -0.05),
            "ssm_dt.bias": (Type.F32, (2 * heads,), 0),
            "ssm_conv1d": (Type.F32, (2 * width, 4), 1),
            "ssm_norm": (Type.F32, (128,), 1),
            "ssm_out": (Type.Q4_K, (hidden, width), ATTENTION_GAIN),
            **dict.fromkeys(("ssm_alpha", "ssm_beta"), (Type.Q4_K, (2 * heads, hidden), 1)),
        }
        layer = (attention if n % 4 == 3 else delta_net) | {
            "ffn_gate_inp": (Type.F32, (experts, hidden), ROUTER_GAIN),
            "ffn_gate_inp_shexp": (Type.F32, (hidden,), 0),
            **dict.fromkeys(("attn_norm", "post_attention_norm"), (Type.F32, (hidden,), 1)),
        }
        for suffix, count in (("exps", (experts,)), ("shexp", ())):
            layer[f"ffn_down_{suffix}"] = (finer, (*count, hidden, inner), EXPERT_GAIN)
            layer |= {
                f"ffn_{part}_{suffix}": (Type.Q4_K, (*count, inner, hidden), 1) for part in ("gate", "up")
            }
        tensors |= {f"blk.{n}.{name}": layer[name] for name in sorted(layer)}
    return file_metadata("qwen35moe", LlamaFileType.MOSTLY_Q4_K_M, values, vocabulary), named(tensors)


def gpt_oss(layers, hidden, heads, experts, inner, vocabulary):
    kv_heads = min(heads, 8)
    values = common_values(layers, hidden, heads, kv_heads, 64, experts, 4, inner) | {
        "context_length": 131072,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    layer = {
        "attn_q": (Type.Q8_0, (64 * heads, hidden), 1),
        **dict.fromkeys(("attn_k", "attn_v"), (Type.Q8_0, (64 * kv_heads, hidden), 1)),
        "attn_output": (Type.Q8_0, (hidden, 64 * heads), ATTENTION_GAIN),
        "ffn_gate_inp": (Type.F32, (experts, hidden), ROUTER_GAIN),
        "ffn_down_exps": (Type.MXFP4, (experts, hidden, inner), EXPERT_GAIN),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (Type.MXFP4, (experts, inner, hidden), 1)),
    }
    layer |= {f"{name}.bias": (Type.F32, shape[:-1], 0) for name, (_, shape, _) in layer.items()}
    layer |= dict.fromkeys(("attn_norm", "post_attention_norm"), (Type.F32, (hidden,), 1))
    layer["attn_sinks"] = (Type.F32, (heads,), 1)
    tensors = outer_tensors(hidden, vocabulary, Type.Q8_0, Type.Q8_0)
    tensors |= {f"blk.{n}.{name}": layer[name] for n in range(layers) for name in sorted(layer)}
    return file_metadata("gpt-oss", LlamaFileType.MOSTLY_MXFP4_MOE, values, vocabulary), named(tensors)


# Each gives metadata and tensors for a size, whose keys are FULL's.
MODELS = {
    "qwen3": (qwen3, FULL),
    "qwen3.5": (qwen35, dict(zip(FULL, (40, 2048, 16, 256, 512, 248320), strict=True))),
    "gpt-oss": (gpt_oss, dict(zip(FULL, (24, 2880, 64, 32, 2880, 201088), strict=True))),
}


def make_pieces(random, kind, shape, gain):
    deviation = gain / math.sqrt(shape[-1])
    if len(shape) == 1:
        yield np.full(shape, gain, np.float32)
    elif kind == Type.F32:
        # An expert with a longer row in the router is chosen more often.
        yield (random.normal(0, deviation, shape) * random.lognormal(0, 0.25, (shape[0], 1))).astype(
            np.float32
        )
    else:
        pool, start = block_pool(kind, deviation), random.integers(POOL_BLOCKS)
        left = math.prod(shape) // GGML_QUANT_SIZES[kind][0]
        while left:
            piece = pool[start : start + left]
            yield piece
            left, start = left - len(piece), 0


def write_model(path, size, describe=qwen3):
    (metadata, tensors), random = describe(**size), np.random.default_rng(0)
    start_gguf(path, metadata, {name: entry[:2] for name, entry in tensors.items()}).close()
    with path.open("ab") as file:
        for entry in tensors.values():
            file.write(bytes(-file.tell() % ALIGNMENT))
            for piece in make_pieces(random, *entry):
                file.write(piece)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", choices=MODELS, default="qwen3")
    parser.add_argument("--small", action="store_true", help="a model of the same kind in about 20 MB")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists")
    describe, full = MODELS[arguments.model]
    write_model(arguments.output, SMALL if arguments.small else full, describe)
    print(f"{arguments.output}: {arguments.output.stat().st_size / 1e9:.2f} GB")
