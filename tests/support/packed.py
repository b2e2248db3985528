"""Random packed weights, and float64 references that decode them with the `gguf` package."""

import gguf
import ml_dtypes
import numpy as np

FLOAT_FORMATS = ["F32", "F16", "BF16", "F8_E4M3"]
# Where a block keeps its float16 scale d, and the ratio to d of a second one that centres its weights.
_SCALES = {
    **dict.fromkeys(["Q8_0", "Q5_0", "Q4_0", "Q2_0", "Q1_0", "IQ4_NL", "IQ4_XS"], (0, 0)),
    **dict.fromkeys(["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"], (0, 0)),
    **{"Q5_1": (0, -15.5), "Q4_1": (0, -7.5), "TQ2_0": (64, 0), "TQ1_0": (52, 0)},
    **{"Q6_K": (208, 0), "Q5_K": (0, 15.5), "Q4_K": (0, 7.5), "Q3_K": (108, 0), "Q2_K": (80, 1.5)},
}
BLOCK_FORMATS = [*_SCALES, "IQ1_M", "MXFP4", "NVFP4"]
FORMATS = FLOAT_FORMATS + BLOCK_FORMATS


# The id, and the elements and bytes of a block, of the formats that `gguf` cannot decode.
_NEWER = {"Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)}


def format_id(format_name):
    return _NEWER[format_name][0] if format_name in _NEWER else int(gguf.GGMLQuantizationType[format_name])


def block_size(format_name):
    """The elements and the bytes of one block."""
    return _NEWER[format_name][1:] if format_name in _NEWER else gguf.GGML_QUANT_SIZES[format_id(format_name)]


def decode(packed, format_name):
    """uint8 [..., row_bytes] to float32 [..., K]."""
    packed = np.ascontiguousarray(packed)
    if format_name not in _NEWER:
        return gguf.dequantize(packed, gguf.GGMLQuantizationType[format_name])
    if format_name == "F8_E4M3":
        return packed.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    blocks = packed.reshape(-1, 18)
    if format_name == "Q1_0":
        levels = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(int) * 2 - 1
    else:
        levels = (blocks[:, 2:, None] >> [0, 2, 4, 6] & 3).reshape(-1, 64) - 1
    return (blocks[:, :2].view(np.float16) * levels).astype(np.float32).reshape(*packed.shape[:-1], -1)


def _set_scales(blocks, name, scales):
    """`scales` is [blocks, 4]. Only NVFP4 uses more than the first of each."""
    if name == "MXFP4":
        blocks[:, 0] = np.rint(np.log2(np.abs(scales[:, 0])) + 127)
    elif name == "NVFP4":
        blocks[:, :4] = np.abs(scales).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    elif name == "IQ1_M":
        nibbles = scales[:, :1].astype(np.float16).view(np.uint16) >> [0, 4, 8, 12] & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        at, centre = _SCALES[name]
        fields = (scales[:, :1] * ([1, centre] if centre else 1)).astype(np.float16).view(np.uint8)
        blocks[:, at : at + fields.shape[1]] = fields


def random_packed(rng, format_name, shape):
    """Valid blocks, uint8 [..., row_bytes], for weights [..., K] with a deviation of about K**-0.5."""
    name, deviation = format_name, shape[-1] ** -0.5
    if name in FLOAT_FORMATS:
        weights = rng.standard_normal(shape, np.float32) * np.float32(deviation)
        if name == "F8_E4M3":
            return weights.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return gguf.quantize(weights, gguf.GGMLQuantizationType[name]).view(np.uint8)
    elements, size = block_size(name)
    blocks = rng.integers(0, 256, (np.prod(shape) // elements, size), dtype=np.uint8)
    scales = (
        rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1)) * [1, 0.6, 1.4, 0.8]
    )
    _set_scales(blocks, name, scales)
    _set_scales(blocks, name, scales * deviation / decode(blocks[:256], name).std())
    return blocks.reshape(*shape[:-1], -1)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * sigmoid(x),
}


def swiglu(gate, up, alpha=1.0, beta=0.0, limit=np.inf):
    gate = np.minimum(gate, limit)
    return gate * sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + beta)


def route(scores, k, normalize=True, mixing=None, epsilon=0.0, scale=1.0):
    """The chosen experts and their weights, both [rows, k]."""
    scores = np.asarray(scores, np.float64)
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, :k]  # NaN sorts last
    with np.errstate(all="ignore"):
        if mixing is None:
            best = np.take_along_axis(scores, chosen[:, :1], axis=1)
            mixing = np.exp(scores - best)
            mixing /= 1 if normalize else mixing.sum(axis=1, keepdims=True)
        weights = np.take_along_axis(np.asarray(mixing, np.float64), chosen, axis=1)
        if normalize:
            total = weights.sum(axis=1, keepdims=True) + epsilon
            weights = np.where(total == 0, 0, weights / total)
    return chosen, weights * scale


def expert_layer(x, routes, gate, up, down, activation=swiglu, biases=(None, None, None)):
    """The float64 output for x [rows, H], the result of `route` and decoded weights [experts, out, in].

    Where `up` is None, `activation` takes one argument. `biases` are [experts, out], for gate, up and down.
    """

    def project(values, weights, bias, expert):
        product = values @ weights[expert].astype(np.float64).T
        return product if bias is None else product + bias[expert].astype(np.float64)

    x = np.asarray(x, np.float64)
    chosen, weights = routes
    output = np.zeros_like(x)
    for expert in np.unique(chosen):
        rows, ranks = np.nonzero(chosen == expert)
        inward = zip([gate] if up is None else [gate, up], biases, strict=False)
        inner = activation(*(project(x[rows], matrix, bias, expert) for matrix, bias in inward))
        output[rows] += weights[rows, ranks, None] * project(inner, down, biases[2], expert)
    return output
