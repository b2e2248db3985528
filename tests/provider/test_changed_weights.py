"""Weights that a program replaces, and files that change while they are open."""

import os
import shutil

import numpy as np
import onnxruntime as ort
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from support import packed
from support.expert_stack import FLOAT16_BOUND, Stack
from support.harness import DEVICES, assert_close, run
from support.tiny_models import tiny

OFFLOADED = pytest.param("gpu", "25%", marks=pytest.mark.gpu)
RESIDENT = pytest.param("gpu", None, marks=pytest.mark.gpu)


@pytest.mark.parametrize("held_as", ["array", "private mapping"])
@pytest.mark.parametrize(("device", "budget"), [("cpu", None), RESIDENT, OFFLOADED])
def test_a_replaced_initializer_runs(device, budget, held_as, tmp_path, rng):
    stack = Stack([("Q8_0",) * 3])
    path, gate = stack.save(tmp_path), stack.constants["c0"].copy()
    if held_as == "private mapping":
        gate = np.memmap(tmp_path / "weights.bin", np.uint8, "c", shape=gate.shape)
    gate[-1] = packed.random_packed(rng, "Q8_0", (gate.shape[1], stack.width))
    stack.layers[0][0][0] = packed.decode(gate, "Q8_0")

    extra = {"ep.spillway.quantize_activations": "0"}
    OffloadOptions(device_expert_bytes=budget, extra=extra).apply(options := ort.SessionOptions(), device)
    options.add_initializer("c0", value := ort.OrtValue.ortvalue_from_numpy(gate))
    feeds = stack.feeds(rng, 2, favourites=[stack.experts - 1])
    (output,) = run(ort.InferenceSession(path, options), feeds)
    assert value.data_ptr() == gate.ctypes.data
    assert_close(stack.change(feeds, output), stack.reference(feeds), FLOAT16_BOUND)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 100)], ids=["overwrite", "cut"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_changed_file_is_an_error_that_names_it(device, name, change, tmp_path):
    path = shutil.copy2(tiny(name).gguf, tmp_path / "open.gguf")
    model = Model(path, device=device)
    for count in (2, 3, 4):  # the last is a replay
        model.logits([1, 2, 3, 4][:count])
    change(path)
    with pytest.raises(SpillwayError, match=r"open\.gguf any more: it has changed"):
        model.logits([1, 2, 3, 4, 5])


@pytest.mark.parametrize("device", DEVICES)
def test_a_file_may_be_replaced_under_its_name(device, tmp_path):
    path = shutil.copy(tiny("mixtral").gguf, tmp_path / "open.gguf")
    model = Model(path, device=device)
    shutil.copy(tiny("qwen3").gguf, tmp_path / "new.gguf").replace(path)
    expected = Model(tiny("mixtral").gguf, device=device).logits([1, 2, 3])
    np.testing.assert_array_equal(model.logits([1, 2, 3]), expected)
