"""Installs the library with CMake under the given folder, then builds examples/cpp against it and runs that.

Further arguments go to the library's configure step.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from gguf import GGMLQuantizationType, dequantize, quantize
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from toolchains import ROOT, conda_prefix

SIZE = 64


def cmake_build(source: Path, build: Path, *options: str) -> None:
    subprocess.run(["cmake", "-S", source, "-B", build, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)


def write_model(path: Path) -> NDArray[np.float32]:
    """A product that only this provider runs. Returns its result for a row of ones."""
    kind = GGMLQuantizationType.Q8_0
    weights = quantize(np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32), kind)
    node = helper.make_node(
        "MatMulPacked", ["x", "w"], ["y"], domain="ai.spillway", N=SIZE, K=SIZE, packed_type=int(kind)
    )
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", SIZE]) for name in "xy")
    graph = helper.make_graph([node], "product", [x], [y], [numpy_helper.from_array(weights, "w")])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.spillway", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return np.asarray(dequantize(weights, kind).sum(axis=1))


def write_ordinary_model(path: Path) -> None:
    """The runtime fuses it into an operator of com.microsoft. A row of ones gives 4 and 0."""
    nodes = [helper.make_node("Gemm", ["x", "w"], ["product"]), helper.make_node("Relu", ["product"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 2]) for name in "xy")
    weights = numpy_helper.from_array(np.array([[1, -2], [3, -4]], np.float32), "w")
    graph = helper.make_graph(nodes, "layer", [x], [y], [weights])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def main() -> None:
    folder, options = Path(sys.argv[1]).absolute(), sys.argv[2:]
    cmake_build(ROOT, folder / "library", *options)
    subprocess.run(["cmake", "--install", folder / "library", "--prefix", folder / "installed"], check=True)

    runtime = conda_prefix("onnxruntime", "onnxruntime-cpp[version='>=1.24',build='*cpu*']")
    cmake_build(
        ROOT / "examples" / "cpp",
        folder / "example",
        f"-DCMAKE_PREFIX_PATH={folder / 'installed'};{runtime}",
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined",  # this runtime brings a newer libstdc++
        f"-DCMAKE_BUILD_RPATH={runtime / 'lib'}",
    )
    expected = write_model(folder / "product.onnx")
    command = [folder / "example" / "offload", folder / "product.onnx"]
    printed = subprocess.check_output([*command, str(1 << 30)], text=True)
    print(printed)
    values, statistics = printed.splitlines()[-2:]
    np.testing.assert_allclose(np.array(values.split(), float), expected, atol=1e-2)
    assert statistics == "0 hits, 0 misses", statistics

    write_ordinary_model(folder / "ordinary.onnx")
    printed = subprocess.check_output([command[0], folder / "ordinary.onnx", str(1 << 30)], text=True)
    assert printed.splitlines()[-2].split() == ["4", "0"], printed

    refusal = subprocess.run([*command, "plenty"], capture_output=True, text=True)
    assert refusal.returncode == 1 and "device_expert_bytes is 'plenty'" in refusal.stderr, refusal.stderr


if __name__ == "__main__":
    main()
