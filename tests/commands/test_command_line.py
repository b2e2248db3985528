"""The `spillway` command, run as a process."""

import os
import pty
import re
import signal
import subprocess
import time

import pytest

from onnxruntime_ep_spillway import Model
from support.harness import ep_devices
from support.scripted import CHATML, CONTROL, Scripted
from support.tiny_models import COMMAND, TEXT, spillway_command, tiny
from support.tools import PROSE, command, small_model

GREEDY = ["--device", "cpu", "--temperature", "0", "--max-tokens", "10"]


@pytest.fixture
def path():
    return tiny("mixtral").gguf


def reply(path, prompt, **settings):
    text = "".join(
        Model(path, device="cpu").generate(prompt, **{"temperature": 0, "max_tokens": 10} | settings)
    )
    return re.sub("\r\n?", "\n", text + "\n")  # as a pipe in text mode reads it


def start(*arguments, hangup=signal.SIG_DFL):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def interruptible():  # a shell's background job ignores SIGINT, and its children would too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, hangup)

    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes, preexec_fn=interruptible)


def test_run_sends_text_to_stdout_and_speed_to_stderr(path):
    flags = ["--system", "Be brief.", "--temperature", 2, "--top-k", 7, "--top-p", 0.8, "--seed", 3]
    done = spillway_command("run", path, "--prompt", "[b]Überlauf", *GREEDY, *flags, LC_ALL="C")
    assert done.returncode == 0, done.stderr
    assert done.stdout == reply(
        path, "[b]Überlauf", system="Be brief.", temperature=2, top_k=7, top_p=0.8, seed=3
    )
    assert re.search(r"cpu \| prompt: \d+ tokens at [\d.]+/s \| decode: 9 tokens at [\d.]+/s\n$", done.stderr)


def test_chat_keeps_the_conversation_and_ends_at_eof(path):
    done = spillway_command("run", path, *GREEDY, stdin="\ufeffthe water\r\n\r\nthe dam")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(reply(path, "the water"))
    first, second = (line for line in done.stderr.splitlines() if line.startswith("cpu"))
    assert int(re.search(r"(\d+) reused", second)[1]) >= int(re.search(r"prompt: (\d+)", first)[1])


def test_a_chat_gives_reasoning_back_in_its_own_field(tmp_path):
    template = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}")
    marked = dict.fromkeys(("<think>", "</think>"), CONTROL)
    script = Scripted(tmp_path, ["<think>", "a", "</think>", "b"], marked, template + "<think>")
    done = spillway_command("run", script.save(), *GREEDY, stdin="?\n!\n")
    assert done.stdout == "<think>a</think>b\n" * 2
    turns = (("user", "?"), ("assistant", "b"), ("user", "!"))
    second = (
        "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    )
    counts = re.search(r"prompt: (\d+) tokens at \S+, (\d+) reused", done.stderr).groups()
    assert sum(map(int, counts)) == len(script.encode(second + "<think>"))


def test_piped_text_comes_before_the_prompt(path):
    done = spillway_command(
        "run", path, "--prompt", "Summarize", *GREEDY, stdin="\ufeffthe water\r\nthe dam\r\n"
    )
    assert done.stdout == reply(path, "the water\nthe dam\n\nSummarize") != reply(path, "Summarize")


def test_a_prompt_waits_for_a_slow_pipe_and_says_so(path):
    with start("run", path, "--prompt", "Summarize", *GREEDY) as process:
        assert any(line.startswith(b"Waiting for the text") for line in process.stderr)
        output = process.communicate(b"the dam")[0].decode()
    assert re.sub("\r\n?", "\n", output) == reply(path, "the dam\n\nSummarize")


def test_a_prompt_does_not_wait_for_a_terminal(path):
    keyboard, terminal = pty.openpty()
    with open(keyboard), open(terminal):  # noqa: PTH123
        arguments = [*COMMAND, "run", path, "--prompt", "the water", *GREEDY]
        output = subprocess.check_output(arguments, stdin=terminal, encoding="utf-8", timeout=120)
    assert output == reply(path, "the water")


@pytest.mark.parametrize(("hangup", "status"), [(signal.SIG_DFL, 128 + signal.SIGHUP), (signal.SIG_IGN, 0)])
def test_a_hangup_unwinds_the_command_unless_it_is_ignored(path, hangup, status):
    with start("run", path, *GREEDY, hangup=hangup) as process:
        process.stdin.write(b"the water\n")
        process.stdin.flush()
        assert any(line.startswith(b"cpu") for line in process.stderr)
        process.send_signal(signal.SIGHUP)
        process.communicate(timeout=60)
        assert process.returncode == status


def test_a_file_name_in_latin_1(path, tmp_path):
    output = tmp_path / os.fsdecode(b"caf\xe9.gguf")
    arguments = [*COMMAND, "convert", tiny("mixtral").folder, output]
    assert subprocess.check_output(arguments) == os.fsencode(output) + b"\n"
    again = subprocess.run(arguments, capture_output=True)
    assert re.fullmatch(rb"spillway: .*caf.*\.gguf: already exists.*\n", again.stderr)


@pytest.mark.parametrize(
    "arguments",
    [
        ["perplexity", "TEXT", "--context", 16, "--chunks", 1],
        ["bench", "--text", "TEXT", "--prompt-tokens", 8, "--tokens", 2],
        ["profile", "TEXT", "--max-tokens", 16],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_works_only_on_the_text_that_it_uses(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "TEXT").write_bytes(PROSE.encode() * 60_000 + b"\xff")  # 10 MB, whose end cannot be read
    model, started = small_model(), time.thread_time()
    assert command(arguments[0], model, *arguments[1:], "--device", "cpu", "--cpu-threads", 1)
    assert time.thread_time() - started < 5


def test_ctrl_c_ends_quietly(path):
    with start("run", path, *GREEDY) as process:
        process.stdin.write(b"the water\n")
        process.stdin.flush()
        assert any(line.startswith(b"cpu") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert not process.stderr.read().strip()


def test_a_closed_pipe_ends_quietly(path):
    with start("run", path, "--prompt", "the water", *GREEDY) as process:
        process.stdout.close()
        assert not re.search(b"Traceback|Broken|Exception", process.stderr.read())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--context", 8], "no room for a reply in the context of 8"),
        (["--device-expert-bytes", "lots"], "device_expert_bytes is 'lots'"),
        (["--option", "verbose"], "KEY=VALUE"),
        (["--option", "session.moe.offload.pinned_bytes=-1"], "pinned_bytes"),
        (["--device", "tpu"], "device is 'tpu'"),
    ],
)
def test_an_error_is_one_message(path, flags, cause):
    done = spillway_command("run", path, "--prompt", "the water", *GREEDY, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(f"^spillway: .*{cause}.*\n\\Z", done.stderr, re.MULTILINE)
    assert done.stderr.count(cause) == 1
    assert "Traceback" not in done.stderr


def test_asking_for_an_absent_gpu(path):
    done = spillway_command("run", path, "--prompt", "a", "--device", "gpu", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "spillway: no GPU is usable" in done.stderr


@pytest.mark.gpu
def test_run_reports_the_hit_rate(path):
    flags = [
        "--offload",
        "required",
        "--device-expert-bytes",
        "50%",
        "--placement",
        "static",
        "--cpu-threads",
        2,
    ]
    done = spillway_command("run", path, "--prompt", "the water", *GREEDY, "--device", "gpu", *flags)
    assert done.returncode == 0, done.stderr
    assert 0 < float(re.search(r"gpu \| .* hit rate: ([\d.]+)%", done.stderr)[1]) < 100


def test_perplexity_reads_text_however_it_was_saved(path, tmp_path):
    text = TEXT.replace("\r", "") * 3
    (tmp_path / "my text.TXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ["--context", 64, "--chunks", 2, "--device", "cpu"]
    done = spillway_command("perplexity", path, tmp_path / "my text.TXT", *flags)
    assert done.returncode == 0, done.stderr
    expected = Model(path, device="cpu", context=64).perplexity(text, 2)
    assert float(done.stdout.split()[-1]) == pytest.approx(expected, rel=1e-5)

    (tmp_path / "wide.txt").write_text(text, encoding="utf-16")
    done = spillway_command("perplexity", path, tmp_path / "wide.txt", *flags)
    assert done.returncode == 1
    assert re.fullmatch(r"spillway: .*wide\.txt: 'utf-8' codec can't decode .*\n", done.stderr)


def test_convert_writes_a_file_and_overwrites_none(path, tmp_path):
    arguments = ["convert", tiny("mixtral").folder, tmp_path / "out.gguf"]
    done = spillway_command(*arguments, "--type", "f32")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'out.gguf'}\n")
    assert "100%" in done.stderr
    done = spillway_command(*arguments)
    assert done.returncode == 1
    assert "already exists" in done.stderr
    assert (tmp_path / "out.gguf").read_bytes() == path.read_bytes()


def test_devices():
    lines = spillway_command("devices").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["gpu"] * len(ep_devices("gpu")) + ["cpu"]
    assert all(re.search(r"[\d.]+ of [\d.]+ GiB free$", line) for line in lines)
