"""The plugin's planner and cache policy, replayed without a GPU."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_spillway import OffloadOptions, SpillwayError, _binding
from onnxruntime_ep_spillway.graph.footprint import ExpertLayers
from support.tools import KEY, benchmark_script

LAYERS = ExpertLayers(experts=8, top_k=1, width=32, inner=32, formats=[(0, 0, 0)])
POLICY = benchmark_script("policy")


def replay(experts, layers=LAYERS, **settings):
    entries = OffloadOptions(**{"device_expert_bytes": "25%"} | settings).entries()
    result = layers.simulate(entries, np.reshape(experts, (-1, 1, 1)))
    return result.hits, result.misses, result.promotions


def test_a_swap_serves_the_second_step_after_it_was_chosen():
    # The third use passes the margin. The fourth step copies, and the fifth hits.
    assert replay([7] * 4) == (0, 4, 0)
    assert replay([7] * 10) == (6, 4, 1)


def test_static_placement_keeps_the_first_fill():
    assert replay([0, 1, 2] + [7] * 20, placement="static") == (2, 21, 0)


def test_the_ends_of_the_budget():
    assert replay(range(8), device_expert_bytes="100%") == (8, 0, 0)
    assert replay([0] * 9, device_expert_bytes=0) == (0, 9, 0)


@pytest.mark.parametrize(
    ("experts", "changes", "settings", "cause"),
    [
        ([8], {}, {}, "names expert 8, but there are 8"),
        ([-1], {}, {}, "must be expert ids"),
        ([2**16], {}, {}, "must be expert ids"),
        ([0], {"top_k": 2}, {}, "1 layers, 2 in each"),
        ([0], {"experts": 1025}, {}, "experts must be from 1 to 1024, not 1025"),
        ([0], {"formats": [(0, 0, 99)]}, {}, "99"),
        ([0], {"formats": [(12, 12, 12)]}, {}, "not whole q4_k blocks"),
        ([0], {}, {"device_expert_bytes": 5}, "too few for one expert"),
        ([0], {}, {"extra": {KEY + "nonsense": "1"}}, "unknown option"),
        ([0], {}, {"extra": {KEY + "popularity_file": "absent.bin"}}, "absent.bin cannot be used"),
    ],
)
def test_bad_scenarios(experts, changes, settings, cause):
    with pytest.raises(SpillwayError, match=cause):
        replay(experts, replace(LAYERS, **changes), **settings)


def test_null_pointers_are_refused():
    with pytest.raises(SpillwayError, match="scenario is null"):
        _binding._call("spillway_simulate", None, ctypes.c_size_t(0), None, ctypes.c_size_t(0))
    with pytest.raises(SpillwayError, match="names or formats are null"):
        _binding.simulate(_binding.Scenario(layers=1, experts=1, top_k=1, width=32, inner=32))


def test_the_lru_baseline():
    trace = np.reshape([0, 2, 0, 1, 2, 2], (-1, 1, 1))
    assert POLICY["least_recently_used"](trace, 4, 2) == 3 / 6


@pytest.mark.parametrize(("percent", "lead"), [(25, 0.035), (50, 0.075)])
def test_the_policy_holds_on_traffic_that_it_was_not_tuned_on(percent, lead):
    judged = {path.stem: POLICY["judge"](path, percent) for path in POLICY["TRACES"]}
    for name, (rates, promotions) in judged.items():
        assert rates["ours"] > max(rates["LRU"], rates["first fill"] + 0.24, rates["best static"] - 0.015), (
            name
        )
        assert promotions["ours"] < 1.5, name
    assert np.mean([rates["ours"] - rates["LRU"] for rates, _ in judged.values()]) > lead
    shifting, _ = judged["shift"]
    assert shifting["ours"] > shifting["best static"] + 0.03


def test_offload_required_stands_for_that_mode():
    def forecast(entries):
        return bytes(LAYERS.simulate(entries, None, 2**34, 0))

    required = forecast({KEY + "mode": "required"})
    assert forecast({"ep.spillway.offload_required": "1"}) == required
    assert forecast({"ep.spillway.offload_required": "0"}) != required
