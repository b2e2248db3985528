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


@nox.session
def tests(session: nox.Session) -> None:
    """Builds and installs the project with warnings as errors, then runs pytest. GPU tests need a GPU."""
    install_group(session, "test")
    session.install(".[cpu]", "--config-settings=cmake.define.SPILLWAY_WERROR=ON")
    session.run("pytest", *session.posargs)
