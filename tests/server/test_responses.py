"""/v1/responses, through OpenAI's own client."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.scripted import user
from support.serving import (
    CALLS,
    CONCLUSION,
    GREETING,
    PARAMETERS,
    PATCH,
    RESPONSES,
    THANKS,
    THOUGHT,
    body_for,
    events_in,
)

TOOLS = [{"type": "function", "name": name, "parameters": each} for name, each in PARAMETERS.items()]
EVENTS = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def text_in(item):
    return (
        item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
    )


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def whole(given, **options):
        return Response.model_validate(client.responses.create(model="any", input=given, **options).to_dict())

    def streamed(given, **options):
        """The deltas must add up to the items, and the items to the response."""
        stream = client.responses.create(model="any", input=given, stream=True, **options)
        events = [EVENTS.validate_python(event.to_dict()) for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
        assert [
            event.item for event in events if event.type == "response.output_item.done"
        ] == response.output
        for item in response.output:
            deltas = [each.delta for each in events if hasattr(each, "delta") and each.item_id == item.id]
            assert "".join(deltas) == text_in(item)
        return response

    return {"whole": whole, "streamed": streamed}[request.param]


def test_a_reply_and_its_usage(respond):
    _, reply = (respond("hi", instructions="Be brief. " * 20) for _ in range(2))
    assert (reply.output_text, reply.status, reply.usage.output_tokens) == (GREETING, "completed", 5)
    assert 200 < reply.usage.input_tokens_details.cached_tokens < reply.usage.input_tokens


def test_the_clients_own_accumulator(client):
    with client.responses.stream(model="any", input="think") as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == CONCLUSION


def test_a_limit_on_tokens(respond):
    reply = respond("endless", max_output_tokens=5)
    assert (reply.output_text, reply.status, reply.output[0].status) == ("~~~~~", "incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"


def test_reasoning_is_an_item(respond):
    reply = respond("think", reasoning={"effort": "high"})
    assert [(item.type, text_in(item)) for item in reply.output] == [
        ("reasoning", THOUGHT),
        ("message", CONCLUSION),
    ]
    assert respond("think", reasoning={"effort": "none"}).output_text == GREETING


def test_a_round_of_tool_calls(respond):
    calls = respond("go", tools=[*TOOLS, {"type": "web_search"}]).output
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "fine"} for call in calls]
    assert respond([user("go"), *calls, *results], tools=TOOLS).output_text == THANKS


def test_a_custom_tool_takes_free_text(respond):
    tools = [{"type": "custom", "name": "patch"}]
    [call] = respond("patch", tools=tools).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "fine"}
    assert respond([user("patch"), call, result], tools=tools).output_text == THANKS


def test_a_schema_is_enforced(respond):
    form = {"type": "json_schema", "name": "place", "schema": PARAMETERS["look"]}
    reply = respond("hi", text={"format": form}, temperature=0, max_output_tokens=200)
    assert json.loads(reply.output_text) == {"city": "Oslo"}


def test_a_failure_of_the_model_ends_the_stream(server):
    last = events_in(server.ask(RESPONSES, body_for(RESPONSES, "break", stream=True)).data)[-1]
    assert "not finite" in EVENTS.validate_python(last).response.error.message
