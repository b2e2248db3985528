#!/usr/bin/env python3
"""Times 4-bit MatMulNBits at accuracy_level 4 on one core: Spillway's CPU device against ONNX Runtime's.

It prints Spillway's share of ONNX Runtime's time, from the least times of alternating runs.
"""

import time
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import onnxruntime_ep_spillway as spillway

ROWS = (1, 4, 8, 128)


class Case(NamedTuple):
    side: int
    block: int
    zero_points: bool
    matrices: int  # many do not fit in the cache


CASES = {
    "4096², blocks of 32, from memory": Case(4096, 32, False, 24),
    "The same, blocks of 128": Case(4096, 128, False, 24),
    "2048², blocks of 32, from the cache": Case(2048, 32, False, 1),
    "The same, blocks of 128 with zero points": Case(2048, 128, True, 1),
}


def build(case: Case) -> bytes:
    """A chain of products."""
    rng, blocks = np.random.default_rng(0), case.side // case.block
    sizes = {"K": case.side, "N": case.side, "block_size": case.block, "bits": 4, "accuracy_level": 4}
    nodes, constants = [], []
    for i in range(case.matrices):
        weights = {
            f"codes{i}": rng.integers(0, 256, (case.side, blocks, case.block // 2), np.uint8),
            f"scales{i}": rng.normal(0, 0.2 / case.side**0.5, case.side * blocks).astype(np.float32),
        }
        if case.zero_points:
            weights[f"zeros{i}"] = rng.integers(0, 256, case.side * blocks // 2, np.uint8)
        constants += [numpy_helper.from_array(value, name) for name, value in weights.items()]
        inputs = [f"x{i}", *weights]
        nodes.append(
            helper.make_node("MatMulNBits", inputs, [f"x{i + 1}"], None, None, "com.microsoft", **sizes)
        )
    first, last = (
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, ["rows", case.side])
        for i in (0, case.matrices)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def open_session(model: bytes, with_spillway: bool) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if with_spillway:
        spillway.OffloadOptions().apply(options, "cpu")
    return ort.InferenceSession(model, options)


def share_of_time(sessions: list[ort.InferenceSession], rows: int, side: int) -> float:
    feeds = {"x0": np.random.default_rng(1).standard_normal((rows, side), np.float32)}
    least, end = [np.inf, np.inf], time.perf_counter() + 1.5
    while time.perf_counter() < end:
        for i, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(None, feeds)
            least[i] = min(least[i], time.perf_counter() - start)
    return least[0] / least[1]


if __name__ == "__main__":
    print(f"{'rows':42}", *(f"{rows:5}" for rows in ROWS))
    for label, case in CASES.items():
        model = build(case)
        both = [open_session(model, True), open_session(model, False)]
        print(f"{label:42}", *(f"{share_of_time(both, rows, case.side):5.2f}" for rows in ROWS), flush=True)
