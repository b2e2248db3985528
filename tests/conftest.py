import numpy as np
import pytest
from hypothesis import settings

from expert_stack import Stack
from harness import ep_devices

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, where there is no GPU")


def pytest_sessionstart(session):
    if session.config.getoption("require_gpu") and not ep_devices("gpu"):
        pytest.exit("there is no usable NVIDIA GPU", returncode=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ep_devices("gpu"):
        pytest.skip("no NVIDIA GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="session")
def stack():
    return Stack()


@pytest.fixture(scope="session")
def stack_path(stack, tmp_path_factory):
    return stack.save(tmp_path_factory.mktemp("offloaded experts"))
