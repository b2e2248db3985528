"""Routing, activations and layouts of MoEPacked and BlockQuantizedMoE."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxruntime_ep_spillway import _binding
from support.harness import BF16, DEVICES, F16, F32, assert_close
from support.packed_cases import FLOAT_ACTIVATIONS, ROUNDED_WEIGHTS, BlockMoE, MoE, describe

UNGATED = ("Q8_0", None, "Q4_0")
SMALL = {"width": 64, "inner": 32}
CONSTANTS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.25}
VARIANTS = [
    (MoE, {"formats": ("Q4_K", "Q5_K", "Q6_K")}),
    (MoE, {"formats": ("F16", "Q6_K", "Q8_0"), "dtype": BF16}),
    (MoE, {"formats": ("Q4_0", "F32", "BF16"), "dtype": F32}),
    (MoE, {"formats": UNGATED, "activation_type": "relu2"}),
    (MoE, {"formats": ("Q4_K", None, "F16"), "activation_type": "relu_squared", "up_type": -1}),
    (MoE, {"normalize_routing_weights": 0}),
    (MoE, {"score_type": F32, "k": 1}),
    (MoE, {"k": 5}),
    (MoE, {"experts": 1, "k": 1}),
    (MoE, {"experts": 1024, "k": 32, "dtype": BF16, "width": 32, "inner": 32}),
    (MoE, {"experts": 67, "k": 17, "mixing": True, **SMALL}),
    (MoE, {"mixing": True, "score_type": F32, "routing_epsilon": 0.5, "routed_scaling_factor": 2.5}),
    (MoE, {"mixing": True, "normalize_routing_weights": 0, "routed_scaling_factor": -0.5}),
    (BlockMoE, {"formats": ("Q6_K", "Q4_0", "Q5_K"), "bias_type": F32}),
    (BlockMoE, {"activation_type": "silu", "bias_type": F16, **CONSTANTS}),
    (BlockMoE, {"swiglu_fusion": 0, **CONSTANTS}),
    (BlockMoE, {"swiglu_fusion": 1, "bias_type": F16, **CONSTANTS}),
    (BlockMoE, {"swiglu_fusion": 2, "bias_type": BF16, "dtype": BF16, **CONSTANTS}),
    (BlockMoE, {"swiglu_fusion": 1, "formats": ("Q4_K", "Q4_K", "Q6_K"), "dtype": F32}),
    (BlockMoE, {"swiglu_fusion": 2, "formats": ("Q6_K", "Q6_K", "Q8_0"), "block_layout_version": 1}),
    *[
        (BlockMoE, {"formats": UNGATED, "activation_type": name, "bias_type": F32, "dtype": F32})
        for name in ["relu", "gelu", "silu", "identity"]
    ],
    (BlockMoE, {"normalize_routing_weights": 1, "score_type": F32}),
    (BlockMoE, {"mixing": True}),
    (BlockMoE, {"mixing": True, "normalize_routing_weights": 1}),
]


@pytest.mark.parametrize(("operator", "settings"), VARIANTS, ids=describe)
@pytest.mark.parametrize("device", DEVICES)
def test_variant(device, operator, settings):
    case = operator(**settings)
    for config in [{}, ROUNDED_WEIGHTS] + [FLOAT_ACTIVATIONS] * (device == "cpu"):
        case.open(device, config)
        for rows in [1, 6, 45]:
            case.check(case.feeds(rows))


@pytest.mark.parametrize("device", DEVICES)
def test_block_moe_defaults_to_one_relu_expert(device):
    case = BlockMoE(UNGATED, activation_type="relu")
    del case.attributes["activation_type"], case.attributes["k"]
    case.open(device).check(case.feeds(4))


@pytest.mark.parametrize("fusion", [0, 1, 2])
@pytest.mark.parametrize("device", DEVICES)
def test_large_gates_are_not_clamped_without_a_limit(device, fusion):
    case = BlockMoE(dtype=F32, swiglu_fusion=fusion).open(device, FLOAT_ACTIVATIONS)
    for size in [10, 1000]:
        feeds = case.feeds(3)
        case.check(feeds | {"x": feeds["x"] * size})


@pytest.mark.parametrize("operator", [MoE, BlockMoE])
@pytest.mark.parametrize("device", DEVICES)
def test_input_may_have_a_batch_dimension(device, operator):
    case = operator().open(device)
    feeds = case.feeds(6)
    case.check(feeds | {"x": feeds["x"].reshape(2, 3, -1)})


@pytest.mark.parametrize("device", DEVICES)
def test_every_row_count_with_one_row_for_the_last_expert(device):
    case = MoE(width=96, inner=64).open(device)
    for rows in range(1, 301):
        feeds = case.feeds(rows)
        feeds["scores"][:, -1] = -10
        feeds["scores"][-1, -1] = 10
        expected, output = case.expected(feeds), case.run(feeds)
        assert_close(output, expected, case.bound(rows))
        assert_close(output[-1], expected[-1], case.bound(rows))


@pytest.mark.parametrize("device", DEVICES)
def test_input_longer_than_the_working_memory(device):
    case = MoE("F16", experts=32, k=32, width=512, inner=32).open(device)
    case.check(case.feeds(2100))


@pytest.mark.parametrize("settings", [{}, {"normalize_routing_weights": 0}, {"mixing": True}], ids=describe)
@pytest.mark.parametrize("device", DEVICES)
def test_scores_with_ties_infinities_and_nan(device, settings):
    nan, inf = np.nan, np.inf
    odd_rows = [
        [1, 1, 1, 1, 1],
        [-0.0, -1, 0.0, 0.0, -0.0],
        [-inf, -inf, 3, -inf, -inf],
        [nan, nan, nan, nan, nan],
        [nan, 1, nan, 2, 0],
        [nan, nan, -inf, nan, 0],
        [0, inf, 1, inf, inf],
        [-inf, -inf, -inf, -inf, -inf],
    ]
    case = MoE(**SMALL, **settings).open(device)
    batches = [[row] for row in odd_rows] + [odd_rows[3:], odd_rows * 100]
    for batch, rows in zip(batches, [1] * len(odd_rows) + [8, 2048], strict=True):
        feeds = case.feeds(rows)
        feeds["scores"][: len(batch)] = batch
        expected, output = case.expected(feeds), case.run(feeds)
        defined = np.isfinite(expected).all(axis=1)
        assert not np.isfinite(output[~defined]).any()
        assert_close(output[defined], expected[defined], case.bound(rows))


@pytest.mark.parametrize("device", DEVICES)
def test_only_chosen_mixing_values_count(device):
    case = MoE(mixing=True, **SMALL).open(device)
    feeds = case.feeds(4)
    feeds["scores"][:] = [5, 4, 3, 2, 1]
    feeds["mixing"][:, 2:] = np.nan
    feeds["mixing"][2:, :2] = [[0.5, -0.5], [np.inf, 1]]
    output = case.run(feeds)
    assert_close(output[:2], case.expected(feeds)[:2], case.bound(4))
    assert not output[2].any()
    assert not np.isfinite(output[3]).any()


@pytest.mark.parametrize("device", DEVICES)
def test_damaged_scale_is_an_error(device):
    case = BlockMoE(k=1)
    case.constants["fc2"][3, 7, 2, :2] = np.array([np.inf], F16).view(np.uint8)
    feeds = case.feeds(1)
    feeds["scores"][0, 3] = 10
    with pytest.raises(Exception, match=r"(?s)the_node(?=.*expert 3).*block"):
        case.open(device).run(feeds)


def test_cpu_checks_an_expert_on_first_use():
    case = BlockMoE(k=1, swiglu_fusion=1)
    case.constants["fc1"][3, 7, 2, :2] = 0xFF
    case.open("cpu")
    feeds = case.feeds(1)
    for _ in range(2):
        feeds["scores"][0, 3] = -10
        case.check(feeds)
        feeds["scores"][0, 3] = 10
        with pytest.raises(Exception, match=r"'fc1' .* not finite in expert 3, row 7, block 2"):
            case.run(feeds)


def test_cpu_counts_expert_traffic():
    case = MoE().open("cpu", {"ep.spillway.session_id": "cpu traffic"})
    for rows in [8, 9]:
        feeds = case.feeds(rows)
        feeds["scores"][:, 3:] = 10
        case.run(feeds)
    counters = _binding.statistics("cpu traffic")
    size = sum(bank[0].nbytes for bank in case.banks)
    assert (counters.hits, counters.misses, counters.uploaded_bytes) == (8 * 2, 0, 0)
    assert (counters.routed_bytes, counters.distinct_bytes) == (17 * 2 * size, 2 * 2 * size)
    assert counters.expert_bytes == counters.resident_bytes == 5 * size


def test_cpu_runs_from_several_threads_agree():
    case = MoE().open("cpu")
    batches = [case.feeds(rows) for rows in [1, 50, 3, 120] * 6]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(case.run, batches))
    for feeds, output in zip(batches, outputs, strict=True):
        np.testing.assert_array_equal(output, case.run(feeds))


@pytest.mark.parametrize("fusion", [0, 2])
@pytest.mark.parametrize("device", DEVICES)
def test_each_expert_may_have_a_scale(device, fusion):
    case = BlockMoE("NVFP4", bias_type=F32, swiglu_fusion=fusion)
    scales = case.rng.uniform(0.3, 2, (3, case.experts)).astype(F32)
    if fusion:
        scales[1] = scales[0]
    for name, row in zip(["fc1", "fc3", "fc2"], scales, strict=True):
        if name in case.constants:
            case.attributes[f"{name}_expert_scales"] = row.tolist()
    case.weights = [bank * row[:, None, None] for bank, row in zip(case.weights, scales, strict=True)]
    case.open(device)
    for rows in (1, 5, 70):
        case.check(case.feeds(rows))
