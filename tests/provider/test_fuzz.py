"""Valid quantized nodes with a few things changed at random: each is refused or runs, and harms nothing."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph, NotImplemented

from quantized.test_formats import CASES
from support.harness import BF16, DEVICES, F16, F32, run

NAMES = [
    name for name in CASES if name.startswith(("QMoE", "MatMulNBits")) or name.endswith(("MoE", "-Q4_0"))
]
INTEGERS = st.sampled_from(
    [-(2**63), -1, 0, 1, 2, 3, 4, 8, 16, 32, 33, 64, 128, 256, 2**24, 2**31, 2**32 + 32, 2**62]
)
FLOATS = st.sampled_from([-1.0, 0.0, 1e38, np.inf, np.nan])
WORDS = st.sampled_from(["", "int", "fp4", "nvfp4", "fp8", "swiglu", "geglu", "relu2", "silu", "q8_0", "f16"])


def change_attribute(case, draw):
    key = draw(st.sampled_from(sorted(case.attributes)))
    kind = {int: INTEGERS, float: FLOATS, str: WORDS}[type(case.attributes.pop(key))]
    if (value := draw(st.none() | kind)) is not None:
        case.attributes[key] = value


def change_constant(case, draw):
    name = draw(st.sampled_from(sorted(case.constants)))
    tensor = case.constants[name]
    shape = list(tensor.shape)
    axis = draw(st.integers(0, len(shape) - 1))
    shape[axis] = draw(st.sampled_from([0, 1, shape[axis] // 2, shape[axis], shape[axis] + 1]))
    shape = draw(st.sampled_from([shape, shape[::-1], [*shape, 1], shape[1:] or [1]]))
    dtype = draw(st.sampled_from([tensor.dtype, np.dtype(np.uint8), F16, BF16, F32]))
    case.constants[name] = np.ones(shape, dtype)


def change_input(case, draw):
    case.inputs[draw(st.integers(0, len(case.inputs) - 1))] = draw(st.sampled_from(["", *case.inputs]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", DEVICES)
def test_changed_nodes_never_crash(device, name):
    @given(st.data())
    def attempt(data):
        case = CASES[name](F16)
        feeds = case.feeds(data.draw(st.sampled_from([1, 9])))
        changes = st.sampled_from([change_attribute, change_constant, change_input])
        for change in data.draw(st.lists(changes, min_size=1, max_size=2)):
            change(case, data.draw)
        with contextlib.suppress(Fail, InvalidArgument, InvalidGraph, NotImplemented):
            run(case.open(device, severity=4).session, feeds)

    attempt()
    case = CASES[name](F16).open(device)
    case.check(case.feeds(2))
