"""The project's checks. `nox` runs the quick ones, and `nox -t release` builds the wheels and proves them.

What follows `--` goes to the session's main command: `nox -s tests -- -k offload`.
"""

from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

PROJECT = nox.project.load_toml("pyproject.toml")
NATIVE_SOURCES = ("*.h", "*.cc", "*.cu", "*.cuh")
RUNTIMES = {
    "1.24.4": "onnxruntime==1.24.4",
    **{f"1.{minor}": f"onnxruntime==1.{minor}.*" for minor in range(25, 33)},
    "1.32-gpu": "onnxruntime-gpu==1.32.*",
}

# Selections of tests, for pytest's -k.
CPU_KERNELS = "test_formats or test_packed_ or test_planar_ or test_cpu_attention"
BLIND_TO_THE_RUNTIME = "test_convert or test_tokenizer or test_fuzz or test_cpu_instruction_sets"
GPU_KERNELS = "test_packed_experts or test_planar_ or test_paged_ or test_causal_conv or test_norms"

AGENTS = ["@openai/codex@0.169.0", "@anthropic-ai/claude-code@2.1.328"]

RELEASE, NEEDS_GPU = ["release"], ["release", "cuda"]


def install_group(session: nox.Session, group: str, *more: str) -> None:
    session.install("--no-compile", *nox.project.dependency_groups(PROJECT, group), *more)


def install_source(session: nox.Session, extras: str, **defines: str) -> None:
    settings = (f"--config-settings=cmake.define.{name}={value}" for name, value in defines.items())
    install_group(session, "test")
    session.install("--no-compile", f".[{extras}]", *settings)


def release_wheel(session: nox.Session, machine: str = "x86_64") -> str:
    name = f"*-{PROJECT['project']['version']}-py3-none-manylinux_2_28_{machine}.whl"
    for wheel in Path("dist").glob(name):
        return str(wheel.absolute())
    session.error(f"there is no dist/{name}; run `nox -s wheels -- {machine}`")


def install_wheel(session: nox.Session, runtime: str = RUNTIMES["1.32"], extras: str = "") -> None:
    wheel = release_wheel(session)
    install_group(session, "test", wheel + extras, runtime)
    session.install("--force-reinstall", "--no-deps", wheel)  # a rebuilt wheel has the same version


def output(session: nox.Session, *command: str) -> str:
    return str(session.run(*command, external=True, silent=True, stderr=None)).strip()


def pytest(session: nox.Session, *arguments: str, **environment: str) -> None:
    """Files run side by side, each in one process, so that a file's models are made once."""
    parallel = ["--numprocesses=auto", "--dist=loadfile"]
    session.run("pytest", *parallel, *arguments, *session.posargs, env={"OMP_NUM_THREADS": "1"} | environment)


def gpu_tests(session: nox.Session, **environment: str) -> None:
    """The long test runs alone, as each step would otherwise wait for other processes' turns on the GPU."""
    pytest(session, "--require-gpu", "-m", "gpu", "-k", "not test_many_steps", **environment)
    session.run("pytest", "--require-gpu", "-k", "test_many_steps", env=environment)


def sanitized(sanitizers: str) -> dict[str, str]:
    flags = f"-g1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    return {"SPILLWAY_CUDA": "OFF", "CMAKE_CXX_FLAGS": flags, "CMAKE_CXX_FLAGS_RELEASE": "-O1"}


def run_native_tests(session: nox.Session, defines: dict[str, str]) -> Path:
    """Returns the build folder."""
    session.install("cmake", "ninja", "gguf")
    build = session.create_tmp()
    options = (f"-D{name}={value}" for name, value in defines.items())
    session.run("cmake", "-B", build, "-G", "Ninja", "-DSPILLWAY_TESTS=ON", *options)
    session.run("cmake", "--build", build)
    session.run("ctest", "--test-dir", build, "--output-on-failure")
    return Path(build).absolute()


@nox.session(tags=RELEASE)
def lint(session: nox.Session) -> None:
    """ruff on all Python, clang-format on C++ and CUDA, and the direction of imports and includes."""
    install_group(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = output(session, "git", "ls-files", *NATIVE_SOURCES).splitlines()
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "python"})
    session.run("python", "ci/check_includes.py")


@nox.session(tags=RELEASE)
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    install_group(session, "types", "nox", *PROJECT["project"]["dependencies"])
    session.run("mypy")


@nox.session(tags=RELEASE)
def native(session: nox.Session) -> None:
    """The C++ unit tests under ThreadSanitizer, in a build without CUDA."""
    run_native_tests(session, sanitized("thread") | {"SPILLWAY_WERROR": "ON"})


@nox.session
def tests(session: nox.Session) -> None:
    """Builds and installs the project with warnings as errors, then runs pytest. GPU tests need a GPU."""
    install_source(session, "cpu", SPILLWAY_WERROR="ON")
    pytest(session)


@nox.session(default=False, tags=RELEASE)
def agents(session: nox.Session) -> None:
    """Coding agents from npm edit a file through the server, with no network but the loopback."""
    install_source(session, "cpu")
    folder = session.cache_dir.absolute() / "agents"
    session.run("npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *AGENTS, external=True)
    session.run(
        *("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
        *("pytest", "tests/server/test_agents.py", *session.posargs),
        env={"SPILLWAY_TEST_AGENTS": str(folder / "node_modules" / ".bin")},
        external=True,
    )


@nox.session(default=False, tags=RELEASE, python=False)
def workflows(session: nox.Session) -> None:
    """actionlint on the GitHub workflows."""
    session.run(output(session, "python3", "ci/toolchains.py", "actionlint"))


@nox.session(default=False, tags=RELEASE)
def sanitizers(session: nox.Session) -> None:
    """The C++ unit tests, the CPU device's operators and both fuzzes, under AddressSanitizer and UBSan."""
    library = run_native_tests(session, sanitized("address,undefined")) / "libonnxruntime_ep_spillway.so"
    install_group(session, "test", RUNTIMES["1.32"], *PROJECT["project"]["dependencies"])
    package = library.parent / "onnxruntime_ep_spillway"
    session.run("cmake", "-E", "copy_directory", "python/onnxruntime_ep_spillway", package)
    session.run("cmake", "-E", "copy", library, package)
    # The second lets the first intercept exceptions.
    runtimes = [output(session, "c++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    pytest(
        session,
        *("--capture=sys", "-m", "not gpu", "-k", f"{CPU_KERNELS} or test_fuzz or test_simulator"),
        PYTHONPATH=str(library.parent),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )


@nox.session(default=False, tags=RELEASE)
def wheels(session: nox.Session) -> None:
    """Builds the release wheels into dist/ and checks them. `-- x86_64` builds one."""
    session.install(*PROJECT["build-system"]["requires"], "cmake", "ninja", "auditwheel>=6.8")
    session.run("python", "ci/build_wheel.py", *(session.posargs or ["x86_64", "aarch64"]))


@nox.session(default=False, tags=RELEASE, reuse_venv=False)
@nox.parametrize("source", ["wheel", "sdist", "git"], ids=["wheel", "sdist", "git"])
def installs(session: nox.Session, source: str) -> None:
    """Installs as a user would, outside the checkout, and asks a real model a question."""
    if source == "wheel":
        location = Path(release_wheel(session)).as_uri()
    elif source == "sdist":
        session.install("build")
        session.run("python", "-m", "build", "--sdist")
        location = next(Path("dist").glob(f"*-{PROJECT['project']['version']}.tar.gz")).absolute().as_uri()
    else:
        location = "git+" + Path.cwd().as_uri().replace("//", "//localhost", 1)  # older pips want a host
    first_use = Path("ci/first_use.py").absolute()
    session.chdir("/")
    session.install(f"{PROJECT['project']['name']}[cpu] @ {location}", *session.posargs)
    session.run("python", first_use)


@nox.session(default=False, tags=RELEASE)
def example(session: nox.Session) -> None:
    """`cmake --install`, and the C++ example against what it installs."""
    session.install("cmake", "ninja", "gguf", "onnx")
    session.run("python", "ci/cpp_example.py", session.create_tmp(), *session.posargs)


@nox.session(default=False, tags=RELEASE)
@nox.parametrize("runtime", list(RUNTIMES.values()), ids=list(RUNTIMES))
def compatibility(session: nox.Session, runtime: str) -> None:
    """The wheel under one ONNX Runtime, at each opset that it knows."""
    install_wheel(session, runtime)
    pytest(session, "-m", "not real_model", "-k", f"not ({BLIND_TO_THE_RUNTIME})")


@nox.session(default=False, tags=RELEASE)
def llama_cpp(session: nox.Session) -> None:
    """The wheel's tokens, stops and logits against those of llama-cpp-python, which is slow to build."""
    install_wheel(session)
    session.install("llama-cpp-python")
    pytest(session, "-m", "llama_cpp")


@nox.session(default=False, tags=RELEASE)
def instruction_sets(session: nox.Session) -> None:
    """The wheel's CPU kernels, with each instruction set of this machine forced in turn."""
    install_wheel(session)
    listing = "import runpy; print(*runpy.run_path('tests/support/instruction_sets.py')['AVAILABLE'])"
    for name in output(session, "python", "-c", listing).split():
        pytest(session, "-m", "not gpu", "-k", CPU_KERNELS, SPILLWAY_CPU_ISA=name)


@nox.session(default=False, tags=RELEASE)
def aarch64(session: nox.Session) -> None:
    """The aarch64 wheel under qemu, through ONNX Runtime's aarch64 wheel."""
    session.run("python", "ci/emulate.py", release_wheel(session, "aarch64"), *session.posargs)


@nox.session(default=False, tags=NEEDS_GPU)
def gpu(session: nox.Session) -> None:
    """The wheel's GPU tests, and then some under compute-sanitizer. It fails where there is no GPU."""
    install_wheel(session, extras="[nvidia]")
    gpu_tests(session, SPILLWAY_TEST_STEPS="200000")
    checker = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "--tool=memcheck"]
    session.run(*checker, "pytest", "--require-gpu", "-m", "gpu", "-k", GPU_KERNELS, external=True)


@nox.session(default=False, tags=NEEDS_GPU)
@nox.parametrize("ptx", ["80", "90"], ids=["80", "90"])
def other_gpus(session: nox.Session, ptx: str) -> None:
    """The kernels of Ampere (80) or Blackwell (90) from their PTX, within the limits of a consumer GPU."""
    install_source(session, "cpu,nvidia", CMAKE_CUDA_ARCHITECTURES=f"{ptx}-virtual", SPILLWAY_IMITATIONS="ON")
    gpu_tests(session, SPILLWAY_IMITATE="small")
