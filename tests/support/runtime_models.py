"""Small models for testing the provider's runtime, and the version of ONNX Runtime that they run on."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from support.harness import F32, MINOR_VERSION, make_model, open_session


def since(minor):
    return pytest.mark.skipif(minor > MINOR_VERSION, reason=f"needs ONNX Runtime 1.{minor}")


def chain(*operators, dtype=F32):
    """y from x [n]. Each binary operator takes the last result and 1."""
    names = ["x", *(f"t{i}" for i in range(1, len(operators))), "y"]
    nodes = [
        helper.make_node(op, [source, "one"] if op in ("Add", "Sub") else [source], [result])
        for op, source, result in zip(operators, names, names[1:], strict=False)
    ]
    return make_model(nodes, {"x": (dtype, ["n"])}, {"y": (dtype, ["n"])}, {"one": np.ones(1, dtype)})


def division():
    """y = x / (d + 0), so that the run has work before the node that can fail."""
    nodes = [helper.make_node("Add", ["d", "zero"], ["t"]), helper.make_node("Div", ["x", "t"], ["y"])]
    inputs = {"x": (np.int32, ["n"]), "d": (np.int32, ["m"])}
    return make_model(nodes, inputs, {"y": (np.int32, None)}, {"zero": np.zeros(1, np.int32)})


def into_pairs():
    """y [n / 2, 2] = 2 * x [n], with the new shape computed in the graph."""
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Div", ["shape", "two"], ["half"]),
        helper.make_node("Concat", ["half", "two"], ["target"], axis=0),
        helper.make_node("Reshape", ["x", "target"], ["pairs"]),
        helper.make_node("Add", ["pairs", "pairs"], ["y"]),
    ]
    return make_model(nodes, {"x": (F32, ["n"])}, {"y": (F32, None)}, {"two": np.array([2])})


def packed_product(weights, rows="n", **attributes):
    """y = x @ weights.T through MatMulPacked, for float32 weights [N, K]."""
    attributes = {"N": weights.shape[0], "K": weights.shape[1], "packed_type": 0} | attributes
    node = helper.make_node(
        "MatMulPacked", ["x", "w"], ["y"], "product", domain="com.microsoft", **attributes
    )
    inputs = {"x": (F32, [rows, weights.shape[1]])}
    return make_model([node], inputs, {"y": (F32, None)}, {"w": weights.view(np.uint8)})


def run_options(**entries):
    options = ort.RunOptions()
    for key, value in entries.items():
        options.add_run_config_entry(key, str(value))
    return options


def plan(model, config=None, **settings):
    """Where a GPU session would run each node, as text."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan")
        try:
            open_session(
                model, "cpu", {"ep.spillway.plan_file": path, **(config or {})}, fallback=True, **settings
            )
        except Exception as error:
            if "the plan was written" not in str(error):
                raise
        return path.read_text()
