"""Checks release wheels: glibc, size, notices, exports and GPU code."""

import collections
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from toolchains import ROOT, program

MOST_BYTES = 60_000_000
LIBRARY = "onnxruntime_ep_spillway/libonnxruntime_ep_spillway.so"
COMMON_CODE = {"sm_80.cubin", "sm_90a.cubin", "sm_100.cubin", "sm_120.cubin", "sm_80.ptx", "sm_90.ptx"}
GPU_CODE = {"x86_64": COMMON_CODE, "aarch64": COMMON_CODE | {"sm_87.cubin", "sm_110.cubin"}}


def check(wheel: Path) -> None:
    def require(holds: object, problem: str) -> None:
        if not holds:
            sys.exit(f"{wheel.name}: {problem}")

    tag = re.search(r"-py3-none-manylinux_2_28_(\w+)\.whl$", wheel.name)
    assert tag, f"{wheel.name} is not for manylinux_2_28 and any Python"
    audited = json.loads(subprocess.check_output(["auditwheel", "show", "--json", wheel]))["overall_tag"]
    glibc = re.fullmatch(rf"manylinux_2_(\d+)_{tag[1]}", audited)
    require(glibc and int(glibc[1]) <= 28, f"auditwheel finds it fit only for {audited}")
    size = wheel.stat().st_size
    require(size < MOST_BYTES, f"it has {size:,} bytes")

    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        names = archive.namelist()
        for notice in ("LICENSE", "THIRD_PARTY_NOTICES.md"):
            require(any(name.endswith(f".dist-info/licenses/{notice}") for name in names), f"no {notice}")
        libraries = [name for name in names if ".so" in Path(name).suffixes]
        require(libraries == [LIBRARY], f"it holds the libraries {libraries}")
        library = archive.extract(LIBRARY, folder)
        elf = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", library], text=True)
        cuobjdump = program("cuobjdump")
        code = subprocess.check_output([cuobjdump, "--list-elf", "--list-ptx", library], text=True)

    paths = ":".join(re.findall(r"Library r(?:un)?path: \[(.*)\]", elf))
    require(not re.search(r"(^|:)/", paths), f"it searches {paths}, on the machine that built it")
    exported = set(re.findall(r"(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (?!spillway_private_)(\S+)", elf))
    declared = set(re.findall(r"(spillway_\w+)\(", (ROOT / "include" / "spillway.h").read_text()))
    wrong = exported ^ (declared | {"CreateEpFactories", "ReleaseEpFactory", "RegisterCustomOps"})
    require(not wrong, f"its exports differ from the C API in {sorted(wrong)}")
    units = collections.Counter(re.findall(r"sm_\w+\.(?:cubin|ptx)", code))
    whole = units.keys() == GPU_CODE[tag[1]] and len(set(units.values())) == 1
    require(whole, f"its units of GPU code are {dict(units)}")
    print(f"{wheel.name}: {size:,} bytes, {len(exported)} exports, GPU code {', '.join(sorted(units))}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check(Path(argument))
