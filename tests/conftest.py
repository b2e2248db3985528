import pytest
from hypothesis import settings

from harness import ep_devices

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ep_devices("gpu"):
        pytest.skip("no NVIDIA GPU")
