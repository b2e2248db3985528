"""If, Loop and Scan on the GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

from support.harness import F16, F32, make_model, open_session, run
from support.runtime_models import plan, since

X = np.arange(24, dtype=F32).reshape(2, 3, 4)
BOOL, I64 = np.dtype(bool), np.dtype(np.int64)


def node(kind, inputs, outputs, **attributes):
    return helper.make_node(kind, inputs, outputs.split(), **attributes)


def body(nodes, inputs, outputs, constants=None):
    return make_model(nodes, inputs, outputs, constants).graph


def branches(dtype=F32):
    """x + 1 or x * w, where x and w belong to the outer graph."""
    add = body([node("Add", ["x", "one"], "sum")], {}, {"sum": (dtype, None)}, {"one": np.ones(1, dtype)})
    multiply = body([node("Mul", ["x", "w"], "product")], {}, {"product": (dtype, None)})
    nodes = [node("If", ["c"], "t", then_branch=add, else_branch=multiply), node("Neg", ["t"], "y")]
    inputs = {"c": (BOOL, []), "x": (dtype, X.shape)}
    return make_model(nodes, inputs, {"y": (dtype, None)}, {"w": np.full(4, 3, dtype)})


def doubling():
    """Doubles x, n times, and stacks what each step started with."""
    steps = [
        node("Identity", ["go"], "again"),
        node("Add", ["value", "value"], "twice"),
        node("Identity", ["value"], "seen"),
    ]
    carried = (F32, X.shape)
    inputs = {"step": (I64, []), "go": (BOOL, []), "value": carried}
    graph = body(steps, inputs, {"again": (BOOL, []), "twice": carried, "seen": carried})
    nodes = [node("Loop", ["n", "c", "x"], "last all", body=graph), node("Neg", ["last"], "y")]
    outputs = dict.fromkeys(["y", "all"], (F32, None))
    return make_model(nodes, {"n": (I64, []), "c": (BOOL, []), "x": carried}, outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F16])
def test_if(dtype):
    session = open_session(branches(dtype), "gpu")
    for condition in (True, False, True):
        (y,) = run(session, {"c": np.array(condition), "x": X.astype(dtype)})
        assert_array_equal(y, -(X + 1 if condition else X * 3))


@pytest.mark.gpu
@pytest.mark.parametrize("fallback", [False, True])
def test_loop(fallback):
    session = open_session(doubling(), "gpu", fallback=fallback)
    for count, condition in [(5, True), (0, True), (5, False), (60, True)]:
        y, stacked = run(session, {"n": np.array(count), "c": np.array(condition), "x": X})
        steps = count * condition
        assert_array_equal(y, -X * 2.0**steps)
        assert_array_equal(stacked, np.array([X * 2.0**step for step in range(steps)]).reshape(-1, *X.shape))


@pytest.mark.gpu
@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 0), (2, 1)])
def test_scan_sums_along_an_axis(axis, backwards):
    steps = [node("Add", ["sum", "item"], "next"), node("Identity", ["next"], "partial")]
    zero = np.zeros_like(X.sum(axis))
    kind = (F32, zero.shape)
    attributes = {
        "body": body(steps, {"sum": kind, "item": kind}, {"next": kind, "partial": kind}),
        "num_scan_inputs": 1,
        **{f"scan_{side}_axes": [axis] for side in ("input", "output")},
        **{f"scan_{side}_directions": [backwards] for side in ("input", "output")},
    }
    scan = node("Scan", ["zero", "x"], "total sums", **attributes)
    model = make_model([scan], {"x": (F32, X.shape)}, {"total": kind, "sums": (F32, X.shape)}, {"zero": zero})
    total, sums = run(open_session(model, "gpu"), {"x": X})
    assert_array_equal(total, X.sum(axis))
    assert_array_equal(sums, np.flip(np.flip(X, axis).cumsum(axis), axis) if backwards else X.cumsum(axis))


@pytest.mark.gpu
@since(26)
def test_control_flow_cannot_be_captured():
    with pytest.raises(Exception, match="control flow"):
        open_session(branches(), "gpu", provider_options={"enable_cuda_graph": "1"})


def test_a_loop_keeps_its_condition_on_the_host():
    rows = plan(doubling()).splitlines()
    assert [row.split()[0] for row in rows if "'again'" in row and "Loop" not in row] == ["CPU"]
    assert [row.split()[0] for row in rows if "Loop 'last'" in row or "Add 'twice'" in row] == ["GPU"] * 2
