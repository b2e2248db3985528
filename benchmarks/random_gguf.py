"""Writes a GGUF file with random weights, of a real model's size and with its usual mix of types.

    python benchmarks/random_gguf.py OUTPUT [--model NAME] [--small] [--layers N] [--mtp]

qwen3 is Qwen3-30B-A3B, qwen3.5 is Qwen3.5-35B-A3B, gemma4 is Gemma 4 26B-A4B, glm-flash is GLM-4.7-Flash and
nemotron is Nemotron 3 Nano, all at Q4_K_M. gpt-oss is gpt-oss-20b in MXFP4. flash-next is Qwen3.8-Flash-Next
with experts at IQ2_XS, and a hundredth of its n-gram table. deepseek4 is DeepSeek-V4-Flash and glm5 is
GLM-5.3-Flash, both at Q4_K_M.

As in a trained model, each layer adds a small part to the residual stream, so that a route flipped by
rounding changes the logits little. Routing follows the token, and some experts are more popular.
"""

import argparse
import functools
import itertools
import math
import re
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType, TokenType, dequantize
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from onnxruntime_ep_spillway.families import registry
from onnxruntime_ep_spillway.families.conversion import with_one_more_layer
from onnxruntime_ep_spillway.families.header import ANY_TARGET
from onnxruntime_ep_spillway.graph.builder import Builder
from onnxruntime_ep_spillway.graph.weights import Weights
from onnxruntime_ep_spillway.sources.checks import Fields
from onnxruntime_ep_spillway.sources.convert import start_gguf
from onnxruntime_ep_spillway.sources.gguf_file import FLOAT32, Tensor
from random_shapes import MODELS, SMALL

# The size of a matrix's output for an input of size 1, or a vector's value. The first pattern counts.
GAINS = {
    r".*\.bias|ffn_gate_inp_shexp.*": 0,
    r"(output|ffn_gate_inp)\.weight": 2.0,
    r"(attn_output|attn_output_b|ssm_out)\.weight": 0.03,
    r"ffn_down.*\.weight": 0.08,
    r"ple_value\.weight|ple_conv1d\.weight": 0.1,
    r"output_hc_norm\.weight": 2,  # its gates are about a half
    r"ssm_a": -0.05,
}
# Gemma normalizes each branch, and does not scale its attention scores.
GEMMA_GAINS = {r"post_(attention|ffw)_norm\.weight": 0.05, r"attn_q_norm\.weight": 1 / 16, r"token_embd.*": 1}
EXACT = (
    r".*(norm(_\d)?\.weight|\.bias|\.scale)|ffn_gate_inp.*|ssm_[ad]|.*(conv1d|inject).*|ple_norm.*"
    r"|.*_(fn|ape)\.weight"
)
FINER = r"(attn_v|attn_qkv|ffn_down.*)\.weight"  # Q4_K_M gives these more bits in some layers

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
            (blocks[:, -2:] if kind == Type.Q6_K else blocks[:, :2]).view(np.float16),
            np.array([1]),
        )
    scales[:] = ratios
    step = 2.0**-23  # twice half precision's smallest, which keeps 7.5 d exact where it has few bits
    scales[:] = ratios * max(round(deviation / dequantize(blocks[:256], kind).std() / step), 1) * step
    if kind in (Type.Q5_0, Type.IQ4_NL):  # their codes are off centre, which would add up from layer to layer
        scales[::2] *= -1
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


class WantedWeights(Weights):
    """Has whatever a family asks for, and notes it. Of optional tensors it has those that are `given`."""

    def __init__(self, given):
        super().__init__({})
        self._given = given

    def __contains__(self, name):
        return name in self._given

    def shape_of(self, name):
        return self._given[name]

    def has_any(self, prefix):
        return True

    def take(self, name, shape):
        self.used[name] = Tensor(name, FLOAT32, shape, Path(), 0)
        return self.used[name]


def wanted_shapes(model, size):
    """By name, in the order that llama-quantize writes."""
    given = dict.fromkeys(("token_embd.weight", "output.weight"), (size.vocabulary, size.hidden))
    given |= model.outer_tensors
    for layer in range(model.keys["block_count"]):
        given |= {f"blk.{layer}.{name}": shape for name, shape in model.telling_tensors(layer).items()}
    predicts = "nextn_predict_layers" in model.keys
    if predicts and model.architecture != "qwen4exp":
        given[f"blk.{size.layers}.nextn.shared_head_norm.weight"] = (size.hidden,)
    g = Builder({}, replace(ANY_TARGET, drafter="mtp" if predicts else None))
    g.weights = WantedWeights(given)
    registry.BY_ARCHITECTURE[model.architecture].build(g, Fields(model.keys))
    # A matrix of one row is stored as a vector.
    shapes = {name: tensor.shape for name, tensor in g.weights.used.items()}
    shapes |= {name: shape[1:] for name, shape in shapes.items() if len(shape) == 2 and shape[0] == 1}
    return {
        name: shapes[name]
        for name in sorted(shapes, key=lambda name: split_name(name.removesuffix(".weight")))
    }


def split_name(name):
    """The layer, or -1, and the name within it."""
    found = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
    return (int(found[1]), found[2]) if found else (-1, name)


def type_of(model, name, shape):
    (layer, part), layers = split_name(name), model.keys["block_count"]
    if "tid2eid" in part:
        return Type.I32
    if re.fullmatch(EXACT, part) or len(shape) == 1:
        return Type.F32
    if model.architecture == "gpt-oss":
        return Type.MXFP4 if "_exps" in part else Type.Q8_0
    if model.architecture == "qwen4exp" and re.fullmatch(r"per_layer.*|.*_exps\.weight", part):
        return Type.IQ4_NL if shape[-1] % 256 or layer < 0 else Type.IQ2_XS
    edge = layers // 8
    is_finer_layer = not edge <= layer < layers - edge or (layer - edge) % 3 == 2
    finer = part == "output.weight" or (is_finer_layer and re.fullmatch(FINER, part))
    if shape[-1] % 256:  # llama-quantize falls back on blocks of 32
        return Type.Q8_0 if finer else Type.Q5_0
    return Type.Q6_K if finer else Type.Q4_K


def gain_of(model, name):
    """For a table of experts, this is their number."""
    if "tid2eid" in name:
        return model.keys["expert_count"]
    root = math.sqrt(model.keys["embedding_length"])
    own = {r"token_embd.*|ffn_gate_inp\.scale": root}
    own = GEMMA_GAINS | own if model.architecture == "gemma4" else own
    return next(
        (gain for pattern, gain in (own | GAINS).items() if re.fullmatch(pattern, split_name(name)[1])), 1
    )


def describe(name, size, mtp=False):
    """The metadata, and each tensor's type, shape and gain. `mtp` adds a layer for multi-token prediction."""
    model = MODELS[name][0](size)
    if mtp:
        model = replace(model, keys=with_one_more_layer(model.keys))
    file_type = LlamaFileType.MOSTLY_MXFP4_MOE if name == "gpt-oss" else LlamaFileType.MOSTLY_Q4_K_M
    metadata = {"general.architecture": model.architecture, "general.file_type": int(file_type)}
    metadata |= {f"{model.architecture}.{key}": value for key, value in model.keys.items()}
    shapes = wanted_shapes(model, size)
    tensors = {key: (type_of(model, key, shape), shape, gain_of(model, key)) for key, shape in shapes.items()}
    return metadata | tokenizer_metadata(size.vocabulary), tensors


def make_pieces(random, name, kind, shape, gain):
    deviation = gain / math.sqrt(shape[-1])
    if kind == Type.I32:
        yield np.ascontiguousarray(random.random((shape[0], gain)).argsort()[:, : shape[1]], np.int32)
    elif len(shape) == 1 or shape[-1] == 1 or name.endswith("norm.weight"):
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


def write_model(path, size, name="qwen3", mtp=False):
    (metadata, tensors), random = describe(name, size, mtp), np.random.default_rng(0)
    start_gguf(path, metadata, {key: entry[:2] for key, entry in tensors.items()}).close()
    with path.open("ab") as file:
        for key, entry in tensors.items():
            file.write(bytes(-file.tell() % ALIGNMENT))
            for piece in make_pieces(random, key, *entry):
                file.write(piece)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", choices=MODELS, default="qwen3")
    parser.add_argument("--small", action="store_true", help="a model of the same kind in about 20 MB")
    parser.add_argument("--layers", type=int, metavar="N", help="only so many, for a model that is too large")
    parser.add_argument("--mtp", action="store_true", help="with a layer for multi-token prediction")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists")
    make_shape, size = MODELS[arguments.model]
    if arguments.mtp and not registry.BY_ARCHITECTURE[make_shape(size).architecture].predicts:
        parser.error(f"{arguments.model} has no layer for multi-token prediction")
    size = SMALL if arguments.small else size
    size = size._replace(layers=arguments.layers or size.layers)
    write_model(arguments.output, size, arguments.model, arguments.mtp)
    print(f"{arguments.output}: {arguments.output.stat().st_size / 1e9:.2f} GB")
