import re

import numpy as np
import pytest
from hypothesis import settings

from expert_stack import Stack
from harness import MINOR_VERSION, ep_devices

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# How ONNX Runtime refuses a model or a setting that only a later version knows.
TOO_NEW = re.compile(
    r"\S+ is not a registered function/op|Unrecognized attribute: \w+ for operator \w+"
    r"|schema\(\S+\) has input size \d+ not in range|is marked single but has an empty string"
    r"|Could not find an implementation for \S+|Invalid resource partitioning settings"
)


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
        if MINOR_VERSION < 32 and (found := TOO_NEW.search(str(error))):
            pytest.skip(f"ONNX Runtime 1.{MINOR_VERSION}: {found[0]}")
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
