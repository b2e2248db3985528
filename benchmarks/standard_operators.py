#!/usr/bin/env python3
"""Times single standard operators on the GPU, as many copies of one node in a CUDA graph.

Bandwidth counts each input and output once. The large tensors do not fit in L2; the small ones stay there.
"""

from __future__ import annotations

import argparse
import math
import time
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxruntime_ep_spillway as spillway
from random_weights import F16
from yardstick import Device, load_provider, open_session, signature
from yardstick_cases import make_model, onnx_type

F32, I8, BOOL = np.dtype(np.float32), np.dtype(np.int8), np.dtype(bool)
POOL_BYTES, LARGE_BYTES = 1 << 28, 1 << 24


class Noise(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype = F16


class Case:
    """An input is noise or a constant."""

    def __init__(self, label: str, *inputs: Any, **attributes: Any) -> None:
        self.label, self.operator, self.inputs, self.attributes = label, label.split()[0], inputs, attributes


def all_cases() -> list[Case]:
    big, image, heads = Noise((16384, 4096)), Noise((64, 256, 56, 56)), Noise((32, 1500, 16, 64))
    token, logits = Noise((1, 4096)), Noise((1, 151_936), F32)
    rows = np.random.default_rng(0).permutation(16384)
    return [
        Case("Add", big, big),
        Case("Add by channel", Noise((512, 2048, 7, 7)), Noise((2048, 1, 1))),
        Case("Sigmoid", big),
        Case("Cast to float32", big, to=onnx.TensorProto.FLOAT),
        Case("Abs", big),
        Case("Clip", big, np.float16(0), np.float16(6)),
        Case("Max", big, big),
        Case("Less", big, big),
        Case("Where", Noise(big.shape, BOOL), big, np.float16(0)),
        Case("QuantizeLinear", big, np.float16(0.1), np.int8(0)),
        Case("DequantizeLinear by block", Noise(big.shape, I8), Noise((16384, 128)), block_size=32),
        Case("Transpose of a matrix", big),
        Case("Transpose of heads", heads, perm=[0, 2, 1, 3]),
        Case("Transpose to NHWC", image, perm=[0, 2, 3, 1]),
        Case("Concat", big, big, axis=1),
        Case("Expand", Noise((16384, 1)), [16384, 4096]),
        Case("DepthToSpace", image, blocksize=2),
        Case("Pad", image, [0, 0, 1, 1, 0, 0, 1, 1]),
        Case("Trilu", big),
        Case("Gather of rows", big, rows),
        Case("ScatterND of rows", big, rows[:, None], big),
        Case("ReduceSum of rows", big, [1]),
        Case("ReduceSum of columns", big, [0]),
        Case("ReduceMean of images", Noise((512, 2048, 7, 7)), [2, 3]),
        Case("ReduceMax of all", big),
        Case("ArgMax of rows", big, axis=1),
        Case("CumSum of rows", big, np.int64(1)),
        Case("TopK 8 of 128", Noise((65536, 128)), [8]),
        Case("TopK 1,000 of 151,936", logits, [1000]),
        Case("TopK 64 of 151,936", logits, [64]),
        Case("ArgMax of 151,936", logits, axis=1),
        Case("Add of 4,096", token, token),
        Case("Max of 4,096", token, token),
        Case("ReduceMean of 4,096", token, [1]),
    ]


def build(case: Case, copies: int) -> onnx.ModelProto:
    names = [f"in{i}" for i in range(len(case.inputs))]
    inputs, constants = [], []
    for name, value in zip(names, case.inputs, strict=True):
        if isinstance(value, Noise):
            inputs.append(helper.make_tensor_value_info(name, onnx_type(value.dtype), value.shape))
        else:
            constants.append(numpy_helper.from_array(np.asarray(value), name))
    results = [[f"{kind}{i}" for kind in "yz"[: 1 + (case.operator == "TopK")]] for i in range(copies)]
    nodes = [helper.make_node(case.operator, names, result, **case.attributes) for result in results]
    outputs = [onnx.ValueInfoProto(name=name) for result in results for name in result]
    model = make_model(helper.make_graph(nodes, case.label, inputs, outputs, constants))
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def size_of(value: onnx.ValueInfoProto) -> int:
    dtype, shape = signature(value)
    return dtype.itemsize * math.prod(shape)


class Bench:
    def __init__(self) -> None:
        self.args = argparse.Namespace(ep=spillway.get_ep_name(), plugin=spillway.get_library_path())
        self.device: Device = load_provider(self.args)
        noise = np.random.default_rng(1).standard_normal(1_000_003, np.float32)
        pools = {F32: noise, F16: noise.astype(F16), I8: (noise * 30).astype(I8), BOOL: noise > 0}
        self.noise = {t: self.device.put(np.resize(x, POOL_BYTES // t.itemsize)) for t, x in pools.items()}
        self.results = {kind: self.device.put(np.zeros(POOL_BYTES, I8)) for kind in "yz"}

    def measure(self, case: Case) -> str:
        graph = build(case, 1).graph
        moved = sum(map(size_of, [*graph.input, *graph.output]))
        copies = 16 if moved > LARGE_BYTES else 128
        model = build(case, copies)
        session = open_session(self.args, model.SerializeToString(), {}, graph=True)
        binding = session.io_binding()
        for i, value in enumerate(model.graph.input):
            dtype, shape = signature(value)
            address = self.noise[dtype] + min(i, 1) * POOL_BYTES // 2
            binding.bind_input(value.name, "cuda", 0, onnx_type(dtype), shape, address)
        for value in model.graph.output:
            dtype, shape = signature(value)
            binding.bind_output(value.name, "cuda", 0, onnx_type(dtype), shape, self.results[value.name[0]])
        times = []
        for _ in range(11):
            start = time.perf_counter()
            session.run_with_iobinding(binding)
            times.append((time.perf_counter() - start) / copies)
        seconds = float(np.median(times))
        return f"{case.label:28}{seconds * 1e6:9.1f} us{moved / seconds / 1e9:7.0f} GB/s"


if __name__ == "__main__":
    bench = Bench()
    for each in all_cases():
        print(bench.measure(each), flush=True)
