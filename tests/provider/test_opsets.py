"""One model at every opset that the runtime knows, across the versions in which its operators changed."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from support.harness import DEVICES, F16, F32, assert_close, make_model, open_session, run
from support.packed_cases import OPERATORS

ALWAYS_KNOWN = 25  # by ONNX Runtime 1.24.4


@pytest.fixture(params=range(13, 29))
def opset(request):
    model = make_model(
        [helper.make_node("Relu", ["x"], ["y"])], {"x": (F32, [1])}, {"y": (F32, [1])}, opset=request.param
    )
    try:
        ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception:
        if request.param <= ALWAYS_KNOWN:
            raise
        pytest.skip(f"ONNX Runtime {ort.__version__} does not know opset {request.param}")
    return request.param


@pytest.mark.parametrize("device", DEVICES)
def test_packed_operators(device, opset):
    for operator in OPERATORS:
        case = operator("Q4_K", F16)
        model = case.model()
        next(entry for entry in model.opset_import if entry.domain == "").version = opset
        case.open(device, model=model).check(case.feeds(3))


@pytest.mark.gpu
def test_standard_operators(opset, rng):
    node, late = helper.make_node, opset >= 18  # then the axes became an input, and Split got a count
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("MatMul", ["rows", "weights"], ["product"]),
        node("Cast", ["product"], ["wide"], to=helper.np_dtype_to_tensor_dtype(F32)),
        node("Split", ["wide"], ["gate", "up"], axis=1, **({"num_outputs": 2} if late else {})),
        node("Sigmoid", ["gate"], ["share"]),
        node("Mul", ["share", "up"], ["gated"]),
        node("ReduceMean", ["gated", "last"], ["mean"])
        if late
        else node("ReduceMean", ["gated"], ["mean"], axes=[-1]),
        node("Sub", ["gated", "mean"], ["centred"]),
        node("Softmax", ["gated"], ["odds"]),
        node("Concat", ["centred", "odds"], ["both"], axis=0),
        node("Transpose", ["both"], ["turned"]),
        node("Reshape", ["turned", "last"], ["flat"]),
        node("Unsqueeze", ["flat", "last"], ["y"]),
    ]
    table, weights = rng.standard_normal((9, 32)).astype(F16), rng.standard_normal((32, 16)).astype(F16) / 4
    constants = {"table": table, "weights": weights, "last": np.int64([-1])}
    model = make_model(nodes, {"ids": (np.int64, ["n"])}, {"y": (F32, None)}, constants, opset)
    ids = np.int64([8, 0, 3])

    gate, up = np.split(table[ids].astype(np.float64) @ weights, 2, axis=1)
    gated = up / (1 + np.exp(-gate))
    odds = np.exp(gated) / np.exp(gated).sum(axis=1, keepdims=True)
    expected = np.concatenate([gated - gated.mean(axis=1, keepdims=True), odds]).T.reshape(-1, 1)
    assert_close(run(open_session(model, "gpu"), {"ids": ids})[0], expected, 2**-10)
