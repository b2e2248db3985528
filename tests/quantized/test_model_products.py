"""The products that only a model's graph has: HeadDense, Router, and the routing of Experts."""

import numpy as np
import pytest
from onnx import helper

from support import packed
from support.harness import BF16, DEVICES, F16, F32, assert_close, make_model, open_session, run
from support.packed_cases import INT16_NORMAL
from support.single_node import ROUNDING, normal, wide

every_device_and_type = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", F32), *(pytest.param("gpu", half, marks=pytest.mark.gpu) for half in (F16, BF16))],
    ids=str,
)


def run_one(operator, feeds, constants, inputs, device, **attributes):
    node = helper.make_node(operator, inputs, ["y"], domain="ai.spillway", **attributes)
    declared = {name: (value.dtype, [None, value.shape[1]]) for name, value in feeds.items()}
    model = make_model([node], declared, {"y": (feeds["x"].dtype, None)}, constants)
    return run(open_session(model, device), feeds)[0]


@every_device_and_type
@pytest.mark.parametrize("rows", [1, 2, 7, 19, 150])
@pytest.mark.parametrize(
    ("name", "heads", "outputs", "columns", "more_rows", "more_columns"),
    [
        ("Q8_0", 20, 512, 192, 0, 64),
        ("Q4_K", 5, 48, 512, 32, 0),
        ("Q5_0", 3, 13, 96, 5, 8),
        ("F16", 4, 64, 32, 0, 16),
        ("F32", 1, 16, 64, 3, 8),
    ],
)
def test_a_matrix_for_each_head(name, heads, outputs, columns, more_rows, more_columns, rows, device, dtype):
    weights = packed.random_packed(np.random.default_rng(0), name, (heads, more_rows + outputs, columns))
    x = normal((rows, heads, columns + more_columns), dtype)
    x[..., columns:] = np.nan
    sizes = {"packed_type": packed.format_id(name), "heads": heads, "N": outputs, "K": columns}
    actual = run_one("HeadDense", {"x": x.reshape(rows, -1)}, {"w": weights}, ["x", "w"], device, **sizes)
    expected = np.einsum("thk,hnk->thn", wide(x[..., :columns]), packed.decode(weights, name)[:, more_rows:])
    # Weights and the output are rounded; on the CPU, activations.
    assert_close(actual, expected.reshape(rows, -1), 2 * ROUNDING[dtype] + INT16_NORMAL * (device == "cpu"))


@every_device_and_type
@pytest.mark.parametrize("rows", [1, 2, 7, 64, 70])
@pytest.mark.parametrize(
    ("name", "experts", "width"), [("F32", 33, 2880), ("BF16", 128, 96), ("Q8_0", 8, 256)]
)
def test_a_router_gives_the_sum_its_norm_and_the_scores(name, experts, width, rows, device, dtype):
    random = np.random.default_rng(0)
    weights = packed.random_packed(random, name, (experts, width))
    constants = {
        "gains": normal((width,), F32, seed=1),
        "w": weights,
        "bias": normal((experts,), F32, seed=2),
    }
    feeds = {
        "residual": normal((rows, width), F32, seed=3),
        "branch": normal((rows, width), dtype, seed=4),
        "second": normal((rows, width), dtype, seed=5),
        "gate": normal((rows, 1), F32, seed=6),
    }
    outputs = {"norm": (dtype, None), "sum": (F32, None), "scores": (F32, None)}
    node = helper.make_node(
        "Router",
        ["residual", "gains", "branch", "second", "gate", "", "", "w", "bias"],
        list(outputs),
        domain="ai.spillway",
        to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
        branch_scale=0.5,
        epsilon=0.01,
        packed_type=packed.format_id(name),
        N=experts,
        K=width,
    )
    declared = {key: (value.dtype, [None, value.shape[1]]) for key, value in feeds.items()}
    norm, total, scores = run(open_session(make_model([node], declared, outputs, constants), device), feeds)

    residual, branch, second, gate = map(wide, feeds.values())
    expected = residual + (branch + second / (1 + np.exp(-gate))) / 2
    assert_close(total, expected, ROUNDING[F32])
    expected *= constants["gains"] / np.sqrt((expected**2).mean(1, keepdims=True) + 0.01)
    assert_close(norm, expected, ROUNDING[dtype])
    # The scores of a step come from the norm before it is rounded.
    is_exact = name != "Q8_0" and (device == "cpu" or rows <= 64)
    bound = 4 * ROUNDING[F32] if is_exact else 2 * ROUNDING[dtype] + INT16_NORMAL * (device == "cpu")
    assert_close(scores, expected @ packed.decode(weights, name).T + constants["bias"], bound)


def routing_weights(logits, bias, device, **attributes):
    """[rows, experts]. Expert e gives 1 in column e and 0 elsewhere, so the output is its weight."""
    rows, experts = logits.shape
    width = experts + -experts % 32
    gate, down = np.zeros((experts, 32, width), F32), np.zeros((experts, width, 32), F32)
    gate[:, 0, 0] = down[np.arange(experts), np.arange(experts), 0] = 1
    return run_one(
        "Experts",
        {"x": np.ones((rows, width), F32 if device == "cpu" else F16), "logits": logits},
        {"bias": bias, "gate": gate.view(np.uint8), "down": down.view(np.uint8)},
        ["x", "logits", "bias", "gate", "", "down"],
        device,
        **{"gate_type": 0, "down_type": 0, "activation": "relu2", "sigmoid": 1} | attributes,
    )[:, :experts]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 20, 130])
@pytest.mark.parametrize(
    ("experts", "groups", "open_groups", "k", "normalize"),
    [
        (256, 8, 4, 8, True),
        (384, 1, 1, 8, True),
        (12, 4, 2, 3, False),
        (150, 3, 1, 22, True),
        (64, 32, 3, 6, True),
    ],
)
def test_grouped_sigmoid_routing_is_deepseeks(experts, groups, open_groups, k, normalize, rows, device):
    import torch
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    logits, bias = 2 * normal((rows, experts), F32), normal(experts, F32, 1) / 4 - 1
    config = deepseek.DeepseekV3Config(
        hidden_size=experts,
        n_routed_experts=experts,
        n_group=groups,
        topk_group=open_groups,
        num_experts_per_tok=k,
        norm_topk_prob=normalize,
    )
    router = deepseek.DeepseekV3TopkRouter(config)
    router.load_state_dict({"weight": torch.eye(experts), "e_score_correction_bias": torch.tensor(bias)})
    with torch.no_grad():
        _, weights, chosen = router(torch.tensor(logits))
    expected = torch.zeros(rows, experts).scatter(1, chosen, weights).numpy()

    attributes = {"k": k, "groups": groups, "open_groups": open_groups, "routed_scaling_factor": 2.5}
    actual = routing_weights(logits, bias, device, normalize_routing_weights=int(normalize), **attributes)
    np.testing.assert_array_equal(actual != 0, expected != 0)
    assert_close(actual, expected, ROUNDING[actual.dtype])


@pytest.mark.parametrize("device", DEVICES)
def test_ties_go_to_the_lower_group_and_expert(device):
    logits = np.zeros((2, 12), F32)
    logits[1, [9, 10]] = 1
    weights = routing_weights(logits, np.zeros(12, F32), device, k=4, groups=4, open_groups=2)
    assert [np.flatnonzero(row).tolist() for row in weights] == [[0, 1, 2, 3], [0, 1, 9, 10]]


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"groups": 5}, "12 experts do not form 5 groups"),
        ({"groups": 12}, "groups of two or more"),
        ({"groups": 4, "open_groups": 1, "k": 4}, "the open groups have 3 experts"),
        ({"sigmoid": 0}, "need sigmoid routing"),
    ],
)
def test_impossible_routing_is_refused(attributes, cause):
    with pytest.raises(Exception, match=cause):
        routing_weights(np.zeros((1, 12), F32), np.zeros(12, F32), "cpu", **attributes)
