"""What users' programs and files rely on: names, flags, option keys, C symbols and stored formats."""

import runpy
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

from onnxruntime_ep_spillway import OffloadOptions
from onnxruntime_ep_spillway.engine.offloading import PROFILE_KEY
from onnxruntime_ep_spillway.graph.footprint import ExpertLayers
from onnxruntime_ep_spillway.tools import profile, traces

STORED = Path(__file__).parents[1] / "data" / "stored"  # a file of each version ever written; never rewritten
ROUTES = np.array([[[5], [2]], [[5], [2]], [[5], [7]], [[6], [2]]])  # what they record, of 8 experts


def test_the_surface_is_the_pinned_one():
    script = runpy.run_path(str(Path(__file__).parents[2] / "ci" / "public_surface.py"))
    pinned, current = script["PINNED"].read_text().splitlines(), script["surface"]()
    assert not [line for line in pinned if line not in current], "removing or changing these breaks users"
    assert current == pinned, "the surface grew; if that is meant, run ci/public_surface.py"


def stored(pattern, version):
    """The samples of all versions up to the one written today."""
    return [STORED / pattern.format(each) for each in range(1, version + 1)]


def test_traces_of_each_version_open():
    for path in stored("trace-v{}.npz", traces.VERSION):
        routes, experts = traces.read_trace(path)
        assert_array_equal(routes, ROUTES)
        assert experts == 8


def test_profiles_of_each_version_fill_the_cache():
    layers = ExpertLayers(experts=8, top_k=1, width=32, inner=32, formats=[(0, 0, 0)] * 2)
    paths = stored("expert-profile-v{}.bin", profile._VERSION)
    for path in paths:
        options = OffloadOptions(
            device_expert_bytes="25%", placement="static", extra={PROFILE_KEY: str(path)}
        )
        assert layers.simulate(options.entries(), ROUTES).misses == 0
    assert profile.encode_profile(traces.count_uses(ROUTES, 8)) == paths[-1].read_bytes()
