"""Random packed weights, and float64 references that decode them with the `gguf` package."""

import gguf
import numpy as np

FLOAT_FORMATS = ["F32", "F16", "BF16"]
BLOCK_FORMATS = ["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K"]
FORMATS = FLOAT_FORMATS + BLOCK_FORMATS

# Where a block keeps its float16 scale d, and the ratio dmin / d that centres its weights if dmin follows.
_SCALES = {"Q8_0": (0, 0), "Q4_0": (0, 0), "Q4_K": (0, 7.5), "Q5_K": (0, 15.5), "Q6_K": (208, 0)}


def format_id(format_name):
    return int(gguf.GGMLQuantizationType[format_name.upper()])


def block_size(format_name):
    """The elements and the bytes of one block."""
    return gguf.GGML_QUANT_SIZES[format_id(format_name)]


def decode(packed, format_name):
    """uint8 [..., row_bytes] to float32 [..., K]."""
    return gguf.dequantize(np.ascontiguousarray(packed), gguf.GGMLQuantizationType(format_id(format_name)))


def random_packed(rng, format_name, shape):
    """Valid blocks, uint8 [..., row_bytes], for weights [..., K] with a deviation of about K**-0.5."""
    name, deviation = format_name.upper(), shape[-1] ** -0.5
    if name in FLOAT_FORMATS:
        weights = rng.standard_normal(shape, np.float32) * np.float32(deviation)
        return gguf.quantize(weights, gguf.GGMLQuantizationType[name]).view(np.uint8)
    elements, size = block_size(name)
    at, centre = _SCALES[name]
    blocks = rng.integers(0, 256, (np.prod(shape) // elements, size), dtype=np.uint8)
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    scales = np.hstack([scales, scales * centre]) if centre else scales
    fields = blocks[:, at : at + 2 * scales.shape[1]]
    fields[:] = scales.astype(np.float16).view(np.uint8)
    fields[:] = (scales * deviation / decode(blocks[:256], name).std()).astype(np.float16).view(np.uint8)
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
