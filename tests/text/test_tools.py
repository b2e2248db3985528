"""Tools in `Model.chat`: what the template gets, and how a choice is enforced."""

import json
import re
import shutil

import jsonschema
import pytest

from onnxruntime_ep_spillway import Model, SpillwayError, Text, ToolCall
from onnxruntime_ep_spillway.text.calls import typed_text
from support.engine import tokens_in
from support.scripted import (
    CHATML,
    Scripted,
    assert_prompt,
    assistant,
    calls_in,
    intend,
    joined,
    open_model,
    user,
)
from support.tiny_models import tiny

from .families import DEEPSEEK, FAMILIES, KIMI, TOOLS, dsml, family, section, tool


def call(number, **arguments):
    function = {"name": "write", "arguments": json.dumps(arguments)}
    return {"id": f"call_{number}", "type": "function", "function": function}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


def system(content):
    return {"role": "system", "content": content}


ROUND = [
    user("Q"),
    assistant(None, tool_calls=[call(1, n=1), call(2, n=2)]),
    result(2, "two"),
    result(1, "one"),
]


def prompt_of(model, messages, **options):
    """Special tokens are between guillemets."""
    asked = []
    submit, model._engine.submit = (
        model._engine.submit,
        lambda each: asked.append(each.tokens[:]) or submit(each),
    )
    list(model.chat(messages, max_tokens=1, **options))
    del model._engine.submit
    tokens = model._tokenizer.tokens
    return b"".join(bytes([n]) if n < 256 else f"«{tokens[n]}»".encode() for n in asked[0]).decode()


def test_tools_render_as_in_transformers(tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    templates = {
        "default": CHATML,
        "tool_use": FAMILIES["hermes"][0].replace("<|im_start|>", "#") + "{{ mood }}",
    }
    settings = {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    as_object = call(1) | {"function": {"name": "write", "arguments": {"text": "é<"}}}
    ours = [
        user("Q"),
        assistant(None, tool_calls=[call(1, text="é<")], reasoning_content="So"),
        result(1, "R"),
    ]
    theirs = [ours[0], assistant("", tool_calls=[as_object], thinking="So"), ours[2]]
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        theirs, tools=TOOLS, mood="calm", add_generation_prompt=True, return_dict=False
    )
    model, options = open_model(folder), {"tools": TOOLS, "template_arguments": {"mood": "calm"}}
    assert_prompt(model, ours, ids, **options)
    assert model.count_tokens(ours, **options) == len(ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_spellings_stay_text_in_tools_arguments_and_results(tmp_path, name):
    script = family(name, tmp_path)
    model = script.open()

    def special_tokens(text):
        tools = [tool("write", **{text: {"description": text}})]
        messages = [user("Q"), assistant("", tool_calls=[call(1, **{text: text})]), result(1, text)]
        prompt = prompt_of(model, messages, tools=tools)
        assert prompt.count(text) == 5
        return re.findall("«.*?»", prompt)

    for spelling in ["<|im_end|>", *list(model._tokenizer.special.spellings)[2:3]]:
        assert special_tokens(f"!{spelling}!") == special_tokens("!plain!")


@pytest.mark.parametrize(
    ("name", "rendered"),
    [
        ("hermes", r'assistant:\(call_1 {"n": 1}\)\(call_2 {"n": 2}\)#toolcall_2:two#toolcall_1:one'),
        (
            "llama",
            r'assistant:\(call_2 {"n": 2}\)#toolcall_2:two#assistant:\(call_1 {"n": 1}\)#toolcall_1:one',
        ),
        ("mistral", r'assistant:\((\w{9}) {"n": 1}\)\((\w{9}) {"n": 2}\)#tool\2:two#tool\1:one'),
        (
            "granite",
            r'assistant:«<\|tool_call\|>»\[{"name": "write", "arguments": {"n": 1}}, {.*}\]#tool_response',
        ),
        (
            "kimi",
            r'\(functions.write:0 {"n": 1}\)\(functions.write:1 {"n": 2}\)'
            "#toolfunctions.write:1:two#toolfunctions.write:0:one",
        ),
        (
            "plain",
            r'assistant\n<tool_call>\n{"name": "write", "arguments": {"n": 1}}\n</tool_call>'
            r"\n.*#user\n<tool_response>\ntwo\n",
        ),
    ],
)
def test_earlier_calls_take_the_form_of_the_family(tmp_path, name, rendered):
    prompt = prompt_of(family(name, tmp_path).open(context=1024), ROUND, tools=[tool("write")])
    assert re.search(rendered, prompt.replace("«<|im_start|>»", "#"), re.DOTALL), prompt


@pytest.mark.parametrize("has_tokens", [True, False])
def test_deepseek_is_told_of_its_tools_and_a_distilled_model_of_the_usual_syntax(tmp_path, has_tokens):
    template = f"{{# {DEEPSEEK[0]} #}}{CHATML}"
    model = Scripted(tmp_path, (), FAMILIES["deepseek"][1] if has_tokens else {}, template).open()
    messages = [user("Q"), assistant("So.", tool_calls=[call(1, text="</think>")]), result(1, "R")]
    prompt = prompt_of(model, messages, tools=TOOLS[:1])
    written = section([f"«{mark}»" for mark in DEEPSEEK], [("write", r'{"text": "<\/think>"}')])
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert (f"So.{written}" in prompt, "<tool_call>" in prompt) == (has_tokens, not has_tokens)


@pytest.mark.parametrize("condition", ["", " if m.role != 'system'"])
def test_a_template_without_tools_gets_them_described(tmp_path, condition):
    template = CHATML.replace("in messages", "in messages" + condition)
    model = Scripted(tmp_path, template=template).open()
    assert json.dumps(TOOLS[0]["function"]) in prompt_of(model, "Q", tools=TOOLS[:1])
    assert prompt_of(model, "Q", tools=TOOLS, tool_choice="none") == prompt_of(model, "Q")


@pytest.mark.parametrize(
    ("later", "rendered"),
    [
        ("[{{ m.content }}]", "S T Q [U] A [V] R "),
        ("{{ raise_exception('too late') }}", "S\n\nT Q\n\nU A V\n\nR "),
        ("", "S\n\nT Q\n\nU A V\n\nR "),
    ],
)
def test_a_later_system_message_stays_in_place(tmp_path, later, rendered):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and loop.index > 2 %}" + later + "{% else %}"
        "{{ m.content }}{% endif %}{{ ' ' }}{% endfor %}"
    )
    messages = [system("S"), system("T"), user("Q"), system("U"), assistant("A"), system("V"), user("R")]
    assert prompt_of(Scripted(tmp_path, template=template).open(), messages) == rendered


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_is_valid_whatever_the_model_wants(tmp_path, name):
    script = family(name, tmp_path)
    script.metadata["llama.context_length"] = 2048
    model, gate = script.open(), TOOLS[1]["function"]
    settings = {
        "temperature": 1,
        "top_k": 0,
        "top_p": 1,
        "think": False,
        "logit_bias": {script.ids["<|im_end|>"]: 9},
    }
    for seed, choice in enumerate(["required", {"name": "open_gate"}]):
        tools = TOOLS[1:] if choice == "required" else TOOLS
        events = list(model.chat("Q", tools=tools, tool_choice=choice, seed=seed, **settings))
        calls = calls_in(events)
        assert calls and (choice == "required" or len(calls) == 1)
        assert not joined(events, Text) and events[-1].usage.stop == "end"
        for called, arguments in calls:
            assert called == "open_gate"
            jsonschema.validate(arguments, gate["parameters"])


def test_a_required_call_takes_any_text_as_an_argument(tmp_path, monkeypatch):
    script, text = family("xml", tmp_path), "  if a < b:\n\t</function> 溢\n"
    reply = (
        f"<tool_call>\n<function=write>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    intend(monkeypatch, script.encode(f"<think>So.</think>\n\n{reply}<|im_end|>"))
    assert calls_in(script.open().chat("Q", tools=TOOLS, tool_choice="required")) == [
        ("write", {"text": text})
    ]


ARGUMENTS = {"gate": 7, "at": {"hours": [1, 2]}, "side": "left"}
WHOLE = json.dumps({"name": "open", "arguments": ARGUMENTS})
AS_TRAINED = {
    "hermes": f"<tool_call>\n{WHOLE}\n</tool_call>\n<tool_call>\n{WHOLE}\n</tool_call>",
    "xml": (
        "<tool_call>\n<function=open>\n<parameter=gate>\n7\n</parameter>\n<parameter=at>\n"
        '{"hours": [1, 2]}\n</parameter>\n<parameter=side>\nleft\n</parameter>\n</function>\n</tool_call>'
    ),
    "granite": f"<|tool_call|>[{WHOLE}, {WHOLE}]",
    "mistral-list": f"[TOOL_CALLS] [{WHOLE}]",
    "mistral": f"[TOOL_CALLS]open[ARGS]{json.dumps(ARGUMENTS)}" * 2,
    "llama": WHOLE.replace("arguments", "parameters"),
    "harmony": (
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary to=functions.open "
        f"<|constrain|>json<|message|>{json.dumps(ARGUMENTS)}"
    ),
    "glm": (
        "\n<think>So.</think>\n<tool_call>open\n<arg_key>gate</arg_key>\n<arg_value>7</arg_value>\n"
        '<arg_key>at</arg_key>\n<arg_value>{"hours": [1, 2]}</arg_value>\n<arg_key>side</arg_key>\n'
        "<arg_value>left</arg_value>\n</tool_call>"
        "<tool_call>open<arg_key>gate</arg_key><arg_value>7</arg_value><arg_key>at</arg_key>"
        '<arg_value>{"hours": [1, 2]}</arg_value><arg_key>side</arg_key><arg_value>left</arg_value>'
        "</tool_call>"
    ),
    "minimax": (
        '<minimax:tool_call>\n<invoke name="open">\n<parameter name="gate">7</parameter>\n'
        '<parameter name="at">{"hours": [1, 2]}</parameter>\n<parameter name="side">left</parameter>\n'
        "</invoke>\n</minimax:tool_call>"
    ),
    "gemma": "<|channel>thought\nSo.\n<channel|>"
    + '<|tool_call>call:open{at:{hours:[1,2]},gate:7,side:<|"|>left<|"|>}<tool_call|>' * 2,
    "dsml": dsml(
        "open", [[("gate", "false", "7"), ("at", "false", '{"hours": [1, 2]}'), ("side", "true", "left")]] * 2
    ),
    "kimi": section(KIMI, [(f"functions.open:{number}", json.dumps(ARGUMENTS)) for number in (9, 10)]),
    "deepseek": section(DEEPSEEK, [("open", json.dumps(ARGUMENTS))] * 2),
    "deepseek-fenced": section(
        DEEPSEEK, [("function", f"open\n```json\n{json.dumps(ARGUMENTS)}\n```")] * 2, "\n"
    ),
}


@pytest.mark.parametrize("name", AS_TRAINED)
def test_the_grammar_lets_a_model_write_a_call_as_it_was_trained_to(tmp_path, monkeypatch, name):
    script = family(name, tmp_path)
    tokens = script.encode(AS_TRAINED[name] + "<|im_end|>")
    intend(monkeypatch, tokens)
    tools = [
        tool("open", gate={"type": "integer"}, at={"type": "object"}, side={"enum": ["left"]}),
        tool("open_all"),
    ]
    events = list(script.open().chat("Q", tools=tools, tool_choice="required", logprobs=0))
    assert tokens_in(events) == tokens[:-1]
    assert calls_in(events) == [("open", ARGUMENTS)] * AS_TRAINED[name].count("open")


TWO_CALLS = '<tool_call>{"name": "write", "arguments": {"text": "STOP"}}</tool_call>' * 2


@pytest.mark.parametrize(
    ("options", "count", "text"),
    [
        ({}, 2, ""),
        ({"stop": "STOP"}, 2, ""),
        ({"parallel_tool_calls": False}, 1, ""),
        ({"schema": {"type": "integer"}, "logit_bias": {32: -100}}, 2, ""),
        ({"tool_choice": "none"}, 0, TWO_CALLS),
    ],
)
def test_which_calls_come_back(tmp_path, monkeypatch, options, count, text):
    script = family("hermes", tmp_path)
    intend(monkeypatch, script.encode(TWO_CALLS + "<|im_end|>"))
    events = list(script.open().chat("Q", tools=TOOLS, max_tokens=200, **options))
    assert len({event.id for event in events if isinstance(event, ToolCall)}) == count
    assert (joined(events, Text), events[-1].usage.stop) == (text, "end")


@pytest.mark.parametrize(
    ("name", "kind", "keyword"),
    [("hermes", "array", "uniqueItems"), ("gemma", "array", "uniqueItems"), ("glm", "string", "minLength")],
)
def test_a_keyword_of_a_tool_that_cannot_be_enforced_is_logged(name, kind, keyword, tmp_path, caplog):
    typed_text._warn_of.cache_clear()
    tools = [tool("f", ids={"type": kind, keyword: 1 if kind == "string" else True})]
    family(name, tmp_path).open().chat("Q", tools=tools, tool_choice="required")
    assert "not enforced" in caplog.text and keyword in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": ["write"]}, "a tool must be like"),
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [tool("a b")]}, "a tool's name"),
        ({"tools": TOOLS * 2}, "two tools have the name 'write'"),
        ({"tools": [{"function": {"name": "f", "parameters": []}}]}, "the parameters of 'f'"),
        ({"tools": TOOLS, "tool_choice": {"name": "erase"}}, "names 'erase', which is no tool"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice is 'any'"),
        ({"tool_choice": "required"}, "there are no tools"),
        (
            {"messages": [assistant("", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])]},
            "call of 'f'",
        ),
        ({"template_arguments": {"messages": []}}, "cannot set 'messages'"),
        ({"think": "hard"}, "think is 'hard'"),
        ({"reasoning_budget": -1}, "reasoning_budget is -1"),
    ],
)
def test_a_bad_request_is_refused_by_the_call(tmp_path, options, cause):
    with pytest.raises(SpillwayError, match=cause):
        family("hermes", tmp_path).open().chat(**{"messages": "Q"} | options)


@pytest.mark.real_model
def test_granite_calls_a_tool_and_uses_its_result():
    model = Model("ibm-granite/granite-3.1-1b-a400m-instruct", device="cpu", context=1024)
    tools = [tool("get_weather", ["city"], city={"type": "string"})]
    tools[0]["function"]["description"] = "Get the current weather in a city."
    messages, options = [user("What is the weather in Paris?")], {"temperature": 0, "max_tokens": 60}
    asked, _ = model.chat(messages, tools=tools, **options)
    assert (asked.name, asked.arguments) == ("get_weather", {"city": "Paris"})

    function = {"name": asked.name, "arguments": asked.arguments}
    messages += [
        assistant(None, tool_calls=[{"id": "call_1", "function": function}]),
        result(1, "17 C, cloudy"),
    ]
    assert "17" in joined(model.chat(messages, tools=tools, **options), Text)

    schema = tool("", ["river", "km"], river={"type": "string"}, km={"type": "integer"})["function"][
        "parameters"
    ]
    answer = joined(
        model.chat(
            "Name a river and its length.", schema=schema | {"additionalProperties": False}, **options
        ),
        Text,
    )
    jsonschema.validate(json.loads(answer), schema)
