"""The GPU's product for a few rows against so many weight rows that every multiprocessor has plenty."""

import pytest

from quantized.test_formats import NBITS_FORMATS, QMOE_FORMATS, save_at_odd_offsets
from quantized.test_kernel_choice import VERBOSE, variants
from support import driver, packed
from support.expert_stack import OFFLOAD
from support.harness import BF16, F16
from support.packed_cases import FLOAT_ACTIVATIONS, BlockMoE, MatMul, MoE
from support.planar_cases import NBits, QMoE

pytestmark = pytest.mark.gpu

TALL = 34_008  # weight rows, with a last tile that is not whole
LAYER = {"experts": 128, "k": 16, "width": 576, "inner": 320}
# The CPU always has a share of the misses, and computes it in floats: AMX would round full tasks to bfloat16.
OFFLOADED = FLOAT_ACTIVATIONS | {
    OFFLOAD + "mode": "required",
    OFFLOAD + "cpu_execution": "enabled",
    "ep.spillway.device_expert_share": 0.3,
}
DENSE = {
    **{name: (MatMul, {"format_name": name}) for name in packed.FORMATS if name not in packed.FLOAT_FORMATS},
    **{f"NBits-{name}": (NBits, given) for name, given in NBITS_FORMATS.items() if name != "long"},
}


def is_wide(format_name=None, bits=4, **_):
    """Whether a weight takes 5 bits or more."""
    elements, size = packed.block_size(format_name) if format_name else (8, bits)
    return 8 * size >= 5 * elements


def takes_the_kernel(case, rows, capfd, needs_much_memory):
    """With little shared memory, the larger rings do not fit, and `few_rows` serves."""
    if needs_much_memory and driver.has_little_shared_memory():
        return True
    return "shared_inputs" in variants(case, rows, capfd)


@pytest.mark.parametrize("name", DENSE)
def test_dense(name, capfd):
    operator, settings = DENSE[name]
    dtype = [F16, BF16][list(DENSE).index(name) % 2]
    case = operator(dtype=dtype, **settings | {"n": TALL}).open("gpu", severity=VERBOSE)
    assert takes_the_kernel(case, 2, capfd, is_wide(**settings))
    for rows in [2, 3, 7, 13]:
        case.check(case.feeds(rows))


@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        (MoE, {"formats": ("Q4_0", "Q5_0", "Q8_0"), "dtype": BF16}),
        (BlockMoE, {"formats": "MXFP4", "swiglu_fusion": 1, "bias_type": F16}),
        (QMoE, next(iter(QMOE_FORMATS.values()))),
    ],
)
@pytest.mark.parametrize("offloaded", [False, True])
def test_experts(operator, settings, offloaded, tmp_path, capfd):
    config = OFFLOADED if offloaded else {}
    case = operator(**LAYER, **settings)
    case.open("gpu", config, save_at_odd_offsets(case, tmp_path), severity=VERBOSE)
    assert takes_the_kernel(case, 8, capfd, needs_much_memory=operator is not QMoE)
    for rows in [4, 8]:
        feeds = case.feeds(rows)
        feeds["scores"][:, :3] += 10  # so that some tasks are full
        case.check(feeds)
