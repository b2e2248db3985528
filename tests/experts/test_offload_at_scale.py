"""Long runs and large banks."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from support import packed
from support.expert_stack import OFFLOAD, OFFLOAD_BOUND, Runner
from support.harness import F32, assert_close, make_model, open_session, run


def anonymous_bytes():
    fields = Path("/proc/self/statm").read_text().split()
    return (int(fields[1]) - int(fields[2])) * os.sysconf("SC_PAGESIZE")


@pytest.mark.gpu
@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
def test_many_steps_with_a_tiny_cache_and_shifting_routes(stack, stack_path, rng, cpu_execution):
    """The same inputs come round again and again, and meet another cache each time."""
    # Any growth of the sessions' device memory fails a run.
    limit = {"gpu_device_mem_limit": 32 << 20, "device_working_bytes": 8 << 20}
    resident = Runner(stack, stack_path, graphs=True, **limit)
    offloaded = Runner(stack, stack_path, 0.1, True, cpu_execution=cpu_execution, cpu_threads=3, **limit)
    inputs = [stack.feeds(rng, 1 + step % 2, [step // 70 % 16, step // 110 % 16]) for step in range(2000)]
    results = [resident(feeds) for feeds in inputs]
    for step in range(int(os.environ.get("SPILLWAY_TEST_STEPS", 20000))):
        if step == len(inputs):
            settled = anonymous_bytes()
        at = step % len(inputs)
        assert_close(offloaded(inputs[at]), results[at], OFFLOAD_BOUND if cpu_execution == "enabled" else 0)
    assert anonymous_bytes() - settled < 2 << 20
    assert offloaded.statistics().promotions > 500


@pytest.mark.parametrize(
    ("device", "config"),
    [
        ("cpu", {}),
        pytest.param("gpu", {}, marks=pytest.mark.gpu),
        pytest.param(
            "gpu", {OFFLOAD + "mode": "required", OFFLOAD + "device_expert_bytes": 0}, marks=pytest.mark.gpu
        ),
    ],
)
def test_a_bank_past_4_gib(tmp_path, rng, device, config):
    """A sparse file, in which only the last expert is written. Gate and down are one tensor."""
    experts, width = 1024, 1056
    last = packed.random_packed(rng, "F32", (width, width))
    with (tmp_path / "bank.bin").open("wb") as file:
        file.seek((experts - 1) * last.nbytes)
        file.write(last.tobytes())
    attributes = {"gate_type": 0, "down_type": 0, "activation_type": "relu2"}
    node = helper.make_node(
        "MoEPacked", ["x", "scores", "bank", "", "bank"], ["y"], domain="com.microsoft", **attributes
    )
    rows = {"x": (F32, ["rows", width])}
    model = make_model([node], rows | {"scores": (F32, ["rows", experts])}, {"y": rows["x"]})
    bank = model.graph.initializer.add(
        name="bank", data_type=onnx.TensorProto.UINT8, dims=[experts, *last.shape]
    )
    bank.data_location = onnx.TensorProto.EXTERNAL
    bank.external_data.add(key="location", value="bank.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    session, weights = open_session(tmp_path / "model.onnx", device, config), packed.decode(last, "F32")
    for count in (1, 12):
        x, scores = (
            rng.standard_normal((count, width), np.float32),
            np.tile(np.arange(experts, dtype=F32), (count, 1)),
        )
        assert_close(
            run(session, {"x": x, "scores": scores})[0], np.maximum(x @ weights.T, 0) ** 2 @ weights.T, 2e-3
        )
