"""Clients that wait, hang up or stop reading, and a server that is told to stop."""

import contextlib
import json
import signal
import threading

import pytest

from onnxruntime_ep_spillway.server import exchange
from onnxruntime_ep_spillway.server.access import Access
from onnxruntime_ep_spillway.server.listening import listen
from onnxruntime_ep_spillway.server.running import Server
from support.scripted import open_model
from support.serving import (
    CHAT,
    COMPLETIONS,
    GREETING,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Client,
    body_for,
    events_in,
    serving,
    wait_until,
)

CONTEXT = 2**17  # neither a reply nor a prompt of this length ends within a test


@pytest.fixture(scope="module")
def running(scripted):
    """One sequence, and a queue of two. It runs in this process, so that tests can shorten its waits."""
    server = Server(open_model(scripted, context=CONTEXT, sequences=1), Access(), 3, 0)
    with listen("127.0.0.1", 0, may_be_public=False) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield Client(listener.getsockname()[1])
        server.should_exit = True
        thread.join()


@pytest.fixture
def narrow(running):
    yield running
    wait_until(lambda: running.load() == (0, 0))


@contextlib.contextmanager
def occupied(server, route=CHAT, text="endless", **more):
    before = sum(server.load())
    with contextlib.closing(server.send(route, body_for(route, text, **more))) as connection:
        wait_until(lambda: sum(server.load()) == before + 1)
        yield connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["endless", "x" * 90_000], ids=["in the reply", "in the prompt"])
def test_hanging_up_frees_the_sequence(narrow, stream, text):
    before = narrow.metrics().get(f"requests_total {CHAT} 499", 0)
    with occupied(narrow, CHAT, text, stream=stream):
        wait_until(lambda: narrow.load() == (1, 0))
    wait_until(lambda: narrow.load() == (0, 0), 5)
    assert narrow.metrics()[f"requests_total {CHAT} 499"] == before + 1


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_leaves_the_queue(narrow, stream):
    with occupied(narrow):
        with occupied(narrow, MESSAGES, "hi", stream=stream):
            wait_until(lambda: narrow.load() == (1, 1))
        wait_until(lambda: narrow.load() == (1, 0), 5)


def test_a_full_queue_refuses_and_loses_nobody(narrow):
    with (
        occupied(narrow) as first,
        occupied(narrow, CHAT, "a") as second,
        occupied(narrow, CHAT, "b") as third,
    ):
        refused = narrow.ask(MESSAGES, body_for(MESSAGES, "hi"))
        assert (refused.status, refused.headers["Retry-After"]) == (
            429,
            "1",
        ) and b"limit of 3" in refused.data
        assert narrow.ask("/health").status == 200
        first.close()
        assert all(GREETING in each.getresponse().read().decode() for each in (second, third))


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_that_waits_is_kept_alive(narrow, monkeypatch, route):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    with occupied(narrow) as first, occupied(narrow, route, "~", stream=True, max_tokens=1) as second:
        response = second.getresponse()
        waiting = events_in(b"".join(response.readline() for _ in range(24)))
        assert narrow.load() == (1, 1) and len(waiting) >= 8
        assert waiting[-1].get("type") == {MESSAGES: "ping", RESPONSES: "response.in_progress"}.get(route)
        first.close()
        assert (b'"~"' if route == COMPLETIONS else b'"Hello"') in response.read()


def test_a_client_that_stops_reading_stalls_nobody_and_loses_nothing(narrow):
    with occupied(
        narrow, CHAT, "flood", stream=True, max_tokens=3000, logprobs=True, top_logprobs=1
    ) as stalled:
        assert GREETING in narrow.ask(CHAT, body_for(CHAT, "hi")).data.decode()
        assert sum(narrow.load()) == 1
        choices = [event["choices"][0] for event in events_in(stalled.getresponse().read())]
    assert sum(len(choice["delta"].get("content", "")) for choice in choices) == 3000 * 900


def test_a_client_that_never_reads_on_is_dropped(narrow, monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.1)
    with occupied(narrow, CHAT, "flood", stream=True, logprobs=True):
        wait_until(lambda: narrow.load() == (0, 0))


def test_a_body_that_never_comes(narrow, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_SECONDS", 0.1)
    assert narrow.ask(CHAT, b"{", {"Content-Length": "100"}).status == 408


def test_sigterm_lets_replies_finish(scripted):
    with serving(scripted) as served, occupied(served, max_tokens=2000) as connection:
        served.process.terminate()
        assert json.loads(connection.getresponse().read())["choices"][0]["message"]["content"] == "~" * 2000
        assert served.process.wait(10) == 0
        assert served.log().index("Stopping") < served.log().index(f"{CHAT} 200")


@pytest.mark.parametrize("second_signal", [False, True])
def test_replies_that_outlast_the_drain_end_with_an_error(scripted, second_signal):
    with (
        serving(scripted, "--context", CONTEXT, "--drain-seconds", 100 if second_signal else 1) as served,
        occupied(served) as whole,
        occupied(served, MESSAGES, stream=True) as streamed,
    ):
        served.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in served.log())
        if second_signal:
            served.process.send_signal(signal.SIGINT)
        assert events_in(streamed.getresponse().read())[-1]["error"]["type"] == "overloaded_error"
        assert whole.getresponse().status == 503
        with pytest.raises(ConnectionRefusedError):
            served.ask("/health")
        assert served.process.wait(10) == 0 and "Traceback" not in served.log()
