"""Writes a GGUF file with random weights, of Qwen3-30B-A3B's size and with Q4_K_M's mix of types (18.6 GB).

    python benchmarks/random_gguf.py OUTPUT [--small]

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

from onnxruntime_ep_spillway._models.convert import start_gguf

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
    if kind == Type.Q4_K:
        # Each group's minimum equals its scale, so dmin = 7.5 d centres the codes.
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
        scales, ratios = blocks[:, :4].view(np.float16), np.array([1, 7.5])
    else:
        scales, ratios = blocks[:, -2:].view(np.float16), np.array([1])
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


def model_metadata(layers, hidden, heads, experts, inner, vocabulary):
    values = {
        "block_count": layers,
        "context_length": 40960,
        "embedding_length": hidden,
        "feed_forward_length": inner * EXPERTS_USED,
        "expert_feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": EXPERTS_USED,
        "attention.head_count": heads,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    general = {"general.architecture": "qwen3moe", "general.file_type": int(LlamaFileType.MOSTLY_Q4_K_M)}
    return (
        general | {f"qwen3moe.{key}": value for key, value in values.items()} | tokenizer_metadata(vocabulary)
    )


def list_tensors(layers, hidden, heads, experts, inner, vocabulary):
    """Name to (type, shape, gain), in the order that llama-quantize writes."""
    tensors = {
        "output": (Type.Q6_K, (vocabulary, hidden), LOGIT_GAIN),
        "output_norm": (Type.F32, (hidden,), 1),
        "token_embd": (Type.Q4_K, (vocabulary, hidden), math.sqrt(hidden)),
    }
    edge = layers // 8
    for n in range(layers):
        finer = Type.Q6_K if not edge <= n < layers - edge or (n - edge) % 3 == 2 else Type.Q4_K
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
    return {f"{name}.weight": entry for name, entry in tensors.items()}


def make_pieces(random, kind, shape, gain):
    deviation = gain / math.sqrt(shape[-1])
    if len(shape) == 1:
        yield np.ones(shape, np.float32)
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


def write_model(path, size):
    tensors, random = list_tensors(**size), np.random.default_rng(0)
    start_gguf(path, model_metadata(**size), {name: entry[:2] for name, entry in tensors.items()}).close()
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
    parser.add_argument("--small", action="store_true", help="a model of the same kind in about 20 MB")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists")
    write_model(arguments.output, SMALL if arguments.small else FULL)
    print(f"{arguments.output}: {arguments.output.stat().st_size / 1e9:.2f} GB")
