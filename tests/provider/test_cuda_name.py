"""The provider under the name CUDAExecutionProvider, for programs that ask for that one."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import onnxruntime_ep_spillway as spillway
from provider.test_loading import in_new_process
from support.harness import F16, assert_close, ep_devices, make_model
from support.single_node import ROUNDING, normal, wide
from support.tiny_models import EXPORTS

EXAMPLE = Path(__file__).parents[2] / "examples" / "genai.py"


def unchanged_program():
    """The core fuses Sigmoid and Mul for this name."""
    x, w = normal((4, 64), F16), normal((64, 32), F16) / F16.type(8)
    steps = [("MatMul", ["x", "w"], "h"), ("Sigmoid", ["h"], "s"), ("Mul", ["h", "s"], "y")]
    nodes = [helper.make_node(kind, inputs, [output]) for kind, inputs, output in steps]
    model = make_model(nodes, {"x": (F16, x.shape)}, {"y": (F16, None)}, {"w": w})
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.InferenceSession(
        model.SerializeToString(), options, providers=["CUDAExecutionProvider"], enable_fallback=0
    )
    h = wide(x) @ wide(w)
    assert_close(session.run(None, {"x": x})[0], h / (1 + np.exp(-h)), 2 * ROUNDING[F16])
    return session.get_providers()[0]


@pytest.mark.gpu
def test_an_unchanged_program_runs_on_the_plugin():
    code = f"import {__name__} as t; t.spillway.register_as_cuda(); print(t.unchanged_program())"
    assert in_new_process(code).strip() == "CUDAExecutionProvider"


def test_without_a_gpu_the_name_is_refused():
    if ep_devices("gpu"):
        pytest.skip("there is a GPU")
    with pytest.raises(spillway.SpillwayError, match="no GPU is usable"):
        spillway.register_as_cuda()


@pytest.mark.gpu
@pytest.mark.skipif(
    not (EXPORTS[0] and find_spec("onnxruntime_genai")),
    reason="needs onnxruntime-genai-cuda and SPILLWAY_TEST_EXPORTS",
)
@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: Path(folder).name)
@pytest.mark.parametrize("flags", [[], ["--device-expert-bytes", "50%"]], ids=["resident", "offloaded"])
def test_onnxruntime_genai_generates_through_the_plugin(folder, flags):
    """Each greedy token is among the two likeliest of `spillway run`'s own reading of the folder."""
    model = spillway.Model(folder, device="gpu")
    command = [
        sys.executable,
        EXAMPLE,
        folder,
        "Why is the sky blue? " * 3,
        "--max-tokens",
        "12",
        "--ids",
        *flags,
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    assert done.returncode == 0, done.stderr
    assert "declined" not in done.stderr
    prompt, reply = json.loads(done.stdout)
    assert reply
    likeliest = np.argsort(-model.logits(prompt + reply[:-1], len(reply)))[:, :2]
    assert (likeliest == np.array(reply)[:, None]).any(axis=1).all()
