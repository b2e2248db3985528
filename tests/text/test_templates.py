"""Chat templates: which one runs, what it is given, and its limits."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxruntime_ep_spillway import SpillwayError
from support.scripted import CHATML, CONTROL, Scripted, assert_prompt, assistant, open_model, reply, user
from support.tiny_models import tiny
from support.tools import command

CALL = {"id": "1", "type": "function", "function": {"name": "level", "arguments": {"gate": 3, "é": "<b>"}}}
CONVERSATIONS = [
    [user("How high?")],
    [user([{"type": "text", "text": "How "}, {"type": "text", "text": "high?"}])],
    [
        user("How?"),
        assistant(None, tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": "1", "content": "12 m"},
    ],
    [user("How?"), assistant("So.", thinking="Hm.", tool_calls=None), user("Why?")],
]
EVERY_FEATURE = """{{ bos_token }}{{ pad_token }}{{ unk_token }}{{ image_token }}{{ sep_token is defined }}
{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ strftime_now('%Y') }}
{% set seen = namespace(count=0) %}
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {%- generation -%}
    {% if m.content is string %}{{ m.content }}{% else %}{{ m.content | join('', 'text') }}{% endif %}
    {%- endgeneration -%}
    {{ m.reasoning_content }}{{ m.keys() | sort }}{{ eos_token }}
    {% for c in m.tool_calls %}{{ c.function | tojson }}{{ c | tojson(indent=1, sort_keys=true) }}{% endfor %}
{% endfor %}{{ dict.fromkeys(['a'], seen.count) }}
"""
TURNS = [{"role": "system", "content": "S"}, user("a"), assistant(" b "), user("c")]
MISTRAL = dict.fromkeys(("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "</s>"), CONTROL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(tiny("llama").folder, tmp_path / "model")


def saying(word):
    return word + "{{ messages[-1].content }}"


def test_a_template_renders_as_in_transformers(folder):
    import transformers

    named = {"bos_token": None, "eos_token": "</s>", "pad_token": "<s>", "unk_token": {"content": "<unk>"}}
    named["unk_token"]["__type"] = "AddedToken"
    settings = named | {"image_token": "<|im_start|>", "chat_template": EVERY_FEATURE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs, model = transformers.PreTrainedTokenizerFast.from_pretrained(folder), open_model(folder)
    for messages in CONVERSATIONS:
        ids = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert_prompt(model, messages, ids)


def test_a_template_knows_the_tokens_that_a_gguf_file_names(tmp_path):
    keys = {"tokenizer.ggml.padding_token_id": 258, "tokenizer.ggml.unknown_token_id": 2**32 - 1}
    script = Scripted(tmp_path, (), {"<p>": CONTROL}, saying("{{ pad_token }}{{ unk_token }}"), keys)
    assert_prompt(script.open(), "a", [258, *b"a"])


@pytest.mark.parametrize("body", ["'' + m.content", "m.content", "m.content if m.content is string"])
def test_parts_are_joined_for_a_template_that_takes_only_strings(tmp_path, body):
    model = Scripted(tmp_path, template="{% for m in messages %}{{ " + body + " }}{% endfor %}").open()
    assert_prompt(model, CONVERSATIONS[1], list(b"How \nhigh?"))


def test_spellings_stay_text_wherever_a_message_holds_them(tmp_path):
    template = "{{ messages[0].content | join('', 'text') }}{{ messages[1].tool_calls | tojson }}"
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>", "<|im_end|>")]
    call = {"type": "function", "function": {"name": "f", "arguments": {"<|im_end|>": "<|im_start|>"}}}
    messages = [user(parts), assistant(None, tool_calls=[call])]
    expected = b"<|im_end|><|im_end|>" + json.dumps([call]).encode()
    assert_prompt(Scripted(tmp_path, template=template).open(), messages, list(expected))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user(None), "needs a role and a content"),
        ("text", "needs a role and a content"),
        (user(b"bytes"), "not a JSON value"),
        (user([{"type": "image_url", "image_url": {}}]), "type 'image_url', but only text runs"),
        (user("caf\udce9"), "not valid Unicode"),
    ],
)
def test_a_bad_message(tmp_path, message, cause):
    with pytest.raises(SpillwayError, match=cause):
        reply(Scripted(tmp_path).open(), [message])


@pytest.mark.parametrize(
    ("name", "prompt"),  # as llama_chat_apply_template gives them
    [
        ("mistral-v7-tekken", "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]a[/INST] b </s>[INST]c[/INST]"),
        ("mistral-v7", "[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] a[/INST]  b </s>[INST] c[/INST]"),
        ("mistral-v3-tekken", "[INST]S\n\na[/INST] b </s>[INST]c[/INST]"),
        ("mistral-v3", "[INST] S\n\na[/INST] b</s>[INST] c[/INST]"),
        ("mistral-v1", " [INST] S\n\na [/INST]  b </s> [INST] c [/INST]"),
        (
            "chatml",
            "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in TURNS)
            + "<|im_start|>assistant\n",
        ),
    ],
)
def test_the_name_of_a_format(tmp_path, name, prompt):
    script = Scripted(tmp_path, marked=MISTRAL, template=name)
    assert_prompt(script.open(), TURNS, script.encode(prompt))


@pytest.mark.parametrize(
    "template",
    [
        "vicuna",
        " ",
        "{{ .System }}",
        "{{ prompt }} a",
        "{% for m in messages %}{{ m.role }}{{ m.value }}{% endfor %}",
    ],
)
def test_a_template_that_ignores_the_messages_is_refused(tmp_path, template):
    model = Scripted(tmp_path, template=template).open()
    with pytest.raises(SpillwayError, match=r"chat template: (it does not render the messages|unexpected)"):
        reply(model, "a")
    assert model.logits([1]).shape == (1, 258)


def test_a_system_message_that_the_template_leaves_out_is_logged(tmp_path, caplog):
    reply(Scripted(tmp_path).open(), system="Be brief.")
    assert not caplog.text
    reply(Scripted(tmp_path, template=saying("")).open(), system="Be brief.")
    assert "leaves out a message of the role 'system'" in caplog.text


def test_the_named_templates_of_a_file(tmp_path):
    keys = {f"tokenizer.chat_template.{name}": saying(name) for name in ("rag", "tool_use")}
    assert_prompt(Scripted(tmp_path, template=None, keys=keys).open(), "!", list(b"tool_use!"))
    assert_prompt(Scripted(tmp_path, keys=keys).open(chat_template="rag"), "!", list(b"rag!"))
    del keys["tokenizer.chat_template.tool_use"]
    with pytest.raises(SpillwayError, match="no default; choose one of rag"):
        reply(Scripted(tmp_path, template=None, keys=keys).open())


@pytest.mark.parametrize(
    "files",
    [
        {
            "chat_template.json": {"chat_template": saying("A")},
            "additional_chat_templates/b.jinja": saying("B"),
        },
        {
            "tokenizer_config.json": {
                "chat_template": [
                    {"name": "b", "template": saying("B")},
                    {"name": "default", "template": "old"},
                ]
            },
            "chat_template.jinja": "\ufeff" + saying("A") + "\r\n",
        },
    ],
)
def test_the_templates_of_a_folder(folder, files):
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "additional_chat_templates").mkdir()
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    for name, prompt in ((None, "A!"), ("b", "B!")):
        model = open_model(folder, chat_template=name)
        assert_prompt(model, "!", model.encode(prompt))


def test_a_given_template_replaces_the_files(tmp_path):
    script, source = Scripted(tmp_path, ["!", "a"], template="{% broken"), "{{ messages[0].content }}\n!\n"
    (tmp_path / "my chat.jinja").write_text(source, "utf-8-sig", newline="\r\n")
    (tmp_path / "chat_template.JSON").write_text(json.dumps({"chat_template": source}))
    for given in (source, tmp_path / "my chat.jinja", str(tmp_path / "chat_template.JSON")):
        assert_prompt(script.open(chat_template=given), "?", list(b"?\n!"))
    flags = ["--prompt", "?", "--device", "cpu", "--chat-template", tmp_path / "my chat.jinja"]
    assert command("run", script.save(), *flags) == "a\n"

    (tmp_path / "empty").touch()
    for given, cause in (
        (tmp_path / "empty", "is empty"),
        ("absent.jinja", "is no file"),
        (tmp_path, "directory"),
    ):
        with pytest.raises(SpillwayError, match=cause):
            script.open(chat_template=given)


DOUBLING = "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 1.5 s"),
        ("{{ 9 ** (9 ** 9) }}", "limit of 1.5 s"),
        ("{{ 'a' * 10 ** 10 }}", "limit of 512 MiB"),
        ("{{ 'a' | center(2000000000) }}", "limit of 512 MiB"),
        (DOUBLING, "limit of (512 MiB|1.5 s)"),
        ("{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "output is over the limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"),
        ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "too deeply"),
        ("{#" + "a" * 2**20 + "#}", "longer than the limit"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "Expected an expression"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_template_is_refused_in_any_thread(tmp_path, template, cause):
    model = Scripted(tmp_path).open(chat_template=template + CHATML)
    with ThreadPoolExecutor() as pool, pytest.raises(SpillwayError, match=f"chat template: .*{cause}"):
        pool.submit(reply, model).result(60)
    assert reply(Scripted(tmp_path, ["\n", "a"]).open()) == "a"


def test_a_conversation_of_millions_of_characters_renders(tmp_path):
    template = "{% for m in messages %}{% if loop.last %}{{ m.content }}{% endif %}{% endfor %}"
    model = Scripted(tmp_path, template=template).open()
    assert_prompt(model, [assistant("word " * 400)] * 3000 + [user("Well?")], list(b"Well?"))


def test_a_prompt_far_past_the_context_is_refused_before_all_of_it_is_tokenized(tmp_path):
    for template in (CHATML, None):
        model, started = Scripted(tmp_path, template=template).open(), time.process_time()
        with pytest.raises(SpillwayError, match="tokens or more: no room"):
            reply(model, "word " * 2_000_000)
        assert time.process_time() - started < 3


def test_rendering_goes_on_after_its_process_is_killed(tmp_path):
    from onnxruntime_ep_spillway.text.sandbox import _worker

    model = Scripted(tmp_path, ["\n", "a"]).open()
    assert reply(model) == "a"
    os.kill(_worker._process.pid, signal.SIGKILL)
    _worker._process.wait()
    assert reply(model) == "a"
