"""What the tests of the plan, profile and bench commands share."""

import functools
import runpy
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from onnxruntime_ep_spillway.cli import commands
from onnxruntime_ep_spillway.sources.gguf_file import read_gguf

KEY = "session.moe.offload."
PROSE = (
    "A spillway carries the water that a dam cannot hold. When the river rises by 12.75 metres, "
    "the gates open; der Überlauf führt das Wasser ab.\nfor gate in gates: gate.open(level / 2)\n"
)


@functools.cache
def benchmark_script(name):
    folder = Path(__file__).parents[2] / "benchmarks"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return runpy.run_path(str(folder / f"{name}.py"))


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="spillway tools ")


@functools.cache
def small_model(**size):
    """A Qwen3 MoE in Q4_K_M: 8 layers that use 8 of 16 experts, which come in two sizes."""
    script, path = benchmark_script("random_gguf"), Path(tempfile.mkdtemp(dir=_folder().name), "small.gguf")
    script["write_model"](path, script["SMALL"]._replace(**size))
    return path


def expert_bytes(path):
    return sum(tensor.size for name, tensor in read_gguf(path).tensors.items() if "_exps" in name)


def command(*arguments):
    """The output of a command, run in this process. Its errors are raised."""
    result = CliRunner().invoke(commands.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
