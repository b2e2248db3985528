"""Tool calls in each family's syntax, from tokens to events."""

import json
import time
import timeit
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxruntime_ep_spillway import Reasoning, Text, ToolCall
from onnxruntime_ep_spillway.text.calls.events import CallFinder, harmony_events
from onnxruntime_ep_spillway.text.chat import choose_syntax
from onnxruntime_ep_spillway.text.harmony import read_messages
from onnxruntime_ep_spillway.text.reasoning import left_open, separate
from onnxruntime_ep_spillway.text.tokenizer import Tokenizer
from onnxruntime_ep_spillway.text.tools import read_tools
from support.scripted import calls_in, joined

from .families import DEEPSEEK, FAMILIES, KIMI, TOOLS, dsml, family, section, tool


@cache
def vocabulary(name):
    script = family(name)
    return script, Tokenizer(script.metadata)


def events_of(name, pieces, tools=TOOLS, was_cut=False):
    (script, tokenizer), offered = vocabulary(name), read_tools(tools, "auto")
    if name == "harmony":
        return harmony_events(read_messages(tokenizer, iter(script.encode("".join(pieces)))), offered)
    finder = CallFinder(choose_syntax(tokenizer, FAMILIES[name][0]), offered, lambda: was_cut)
    return finder.events(separate(pieces))


def parse(name, pieces, tools=TOOLS, was_cut=False):
    events = list(events_of(name, pieces, tools, was_cut))
    assert all(isinstance(event, ToolCall) or event.text for event in events)
    return joined(events, Reasoning), joined(events, Text), calls_in(events)


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def whole(text, key="arguments"):
    return json.dumps({"name": "write", key: {"text": text}}, ensure_ascii=False)


def bare(text):
    return json.dumps({"text": text}).replace("<", "\\u003c")


def invoke(text):
    return f'<invoke name="write">\n<parameter name="text">{text}</parameter>\n</invoke>\n'


WRITERS = {
    "hermes": lambda texts: "\n".join(f"<tool_call>\n{whole(text)}\n</tool_call>" for text in texts),
    "xml": lambda texts: "\n".join(xml("write", text=text) for text in texts),
    "granite": lambda texts: f"<|tool_call|>[{', '.join(map(whole, texts))}]",
    "mistral-list": lambda texts: f"[TOOL_CALLS] [{', '.join(map(whole, texts))}]",
    "mistral": lambda texts: "".join(f"[TOOL_CALLS]write[ARGS]{bare(text)}" for text in texts),
    "llama": lambda texts: "; ".join(whole(text, "parameters") for text in texts),
    "harmony": lambda texts: "<|end|><|start|>assistant".join(
        f"<|channel|>commentary to=functions.write <|constrain|>json<|message|>{bare(text)}" for text in texts
    ),
    "glm": lambda texts: "".join(
        f"<tool_call>write<arg_key>text</arg_key><arg_value>{text}</arg_value></tool_call>" for text in texts
    ),
    "minimax": lambda texts: f"<minimax:tool_call>\n{''.join(map(invoke, texts))}</minimax:tool_call>",
    "gemma": lambda texts: "".join(
        f'<|tool_call>call:write{{text:<|"|>{text}<|"|>}}<tool_call|>' for text in texts
    ),
    "dsml": lambda texts: dsml("write", [[("text", "true", text)] for text in texts]),
    "kimi": lambda texts: section(KIMI, [("functions.write:7", bare(text)) for text in texts]),
    "deepseek": lambda texts: section(DEEPSEEK, [("write", bare(text)) for text in texts]),
    "deepseek-fenced": lambda texts: section(
        DEEPSEEK, [("function", f"write\n```json\n{bare(text)}\n```") for text in texts], "\n"
    ),
}
BITS = [*'a \n\t"\\{}[]溢', "<tool_call>", "</tool_call>", "</parameter>!", "[TOOL_CALLS]", "</think>", "12"]
BITS += ["</arg_value>!", "</invoke>", "<tool_call|>", "<"]
texts = st.lists(st.sampled_from(BITS), max_size=8).map("".join)
places = st.lists(st.integers(0, 400), max_size=12)


def cut(text, places):
    ends = sorted({0, len(text), *(place % (len(text) + 1) for place in places)})
    return [text[start:end] for start, end in pairwise(ends)]


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(texts, min_size=1, max_size=3), places)
def test_arguments_come_back_exactly_however_the_reply_is_cut(name, written, places):
    expected = [("write", {"text": text}) for text in written]
    assert parse(name, cut(WRITERS[name](written), places)) == ("", "", expected)


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"harmony"}))
def test_a_call_that_is_cut_off_comes_back_as_text(name):
    reply = WRITERS[name](["a b"])
    for end in range(len(reply)):
        assert parse(name, list(reply[:end]), was_cut=True) == ("", reply[:end], [])


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"harmony", "mistral-list"}))
@settings(max_examples=60, derandomize=True, deadline=None)
@given(texts, st.integers(0, 200), places)
def test_a_damaged_call_is_a_call_or_all_of_its_text(name, damage, at, places):
    reply = WRITERS[name](["a"])
    reply = reply[: at % len(reply)] + damage + reply[at % len(reply) + 1 :]
    _, text, calls = result = parse(name, cut(reply, places))
    assert result == parse(name, [reply]) and (calls or text == reply)


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "erase", "arguments": {}}',
        '{"name": "write", "arguments": {"text": NaN}}',
        '{"name": "write", "arguments": {"text": 1e999}}',
        '{"name": "write", "arguments": {"text": "\\ud800"}}',
        '{"name": "write", "arguments": [1]}',
        '{"name": "write", "text": "a"}',
        '{"name": "write", "arguments": {"text": "a"}',
        pytest.param('{"name": "write", "arguments": {"text": ' + "[" * 5000 + "]" * 5000 + "}}", id="deep"),
    ],
)
def test_a_bad_call_stays_text_and_the_next_is_found(call):
    bad = f"<tool_call>{call}</tool_call>"
    assert parse("hermes", [f"{bad}\n{WRITERS['hermes'](['a'])}"]) == ("", bad, [("write", {"text": "a"})])


CALL = xml("write", text="a")


@pytest.mark.parametrize(
    ("reply", "reasoning", "text", "calls"),
    [
        (f"<think>so</think>\n\nNow.\n\n{CALL}\n", "so", "Now.", 1),
        (f"<think>so\n{CALL}", "so", "", 1),
        (f"<think>so\n{CALL}\n</think>\n\n", "so", "", 1),
        (f"<think>so\n{CALL} or not</think>No.", f"so\n{CALL} or not", "No.", 0),
        (f"<think>so\n{CALL}</think>{CALL}", f"so\n{CALL}", "", 1),
        (f"Before.\n{CALL}\nAfter.", "", "Before.\nAfter.", 1),
    ],
)
def test_calls_in_and_after_reasoning(reply, reasoning, text, calls):
    assert parse("xml", list(reply)) == (reasoning, text, [("write", {"text": "a"})] * calls)


def test_a_call_in_reasoning_that_is_cut_off_was_only_a_plan():
    assert parse("xml", [f"<think>{CALL}"], was_cut=True) == (CALL, "", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '\n  "true"\n', '\n  "true"\n'),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "[1]", "[1]"),
        ({"$ref": "#/properties/value"}, "[1]", [1]),
    ],
)
def test_bare_text_takes_the_type_of_its_schema(schema, text, value):
    tools = [tool("f", value=schema, other={"type": "string"})]
    [(_, arguments)] = parse("xml", [xml("f", value=text)], tools)[2]
    assert json.dumps(arguments) == json.dumps({"value": value})


def test_text_and_calls_come_as_soon_as_they_are_known():
    pieces = iter(["Now", " this.", WRITERS["hermes"](["a"]), "More."])
    events = events_of("hermes", pieces)
    assert [next(events), next(events)] == [Text("Now"), Text(" this.")]
    assert next(events).arguments == {"text": "a"} and list(pieces) == ["More."]


@pytest.mark.parametrize("unit", ["<tool_call>", "\n", "</parameter> ", '{"', "a"])
@pytest.mark.parametrize("start", ["", "<think>", "<think>a", "<tool_call><function=write><parameter=text>"])
def test_the_time_is_linear(start, unit):
    def seconds(count):
        """timeit pauses the garbage collector, whose time follows what other tests have left in memory."""
        pieces = [start, *[unit] * count]
        return min(timeit.repeat(lambda: parse("xml", pieces), number=1, repeat=2, timer=time.thread_time))

    assert seconds(16_000) < 24 * seconds(2_000) + 0.05


PUBLISHED = {
    "qwen3-xml": "xml",
    "qwen3-hermes": "hermes",
    "mistral": "mistral",
    "llama": "llama",
    "gpt-oss": "harmony",
    "glm": "glm",
    "gemma4": "gemma",
    "kimi": "kimi",
    "deepseek": "deepseek",
}
NOT_OURS = ("Llama-4", "Kimi-K3", "DeepSeek-V3.2", "DeepSeek-V4.1")  # they have other syntaxes
# These want a cut-off call, or one of a tool that was not offered, dropped. It comes back as text.
KEPT_AS_TEXT = (
    *("q38-truncated-at-tool-call-open", "truncated-second-parallel-call", "v13think-stop-at-open-marker"),
    *("harmony-truncated-in-header", "llamacpp-builtin-python-recipient"),
    "v4-truncated-second-parallel-call",
)
# These want a section without calls, or stray words in one, dropped.
KEPT_AS_TEXT += ("k2i-vllm-empty-tool-section", "k2i-vllm-noise-between-markers")
# These go on after <|call|>, where a reply ends.
PAST_THE_END = ("vllm-sequential-calls", "vllm-call-then-final")
# In these a mark's spelling is text, which only the model's own vocabulary can tell.
NEED_TOKENS = ("harmony-marker-in-arguments", "harmony-marker-in-reasoning")


@pytest.mark.parametrize("theirs", PUBLISHED)
def test_the_fixtures_of_canitoolcall(theirs):
    folder = Path(pytest.importorskip("canitoolcall").__file__).parent / "_data" / "fixtures" / theirs
    models = json.loads((folder / "family.json").read_text())["reference_models"]
    prompts = {model["repo"]: model["default_generation_prompt"] for model in models}
    cases = [json.loads(line) for path in folder.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    assert len(cases) > 30
    for case in cases:
        label = case["id"].partition("/")[2]
        if any(name in case["models"][0] for name in NOT_OURS) or label in PAST_THE_END + NEED_TOKENS:
            continue
        reply = left_open(case.get("generation_prompt") or prompts[case["models"][0]]) + case["raw_output"]
        given = case["tools"], "truncated" in case["tags"]
        ours = "dsml" if "DeepSeek-V4" in case["models"][0] else PUBLISHED[theirs]
        reasoning, text, calls = result = parse(ours, [reply], *given)
        assert result == parse(ours, list(reply), *given), label
        expected = case.get("expected", {"tool_calls": []})
        assert calls == [(call["name"], call["arguments"]) for call in expected["tool_calls"]], label
        if "expected" in case:
            content = (expected["content"] or "").strip()
            assert reasoning == (expected["reasoning_content"] or ""), label
            assert text.startswith(content) if label in KEPT_AS_TEXT else text.strip() == content, label


def test_the_spelling_of_a_harmony_mark_is_text():
    script, tokenizer = vocabulary("harmony")
    tokens = [*script.encode("<|channel|>final<|message|>"), *b"a<|end|>b"]
    events = list(harmony_events(read_messages(tokenizer, iter(tokens)), read_tools([], "auto")))
    assert joined(events, Text) == "a<|end|>b"
