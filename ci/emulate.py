"""Tests an aarch64 wheel under qemu, on an aarch64 Python. Further arguments go to pytest."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from toolchains import ROOT, TOOLS, conda_prefix, pip_for_aarch64

TEST_TOOLS = ["hypothesis", "onnx==1.23.*", "pytest", "pytest-timeout"]

# By qemu's name for the core. The first has every instruction set, and its tests force each in turn.
TESTS = {
    "neoverse-n2": ["cpu_instruction_sets", "loading", "opsets", "options", "public_surface", "random_gguf"],
    "cortex-a78ae": ["opsets"],  # Jetson Orin: no i8mm
    "cortex-a72": ["opsets"],  # no dot product either
}


def emulated_python(site: Path) -> Path:
    """A script that is its own `sys.executable`, so that child processes are emulated too."""
    qemu = conda_prefix("qemu", "qemu-execve-aarch64>=10") / "bin" / "qemu-execve-aarch64"
    python = conda_prefix("python-aarch64", "python=3.12", platform="linux-aarch64")
    libraries = conda_prefix("sysroot-aarch64", "sysroot_linux-aarch64=2.34")  # llguidance needs glibc 2.31
    sysroot = libraries / "aarch64-conda-linux-gnu" / "sysroot"
    root = site.parents[2]
    (root / "pyvenv.cfg").write_text(f"home = {python / 'bin'}\n")
    script = root / "bin" / "python"
    script.parent.mkdir(exist_ok=True)
    command = [qemu, "-L", sysroot, "-E", f"LD_LIBRARY_PATH={python / 'lib'}", "-0", script]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [*command, python / "bin/python3.12"]))} "$@"\n')
    script.chmod(0o755)
    return script


def main() -> None:
    wheel, *arguments = sys.argv[1:]
    site = TOOLS / "venv-aarch64" / "lib" / "python3.12" / "site-packages"
    pip_for_aarch64(site, f"{wheel}[cpu]", *TEST_TOOLS)
    python = emulated_python(site)
    for core, names in TESTS.items():
        print(f"On {core}", flush=True)
        files = [str(file) for name in names for file in ROOT.glob(f"tests/*/test_{name}.py")]
        environment = {"QEMU_CPU": core, "OPENBLAS_CORETYPE": "ARMV8", "OPENBLAS_NUM_THREADS": "1"}
        command = [str(python), "-m", "pytest", "--timeout=3600", "-m", "not gpu", *files, *arguments]
        subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True)


if __name__ == "__main__":
    main()
