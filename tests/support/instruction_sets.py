"""The CPU kernels' instruction sets, narrowest first, and which of them this machine runs."""

import ctypes
import os
import platform
from pathlib import Path

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
X86 = {
    "scalar": set(),
    "avx2": AVX2,
    "avx512": AVX512,
    "amx": AVX512 | {"avx512_bf16", "amx_tile", "amx_bf16"},
}
ARM = {"scalar": set(), "neon": set(), "dotprod": {"asimddp"}, "i8mm": {"asimddp", "i8mm"}}
NEEDS = ARM if platform.machine() == "aarch64" else X86


def usable_flags():
    if NEEDS is ARM:  # under an emulator, /proc/cpuinfo may be the host's
        places = {"asimddp": (16, 20), "i8mm": (26, 13)}  # bits of AT_HWCAP and AT_HWCAP2
        return {name for name, (word, bit) in places.items() if ctypes.CDLL(None).getauxval(word) >> bit & 1}
    flags = set(Path("/proc/cpuinfo").read_text().split())
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if "amx_tile" in flags and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) != 0:
        flags.remove("amx_tile")
    return flags


AVAILABLE = [name for name, flags in NEEDS.items() if flags <= usable_flags()]
IN_USE = os.environ.get("SPILLWAY_CPU_ISA", "").lower() or AVAILABLE[-1]
