"""The random generators, by their distributions."""

import math

import numpy as np
import pytest
from onnx import helper

from support import driver
from support.harness import F16, F32, make_model, onnx_type, open_session, run
from support.runtime_models import run_options, since

pytestmark = pytest.mark.gpu

SHAPE = [7, 14_001]


def open_random(operator, dtype=F32, graphs=False, **attributes):
    like = operator.endswith("Like")
    attributes |= {"dtype": onnx_type(dtype)} | ({} if like else {"shape": SHAPE})
    node = helper.make_node(operator, ["x"] * like, ["y"], **attributes)
    model = make_model([node], {"x": (np.int32, SHAPE)} if like else {}, {"y": (dtype, SHAPE)})
    session = open_session(model, "gpu", provider_options={"enable_cuda_graph": str(int(graphs))})
    return session, {"x": np.zeros(SHAPE, np.int32)} if like else {}


@pytest.mark.parametrize("dtype", [F16, F32, np.dtype(np.float64)], ids=str)
@pytest.mark.parametrize("suffix", ["", "Like"])
@pytest.mark.parametrize(
    ("operator", "attributes", "cumulative"),
    [
        ("RandomUniform", {"low": -1.0, "high": 3.0}, lambda x: (x + 1) / 4),
        (
            "RandomNormal",
            {"mean": 1.0, "scale": 2.0},
            np.vectorize(lambda x: math.erfc((1 - x) / 8**0.5) / 2),
        ),
    ],
)
def test_distributions(operator, attributes, cumulative, suffix, dtype):
    (values,) = run(*open_random(operator + suffix, dtype, seed=1.0, **attributes))
    assert (values.dtype, list(values.shape)) == (dtype, SHAPE)
    flat = values.ravel().astype(np.float64)
    # Kolmogorov's bound, which one sample in a thousand passes.
    assert abs(cumulative(np.sort(flat)) - np.linspace(0, 1, flat.size)).max() < 1.95 / flat.size**0.5
    for lag in (1, 2, 4):
        assert abs(np.corrcoef(flat[lag:], flat[:-lag])[0, 1]) < 4 / flat.size**0.5


def test_a_seed_repeats_a_sessions_draws_and_each_run_differs():
    def draws(**seed):
        session, feeds = open_random("RandomUniform", **seed)
        return [run(session, feeds)[0].tobytes() for _ in range(2)]

    assert draws(seed=5.0) == draws(seed=5.0)
    assert len({*draws(seed=5.0), *draws(seed=6.0), *draws(), *draws()}) == 8


@since(26)
def test_a_replay_draws_anew():
    session, output = open_random("RandomNormal", graphs=True)[0], driver.Buffer(np.zeros(SHAPE, F32))
    binding, seen = driver.bind(session, {}, {"y": output}), set()
    for _ in range(4):
        session.run_with_iobinding(binding, run_options(gpu_graph_id=1))
        seen.add(output.read().tobytes())
    assert len(seen) == 4
