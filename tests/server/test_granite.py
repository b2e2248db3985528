"""The official clients against the real granite model, with a whole round of a tool call in each API."""

import json

import pytest

from support.scripted import assistant, user
from support.serving import serving

pytestmark = pytest.mark.real_model

QUESTION, RESULT = user("What is the weather in Paris right now?"), '{"temperature": "23 C", "sky": "sunny"}'
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_weather", "description": "Get the current weather in a city."}


@pytest.fixture(scope="module")
def granite():
    with serving("ibm-granite/granite-3.1-1b-a400m-instruct", "--cpu-threads", 0) as served:
        yield served


def test_chat_completions(granite):
    chat = granite.openai().chat.completions
    tools = [{"type": "function", "function": ABOUT | {"parameters": PLACE}}]
    options = {"model": "granite", "tools": tools, "temperature": 0, "max_tokens": 60}
    first = chat.create(messages=[QUESTION], **options)
    [call] = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat.create(messages=[QUESTION, first.choices[0].message, result], **options)
    assert "23" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert last.usage.prompt_tokens_details.cached_tokens > 0.9 * first.usage.prompt_tokens


def test_responses(granite):
    responses, tools = granite.openai().responses, [{"type": "function", "parameters": PLACE, **ABOUT}]
    options = {"model": "granite", "tools": tools, "temperature": 0, "max_output_tokens": 60}
    with responses.stream(input=[QUESTION], **options) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "23" in responses.create(input=[QUESTION, call, result], **options).output_text


def test_messages(granite):
    messages, tools = granite.anthropic().messages, [ABOUT | {"input_schema": PLACE}]
    options = {"model": "granite", "tools": tools, "max_tokens": 60, "extra_body": {"temperature": 0}}
    with messages.stream(messages=[QUESTION], **options) as stream:
        [call] = stream.get_final_message().content
    assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}])
    assert "23" in messages.create(messages=[QUESTION, assistant([call]), result], **options).content[0].text


def test_a_completion_and_a_schema(granite):
    client, options = granite.openai(), {"model": "granite", "temperature": 0, "max_tokens": 30}
    assert (
        "Paris"
        in client.completions.create(prompt="The capital of France is", stop=".", **options).choices[0].text
    )
    schema = {"name": "place", "schema": PLACE | {"additionalProperties": False}}
    form = {"type": "json_schema", "json_schema": schema}
    reply = client.chat.completions.create(
        messages=[user("Where is the Louvre?")], response_format=form, **options
    )
    assert "Paris" in json.loads(reply.choices[0].message.content)["city"]
