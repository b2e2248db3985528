"""RouterGateUpProj and GatedAdd, against float64 formulas."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

from support.golden import load_golden
from support.harness import BF16, F16, F32, assert_close, open_session, run
from support.single_node import FLOATS, HALVES, ROUNDING, node_model, normal, run_node, wide
from support.targets import everywhere, on_gpu, rounded, sigmoid

PROJECTION, GATED_ADD = "com.microsoft::RouterGateUpProj", "com.microsoft::GatedAdd"
CLAMPED = {"activation_alpha": 1.702, "activation_beta": 1.0, "limit": 1.5}


def check_projection(actual, x, w, router_size, activation_alpha=1, activation_beta=0, limit=0):
    product, bound = rounded(wide(x) @ wide(w), x.dtype), limit or np.inf
    gate, up = np.split(product[..., router_size:], 2, -1)
    gate = np.minimum(gate, bound)
    activated = gate * sigmoid(activation_alpha * gate) * (up.clip(-bound, bound) + activation_beta)
    assert_close(actual[0], product[..., :router_size], ROUNDING[x.dtype])
    assert_close(actual[1], activated, ROUNDING[x.dtype])


@pytest.mark.parametrize("name", ["router_gate_up_bf16", "router_gate_up_fp16_clamped"])
def test_the_projection_formula_matches_the_recorded_outputs(name):
    model, _, steps = load_golden("fused", name)
    attributes = {each.name: helper.get_attribute_value(each) for each in model.graph.node[0].attribute}
    w = numpy_helper.to_array(model.graph.initializer[0])
    for feeds, outputs, _ in steps:
        check_projection([outputs["router"], outputs["activated"]], feeds["x"], w, **attributes)


@pytest.mark.parametrize("target", on_gpu(HALVES))
@pytest.mark.parametrize(
    ("rows", "depth", "experts", "inner"),
    [((1,), 2048, 256, 512), ((2, 40), 72, 7, 13), ((3,), 64, 8, 4200), ((0,), 8, 4, 4)],
)
@pytest.mark.parametrize("attributes", [{}, CLAMPED], ids=["plain", "clamped"])
def test_projection(target, rows, depth, experts, inner, attributes):
    x, w = (
        target.normal((*rows, depth), 1),
        (normal((depth, experts + 2 * inner), F32, 2) / 4).astype(target.dtype),
    )
    actual = target.run(PROJECTION, [x, w], [x.dtype] * 2, router_size=experts, **attributes)
    check_projection(actual, x, w, experts, **attributes)


@pytest.mark.gpu
def test_projection_of_every_token_count():
    x, w = normal((300, 32), F16, 1), normal((32, 16 + 2 * 48), F16, 2)
    model, feeds = node_model(PROJECTION, [x, w], [F16, F16], router_size=16)
    session = open_session(model, "gpu")
    for rows in range(1, 301):
        check_projection(run(session, feeds | {"in0": x[:rows]}), x[:rows], w, 16)


@everywhere
@pytest.mark.parametrize("width", [5, 128, 2048, 8200])
def test_gated_add_equals_a_product_and_a_sum(target, width):
    x, y, gate = target.normal((2, 9, width), 1), target.normal((2, 9, width), 2), target.normal((2, 9, 1), 3)
    assert_array_equal(target.run(GATED_ADD, [x, y, gate])[0], x + y * gate, strict=True)


@pytest.mark.parametrize("target", on_gpu(FLOATS))
@pytest.mark.parametrize(("width", "depth"), [(2048, 2048), (64, 8200), (8200, 24), (16, 7)])
def test_gated_add_projects_its_gate(target, width, depth):
    x, y, dtype = target.normal((2, 9, width), 1), target.normal((2, 9, width), 2), target.dtype
    gate, weight = target.normal((2, 9, depth), 3), (normal((depth, 1), F32, 4) / depth**0.5).astype(dtype)
    factor = rounded(sigmoid(rounded(wide(gate) @ wide(weight), dtype)), dtype)
    (actual,) = target.run(GATED_ADD, [x, y, gate, weight])
    expected = wide(x) + rounded(wide(y) * factor, dtype)
    target.check(actual, expected)
    if dtype == BF16:
        assert_array_equal(wide(actual), rounded(expected, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "shapes", "attributes", "cause"),
    [
        (PROJECTION, [(2, 8), (9, 12)], {"router_size": 4}, r"X is \[2, 8\] but W is \[9, 12\]"),
        (PROJECTION, [(2, 8), (8, 12)], {"router_size": 5}, "12 columns are not router_size, 5,"),
        (PROJECTION, [(2, 8), (8, 12)], {"router_size": 14}, "12 columns are not router_size, 14,"),
        (PROJECTION, [(2, 8), (8, 12)], {"router_size": 4, "activation": "geglu"}, "swiglu"),
        (GATED_ADD, [(2, 8), (1, 8), (2, 1)], {}, "must share a shape"),
        (GATED_ADD, [(2, 8), (2, 8), (1, 1)], {}, r"gate must be \[2, 1\]"),
        (GATED_ADD, [(2, 8), (2, 8), (2, 4), (5, 1)], {}, r"gate must be \[2, 5\]"),
    ],
)
def test_invalid_nodes_are_errors(operator, shapes, attributes, cause):
    outputs = [BF16] * (2 if operator == PROJECTION else 1)
    with pytest.raises(Exception, match=cause):
        run_node(operator, [normal(shape, BF16) for shape in shapes], outputs, **attributes)
