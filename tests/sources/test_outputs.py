"""What conversion and profiling leave behind when they are killed, overtaken, or out of space."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from onnxruntime_ep_spillway import SpillwayError
from onnxruntime_ep_spillway._opening import convert, find_gguf
from support.tiny_models import TEXT, spillway_command, tiny

# The command, which pauses before it makes its first file durable until it reads a line.
PAUSING = """
import os
from onnxruntime_ep_spillway.cli import main
def pause(descriptor, sync=os.fsync):
    os.fsync = sync
    print("paused", flush=True)
    input()
os.fsync = pause
main()
"""


@pytest.fixture
def folder():
    return tiny("mixtral").folder


@pytest.fixture
def outputs(tmp_path, monkeypatch):
    """An empty folder, which is the cache too."""
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "outputs"))
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs"


@contextmanager
def paused(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", PAUSING, *map(str, arguments)], **pipes, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "paused\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def test_a_killed_conversion_is_cleaned_up_and_a_user_s_files_are_not(folder, outputs):
    own = {outputs / name for name in ("a.gguf.partial", "a.gguf.0a1b2c3d.partial", "spillway-1.partial")}
    for path in own:
        path.touch()
    with paused("convert", folder, outputs / "a.gguf") as process:
        process.send_signal(signal.SIGKILL)
    assert len(set(outputs.iterdir()) - own) == 1
    convert(folder, outputs / "b.gguf")
    assert set(outputs.iterdir()) == {*own, outputs / "b.gguf"}


def test_the_cache_is_cleaned_up_even_when_nothing_is_converted(folder, outputs):
    find_gguf(folder)
    before = set(outputs.iterdir())
    with paused("convert", folder, "--type", "F16") as process:
        process.send_signal(signal.SIGKILL)
    assert set(outputs.iterdir()) > before
    find_gguf(folder)
    assert set(outputs.iterdir()) == before


def test_two_processes_convert_at_once(folder, outputs):
    with paused("convert", folder) as slower:
        path = find_gguf(folder)
        first = path.stat()
        assert len(list(outputs.glob("*.partial"))) == 1
        printed, errors = slower.communicate("\n")
    assert (slower.returncode, printed) == (0, f"{path}\n"), errors
    assert path.stat().st_ino == first.st_ino
    assert set(outputs.iterdir()) == {path, path.with_suffix(".stamp")}


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("intruder", ["file", "dangling link", None])
def test_an_output_that_appears_meanwhile_is_kept(intruder, hard_links, folder, outputs, monkeypatch):
    output = outputs / f"{'long' * 62}.gguf"

    def intrude(_):
        if intruder == "file":
            output.write_text("mine")
        elif intruder:
            output.symlink_to("elsewhere")

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "fsync", intrude)
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    if intruder:
        with pytest.raises(SpillwayError, match="already exists"):
            convert(folder, output, "F32")
        assert output.is_symlink() or output.read_text() == "mine"
    else:
        convert(folder, output, "F32")
        assert output.read_bytes() == tiny("mixtral").gguf.read_bytes()
    assert list(outputs.iterdir()) == [output]


def test_a_dangling_link_is_an_existing_output(folder, outputs):
    (outputs / "a.gguf").symlink_to("elsewhere")
    done = spillway_command("convert", folder, outputs / "a.gguf")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "already exists" in done.stderr


def test_profile_keeps_an_output_that_appears_meanwhile(outputs, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    output = outputs / "model.profile"
    flags = ["--device", "cpu", "--max-tokens", 8, "--output", output]
    with paused("profile", tiny("mixtral").gguf, tmp_path / "text", *flags) as process:
        output.write_text("mine")
        errors = process.communicate("\n")[1]
    assert process.returncode == 1
    assert f"{output}: already exists" in errors
    assert output.read_text() == "mine"
    assert not list(outputs.glob("*.partial"))


def test_too_little_space_is_found_before_the_work(folder, outputs, monkeypatch):
    disk = shutil.disk_usage(outputs)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(
        "onnxruntime_ep_spillway.sources.convert.quantize", lambda *_: pytest.fail("the work has begun")
    )
    with pytest.raises(
        SpillwayError, match=r"not enough disk space: [\d.]+ MB are needed, and 0.1 MB are free"
    ):
        find_gguf(folder)
    assert not list(outputs.iterdir())


def test_a_write_that_fails_gives_the_system_s_cause(folder, outputs):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(SpillwayError, match=r"a\.gguf: File too large"):
            convert(folder, outputs / "a.gguf", "F32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(outputs.iterdir())
