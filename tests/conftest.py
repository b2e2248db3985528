import re

import numpy as np
import pytest
from hypothesis import settings
from onnxruntime.capi._pybind_state import get_all_operator_schema

from support.expert_stack import Stack
from support.harness import MINOR_VERSION, ep_devices

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# How ONNX Runtime refuses a node that only a later version knows. Each names the operator.
TOO_NEW = [
    r"(\w+)\(-1\) is not a registered function/op",
    r"Unrecognized attribute: \w+ for operator (\w+)",
    r"schema\(\S*?(\w+):\d+\) has input size \d+ not in range",
    r"(?s)Operator: (\w+).*is marked single but has an empty string",
    r'In Node, \("\w*", (\w+), .*is marked single but has an empty string',
    r"Type 'tensor\(float8e4m3fn\)' of input parameter \(\w+\) of operator \((\w+)\)",
]
OUR_SCHEMAS = {
    *("GatherPacked", "MatMulPacked", "MoEPacked", "BlockQuantizedMoE", "Linear", "Dense", "Router"),
    *("CachedAttention", "Rotations", "ResidualNorm", "NormGate", "SlotConv", "SlotDeltaNet"),
    *("Experts", "ExpertsWithShared", "HeadDense", "LatentAttention", "SlotMamba2"),
    *("BlockConv", "Compress", "RouteScores", "SelectEntries", "StreamCollapse", "StreamMix", "StreamUpdate"),
}


def lacking_schema(message):
    """What an older core lacks, if that is all that the error says. Our own schemas are never excused."""
    for pattern in TOO_NEW:
        if (found := re.search(pattern, message)) and found[1] not in OUR_SCHEMAS:
            known = {schema.name for schema in get_all_operator_schema()}
            if "is not a registered" not in found[0] or found[1] not in known:
                return f"the schema of {found[1]} in the form that this needs"
    return None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, where there is no GPU")


def pytest_sessionstart(session):
    if session.config.getoption("require_gpu") and not ep_devices("gpu"):
        pytest.exit("there is no usable NVIDIA GPU", returncode=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ep_devices("gpu"):
        pytest.skip("no NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if MINOR_VERSION < 32 and (lacking := lacking_schema(str(error))):
            pytest.skip(f"ONNX Runtime 1.{MINOR_VERSION} lacks {lacking}")
        raise


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="session")
def stack():
    return Stack()


@pytest.fixture(scope="session")
def stack_path(stack, tmp_path_factory):
    return stack.save(tmp_path_factory.mktemp("offloaded experts"))
