"""One-node models of the packed operators, each with its float64 reference and its error bound."""

import functools
import math

import numpy as np
from onnx import helper

from support import packed
from support.harness import BF16, F16, F32, assert_close, make_model, onnx_type, open_session, run
from support.instruction_sets import IN_USE

FLOAT_ACTIVATIONS = {"ep.spillway.quantize_activations": 0}
ROUNDED_WEIGHTS = {"ep.cuda.matmul_packed_allow_unrounded_gemv": 0}

# The most that each step adds to the relative RMS error. Rounding is uniform within half a unit in the last
# place. An int16 step is 1/32767 of a group's largest value: under three deviations for normal inputs, and
# never over sqrt(32) of them.
ROUNDING = {F32: 2**-24 / 3**0.5, F16: 2**-11 / 3**0.5, BF16: 2**-8 / 3**0.5}
TF32 = ROUNDING[F16]
INT16_NORMAL, INT16_ANY = 3 / 32767 / 12**0.5, 32**0.5 / 32767 / 12**0.5
SAMPLING_MARGIN = 1.5  # a few dozen outputs only estimate an RMS


def product_errors(device, config, dtype, rows, format_name, columns, int16_error):
    """What one matrix product adds, before its result is rounded."""
    errors = [ROUNDING[F32] * columns**0.5]
    rounded = ROUNDED_WEIGHTS.items() <= config.items() and dtype != F32
    if rounded or (device == "gpu" and (rows > 8 or format_name in packed.FLOAT_FORMATS)):
        errors.append(ROUNDING[dtype])
    if device == "gpu" and dtype == F32 and rows > 8:
        errors += [TF32, TF32]
    quantized = not rounded and not FLOAT_ACTIVATIONS.items() <= config.items()
    if device == "cpu" and quantized and format_name not in packed.FLOAT_FORMATS:
        errors += [ROUNDING[BF16]] * 2 if IN_USE == "amx" and rows >= 6 else [int16_error]
    return errors


def off_grid(*formats):
    """A row length that is whole blocks of the formats, and no power of two."""
    return {256: 768, 128: 384, 64: 320}.get(max(packed.block_size(name)[0] for name in formats), 352)


def describe(value):
    """A test's id for its settings."""
    return ",".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else None


class Case:
    """Tests may change `inputs`, `declared`, `constants` and `attributes` before they open a session."""

    domain = "com.microsoft"

    def __init__(self, dtype):
        self.rng, self.dtype = np.random.default_rng(0), dtype

    def model(self):
        inputs = list(self.inputs)
        while inputs and not inputs[-1]:  # an older core knows fewer
            inputs.pop()
        node = helper.make_node(
            self.operator, inputs, ["y"], "the_node", domain=self.domain, **self.attributes
        )
        constants = {name: value for name, value in self.constants.items() if name in self.inputs}
        return make_model([node], self.declared, {"y": (self.dtype, None)}, constants)

    def open(self, device, config=None, model=None, **settings):
        self.device, self.config = device, config or {}
        quiet = {"session.intra_op.allow_spinning": 0}  # leaves the cores to the reference between runs
        self.session = open_session(model or self.model(), device, quiet | self.config, **settings)
        return self

    def run(self, feeds):
        (output,) = run(self.session, feeds)
        assert output.dtype == self.dtype
        return output

    def bound(self, rows):
        return SAMPLING_MARGIN * math.hypot(*self.errors(rows))

    def check(self, feeds):
        output = self.run(feeds)
        assert_close(output, self.expected(feeds), self.bound(math.prod(output.shape[:-1])))

    def normal(self, *shape, dtype=None):
        return self.rng.standard_normal(shape).astype(dtype or self.dtype)


class Gather(Case):
    operator = "GatherPacked"

    def __init__(self, format_name="Q4_0", dtype=F16, index_type=np.int64):
        super().__init__(dtype)
        columns = off_grid(format_name)
        self.inputs = ["table", "indices"]
        self.declared = {"indices": (index_type, None)}
        self.constants = {"table": packed.random_packed(self.rng, format_name, (37, columns))}
        self.attributes = {
            "packed_type": packed.format_id(format_name),
            "K": columns,
            "output_dtype": onnx_type(dtype),
        }
        self.table = packed.decode(self.constants["table"], format_name)

    def feeds(self, rows):
        return {"indices": self.rng.integers(1, 37, rows).astype(self.declared["indices"][0])}

    def expected(self, feeds):
        indices = feeds["indices"]
        return self.table[np.where((indices >= 0) & (indices < len(self.table)), indices, 0)].astype(
            self.dtype
        )

    def errors(self, rows):
        return []


class MatMul(Case):
    operator = "MatMulPacked"

    def __init__(self, format_name="Q4_0", dtype=F16, n=77, k=None, **attributes):
        super().__init__(dtype)
        self.format, self.k = format_name, k or off_grid(format_name)
        self.inputs = ["x", "weights"]
        self.declared = {"x": (dtype, None)}
        self.constants = {"weights": packed.random_packed(self.rng, format_name, (n, self.k))}
        self.attributes = {"packed_type": packed.format_id(format_name), "K": self.k, "N": n, **attributes}
        self.weights = packed.decode(self.constants["weights"], format_name).astype(np.float64)
        names = {"none": "identity", "relu_squared": "relu2"}
        name = attributes.get("activation_type", "none")
        self.activation = names.get(name, name)

    def feeds(self, rows):
        return {"x": self.normal(rows, self.k)}

    def expected(self, feeds):
        return packed.ACTIVATIONS[self.activation](feeds["x"].astype(np.float64) @ self.weights.T)

    def errors(self, rows):
        errors = product_errors(self.device, self.config, self.dtype, rows, self.format, self.k, INT16_NORMAL)
        errors.append(ROUNDING[self.dtype])
        # No activation grows faster than a square, which doubles a relative error.
        return errors if self.activation == "identity" else [*(2 * e for e in errors), ROUNDING[self.dtype]]


class Experts(Case):
    """`formats` is one name, or those of gate, up and down; an up of None leaves that projection out."""

    def __init__(
        self,
        formats="Q4_0",
        dtype=F16,
        experts=5,
        width=None,
        inner=None,
        score_type=None,
        mixing=False,
        **attributes,
    ):
        super().__init__(dtype)
        self.formats = (formats,) * 3 if isinstance(formats, str) else formats
        self.experts, self.score_type = experts, score_type or dtype
        self.width = width or off_grid(*filter(None, self.formats[:2]))
        self.inner = inner or (96 if packed.block_size(self.formats[2])[0] <= 32 else 256)
        shapes = [(experts, self.inner, self.width)] * 2 + [(experts, self.width, self.inner)]
        self.banks = [
            f and packed.random_packed(self.rng, f, s) for f, s in zip(self.formats, shapes, strict=True)
        ]
        self.weights = [f and packed.decode(b, f) for f, b in zip(self.formats, self.banks, strict=True)]
        self.biases, self.attributes = [None] * 3, {"k": 2, **attributes}
        self.declared = {"x": (dtype, None), "scores": (self.score_type, None)}
        if mixing:
            self.declared["mixing"] = (self.score_type, None)

    def feeds(self, rows):
        feeds = {
            "x": self.normal(rows, self.width),
            "scores": self.normal(rows, self.experts, dtype=self.score_type),
        }
        if "mixing" in self.declared:
            feeds["mixing"] = self.rng.uniform(0.1, 1, (rows, self.experts)).astype(self.score_type)
        return feeds

    def expected(self, feeds):
        routes = packed.route(
            feeds["scores"],
            self.attributes.get("k", 1),
            self.attributes.get("normalize_routing_weights", self.normalizes_by_default),
            feeds.get("mixing"),
            self.attributes.get("routing_epsilon", 0),
            self.attributes.get("routed_scaling_factor", 1),
        )
        x = feeds["x"].reshape(-1, self.width)
        output = packed.expert_layer(x, routes, *self.weights, self.activation, self.biases)
        return output.reshape(feeds["x"].shape)

    def errors(self, rows):
        product = functools.partial(product_errors, self.device, self.config, self.dtype, rows)
        # Gate and up together are no steeper than a square, which doubles a relative error.
        inward = max(math.hypot(*product(f, self.width, INT16_NORMAL)) for f in self.formats[:2] if f)
        errors = [2 * inward, *product(self.formats[2], self.inner, INT16_ANY), ROUNDING[self.dtype]]
        return errors + [ROUNDING[self.dtype]] * (self.device == "gpu")  # its inner activations


class MoE(Experts):
    operator, normalizes_by_default = "MoEPacked", True

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        names = [name if f else "" for name, f in zip(["gate", "up", "down"], self.formats, strict=True)]
        self.inputs = ["x", "scores", *names] + ["mixing"] * ("mixing" in self.declared)
        self.constants = {name: bank for name, bank in zip(names, self.banks, strict=True) if name}
        types = {
            f"{name}_type": packed.format_id(f) for name, f in zip(names, self.formats, strict=True) if f
        }
        self.attributes = types | self.attributes
        self.activation = packed.swiglu if self.formats[1] else packed.ACTIVATIONS["relu2"]


class BlockMoE(Experts):
    operator, domain, normalizes_by_default = "BlockQuantizedMoE", "pkg.nxrt", False

    def __init__(self, *arguments, bias_type=None, **settings):
        super().__init__(*arguments, **{"activation_type": "swiglu"} | settings)
        if bias_type:
            self.biases = [
                f and self.normal(*b.shape[:2], dtype=bias_type)
                for f, b in zip(self.formats, self.banks, strict=True)
            ]
        self.constants = {}
        for suffix, (gate, up, down) in {"": self.banks, "_bias": self.biases}.items():
            if gate is not None and (fusion := settings.get("swiglu_fusion")):
                fused = np.stack([gate, up], axis=2 if fusion == 1 else 1)
                gate, up = fused.reshape(self.experts, 2 * self.inner, *gate.shape[2:]), None
            tensors = {"fc1" + suffix: gate, "fc3" + suffix: up, "fc2" + suffix: down}
            self.constants |= {name: tensor for name, tensor in tensors.items() if tensor is not None}
        for name, format_name in zip(["fc1", "fc3", "fc2"], self.formats, strict=True):
            if (bank := self.constants.get(name)) is not None:
                self.constants[name] = bank.reshape(*bank.shape[:2], -1, packed.block_size(format_name)[1])
                self.attributes.setdefault(f"{name}_format", format_name.lower())
        optional = ["fc1", "fc1_bias", "fc2", "fc2_bias", "fc3", "fc3_bias", "mixing"]
        self.inputs = ["x", "scores", *(n if n in self.constants | self.declared else "" for n in optional)]

        if self.formats[1]:
            keys = {"alpha": "activation_alpha", "beta": "activation_beta", "limit": "swiglu_limit"}
            given = {name: settings[key] for name, key in keys.items() if key in settings}
            self.activation = functools.partial(packed.swiglu, **given)
        else:
            self.activation = packed.ACTIVATIONS[self.attributes["activation_type"]]


OPERATORS = [Gather, MatMul, MoE, BlockMoE]
