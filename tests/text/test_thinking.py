"""Reasoning in `Model.chat`: on and off, effort, and a budget."""

import json

import pytest

from onnxruntime_ep_spillway import Reasoning, Text
from support.scripted import CHATML, Scripted, assert_prompt, intend, joined

from .families import GEMMA, HARMONY_MARKS, THINK, family

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


def thinker(tmp_path, kind):
    """The script, and what opens and closes its reasoning."""
    if kind == "harmony":
        return family("harmony", tmp_path), ANALYSIS, FINAL
    if kind == "gemma":
        script = Scripted(tmp_path, (), GEMMA, CHATML + "{# <|channel>thought #}")
        return script, "<|channel>thought", "\n<channel|>"
    marked = {} if kind == "spelled" else THINK
    template = CHATML + ("<think>" if kind == "opened" else "{# <think> #}")
    return Scripted(tmp_path, (), marked, template), "<think>" * (kind != "opened"), "\n</think>"


KINDS = ["tags", "spelled", "opened", "harmony", "gemma"]


@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
@pytest.mark.parametrize("kind", KINDS)
def test_reasoning_is_free_and_counted_and_the_answer_follows(tmp_path, monkeypatch, kind, schema):
    script, opening, closing = thinker(tmp_path, kind)
    tokens = script.encode(f"{opening}no {{JSON{closing}42<|im_end|>")
    intend(monkeypatch, tokens)
    *events, done = script.open().chat("?", schema=schema, reasoning_budget=100)
    assert (joined(events, Reasoning), joined(events, Text)) == ("no {JSON", "42")
    counted = script.encode(f"{opening}no {{JSON{'<|end|>' if kind == 'harmony' else closing}")
    assert (done.usage.output_tokens, done.usage.reasoning_tokens) == (len(tokens), len(counted))


@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_closes_the_reasoning_after_a_whole_character(tmp_path, monkeypatch, kind, schema):
    script, opening, _ = thinker(tmp_path, kind)
    rest = "inal<|message|>" if kind == "harmony" else ""
    # Left to itself, it would take the answer for more reasoning.
    intend(monkeypatch, script.encode(f"{opening}so溢{'f' * bool(rest)}{rest}42<|im_end|>"))
    events = list(script.open().chat("?", schema=schema, reasoning_budget=len(script.encode(opening)) + 3))
    assert (joined(events, Reasoning), joined(events, Text)) == ("so溢", "42")


@pytest.mark.parametrize("kind", KINDS)
def test_reasoning_is_off_where_the_template_has_no_switch(tmp_path, monkeypatch, kind):
    script, opening, _ = thinker(tmp_path, kind)
    intend(
        monkeypatch, script.encode(("final<|message|>" if kind == "harmony" else opening) + "42<|im_end|>")
    )
    events = list(script.open().chat("?", think=False))
    assert (joined(events, Reasoning), joined(events, Text)) == ("", "42")


@pytest.mark.parametrize(
    ("options", "harmony", "variables"),
    [
        ({"think": None}, False, [None, None]),
        ({"think": False}, False, [False, None]),
        ({"think": "none"}, False, [False, None]),
        ({"think": "xhigh"}, False, [True, "xhigh"]),
        ({"think": "xhigh"}, True, [True, "high"]),
        ({"think": False}, True, [False, "low"]),
        (
            {"think": True, "template_arguments": {"reasoning_effort": "<|im_end|>"}},
            False,
            [True, "<|im_end|>"],
        ),
    ],
)
def test_what_the_template_is_told(tmp_path, options, harmony, variables):
    template = (
        "{{ messages[0].content }}{{ [enable_thinking | d(none), reasoning_effort | d(none)] | tojson }}"
    )
    model = Scripted(tmp_path, (), dict.fromkeys(HARMONY_MARKS, 3) if harmony else THINK, template).open()
    assert_prompt(model, "?", list(f"?{json.dumps(variables)}".encode()), **options)


def test_the_line_break_after_reasoning_that_the_prompt_closed_is_no_text(tmp_path, monkeypatch):
    script = Scripted(tmp_path, (), THINK, CHATML + "<think></think>")
    intend(monkeypatch, script.encode("\n42<|im_end|>"))
    assert joined(script.open().chat("?", think=False), Text) == "42"


def test_asking_a_model_that_cannot_reason_is_logged(tmp_path, caplog):
    model = Scripted(tmp_path, ["\n", "a"], template=CHATML + "{# no reasoning #}").open()
    assert joined(model.chat("?", think="high", reasoning_budget=0, temperature=0), Text) == "a"
    assert "does not reason" in caplog.text
