"""Runs one node on the GPU."""

import numpy as np
from onnx import helper

from support.harness import BF16, F16, F32, make_model, open_session, run

FLOATS, HALVES = [F32, F16, BF16], [F16, BF16]
# The relative error of one rounding to each type; float32 also allows for approximate exp and rsqrt.
ROUNDING = {F32: 1e-6, F16: 2.0**-11, BF16: 2.0**-8}


def normal(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def node_model(operator, inputs, output_types=None, opset=21, declare_shapes=False, **attributes):
    """`operator` may be "domain::name". None leaves an input or output out. Returns model and feeds."""
    domain, _, name = operator.rpartition("::")
    feeds = {f"in{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    output_types = output_types or [feeds["in0"].dtype]
    outputs = {f"out{i}": (t, None) for i, t in enumerate(output_types) if t is not None}
    node = helper.make_node(
        name,
        ["" if x is None else f"in{i}" for i, x in enumerate(inputs)],
        ["" if t is None else f"out{i}" for i, t in enumerate(output_types)],
        domain=domain,
        **attributes,
    )
    declared = {n: (x.dtype, x.shape if declare_shapes else [None] * x.ndim) for n, x in feeds.items()}
    return make_model([node], declared, outputs, opset=opset), feeds


def run_node(*arguments, **keywords):
    model, feeds = node_model(*arguments, **keywords)
    return run(open_session(model, "gpu"), feeds)
