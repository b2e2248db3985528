"""Builds the release wheel for each machine named, on x86-64, into dist/. A second build is incremental."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from check_wheel import check
from toolchains import ROOT, TOOLS, compiler, pip_for_aarch64


def build(machine: str, folder: str) -> Path:
    gxx = str(compiler(machine))
    environment = {
        "CXX": gxx,
        "CUDAHOSTCXX": gxx,
        "CUDAFLAGS": "-Xfatbin=-compress-all",
        "LDFLAGS": "-static-libstdc++ -static-libgcc",  # those of manylinux are too old for C++20
    }
    defines = {"CMAKE_CUDA_ARCHITECTURES": "all-major"}
    if machine == "aarch64":
        runtime = TOOLS / "cudart-aarch64"
        pip_for_aarch64(runtime, f"nvidia-cuda-runtime=={version('nvidia-cuda-runtime')}")
        environment["CUDAFLAGS"] += f' -L"{runtime}/nvidia/cu13/lib"'
        defines |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": machine}
    settings = [f"build-dir=build/{machine}", f"wheel.tags=py3-none-manylinux_2_28_{machine}"]
    settings += [f"cmake.define.{name}={value}" for name, value in defines.items()]
    command = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-build-isolation", "--no-deps"]
    command += ["--wheel-dir", folder, *(f"--config-settings={each}" for each in settings), str(ROOT)]
    subprocess.run(command, env=os.environ | environment, check=True)
    return next(Path(folder).glob("*.whl"))


def main() -> None:
    for machine in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            wheel = build(machine, folder)
            check(wheel)
            (ROOT / "dist").mkdir(exist_ok=True)
            shutil.copy(wheel, ROOT / "dist")


if __name__ == "__main__":
    main()
