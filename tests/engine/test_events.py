"""`Model.chat` and its events, and stop strings."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxruntime_ep_spillway import ContextError, Done, Load, Logprob, Progress, Reasoning, Text
from onnxruntime_ep_spillway.engine.runner import Runner
from onnxruntime_ep_spillway.text.markers import MarkerFinder
from onnxruntime_ep_spillway.text.reasoning import separate
from support.scripted import CHATML, USER_DEFINED, Scripted, joined, reply, user

TAGS = dict.fromkeys(("<think>", "</think>"), USER_DEFINED)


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


def test_progress_comes_first_and_ends_at_the_prompts_length(thinker):
    thinker._engine.scheduler._chunk = 100
    events, total = list(thinker.chat("?" * 300, progress=True)), thinker.count_tokens("?" * 300)
    assert events[:5] == [Progress(done, total) for done in (0, 100, 200, 300, total)]
    assert not any(isinstance(event, Progress) for event in [*events[5:], *thinker.chat("?")])


def test_a_prompt_past_the_context_is_refused_by_the_call(thinker):
    with pytest.raises(ContextError) as caught:
        thinker.chat("?" * 2000)
    assert (caught.value.tokens, caught.value.context) == (thinker.count_tokens("?" * 2000), 1024)
    assert thinker.count_tokens("?" * 50_000) == caught.value.tokens + 48_000


def wait_for(model, load):
    deadline = time.monotonic() + 30
    while model.load() != load:
        assert time.monotonic() < deadline, model.load()
        time.sleep(0.001)


def test_a_cancelled_reader_ends_while_a_step_is_still_running(tmp_path, monkeypatch):
    model = Scripted(tmp_path, ["\n", "a"]).open(sequences=1)
    resume, run = threading.Event(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *given: resume.wait(60) and run(*given))
    running, queued, unread = (model.chat("?") for _ in range(3))
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(list, running)]
        wait_for(model, Load(1, 0))
        readers.append(pool.submit(list, queued))
        wait_for(model, Load(1, 1))
        for events in (running, queued, unread):
            events.cancel()
        assert [reader.result(30) for reader in readers] == [[], []] and list(unread) == []
    resume.set()
    wait_for(model, Load(0, 0))
    assert reply(model) == "a"


def test_a_reader_with_an_interval_gets_the_same_events(thinker):
    events = thinker.chat("?", temperature=0)
    events.interval = 0.01
    assert list(events)[:-1] == list(thinker.chat("?", temperature=0))[:-1]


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
