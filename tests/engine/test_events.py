"""`Model.chat` and its events, and stop strings."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxruntime_ep_spillway import Done, Logprob, Reasoning, Text
from onnxruntime_ep_spillway.text.markers import MarkerFinder
from onnxruntime_ep_spillway.text.reasoning import separate
from support.scripted import CHATML, USER_DEFINED, Scripted, reply, user

TAGS = dict.fromkeys(("<think>", "</think>"), USER_DEFINED)


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


@pytest.fixture
def thinker(tmp_path):
    return Scripted(tmp_path, ["\n", "<think>", *"why", "</think>", *"So, be.!"], TAGS).open()


def test_reasoning_and_answer_come_apart(thinker):
    *events, done = thinker.chat([user("?")], temperature=0)
    assert (joined(events, Reasoning), joined(events, Text)) == ("why", "So, be.!")
    assert done == Done(thinker.usage) and done.usage.stop == "end"
    assert reply(thinker) == "<think>why</think>So, be.!"


def test_reasoning_that_the_template_opens(tmp_path):
    template = CHATML + "<think>"
    events = list(
        Scripted(tmp_path, ["<think>", *"why", "</think>", *"So"], TAGS, template)
        .open()
        .chat("?", temperature=0)
    )
    assert (joined(events, Reasoning), joined(events, Text)) == ("why", "So")


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        ([", b", "e."], "So", ", b"),
        ("S", "", "S"),
        (["So, x", "!?"], "So, be.!", None),
        ("h", "So, be.!", None),
    ],
)
def test_a_stop_string_ends_the_answer_before_it(thinker, stop, text, found):
    *events, done = thinker.chat("?", temperature=0, stop=stop)
    assert (joined(events, Text), done.stop_string) == (text, found)
    assert done.usage.stop == ("stop" if found else "end")


def test_a_stop_string_ends_generated_text(thinker):
    assert (reply(thinker, stop=["y</", "be"]), thinker.usage.stop, thinker.usage.decode_tokens) == (
        "<think>wh",
        "stop",
        4,
    )


def test_each_logprob_comes_before_its_text(thinker):
    spelled = shown = ""
    for event in thinker.complete("a\n", temperature=0, logprobs=2):
        spelled += event.data.decode() if isinstance(event, Logprob) else ""
        shown += event.text if isinstance(event, Text) else ""
        assert spelled.startswith(shown)
    assert spelled == shown == "<think>why</think>So, be.!"


def cut(text, places):
    ends = sorted({0, len(text), *(place % (len(text) + 1) for place in places)})
    return [text[start:end] for start, end in pairwise(ends)]


@given(
    st.text("ab", max_size=20),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(0, 20)),
)
def test_markers_are_found_however_the_text_is_cut(text, markers, places):
    finder, shown = MarkerFinder(markers), ""
    for piece in cut(text, places):
        before, marker, _ = finder.feed(piece)
        shown += before
        if marker:
            assert text.startswith(shown + marker) and not any(
                each in (shown + marker)[:-1] for each in markers
            )
            return
    assert shown + finder.held == text and not any(each in text for each in markers)


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>\na\n\nb\n</think>\n\n  c <think>\n", "a\n\nb", "  c <think>\n"),
        ("\n[THINK]a</think>[/THINK]b", "a</think>", "b"),
        ("<think>a</think><think>b</think>", "ab", ""),
        ("<think>a</thi", "a</thi", ""),
        (" <thin", "", " <thin"),
        ("\n\nplain", "", "\n\nplain"),
    ],
)
@given(places=st.lists(st.integers(0, 60)))
def test_reasoning_is_found_however_the_text_is_cut(text, reasoning, answer, places):
    events = list(separate(cut(text, places)))
    assert (joined(events, Reasoning), joined(events, Text)) == (reasoning, answer)
    assert all(event.text for event in events)
