"""Bad requests get a 4xx that names the cause, in their API's form, and the log never has their text."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server import test_translation
from support.scripted import assistant, user
from support.serving import CHAT, COMPLETIONS, GREETING, MESSAGES, RESPONSES, ROUTES, body_for

IMAGE = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}


def error_in(response, route):
    body = json.loads(response.data)
    assert body.keys() == ({"type", "error"} if route.startswith(MESSAGES) else {"error"})
    return body["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"messages": [user([IMAGE])]}, "'image_url' is not supported"),
        (CHAT, {"messages": []}, "the conversation is empty"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "$.messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0] has no content"),
        (CHAT, {"n": 2}, "'n' is not supported with any value but 1"),
        (CHAT, {"functions": [{"name": "f"}]}, "'functions' is not supported"),
        (CHAT, {"temperature": "hot"}, "$.temperature"),
        (CHAT, {"temperature": -1}, "temperature is -1"),
        (CHAT, {"max_tokens": 0}, "max_tokens is 0"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias takes token ids"),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs the field json_schema"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "has 2 prompts"),
        (COMPLETIONS, {"prompt": [10**6]}, "token ids must be"),
        (COMPLETIONS, {"suffix": "end"}, "'suffix' is not supported"),
        (COMPLETIONS, {"echo": True}, "'echo' is not supported"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'previous_response_id' is not supported"),
        (RESPONSES, {"input": [user([{"type": "input_file"}])]}, "'input_file' is not supported"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "'item_reference' is not supported"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"title": "x" * 2**18}}}}, "limit"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": {"$ref": "file:///a.json"}}}},
            "a.json",
        ),
        (MESSAGES, {"messages": [user([{"type": "document"}])]}, "'document' is not supported"),
        (
            MESSAGES,
            {"messages": [user([{"type": "tool_result", "content": [{"type": "image"}]}])]},
            "'image'",
        ),
        (MESSAGES, {"messages": [user("a"), assistant("b")]}, "prefill"),
        (f"{MESSAGES}/count_tokens", {"messages": 3}, "$.messages"),
    ],
)
def test_a_refusal_names_its_cause(server, route, fields, cause):
    response = server.ask(route, body_for(route, "hi", stream=True) | fields)
    assert response.status == 400 and cause in error_in(response, route)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"{}", b"\xff", b'{"a": NaN}', b'{"a": "\\ud800"}', b"[" * 10**5], ids=range(8)
)
def test_a_body_that_is_no_request(server, route, body):
    response = server.ask(route, body)
    assert response.status == 400 and error_in(response, route).startswith("the body")


def test_a_body_from_a_file_with_a_byte_order_mark(server):
    body = json.dumps(body_for(CHAT, "hi"), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert (
        GREETING
        in server.ask(CHAT, body, {"Content-Type": "application/x-www-form-urlencoded"}).data.decode()
    )


@pytest.mark.parametrize("chunked", [False, True])
def test_the_limit_on_a_body(server, chunked):
    chunks = [b" " * 2**20] * 33
    response = server.ask(MESSAGES, iter(chunks) if chunked else b"".join(chunks))
    assert response.status == 413 and "32 MiB" in error_in(response, MESSAGES)


def test_a_wrong_route_or_method(server):
    missing, wrong = server.ask("/v1/embeddings", {}), server.ask(MESSAGES)
    assert missing.status == 404 and CHAT in error_in(missing, CHAT)
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST") and "GET" in error_in(wrong, MESSAGES)


def places(value):
    """Every (container, key) in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=300)
@given(st.data())
def test_no_change_to_a_body_makes_the_server_fail(server, data):
    bodies = {
        CHAT: test_translation.CHAT,
        RESPONSES: test_translation.RESPONSES,
        MESSAGES: test_translation.MESSAGES,
    }
    route = data.draw(st.sampled_from(list(bodies)))
    body = copy.deepcopy(bodies[route]) | {"seed": 1, "top_k": 5, "temperature": 1, "logit_bias": {"1": 1}}
    container, key = data.draw(st.sampled_from(list(places(body))))
    container[key] = data.draw(
        st.sampled_from([None, True, -1, 10**30, 1e308, "", "x", [], [None], [[]], {}])
    )
    response = server.ask(route, body)
    assert response.status in (200, 400), response.data


def test_the_log_has_no_prompts_and_names_each_idle_parameter_once(server):
    secret = "my secret plan"
    for route in ROUTES:
        for text in (secret, secret * 999, [secret], [{"type": secret}]):
            server.ask(route, body_for(route, text, max_tokens=2, colour="red", **{secret: 1}))
        server.ask(route, secret.encode())
    assert server.ask(CHAT, {"messages": [user(secret), assistant(secret), user("break")]}).status == 500
    server.ask("/my-secret-plan?secret", {})
    log = server.log()
    assert "secret" not in log and "wörld" not in log
    assert log.count(f"{CHAT}: 'colour' has no effect.") == 1
    assert f"{CHAT} 400 context_length_exceeded" in log and "failed with SpillwayError" in log
