"""Whole encoder, vision and speech models on the GPU, against ONNX Runtime's CPU provider.

SPILLWAY_TEST_GRAPHS names a folder from `benchmarks/ordinary_graphs.py`.
"""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from support.harness import F16, F32, assert_close, ep_devices

GRAPHS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "ordinary_graphs.py"))
FOLDER = os.environ.get("SPILLWAY_TEST_GRAPHS")
BOUNDS = {F32: 2e-5, F16: 1e-2}


def outputs_made_on_the_cpu(profile):
    events = [event for event in json.loads(Path(profile).read_text()) if event["cat"] == "Node"]
    assert any(event["args"].get("provider") == "SpillwayExecutionProvider" for event in events)
    return [
        (event["name"], dtype, shape)
        for event in events
        if event["args"].get("provider") == "CPUExecutionProvider"
        for output in event["args"]["output_type_shape"]
        for dtype, shape in output.items()
    ]


@pytest.mark.gpu
@pytest.mark.skipif(not FOLDER, reason="needs SPILLWAY_TEST_GRAPHS")
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", GRAPHS["NAMES"])
def test_only_shapes_stay_on_the_cpu_and_the_output_matches(name, dtype, tmp_path):
    def load(dtype):
        return GRAPHS["load"](name, Path(FOLDER), dtype).SerializeToString()

    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.add_provider_for_devices(ep_devices("gpu")[:1], {"use_tf32": "0"})
    session = ort.InferenceSession(load(dtype), options, enable_fallback=0)
    reference = ort.InferenceSession(load(F32), providers=["CPUExecutionProvider"])
    for batch in (1, 2):
        actual = session.run(None, GRAPHS["inputs_of"](name, batch, dtype))[0]
        assert_close(actual, reference.run(None, GRAPHS["inputs_of"](name, batch, F32))[0], BOUNDS[dtype])
    made = outputs_made_on_the_cpu(session.end_profiling())
    assert not [each for each in made if len(each[2]) > 1 or np.prod(each[2]) > 8]
