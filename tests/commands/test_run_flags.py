"""What the flags of `spillway run` do to a reply in a pipe, and the commands that need no model."""

import json
import re
import subprocess
import sys
from importlib import metadata

import pytest

from onnxruntime_ep_spillway import OffloadOptions, SpillwayError
from onnxruntime_ep_spillway.cli.model_flags import BatchFlags
from support.scripted import CHATML, CONTROL, Scripted, open_model, reply
from support.tiny_models import spillway_command, tiny
from support.tools import KEY, command

GREEDY = ["--device", "cpu", "--cpu-threads", 1, "--temperature", 0, "--max-tokens", 20]
THINKING = dict.fromkeys(("<think>", "</think>"), CONTROL)


def run(path, *flags):
    return command("run", path, *GREEDY, *flags).removesuffix("\n")


def test_files_come_before_the_prompt(tmp_path):
    path, first, second = tiny("mixtral").gguf, tmp_path / "my notes.TXT", tmp_path / "b"
    first.write_text("the water\nthe dam\n", encoding="utf-8-sig", newline="\r\n")
    second.write_text("the gate")
    model, files = open_model(path), ["--file", first, "--file", second]
    both = reply(model, "the water\nthe dam\n\nthe gate\n\nSummarize")
    assert run(path, *files, "--prompt", "Summarize") == both != reply(model, "Summarize")
    assert run(path, "--file", second) == reply(model, "the gate")


def test_raw_text_has_no_template_and_a_stop_string_ends_it(tmp_path):
    path = Scripted(tmp_path, "\nabcdef").save()
    assert run(path, "--prompt", "c") == "abcdef"
    assert run(path, "--prompt", "c", "--raw") == "def"
    assert run(path, "--prompt", "c", "--stop", "x", "--stop", "de") == "abc"


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (["--presence-penalty", -2], {"presence_penalty": -2}),
        (["--frequency-penalty", -2], {"frequency_penalty": -2}),
        (["--logit-bias", "70=100", "--logit-bias", "71=-1.5"], {"logit_bias": {70: 100, 71: -1.5}}),
    ],
)
def test_a_sampling_flag_reaches_the_model(flags, settings):
    path = tiny("mixtral").gguf
    model = open_model(path)
    assert run(path, "--prompt", "?", *flags) == reply(model, **settings) != reply(model)


def test_think_reaches_the_template(tmp_path):
    template = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
    path = Scripted(tmp_path, ["\n", "<think>", "a", "</think>", "b"], THINKING, template).save()
    assert run(path, "--prompt", "?", "--think", "on") == "<think>a</think>b"
    assert run(path, "--prompt", "?", "--think", "OFF") == "b"


def test_with_a_schema_only_json_is_printed(tmp_path):
    path = Scripted(tmp_path, ["\n", "<think>", "a", "</think>", "b"], THINKING).save()
    schema = json.dumps({"enum": ["yes"]})
    (tmp_path / "schema.json").write_text(schema, encoding="utf-8-sig")
    for given in (schema, tmp_path / "schema.json"):
        assert json.loads(run(path, "--prompt", "?", "--schema", given)) == "yes"


def test_piped_lines_are_turns_even_past_the_context(tmp_path):
    path = Scripted(tmp_path, "\no\x1bk").save()
    done = spillway_command("run", path, *GREEDY, "--context", 100, stdin="one\n/bye\nthree\nfour\n")
    assert (done.returncode, done.stdout) == (0, "o\x1bk\n" * 4)
    assert "dropped the oldest turn" in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--file", "absent"], "absent: No such file"),
        (["--file", "/dev/null"], "is empty"),
        (["--schema", "absent"], "--schema: absent: No such file"),
        (["--schema", "{type"], "--schema: Expecting"),
        (["--think", "--prompt"], "it takes on, off"),
        (["--logit-bias", "dam=1"], "a token id and a number"),
        (["--raw", "--system", "a"], "--system does not apply to --raw"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_looked_for(flags, cause):
    with pytest.raises(SpillwayError, match=cause):
        run("absent.gguf", *flags)


@pytest.mark.parametrize(
    ("text", "size"), [("8G", 2**33), ("1.5 m", 3 * 2**19), ("8Gi", 2**33), ("8GB", 8e9)]
)
def test_a_size_may_have_a_unit_wherever_bytes_are_meant(text, size):
    extra = {KEY + "host_expert_bytes": text, KEY + "pinned_bytes": "auto", "ep.spillway.session_id": text}
    entries = OffloadOptions(device_expert_bytes=text, extra=extra).entries()
    assert int(entries[KEY + "device_expert_bytes"]) == int(entries[KEY + "host_expert_bytes"]) == size
    assert (entries[KEY + "pinned_bytes"], entries["ep.spillway.session_id"]) == ("auto", text)
    assert BatchFlags(host_cache_bytes=text).host_bytes() == size


def test_version_and_short_help(monkeypatch):
    monkeypatch.setattr(metadata, "version", {"onnxruntime-ep-spillway": "1.2.3"}.get)
    assert command("--version") == "spillway 1.2.3\n"
    assert command("-h") == command("--help")
    assert "--logit-bias" in command("run", "-h")


@pytest.mark.parametrize("arguments", [["--version"], ["run", "-h"], ["list"], ["rm", "absent"]])
def test_a_small_command_imports_nothing_slow(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path))
    program = [
        sys.executable,
        "-X",
        "importtime",
        "-c",
        "from onnxruntime_ep_spillway.cli import main; main()",
    ]
    imports = subprocess.run([*program, *arguments], capture_output=True, text=True).stderr
    imported = set(re.findall(r"\| +(\w+)", imports))
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "prompt_toolkit", "starlette", "uvicorn"}
