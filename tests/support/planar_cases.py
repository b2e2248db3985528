"""One-node models of MatMulNBits, QMoE and MoE, in the manner of packed_cases.py."""

import numpy as np

from support import packed, planar
from support.harness import F16, F32, MINOR_VERSION
from support.packed_cases import Case, Experts, MatMul


class NBits(MatMul):
    operator, format, activation = "MatMulNBits", "integers", "identity"

    def __init__(self, dtype=F16, n=76, k=352, bits=4, block=32, zeros=None, bias=False, prepacked=False):
        Case.__init__(self, dtype)
        weights = planar.integers(self.rng, (n, k), dtype, bits, block, zeros, prepacked)
        self.k, self.weights = k, weights.values
        self.bias = self.normal(n) if bias else None
        codes = weights.codes.reshape(n, -1, block * bits // 8)
        given = {
            "codes": codes,
            "scales": weights.scales,
            "zeros": weights.zeros,
            "g_idx": None,
            "bias": self.bias,
        }
        self.constants = {name: value for name, value in given.items() if value is not None}
        self.inputs = ["x", *(name if name in self.constants else "" for name in given)]
        self.declared = {"x": (dtype, None)}
        self.attributes = {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": 4}
        if prepacked:
            self.attributes["weight_prepacked"] = 1

    def expected(self, feeds):
        return super().expected(feeds) + (0 if self.bias is None else self.bias.astype(np.float64))


class FloatMoE(Experts):
    """`fusion` is `swiglu_fusion`, or None for a layer without an up projection."""

    operator, normalizes_by_default = "MoE", False
    slots = ("fc1", "fc1_bias", "fc2", "fc2_bias", "fc3", "fc3_bias")

    def __init__(
        self, dtype=F16, fusion=1, bias=False, mixing=False, width=320, inner=64, experts=5, **attributes
    ):
        Case.__init__(self, dtype)
        self.experts, self.width, self.inner, self.score_type = experts, width, inner, dtype
        self.attributes = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": fusion or 0, **attributes}
        self.declared = dict.fromkeys(["x", "scores"] + ["mixing"] * mixing, (dtype, None))
        self.formats = [self.kind(), fusion is not None and self.kind(), self.kind()]

        shapes = {"fc1": (inner * (2 if fusion else 1), width), "fc2": (width, inner)}
        if fusion == 0:
            shapes["fc3"] = (inner, width)
        self.constants, values = {}, {}
        for name, shape in shapes.items():
            values[name] = self.add_weights(name, (self.experts, *shape))
            if bias:
                values[f"{name}_bias"] = self.constants[f"{name}_bias"] = self.normal(self.experts, shape[0])
        for suffix in ["", "_bias"][: 1 + bias] if fusion else []:
            both = values["fc1" + suffix]
            gate, up = (both[:, ::2], both[:, 1::2]) if fusion == 1 else np.split(both, 2, axis=1)
            values |= {"fc1" + suffix: gate, "fc3" + suffix: up}
        self.weights = [values.get(name) for name in ("fc1", "fc3", "fc2")]
        self.biases = [values.get(f"{name}_bias") for name in ("fc1", "fc3", "fc2")]
        self.inputs = ["x", "scores", *(n if n in self.constants | self.declared else "" for n in self.slots)]

    def kind(self):
        return "F16"

    def add_weights(self, name, shape):
        self.constants[name] = (self.rng.standard_normal(shape) * shape[-1] ** -0.5).astype(self.dtype)
        return self.constants[name]

    def activation(self, gate, up=None):
        given = self.attributes
        if given["activation_type"] != "swiglu":
            activated = packed.ACTIVATIONS[given["activation_type"].replace("geglu", "gelu")](gate)
            return activated if up is None else activated * up
        alpha, beta = given.get("activation_alpha", 1), given.get("activation_beta", 0)
        limit = given.get("swiglu_limit", np.inf)
        if not given.get("swiglu_limit_after_activation"):
            return packed.swiglu(gate, up, alpha, beta, limit)
        return np.minimum(gate * packed.sigmoid(alpha * gate), limit) * (np.clip(up, -limit, limit) + beta)


class QMoE(FloatMoE):
    """`bits` is one width, or those of fc1 and fc2. With a `block` of 0 the node has no `block_size`."""

    operator = "QMoE"
    slots = (
        *(f"fc{n}{part}" for n in (1, 2, 3) for part in ("", "_scales", "_bias")),
        *("fc1_zeros", "fc2_zeros", "fc3_zeros", "mixing", "fc1_global_scale", "fc2_global_scale"),
    )

    def __init__(
        self,
        dtype=F16,
        quant_type="int",
        bits=4,
        block=32,
        zeros=None,
        prepacked=0,
        scale_type=None,
        **settings,
    ):
        self.quant_type, self.block, self.zeros, self.prepacked = quant_type, block, zeros, prepacked
        self.bits = dict(zip(["fc1", "fc2"], np.broadcast_to(bits, 2).tolist(), strict=True))
        self.scale_type = scale_type or dtype
        settings["expert_weight_bits"] = self.bits["fc1"]
        if MINOR_VERSION > 24 or quant_type != "int" or prepacked:  # 1.24 has neither attribute
            settings |= {"quant_type": quant_type, "weights_prepacked": prepacked}
        if self.bits["fc2"] != self.bits["fc1"]:
            settings["fc2_expert_weight_bits"] = self.bits["fc2"]
        super().__init__(dtype, **settings, **({"block_size": block} if block else {}))

    def kind(self):
        return "F16" if self.quant_type == "fp8" else "integers"

    def add_weights(self, name, shape):
        if self.quant_type == "int":
            bits = self.bits.get(name, self.bits["fc1"])
            weights = planar.integers(
                self.rng, shape, self.scale_type, bits, self.block, self.zeros, self.prepacked
            )
        elif self.quant_type == "fp8":
            weights = planar.fp8(self.rng, shape, self.scale_type, self.block)
        else:
            weights = planar.fp4(self.rng, shape, self.block, by_rows=self.prepacked == 1)
        parts = {
            "": weights.codes,
            "_scales": weights.scales,
            "_zeros": weights.zeros,
            "_global_scale": weights.global_scale,
        }
        self.constants |= {name + part: value for part, value in parts.items() if value is not None}
        return weights.values


# The arguments of a QMoE for each format, and for each way of scaling it.
QMOE_FORMATS = {
    "int2": {"bits": 2, "block": 64, "zeros": "packed"},
    "int3": {"bits": 3},
    "int3-zeros": {"bits": 3, "block": 32, "zeros": "packed", "inner": 160},
    "int4": {"bias": True},
    "int4-16": {"block": 16, "zeros": "packed", "scale_type": F32, "fusion": 0},
    "int4-channel": {"block": 0, "zeros": "packed"},
    "int8": {"bits": 8, "block": 64, "zeros": "packed", "fusion": 2},
    "int8-channel": {"bits": 8, "block": 0, "fusion": 0},
    "int2-int4": {"bits": (2, 4)},
    "int2-prepacked": {"bits": 2, "block": 64, "prepacked": 1},
    "int4-prepacked": {"prepacked": 1, "bias": True},
    "int4-prepacked-halves": {"prepacked": 1, "zeros": "packed", "fusion": 2},
    "int8-prepacked": {"bits": 8, "block": 0, "prepacked": 1},
    "mxfp4": {"quant_type": "fp4", "prepacked": -1, "bias": True},
    "nvfp4": {"quant_type": "nvfp4", "block": 16, "fusion": 2},
    "nvfp4-prepacked": {"quant_type": "nvfp4", "block": 16, "prepacked": 1},
    "fp8-block": {"quant_type": "fp8", "bits": 8, "block": 128, "inner": 96, "scale_type": F32},
    "fp8-halves": {"quant_type": "fp8", "bits": 8, "block": 128, "inner": 96, "fusion": 2},
    "fp8-expert": {"quant_type": "fp8", "bits": 8, "block": 0},
}

# The same for MatMulNBits.
NBITS_FORMATS = {
    **{
        f"{bits}-bit-{block}": {"bits": bits, "block": block, "zeros": zeros}
        for bits in (2, 4, 8)
        for block, zeros in [(16, "packed"), (32, None), (64, "float"), (128, "packed")]
    },
    "bias": {"block": 256, "k": 1024, "bias": True},
    "ragged": {"k": 301, "zeros": "packed", "bias": True},
    "half-a-group": {"block": 16, "k": 72, "bits": 2, "zeros": "float"},
    "long": {"k": 9000, "n": 20},
    **{
        f"{bits}-bit-prepacked": {"bits": bits, "block": 64, "k": 576, "n": 72, "prepacked": True}
        for bits in (2, 4, 8)
    },
}
