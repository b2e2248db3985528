"""One agent's conversation, in each API's own form, becomes the same query."""

import json

import pytest

from onnxruntime_ep_spillway import ToolCall
from onnxruntime_ep_spillway.server.apis import chat_completions, messages, responses
from onnxruntime_ep_spillway.server.bodies import decode
from support.scripted import assistant, user

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"name": "read", "description": "Reads.", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path":" a "}'}}
EXPECTED = [
    {"role": "system", "content": "Rules.\n\nMore."},
    user("One\nTwo"),
    assistant("Looking.", reasoning_content="Hm.", tool_calls=[CALL]),
    {"role": "tool", "tool_call_id": "c1", "content": "  text\n"},
    {"role": "system", "content": "Late."},
    user("Next"),
]


def parts(kind, *texts, **more):
    return [{"type": kind, "text": text, **more} for text in texts]


CHAT = {
    "messages": [
        {"role": "system", "content": "Rules."},
        {"role": "developer", "content": parts("text", "More.")},
        user(parts("text", "One", "Two")) | {"name": "ann"},
        assistant("Looking.", reasoning="Hm.", tool_calls=[CALL], refusal=None, annotations=[]),
        {"role": "tool", "tool_call_id": "c1", "content": parts("text", "  text\n")},
        {"role": "developer", "content": "Late."},
        user("Next"),
    ],
    "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "read"}},
    "parallel_tool_calls": False,
    "reasoning_effort": "high",
    "max_completion_tokens": 9,
    "stop": None,
    "store": False,
}
RESPONSES = {
    "instructions": "Rules.",
    "input": [
        {"role": "developer", "content": "More."},
        {"type": "message", "role": "user", "content": parts("input_text", "One", "Two")},
        {
            "type": "reasoning",
            "summary": [],
            "content": parts("reasoning_text", "Hm."),
            "encrypted_content": "x",
        },
        {"type": "message", "role": "assistant", "content": parts("output_text", "Looking.", annotations=[])},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": parts("input_text", "  text\n")},
        {"role": "developer", "content": "Late."},
        user("Next"),
    ],
    "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}],
    "tool_choice": {"type": "function", "name": "read"},
    "parallel_tool_calls": False,
    "reasoning": {"effort": "high", "summary": "auto"},
    "max_output_tokens": 9,
}
MESSAGES = {
    "system": parts("text", "x-anthropic-billing-header: cch=1;", "Rules."),
    "messages": [
        {"role": "system", "content": "More."},
        user(parts("text", "One", "Two", cache_control={"type": "ephemeral"})),
        assistant(
            [
                {"type": "redacted_thinking"},
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                *parts("text", "Looking."),
                {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": " a "}},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": parts("text", "  text\n")}]),
        {"role": "system", "content": parts("text", "Late.")},
        user("Next"),
    ],
    "tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}, {"type": "web_search_1"}],
    "tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "high"},
    "max_tokens": 9,
}


def read(api, body):
    return api.read(decode(json.dumps(body).encode()), "model")[0]


@pytest.mark.parametrize(
    ("api", "body", "ignored"),
    [
        (chat_completions, CHAT, ["messages.name", "tools.function.strict", "store"]),
        (responses, RESPONSES, ["input.encrypted_content", "reasoning.summary", "tools.web_search"]),
        (messages, MESSAGES, ["messages.content.cache_control", "tools.web_search_1"]),
    ],
)
def test_the_same_query(api, body, ignored):
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 4, "presence_penalty": 1}
    query = read(api, body | sampling)
    function = query.messages[2]["tool_calls"][0]["function"]
    if isinstance(function["arguments"], dict):
        function["arguments"] = json.dumps(function["arguments"], separators=",:")
    assert query.messages == EXPECTED
    assert query.ignored == ignored
    assert {
        name: value for name, value in query.options.items() if value is not None and name != "progress"
    } == {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"name": "read"},
        "parallel_tool_calls": False,
        "think": "high",
        "max_tokens": 9,
        **sampling,
    }


def test_a_tools_error_is_marked_and_comes_before_the_users_text():
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "no such file", "is_error": True}
    query = read(messages, {"messages": [user([*parts("text", "Why?"), result])]})
    assert [message["content"] for message in query.messages] == ["Error: no such file", "Why?"]


def test_the_model_sees_a_custom_tools_grammar():
    tool = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"},
    }
    [function] = [
        each["function"] for each in read(responses, {"input": "", "tools": [tool]}).options["tools"]
    ]
    assert function["parameters"]["properties"]["input"]["description"].endswith("lark grammar:\na: b")


def test_a_tool_in_a_namespace_has_one_name_for_the_model_and_two_for_the_client():
    body = {
        "tools": [{"type": "namespace", "name": "files", "tools": [{"type": "function", **FUNCTION}]}],
        "input": [{"type": "function_call", "namespace": "files", **CALL["function"]}],
    }
    query, writer = responses.read(body, "model")
    assert query.options["tools"][0]["function"]["name"] == "files__read"
    assert query.messages[0]["tool_calls"][0]["function"]["name"] == "files__read"
    writer.write(ToolCall("c2", "files__read", {}))
    assert [(item["namespace"], item["name"]) for item in writer.whole()["output"]] == [("files", "read")]


def test_a_reference_to_a_tool_becomes_its_name():
    result = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "read"}]}
    assert read(messages, {"messages": [user([result])]}).messages[0]["content"] == "read"
