"""SPILLWAY_CPU_ISA is read once, so each instruction set is tested in a process of its own."""

import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from attention import test_cpu_attention as attention
from quantized import test_formats as formats
from quantized import test_packed_experts as experts
from quantized import test_packed_operators as operators
from quantized import test_planar_operators as planar_operators
from support import packed
from support.harness import BF16, F16, F32
from support.instruction_sets import AVAILABLE, IN_USE, NEEDS
from support.packed_cases import FLOAT_ACTIVATIONS, Gather, MatMul
from support.planar_cases import NBITS_FORMATS, QMOE_FORMATS, NBits, QMoE


def before_guard_page(array):
    """A copy of `array` whose last byte is followed by memory that cannot be read."""
    end = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def check_kernels():
    cases = [
        create(name, dtype)
        for name in packed.FORMATS
        for create, dtype in [(Gather, F32), (MatMul, F32), (MatMul, F16)]
    ]
    for case in cases + [NBits(F32, **settings) for settings in NBITS_FORMATS.values()]:
        weights, case.constants = case.constants, {}
        for name, value in weights.items():
            case.declared[name] = (value.dtype, value.shape if name == "bias" else None)
        for config in [{}, FLOAT_ACTIVATIONS]:
            case.open("cpu", config)
            for rows in [1, 3, 7, 23, 150]:
                feeds = case.feeds(rows) | weights
                if "indices" in feeds:
                    feeds["indices"][0] = len(weights["table"]) - 1
                case.check({key: before_guard_page(value) for key, value in feeds.items()})
    for name in QMOE_FORMATS:
        formats.test_matches_decoded_weights("cpu", f"QMoE-{name}", BF16)
    planar_operators.test_activations_and_layouts(
        "cpu", QMoE, {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1}
    )
    for format_name in packed.BLOCK_FORMATS:
        operators.test_cpu_quantizes_activations_in_groups_of_32(format_name)
        if IN_USE == "amx":
            operators.test_amx_rounds_weights_and_activations_to_bfloat16(format_name)
    for dtype in [F16, BF16]:
        operators.test_gather_rounds_every_magnitude_to_nearest_even("cpu", dtype)
        operators.test_switch_rounds_weights_to_the_activation_type("cpu", "Q4_K", dtype)
    for value in [np.nan, np.inf]:
        operators.test_activation_that_is_not_finite_spoils_only_its_row("cpu", MatMul, "Q8_0", value)
    for operator, settings in experts.VARIANTS:
        if "activation_type" in settings:
            experts.test_variant("cpu", operator, settings)
    for feature in ["softcap", "window", "long-window"]:
        attention.test_features((33, (200, 40), 200), attention.FEATURES[feature])
    for size in [16, 80, 128]:
        attention.test_head_and_group_sizes(size, 7, 1)


def launch(isa, *arguments):
    environment = os.environ | {"SPILLWAY_CPU_ISA": isa, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, "-m", __name__, *arguments],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("isa", NEEDS)
def test_forced_instruction_set(isa):
    result = launch(isa, "check")
    if isa in AVAILABLE:
        assert result.returncode == 0, result.stderr[-3000:]
        assert f"CPU kernels use {isa}" in result.stderr
    else:
        assert f"SPILLWAY_CPU_ISA is '{isa}'" in result.stderr


def test_widest_instruction_set_is_the_default():
    assert f"CPU kernels use {AVAILABLE[-1]}" in launch("").stderr


def test_unknown_instruction_set_is_an_error():
    result = launch("mmx")
    assert result.returncode == 1
    assert "SPILLWAY_CPU_ISA is 'mmx'" in result.stderr
    assert ", ".join(reversed(AVAILABLE)) in result.stderr


if __name__ == "__main__":
    ort.set_default_logger_severity(1)
    MatMul().open("cpu")
    ort.set_default_logger_severity(2)
    if "check" in sys.argv:
        check_kernels()
