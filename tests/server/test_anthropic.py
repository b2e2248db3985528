"""/v1/messages, through Anthropic's own client."""

import json

import anthropic
import pytest
from anthropic.types import Message, ModelInfo

from support.scripted import assistant, user
from support.serving import CALLS, CONCLUSION, GREETING, PARAMETERS, THANKS, THOUGHT

TOOLS = [{"name": name, "input_schema": each} for name, each in PARAMETERS.items()]


@pytest.fixture(scope="module")
def client(server):
    return server.anthropic()


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def whole(messages, max_tokens=200, **options):
        reply = client.messages.create(model="any", messages=messages, max_tokens=max_tokens, **options)
        return Message.model_validate(reply.to_dict())

    def streamed(messages, max_tokens=200, **options):
        with client.messages.stream(
            model="any", messages=messages, max_tokens=max_tokens, **options
        ) as stream:
            kinds, reply = [event.type for event in stream], stream.get_final_message()
        assert (kinds[0], *kinds[-2:]) == ("message_start", "message_delta", "message_stop")
        edges = [kind for kind in kinds if kind in ("content_block_start", "content_block_stop")]
        assert edges == ["content_block_start", "content_block_stop"] * len(reply.content)
        return reply

    return {"whole": whole, "streamed": streamed}[request.param]


def test_a_changing_billing_line_leaves_the_cache_its_prompt(ask, client):
    def system(number):
        rules = {"type": "text", "text": "Be brief. " * 20, "cache_control": {"type": "ephemeral"}}
        return [{"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={number};"}, rules]

    _, reply = (ask([user("hi")], system=system(number)) for number in range(2))
    assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == (GREETING, "end_turn", 5)
    counted = client.messages.count_tokens(model="any", messages=[user("hi")], system=system(3))
    assert reply.usage.cache_read_input_tokens + reply.usage.input_tokens == counted.input_tokens
    assert reply.usage.cache_read_input_tokens > 200


def test_counting_takes_in_tools_and_a_prompt_past_the_context(client):
    def count(text, **options):
        return client.messages.count_tokens(model="any", messages=[user(text)], **options).input_tokens

    assert count("x" * 9000) == count("x") + 8999
    reply = client.messages.create(model="any", messages=[user("x")], tools=TOOLS, max_tokens=1)
    assert (
        count("x") < count("x", tools=TOOLS) == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    )


def test_the_reasons_to_stop(ask):
    assert ask([user("endless")], max_tokens=3).stop_reason == "max_tokens"
    full = ask([user("endless")], system="x" * 4000, max_tokens=32000)
    assert full.stop_reason == "model_context_window_exceeded"
    reply = ask([user("hi")], stop_sequences=["wö"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "Hello, ",
        "stop_sequence",
        "wö",
    )


def test_thinking_comes_only_when_asked_for(ask):
    thinking, text = ask([user("think")], thinking={"type": "enabled", "budget_tokens": 100}).content
    assert (thinking.thinking, text.text) == (THOUGHT, CONCLUSION) and thinking.signature
    assert ask([user("think"), assistant([thinking, text]), user("hi")]).content[0].text == GREETING
    assert ask([user("think")]).content[0].text == GREETING


def test_a_round_of_tool_calls(ask):
    reply = ask([user("go")], tools=TOOLS)
    assert [(block.name, block.input) for block in reply.content] == CALLS and reply.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "fine"} for block in reply.content]
    assert ask([user("go"), assistant(reply.content), user(results)], tools=TOOLS).content[0].text == THANKS


def test_a_tool_and_a_schema_are_enforced(ask):
    greedy = {"extra_body": {"temperature": 0}}
    [call] = ask([user("greet")], tools=TOOLS[1:], tool_choice={"type": "any"}, **greedy).content
    assert (call.name, call.input) == CALLS[1]
    config = {"format": {"type": "json_schema", "schema": PARAMETERS["look"]}}
    assert json.loads(ask([user("hi")], output_config=config, **greedy).content[0].text) == {"city": "Oslo"}


def test_the_list_of_models(client):
    [model] = client.models.list()
    assert ModelInfo.model_validate(model.to_dict()).id == "scripted"


def test_a_prompt_past_the_context(ask):
    with pytest.raises(
        anthropic.BadRequestError, match="prompt is too long: 5020 tokens > 4095 maximum"
    ) as caught:
        ask([user("x" * 5000)])
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_a_failure_of_the_model(ask):
    with pytest.raises(anthropic.APIStatusError, match="not finite") as caught:
        ask([user("break")])
    assert caught.value.body["error"]["type"] == "api_error"
