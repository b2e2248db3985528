"""Who may use the server. No test listens on any address but the loopback."""

import socket

import anthropic
import openai
import pytest

from onnxruntime_ep_spillway import SpillwayError
from support.scripted import user
from support.serving import CHAT, GREETING, MESSAGES, ROUTES, body_for, serving
from support.tools import command

KEY = "open sesame"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


@pytest.fixture(scope="module")
def locked(scripted):
    with serving(scripted, SPILLWAY_API_KEY=KEY) as served:
        yield served


@pytest.mark.parametrize(
    "route", [*ROUTES, f"{MESSAGES}/count_tokens", "/v1/models", "/metrics", "/health/x"]
)
def test_every_route_needs_the_key(locked, route):
    body = None if route in ("/v1/models", "/metrics") else body_for(route, "hi", max_tokens=1)
    for headers in ({}, {"Authorization": f"Bearer {KEY}!"}, {"Authorization": KEY}, {"x-api-key": "é"}):
        assert locked.ask(route, body, headers).status == 401
    assert locked.ask(route, body, {"Authorization": f"bearer {KEY}"}).status == (
        404 if "health" in route else 200
    )


def test_the_official_clients_send_the_key(locked):
    question = {"model": "any", "messages": [user("hi")], "max_tokens": 9}
    assert locked.openai(KEY).chat.completions.create(**question).choices[0].message.content == GREETING
    assert locked.anthropic(KEY).messages.create(**question).content[0].text == GREETING
    with pytest.raises(openai.AuthenticationError):
        locked.openai().chat.completions.create(**question)
    with pytest.raises(anthropic.AuthenticationError):
        locked.anthropic().messages.create(**question)
    assert locked.ask("/health").status == 200 and KEY not in locked.log()


def test_a_page_with_the_key_may_come_from_anywhere(locked):
    page = {"Origin": "https://chat.example", "Host": "models.example"}
    assert locked.ask(CHAT, None, page | PREFLIGHT, method="OPTIONS").status == 200
    response = locked.ask(CHAT, body_for(CHAT, "hi"), page | {"x-api-key": KEY})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, page["Origin"])


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", host, 200) for host in ("localhost:1", "LOCALHOST", "[::1]:80", "[::1]", "127.0.0.1")),
        *(("Host", host, 403) for host in ("a.example", "localhost.a.example:80", "127.0.0.1.a.example", "")),
        *(("Origin", page, 200) for page in ("http://localhost:3000", "http://127.0.0.1", "https://[::1]:1")),
        *(("Origin", page, 403) for page in ("https://a.example", "http://localhost.a.example", "null")),
    ],
)
def test_a_keyless_server_turns_foreign_pages_away(server, header, value, status):
    assert server.ask(CHAT, body_for(CHAT, "hi"), {header: value}).status == status
    assert server.ask("/v1/models", None, {header: value}).status == status


def test_hosts_and_origins_can_be_allowed(scripted):
    with serving(
        scripted, "--allow-host", "Box.example", "--allow-origin", "https://chat.example/"
    ) as served:
        page = {"Origin": "https://chat.example", "Host": "box.example:8080"}
        response = served.ask(CHAT, None, page | PREFLIGHT, method="OPTIONS")
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, page["Origin"])
        assert served.ask(CHAT, body_for(CHAT, "hi"), page).status == 200
        assert served.ask(CHAT, body_for(CHAT, "hi"), {"Origin": "https://chat-example"}).status == 403


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ([], "would listen on 127.0.0.1:8080"),
        (["--host", "0.0.0.0"], "give --api-key KEY, or --no-api-key"),
        (["--host", "::"], "give --api-key KEY, or --no-api-key"),
        (["--host", "0.0.0.0", "--api-key", ""], "the API key is empty"),
        (["--host", "0.0.0.0", "--api-key", KEY], "would listen on 0.0.0.0"),
        (["--host", "0.0.0.0", "--no-api-key"], "would listen on 0.0.0.0"),
        (["--api-key", KEY, "--no-api-key"], "contradicts"),
        (["--allow-origin", "*"], "use --api-key"),
    ],
)
def test_another_address_needs_a_key_or_a_flag(monkeypatch, flags, outcome):
    def never_listen(address, **_):
        raise SpillwayError(f"would listen on {address[0]}:{address[1]}")

    monkeypatch.setattr(socket, "create_server", never_listen)
    with pytest.raises(SpillwayError, match=outcome):
        command("serve", "missing.gguf", *flags)


def test_a_port_in_use_is_told_before_the_model_is_opened(server):
    with pytest.raises(SpillwayError, match=f"port {server.port}: address already in use"):
        command("serve", "missing.gguf", "--port", server.port)
