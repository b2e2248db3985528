"""Compilers and other programs from conda-forge, installed under .nox/tools on first use.

Run with a program's name, it prints that program's path.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".nox" / "tools"

# They run on x86-64, and link against glibc 2.28.
COMPILERS = {
    "x86_64": ["gxx_impl_linux-64=13", "sysroot_linux-64=2.28"],
    "aarch64": ["gxx_impl_linux-aarch64=15.2", "sysroot_linux-aarch64=2.28"],
}
PROGRAMS = {"actionlint": "actionlint", "cuobjdump": "cuda-cuobjdump>=13"}


def conda_prefix(name: str, *packages: str, platform: str = "linux-64") -> Path:
    prefix = TOOLS / name
    done = prefix / ".packages"
    if not done.exists() or done.read_text() != " ".join(packages):
        options = [
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel=conda-forge",
            f"--platform={platform}",
        ]
        subprocess.run(
            ["micromamba", "create", "--prefix", prefix, *options, *packages], check=True, stdout=sys.stderr
        )
        done.write_text(" ".join(packages))
    return prefix


def program(name: str) -> Path:
    return conda_prefix(name, PROGRAMS[name]) / "bin" / name


def compiler(machine: str) -> Path:
    prefix = conda_prefix(f"gcc-{machine}", *COMPILERS[machine])
    for specs in prefix.glob("lib/gcc/*/*/specs"):  # it would put its own folder into all that it links
        specs.write_text(specs.read_text().replace(f"-rpath {prefix}/lib", ""))
    return prefix / "bin" / f"{machine}-conda-linux-gnu-g++"


def pip_for_aarch64(target: Path, *requirements: str) -> None:
    """Unpacks aarch64 wheels for Python 3.12 into `target`."""
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(31, 16, -1)]
    options = ["--quiet", "--upgrade", "--only-binary=:all:", "--python-version=3.12", f"--target={target}"]
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        *options,
        *platforms,
        "--platform=manylinux2014_aarch64",
    ]
    subprocess.run([*command, *requirements], check=True)


if __name__ == "__main__":
    print(program(sys.argv[1]))
