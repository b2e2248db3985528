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
        "MatMulPacked", ["x", "w"], ["y"], domain="com.microsoft", N=SIZE, K=SIZE, packed_type=int(kind)
    )
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", SIZE]) for name in "xy")
    graph = helper.make_graph([node], "product", [x], [y], [numpy_helper.from_array(weights, "w")])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return np.asarray(dequantize(weights, kind).sum(axis=1))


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

    refusal = subprocess.run([*command, "plenty"], capture_output=True, text=True)
    assert refusal.returncode == 1 and "device_expert_bytes is 'plenty'" in refusal.stderr, refusal.stderr


if __name__ == "__main__":
    main()
