"""MoEGroupRouter against ONNX Runtime's CPU kernel, and a float64 formula."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from support import packed
from support.harness import BF16, F16, F32, assert_close, make_model, open_session, run
from support.packed_cases import ROUNDING, describe

pytestmark = pytest.mark.gpu

FULL = ["", "selection_scores", "router_weights"]


def router(dtype, constants, outputs=("router_probs",), **attributes):
    node = helper.make_node(
        "MoEGroupRouter", ["x", *constants], outputs, "the_node", domain="com.microsoft", **attributes
    )
    declared = {name: (dtype if name == "router_probs" else F32, None) for name in outputs if name}
    return make_model([node], {"x": (dtype, None)}, declared, constants)


@pytest.mark.parametrize(
    ("experts", "attributes"),
    [
        (256, {"n_group": 8, "topk_group": 4, "top_k": 8}),
        (60, {"n_group": 6, "topk_group": 2, "top_k": 20, "group_topk": 1, "router_sentinel": -50.0}),
        (12, {"n_group": 4, "topk_group": 1, "top_k": 2, "group_topk": 9}),
        (1024, {"top_k": 5}),
    ],
    ids=describe,
)
def test_chooses_as_the_runtime_does(rng, experts, attributes):
    model = router(F32, {"bias": rng.normal(0, 0.1, experts).astype(F32)}, **attributes)
    logits = rng.standard_normal((3, 7, experts), np.float32)
    logits[0, 0, ::2] = -100
    (expected,) = run(
        ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]), {"x": logits}
    )
    (actual,) = run(open_session(model, "gpu"), {"x": logits})
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_ties_go_to_the_lower_number():
    model = router(F16, {"bias": np.zeros(16, F32)}, n_group=4, topk_group=2, top_k=5, router_sentinel=-100.0)
    (actual,) = run(open_session(model, "gpu"), {"x": np.zeros((1, 16), F16)})
    assert np.flatnonzero(actual > -100).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("projects", [False, True])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_full_scores(rng, dtype, projects):
    constants = {"bias": rng.standard_normal(72, np.float32)}
    if projects:
        constants["projection"] = rng.normal(0, 0.05, (72, 512)).astype(dtype)
    session = open_session(router(dtype, constants, FULL, top_k=4), "gpu")
    for rows in [1, 8, 200]:
        x = rng.standard_normal((rows, 512 if projects else 72)).astype(dtype)
        logits = x.astype(np.float64) @ (
            constants["projection"].astype(np.float64).T if projects else np.eye(72)
        )
        scores, weights = run(session, {"x": x})
        assert_close(
            weights, packed.sigmoid(logits), ROUNDING[F16] / 20
        )  # so no logit was rounded to a half type
        np.testing.assert_array_equal(scores, weights + constants["bias"])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"top_k": 2, "n_group": 5}, "n_group is 5, which does not divide 12"),
        ({"top_k": 4, "n_group": 4}, "top_k is 4, but the chosen groups have 3"),
    ],
)
def test_impossible_groups_are_refused(attributes, message):
    with pytest.raises(Exception, match=f"the_node.*{message}"):
        open_session(router(F32, {"bias": np.zeros(12, F32)}, **attributes), "gpu")
