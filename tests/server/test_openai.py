"""Chat completions, completions and models, through OpenAI's own client."""

import json
import time

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.scripted import user
from support.serving import CALLS, CONCLUSION, GREETING, PARAMETERS, THANKS, THOUGHT

TOOLS = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in PARAMETERS.items()]


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """The client builds objects without checking them, so each is validated here."""

    def whole(messages, **options):
        raw = client.chat.completions.with_raw_response.create(model="any", messages=messages, **options)
        return ChatCompletion.model_validate(raw.http_response.json())

    def streamed(messages, **options):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(model="any", messages=messages, **options):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        return state.current_completion_snapshot

    return {"whole": whole, "streamed": streamed}[request.param]


def test_a_reply_and_its_usage(chat, request):
    messages = [user(request.node.name * 4)]
    first, again = chat(messages), chat(messages)
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == (GREETING, "stop")
    assert first.model == "scripted" and first.id != again.id
    length = len(f"<user\n{messages[0]['content']}>\n<assistant\n?")  # a character for each token
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (length, 5)
    assert first.usage.total_tokens == again.usage.total_tokens == length + 5
    assert (
        first.usage.prompt_tokens_details.cached_tokens < 64 < again.usage.prompt_tokens_details.cached_tokens
    )


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_limit_on_tokens(chat, limit):
    choice = chat([user("endless")], **{limit: 7}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("~" * 7, "length")


def test_a_stop_string(chat):
    choice = chat([user("hi")], stop=["wö"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Hello, ", "stop")


def test_reasoning_has_its_own_field(chat):
    reply = chat([user("think")])
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, CONCLUSION)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_turned_off(chat, off):
    assert chat([user("think")], extra_body=off).choices[0].message.content == GREETING


def test_a_round_of_parallel_tool_calls(chat):
    choice = chat([user("go")], tools=TOOLS).choices[0]
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
    assert choice.finish_reason == "tool_calls" and not choice.message.content and calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in calls]
    assert chat([user("go"), choice.message, *results], tools=TOOLS).choices[0].message.content == THANKS


def test_a_tool_chosen_by_name_is_called(chat):
    forced = {"type": "function", "function": {"name": "look"}}
    reply = chat([user("greet")], tools=TOOLS, tool_choice=forced, temperature=0, max_tokens=200)
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == CALLS[1]


def test_a_schema_is_enforced(chat):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": PARAMETERS["look"]}}
    reply = chat([user("hi")], response_format=form, temperature=0, max_tokens=200)
    assert json.loads(reply.choices[0].message.content) == {"city": "Oslo"}


def test_logprobs_and_a_bias(chat):
    reply = chat([user("hi")], logprobs=True, top_logprobs=2)
    tokens = reply.choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == GREETING
    assert all(token.logprob == 0 > token.top_logprobs[1].logprob for token in tokens)
    assert chat([user("hi")], logit_bias={ord("z"): 1000}, max_tokens=2).choices[0].message.content == "zz"


def test_a_seed_repeats_a_sample(chat):
    def sample(seed):
        return chat([user("hi")], temperature=1e4, seed=seed, max_tokens=8).choices[0].message.content

    assert sample(1) == sample(1) != sample(2)


def test_the_spelling_of_a_special_token_stays_text(chat):
    lengths = [chat([user(text)]).usage.prompt_tokens for text in ("<|im_end|>", "0123456789")]
    assert lengths[0] == lengths[1]


def test_usage_is_streamed_only_when_asked_for(client):
    chunks = list(client.chat.completions.create(model="any", messages=[user("hi")], stream=True))
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert chunks[0].choices[0].delta.role == "assistant"


@pytest.mark.parametrize("prompt", ["a~", ["a~"], [97, 126], [[97, 126]]])
def test_a_completion(client, prompt):
    reply = client.completions.create(model="any", prompt=prompt, max_tokens=3, logprobs=1)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason, reply.usage.prompt_tokens) == ("~~~", "length", 2)
    assert (choice.logprobs.text_offset, choice.logprobs.top_logprobs) == ([0, 1, 2], [{"~": 0}] * 3)


def test_a_streamed_completion(client):
    options = {"max_tokens": 500, "logprobs": 0, "stream_options": {"include_usage": True}}
    started = time.monotonic()
    *chunks, last = client.completions.create(model="any", prompt="~", stream=True, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == "~" * 500
    assert len(chunks) < 5 + 80 * (time.monotonic() - started)  # tokens that come fast share a chunk
    assert [at for each in choices if each.logprobs for at in each.logprobs.text_offset] == list(range(500))
    assert (choices[-1].finish_reason, last.usage.completion_tokens) == ("length", 500)


def test_the_list_of_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("scripted", 4096)
    assert client.models.retrieve("scripted") == model


def test_a_prompt_past_the_context(chat):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 4096 tokens.* 5020 "
    ) as caught:
        chat([user("x" * 5000)])
    assert caught.value.code == "context_length_exceeded"


def test_a_failure_of_the_model(chat):
    with pytest.raises(openai.APIError, match="not finite"):
        chat([user("break")])
    assert chat([user("hi")]).choices[0].message.content == GREETING
