"""What is particular to QMoE, MoE, MatMulNBits and GatherBlockQuantized."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from support import planar
from support.harness import (
    BF16,
    DEVICES,
    F16,
    F32,
    MINOR_VERSION,
    assert_close,
    make_model,
    open_session,
    run,
)
from support.packed_cases import FLOAT_ACTIVATIONS, ROUNDED_WEIGHTS, ROUNDING, describe
from support.planar_cases import NBITS_FORMATS, QMOE_FORMATS, FloatMoE, NBits, QMoE
from support.runtime_models import since

CONSTANTS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.75}
VARIANTS = [
    *({"fusion": fusion, "bias": True, **CONSTANTS} for fusion in (0, 1, 2)),
    {"swiglu_limit_after_activation": 1, **CONSTANTS},
    *({"activation_type": "geglu", "fusion": fusion} for fusion in (1, 2)),
    *({"activation_type": name, "fusion": 0} for name in ("silu", "gelu")),
    *({"activation_type": name, "fusion": None} for name in ("relu", "relu2", "gelu", "silu", "identity")),
    {"normalize_routing_weights": 1, "k": 3},
]


def runtime_output(model, feeds):
    """From ONNX Runtime's own CPU provider."""
    return run(ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]), feeds)[0]


@pytest.mark.parametrize("settings", VARIANTS, ids=describe)
@pytest.mark.parametrize("operator", [FloatMoE, QMoE])
@pytest.mark.parametrize("device", DEVICES)
def test_activations_and_layouts(device, operator, settings):
    case = operator(**settings)
    for config in [{}, ROUNDED_WEIGHTS]:
        case.open(device, config)
        for rows in [1, 45]:
            case.check(case.feeds(rows))


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("device", DEVICES)
def test_qmoe_mixes_by_router_weights(device, normalize):
    case = QMoE(mixing=True, normalize_routing_weights=normalize).open(device)
    case.check(case.feeds(5))


@pytest.mark.parametrize("device", DEVICES)
def test_a_limit_of_zero_clamps_to_zero(device):
    case = QMoE(swiglu_limit=0.0).open(device)
    assert not case.run(case.feeds(3)).any()


@pytest.mark.parametrize("device", DEVICES)
def test_swiglu_without_fusion_or_fc3_is_interleaved(device):
    case = QMoE(swiglu_fusion=0).open(device)
    case.check(case.feeds(3))


@pytest.mark.parametrize("option", ["auto", 0, 1])
@pytest.mark.parametrize("device", DEVICES)
def test_layout_where_the_node_does_not_say(device, option):
    case = QMoE(prepacked=int(device == "gpu" if option == "auto" else option))
    case.attributes.pop("weights_prepacked", None)
    case.open(device, {"ep.spillway.qmoe_prepacked": option}).check(case.feeds(3))


@pytest.mark.parametrize("device", DEVICES)
def test_weights_may_declare_columns_first_and_leave_out_the_block_size(device):
    case = QMoE(prepacked=1)
    del case.attributes["block_size"]
    for name in ("fc1", "fc2"):
        experts, rows, size = case.constants[name].shape
        case.constants[name] = case.constants[name].reshape(experts, 2 * size, rows // 2)
    case.open(device).check(case.feeds(3))


@pytest.mark.parametrize(
    "create",
    [
        # Its CPU kernel normalizes whatever the node says.
        *(
            lambda n=n: QMoE(F32, **QMOE_FORMATS[n], normalize_routing_weights=1)
            for n in ["int4", "int4-channel"]
        ),
        # Its 2-bit kernel is approximate from blocks of 32 on.
        pytest.param(
            lambda: QMoE(F32, bits=2, block=16, zeros="packed", normalize_routing_weights=1), marks=since(30)
        ),
        *(
            lambda n=n: NBits(F32, **NBITS_FORMATS[n])
            for n in ["2-bit-16", "4-bit-64", "8-bit-128", "ragged"]
        ),
        lambda: FloatMoE(F32, bias=True, **CONSTANTS),
    ],
)
def test_the_reference_is_that_of_the_runtime(create):
    case = create()
    case.attributes.pop("accuracy_level", None)
    feeds = case.feeds(4)
    assert_close(runtime_output(case.model(), feeds), case.expected(feeds), 1e-5)


def test_matmul_nbits_quantizes_activations_only_at_accuracy_level_4():
    case = NBits(F32)
    feeds = case.feeds(20)
    exact = case.open("cpu", FLOAT_ACTIVATIONS).run(feeds)
    assert not np.array_equal(case.open("cpu").run(feeds), exact)
    del case.attributes["accuracy_level"]
    np.testing.assert_array_equal(case.open("cpu").run(feeds), exact)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("block", [32, 64, 128, 256])
def test_rows_whose_scales_the_cpu_reads_in_several_runs(block, dtype):
    case = NBits(dtype, n=12, k=17_000, block=block, zeros="packed").open("cpu")
    for rows in (1, 5):
        case.check(case.feeds(rows))


@pytest.mark.parametrize("config", [{}, FLOAT_ACTIVATIONS])
@pytest.mark.parametrize("rows", [1, 4, 9])
def test_a_bad_scale_spoils_only_its_own_row_of_weights(rows, config):
    """The CPU reads whole chunks of 256, and so past the end of these rows."""
    case = NBits(F32, k=352)
    feeds = case.feeds(rows)
    expected = case.open("cpu", config).run(feeds)
    scales = case.constants["scales"] = case.constants["scales"].copy()
    scales.reshape(76, -1)[30, 0] = np.nan
    expected = np.where(np.arange(76) == 30, np.nan, expected)
    np.testing.assert_array_equal(case.open("cpu", config).run(feeds), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_matmul_nbits_takes_flat_tensors_as_inputs(device):
    case = NBits(zeros="packed", bias=True)
    given = {name: value.ravel() for name, value in case.constants.items()}
    case.constants = {}
    case.declared |= {
        name: (value.dtype, value.shape if name == "bias" else None) for name, value in given.items()
    }
    case.open(device).check(given | {"x": case.normal(2, 3, case.k)})
    assert case.run(given | case.feeds(0)).shape == (0, 76)
    with pytest.raises(Exception, match=r"the_node.*scales must have 836 elements"):
        case.run(given | case.feeds(1) | {"scales": given["scales"][1:]})


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("code_type", "bits", "shape", "gather_axis", "quantize_axis", "dtype"),
    [
        *((np.uint8, bits, (9, 80), 0, 1, F16) for bits in (2, 4, 8)),
        (np.uint8, 4, (9, 3, 40), 0, -1, BF16),
        (ml_dtypes.uint4, 4, (9, 37), 0, 1, F32),
        (ml_dtypes.int4, 4, (35, 9, 3), 1, 0, F32),
        (ml_dtypes.int4, 4, (3, 5, 21), -1, 2, F16),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_gather_block_quantized(
    device, rng, code_type, bits, shape, gather_axis, quantize_axis, dtype, has_zeros
):
    blocks = list(shape)
    blocks[quantize_axis] = -(-shape[quantize_axis] // 16)
    least = -8 if code_type == ml_dtypes.int4 else 0
    codes, zeros = (rng.integers(least, least + 2**bits, size) for size in (shape, blocks))
    scales = rng.standard_normal(blocks).astype(dtype)

    def stored(array):
        return planar.pack_bits(array, bits) if code_type == np.uint8 else array.astype(code_type)

    def stretched(array):
        return np.repeat(array, 16, quantize_axis).take(range(shape[quantize_axis]), quantize_axis)

    constants = {"data": stored(codes), "scales": scales} | ({"zeros": stored(zeros)} if has_zeros else {})
    default = 2 ** (bits - 1) if code_type == np.uint8 else 0
    values = (codes - (stretched(zeros) if has_zeros else default)) * stretched(scales).astype(np.float64)
    attributes = {"bits": bits, "block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    inputs = ["data", "indices", *list(constants)[1:]]
    node = helper.make_node("GatherBlockQuantized", inputs, ["y"], domain="com.microsoft", **attributes)
    model = make_model([node], {"indices": (np.int64, None)}, {"y": (dtype, None)}, constants)
    session, size = open_session(model, device), shape[gather_axis]

    feeds = {"indices": np.array([[0, size - 1, 4], [-1, -size, 4]])}
    expected = values.take(feeds["indices"], gather_axis)
    assert_close(run(session, feeds)[0], expected, 2 * ROUNDING[np.dtype(dtype)])
    if dtype != BF16 and MINOR_VERSION >= 30:  # before, its own kernel lacks some of these forms
        assert_close(runtime_output(model, feeds), expected, 2 * ROUNDING[np.dtype(dtype)])
    (outside,) = run(session, {"indices": np.array([size, -size - 1, 2**40])})
    assert outside.shape[gather_axis] == 3
    assert not outside.any()
