"""The project's checks. `nox` runs them all, and `nox -s tests -- -k offload` passes arguments to pytest."""

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

PROJECT = nox.project.load_toml("pyproject.toml")
NATIVE_SOURCES = ("*.h", "*.cc", "*.cu", "*.cuh")


def install_group(session: nox.Session, group: str, *more: str) -> None:
    session.install(*nox.project.dependency_groups(PROJECT, group), *more)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, and clang-format on C++ and CUDA."""
    install_group(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = str(session.run("git", "ls-files", *NATIVE_SOURCES, external=True, silent=True)).splitlines()
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    install_group(session, "types", "nox", *PROJECT["project"]["dependencies"])
    session.run("mypy")


@nox.session
def native(session: nox.Session) -> None:
    """The C++ unit tests under ThreadSanitizer, in a build without CUDA."""
    session.install("cmake", "ninja", "gguf")
    build = session.create_tmp()
    flags = ["-DSPILLWAY_CUDA=OFF", "-DSPILLWAY_TESTS=ON", "-DSPILLWAY_WERROR=ON"]
    session.run("cmake", "-B", build, "-G", "Ninja", *flags, "-DCMAKE_CXX_FLAGS=-g1 -fsanitize=thread")
    session.run("cmake", "--build", build)
    session.run("ctest", "--test-dir", build, "--output-on-failure")


@nox.session(default=False)
def sanitizers(session: nox.Session) -> None:
    """The operators' tests and the fuzz on the CPU device, under AddressSanitizer and UBSan."""
    install_group(session, "test")
    flags = "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    defines = ["SPILLWAY_CUDA=OFF", f"CMAKE_CXX_FLAGS={flags}", "CMAKE_CXX_FLAGS_RELEASE=-O1"]
    session.install(".[cpu]", *(f"--config-settings=cmake.define.{each}" for each in defines))
    runtimes = [
        str(session.run("c++", f"-print-file-name={name}", external=True, silent=True)).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second lets the first intercept exceptions
    ]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    chosen = session.posargs or ["-k", "fuzz or formats or packed or planar or cpu_attention or simulator"]
    session.run("pytest", "--capture=sys", "-m", "not gpu and not real_model", *chosen, env=environment)


@nox.session
def tests(session: nox.Session) -> None:
    """Builds and installs the project with warnings as errors, then runs pytest. GPU tests need a GPU."""
    install_group(session, "test")
    session.install(".[cpu]", "--config-settings=cmake.define.SPILLWAY_WERROR=ON")
    session.run("pytest", *session.posargs)
