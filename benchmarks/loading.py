"""Times the opening of a GPU session whose external weights are in the page cache."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

import onnxruntime_ep_spillway as spillway
from onnxruntime_ep_spillway import _binding

WIDTH = 4096
LAYER = [1, 4096, 1024, 1024, 4096, 1, 14336, 14336, 14336]  # rows of a Llama 3 8B layer's tensors


def write_model(path: Path, gigabytes: float) -> None:
    """Each output is the last row of one FP16 tensor. That row is filled with the tensor's number."""
    nodes, weights, outputs = [], [], []
    block = np.random.default_rng(0).random((max(LAYER), WIDTH), np.float32).astype(np.float16)
    with path.with_suffix(".bin").open("wb") as file:
        while file.tell() < gigabytes * 1e9:
            number = len(nodes)
            rows = block[-LAYER[number % len(LAYER)] :]
            rows[-1] = number
            tensor = TensorProto(name=f"w{number}", data_type=TensorProto.FLOAT16, dims=rows.shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": Path(file.name).name, "offset": file.tell(), "length": rows.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(rows)
            weights.append(tensor)
            nodes.append(helper.make_node("Gather", [tensor.name, "row"], [f"y{number}"]))
            outputs.append(helper.make_tensor_value_info(f"y{number}", TensorProto.FLOAT16, [WIDTH]))
    row = helper.make_tensor_value_info("row", TensorProto.INT64, [])
    graph = helper.make_graph(nodes, "loading", [row], outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    path.write_bytes(model.SerializeToString())


def seconds_to_open(path: Path, entries: dict[str, str]) -> float:
    options = ort.SessionOptions()
    spillway.OffloadOptions(extra={"session.disable_cpu_ep_fallback": "1", **entries}).apply(options, "gpu")
    start = time.perf_counter()
    session = ort.InferenceSession(str(path), options, enable_fallback=0)
    seconds = time.perf_counter() - start
    rows = np.array(session.run(None, {"row": np.array(-1)}))
    assert (np.arange(len(rows)) == rows.T).all(), "the weights did not arrive"
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    entries = dict(option.split("=", 1) for option in arguments.option)
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "model.onnx"), arguments.gigabytes)
        size, ceiling = path.with_suffix(".bin").stat().st_size, _binding.ceilings(0).upload
        seconds = statistics.median(seconds_to_open(path, entries) for _ in range(arguments.repeats))
    rates = {"GB/s": size / seconds / 1e9, "upload ceiling": ceiling / 1e9}
    print(json.dumps({"GB": size / 1e9, "seconds": seconds, **rates}))


if __name__ == "__main__":
    main()
