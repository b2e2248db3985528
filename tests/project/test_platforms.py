"""Which GPU code a build holds, and what users are told where it cannot run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import onnxruntime_ep_spillway as spillway

ROOT = Path(__file__).parents[2]


def configure(architectures, tmp_path, gpus=(), machine="x86_64"):
    """CMake's messages, on a machine whose nvidia-smi lists `gpus`."""
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\n" + "".join(f"echo {capability}\n" for capability in gpus))
    smi.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDAARCHS": architectures}
    command = ["cmake", f"-DCMAKE_SYSTEM_PROCESSOR={machine}", "-P", ROOT / "cmake" / "architectures.cmake"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    ("architectures", "settings", "code"),
    [
        ("", {}, "compute_80 sm_80"),
        ("", {"gpus": ["7.5", "8.9", "8.9"]}, "sm_89"),
        ("native", {"gpus": ["9.0", "12.0"]}, "sm_120 sm_90a"),
        ("90", {}, "compute_90 sm_90a"),
        ("90a", {}, "compute_90a sm_90a"),
        ("90-real;90a-real", {}, "sm_90a"),
        ("86-virtual", {}, "compute_80"),
        ("100f;120a-real", {}, "compute_90 sm_100 sm_120"),
        ("75;80-real", {}, "sm_80"),
        ("all-major", {}, "compute_80 sm_80 compute_90 sm_100 sm_120 sm_90a"),
        (
            "all-major",
            {"machine": "aarch64"},
            "compute_80 sm_80 sm_87 compute_90 sm_100 sm_110 sm_120 sm_90a",
        ),
    ],
)
def test_spellings_of_architectures(architectures, settings, code, tmp_path):
    messages = configure(architectures, tmp_path, **settings)
    assert re.findall(r"(?:sm|compute)_\w+", messages) == code.split()


@pytest.mark.parametrize(
    ("architectures", "cause"),
    [("75", "need 80 or later"), ("native", "lists no GPU"), ("8.6", "`8.6` is no GPU architecture")],
)
def test_bad_architectures(architectures, cause, tmp_path):
    messages = configure(architectures, tmp_path)
    assert cause in messages
    assert "CMake Error" in messages


def test_kernels_come_in_the_three_versions_that_the_build_knows():
    sources = (path for path in (ROOT / "plugin").rglob("*") if path.suffix in (".h", ".cu", ".cuh"))
    conditions = {c for p in sources for c in re.findall(r"__CUDA_ARCH\w*(?: *[<>=!]+ *\d+)?", p.read_text())}
    known = {"__CUDA_ARCH__", "__CUDA_ARCH__ >= 900", "__CUDA_ARCH__ < 900", "__CUDA_ARCH_FEAT_SM90_ALL"}
    assert conditions <= known, "cmake/architectures.cmake would compile these out"


def test_an_old_driver_is_named_and_the_cpu_device_stays(tmp_path):
    driver = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12040; return 0; }'
    build = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=driver, text=True, check=True)
    code = "import onnxruntime_ep_spillway as s; print(*(device.kind for device in s.devices()))"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == "cpu\n"
    assert "the NVIDIA driver is for CUDA 12.4; update it to one for CUDA 13" in done.stderr


def test_a_c_program_builds_against_the_installed_package(tmp_path):
    assert Path(spillway.get_include(), "spillway.h").read_text() == (ROOT / "include/spillway.h").read_text()
    (tmp_path / "main.c").write_text("""
        #include <spillway.h>
        int main(void) { size_t count = 0; return spillway_count_options(&count) || count == 0; }
    """)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.26)
        project(user LANGUAGES C)
        find_package(spillway REQUIRED)
        add_executable(main main.c)
        target_link_libraries(main PRIVATE spillway::onnxruntime_ep_spillway)
    """)
    build = tmp_path / "build"
    subprocess.run(
        ["cmake", "-S", tmp_path, "-B", build, f"-Dspillway_DIR={spillway.get_cmake_dir()}"], check=True
    )
    subprocess.run(["cmake", "--build", build], check=True)
    subprocess.run([build / "main"], check=True)
