"""What is particular to GatherPacked and MatMulPacked, and how the CPU rounds activations."""

import numpy as np
import pytest

from support import packed
from support.harness import BF16, DEVICES, F16, F32, assert_close, relative_error
from support.instruction_sets import IN_USE
from support.packed_cases import FLOAT_ACTIVATIONS, OPERATORS, ROUNDED_WEIGHTS, ROUNDING, Gather, MatMul

TYPES = pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("device", DEVICES)
def test_no_rows(device, operator):
    case = operator().open(device)
    width = case.expected(case.feeds(1)).shape[1]
    assert case.run(case.feeds(0)).shape == (0, width)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize("device", DEVICES)
def test_gather_indices_of_any_rank_and_range(device, index_type):
    case = Gather(index_type=index_type).open(device)
    limits = np.iinfo(index_type)
    for indices in [5, [[36, 37, -1], [limits.min, limits.max, limits.max // 2 + 4]]]:
        case.check({"indices": np.array(indices, index_type)})


@pytest.mark.parametrize("device", DEVICES)
def test_gather_defaults_to_bfloat16(device):
    case = Gather(dtype=BF16)
    del case.attributes["output_dtype"]
    case.open(device).check(case.feeds(3))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_gather_rounds_every_magnitude_to_nearest_even(device, dtype):
    case = Gather("F32", dtype)
    bits = case.rng.integers(0, 2**32, case.table.shape, np.uint32)
    bits[::2] &= 0xFFFFF000 if dtype == F16 else 0xFFFF8000  # half of these are ties
    case.table = bits.view(F32)
    case.table[0, :6] = [np.inf, -np.inf, 65519.9, 65520, 2**-25, 0]
    case.constants["table"] = bits.view(np.uint8)
    feeds = {"indices": np.arange(len(bits))}
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(
            case.open(device).run(feeds).astype(F32), case.expected(feeds).astype(F32)
        )


@pytest.mark.parametrize(("n", "k"), [(1, 32), (15, 64), (33, 256), (129, 288), (4133, 96), (40, 2880)])
@pytest.mark.parametrize("format_name", ["F16", "Q4_0", "Q8_0"])
@pytest.mark.parametrize("device", DEVICES)
def test_matmul_sizes_off_the_tile_grid(device, format_name, n, k):
    case = MatMul(format_name, n=n, k=k).open(device)
    feeds = case.feeds(261)
    for rows in [1, 3, 29, 261]:
        output = np.vstack([case.run({"x": x}) for x in np.split(feeds["x"], 261 // rows)])
        assert_close(output, case.expected(feeds), case.bound(rows))


@pytest.mark.parametrize("device", DEVICES)
def test_matmul_keeps_leading_dimensions(device):
    case = MatMul().open(device)
    for shape in [(), (2, 3), (2, 1, 5)]:
        case.check({"x": case.normal(*shape, case.k)})


@pytest.mark.parametrize("operator", [Gather, MatMul])
@pytest.mark.parametrize("device", DEVICES)
def test_weights_may_be_an_input(device, operator):
    case = operator()
    name, weights = case.constants.popitem()
    case.declared[name] = (np.uint8, None)
    case.open(device).check(case.feeds(2) | {name: weights})
    with pytest.raises(Exception, match=r"the_node.*must have shape"):
        case.run(case.feeds(2) | {name: weights[:, :-1]})


@TYPES
@pytest.mark.parametrize("activation", ["relu2", "relu_squared", "silu"])
@pytest.mark.parametrize("device", DEVICES)
def test_matmul_epilogue_follows_rounding(device, activation, dtype):
    case = MatMul("Q8_0", dtype, n=333, activation_type=activation).open(device)
    plain = MatMul("Q8_0", dtype, n=333).open(device)
    for rows in [1, 20]:
        case.check(feeds := case.feeds(rows))
        expected = packed.ACTIVATIONS[case.activation](plain.run(feeds).astype(np.float64)).astype(dtype)
        # Only the few results that lie next to a rounding boundary may differ.
        assert_close(case.run(feeds), expected, max(ROUNDING[dtype] / 2, 8 * ROUNDING[F32]))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("format_name", packed.BLOCK_FORMATS)
@pytest.mark.parametrize("device", DEVICES)
def test_switch_rounds_weights_to_the_activation_type(device, format_name, dtype):
    case = MatMul(format_name, dtype)
    feeds = case.feeds(4)
    if np.array_equal(case.weights, case.weights.astype(dtype)):  # as for ternary and FP4 weights
        case.open(device, ROUNDED_WEIGHTS).check(feeds)
        return
    exact = case.expected(feeds).astype(dtype)
    case.weights = case.weights.astype(dtype).astype(np.float64)
    rounded = case.expected(feeds).astype(dtype)
    gap = relative_error(exact, rounded)
    assert gap > ROUNDING[dtype] / 2
    assert_close(case.open(device, ROUNDED_WEIGHTS).run(feeds), rounded, gap / 3)
    assert_close(case.open(device, FLOAT_ACTIVATIONS).run(feeds), exact, gap / 3)


@pytest.mark.parametrize("format_name", packed.BLOCK_FORMATS)
def test_cpu_quantizes_activations_in_groups_of_32(format_name):
    case = MatMul(format_name, F32).open("cpu")
    for rows in [1, 3, 5] if IN_USE == "amx" else [1, 3, 5, 11]:
        x = case.normal(rows, case.k)
        x[1::2, 40] = 30
        x[:, 64:96] = 0
        x[:, 96:128] *= 1e-40
        groups = x.reshape(rows, -1, 32)
        largest = np.maximum(np.abs(groups).max(axis=2, keepdims=True), np.float32(1e-30))
        quantized = (np.rint(groups * (32767 / largest)) * (largest / 32767)).reshape(x.shape)
        assert_close(case.run({"x": x}), case.expected({"x": quantized}), 2 * ROUNDING[F32] * case.k**0.5)


@pytest.mark.skipif(IN_USE != "amx", reason="no AMX")
@pytest.mark.parametrize("format_name", packed.BLOCK_FORMATS)
def test_amx_rounds_weights_and_activations_to_bfloat16(format_name):
    case = MatMul(format_name, F32).open("cpu")
    case.weights = case.weights.astype(BF16).astype(np.float64)
    for rows in [16, 17, 33, 128, 129, 300]:
        x = case.normal(rows, case.k)
        x[:, 40] *= 100
        assert_close(
            case.run({"x": x}), case.expected({"x": x.astype(BF16)}), 2 * ROUNDING[F32] * case.k**0.5
        )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("format_name", ["F16", "Q8_0", "Q6_K"])
@pytest.mark.parametrize("operator", OPERATORS[1:])
@pytest.mark.parametrize("device", DEVICES)
def test_activation_that_is_not_finite_spoils_only_its_row(device, operator, format_name, value):
    case = operator(format_name).open(device)
    for rows in [3, 21]:
        feeds = case.feeds(rows)
        expected = case.expected(feeds)
        feeds["x"][1, -5] = value
        output = case.run(feeds)
        assert not np.isfinite(output[1]).any()
        assert_close(np.delete(output, 1, 0), np.delete(expected, 1, 0), case.bound(rows))


@pytest.mark.parametrize("device", DEVICES)
def test_global_scale_multiplies_the_sum(device):
    """The weights times the scale are too small for float16, and the sums alone too large."""
    case = MatMul("NVFP4", activation_type="relu2")
    blocks = case.constants["weights"].reshape(-1, 36)
    blocks[:, :4] = case.rng.choice([0x70, 0x7E, 0x7F], (len(blocks), 4))
    case.inputs.append("scale")
    case.constants["scale"] = np.array(2e-8, F32)
    case.weights = (
        packed.decode(case.constants["weights"], "NVFP4").astype(np.float64) * case.constants["scale"]
    )
    case.open(device)
    for rows in [1, 100]:
        case.check({"x": case.normal(rows, case.k) * 3000})
