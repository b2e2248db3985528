"""OpenAI's /v1/chat/completions."""

from typing import Literal

from msgspec import Struct, field

from ...events import Done, Event, Logprob, Reasoning, Text, ToolCall
from ...sources.checks import require
from ..bodies import parse, refuse_parameters
from ..conversation import Conversation, function_tool, think_for
from ..query import Json, Query, Writer, json_text
from .common import ChunkWriter, Completion, Part, finite_logprob, text_of, token_text


class _Called(Struct):
    name: str
    arguments: str | Json | None = None


class _Call(Struct):
    function: _Called
    id: str = ""
    type: Literal["function"] = "function"


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(Struct):
    """Or the choice of one."""

    function: _Function
    type: Literal["function"] = "function"


class _Schema(Struct):
    schema: Json
    name: str = ""
    strict: bool | None = None  # a schema is always enforced


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Request(Completion, kw_only=True):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: Json | None = None


def _read_messages(messages: list[_Message]) -> list[Json]:
    conversation = Conversation()
    for index, message in enumerate(messages):
        replies = message.role == "assistant"
        require(replies or message.content is not None, f"messages[{index}] has no content")
        if message.role == "tool":
            conversation.add_result(message.tool_call_id or "", text_of(message.content))
        else:
            conversation.add(message.role, text_of(message.content))
        if replies:
            if reasoning := message.reasoning_content or message.reasoning:
                conversation.add_to_reply("reasoning_content", reasoning)
            for call in message.tool_calls or ():
                conversation.add_call(call.id, call.function.name, call.function.arguments or {})
    return conversation.finish()


def _read_schema(form: _Format | None) -> Json | None:
    if not form or form.type == "text":
        return None
    if form.type == "json_object":
        return {"type": "object"}
    require(form.json_schema, "a response_format of type json_schema needs the field json_schema")
    return form.json_schema.schema if form.json_schema else None


def read(body: Json, model: str) -> tuple[Query, Writer]:
    refuse_parameters(
        body,
        n=1,
        modalities=["text"],
        audio=None,
        functions=None,
        function_call=None,
        web_search_options=None,
        continue_final_message=False,
        add_generation_prompt=True,
    )
    request, ignored = parse(body, _Request)
    require(request.logprobs or not request.top_logprobs, "top_logprobs needs logprobs to be true")
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    options = request.settings() | {
        "tools": [function_tool(each.name, each.description, each.parameters) for each in functions],
        "tool_choice": choice if isinstance(choice, str) else {"name": choice.function.name},
        "parallel_tool_calls": request.parallel_tool_calls,
        "schema": _read_schema(request.response_format),
        "think": think_for(request.reasoning_effort),
        "reasoning_budget": request.reasoning_budget,
        "template_arguments": request.chat_template_kwargs,
        "logprobs": request.top_logprobs if request.logprobs else None,
    }
    if request.max_completion_tokens is not None:
        options["max_tokens"] = request.max_completion_tokens
    messages = _read_messages(request.messages)
    query = Query(messages=messages, options=options, stream=request.stream, ignored=ignored)
    return query, _Writer(request, model)


def _show_token(token: Logprob) -> Json:
    return {"token": token_text(token), "logprob": finite_logprob(token), "bytes": list(token.data)}


class _Writer(ChunkWriter):
    def __init__(self, request: _Request, model: str) -> None:
        super().__init__(request, model, "chatcmpl-", "chat.completion.chunk")
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []

    def start(self) -> bytes:
        return self._chunk(delta={"role": "assistant", "content": ""})

    def write(self, event: Event) -> bytes:
        match event:
            case Text(text):
                self._text.append(text)
                return self._chunk(delta={"content": text})
            case Reasoning(text):
                self._reasoning.append(text)
                return self._chunk(delta={"reasoning_content": text})
            case ToolCall(call_id, name, arguments):
                function = {"name": name, "arguments": json_text(arguments)}
                self._calls.append({"id": call_id, "type": "function", "function": function})
                return self._chunk(delta={"tool_calls": [{"index": len(self._calls) - 1} | self._calls[-1]]})
            case Logprob():
                self._logprobs.append(event)
            case Done():
                return self._finish(event, "tool_calls" if self._calls else "stop", delta={})
        return b""

    def keep_alive(self) -> bytes:
        return self._chunk(delta={})

    def whole(self) -> Json:
        text = "".join(self._text) or (None if self._calls else "")
        message: Json = {"role": "assistant", "content": text, "refusal": None, "annotations": []}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        return self._whole("chat.completion", message=message)

    def _show_logprobs(self, tokens: list[Logprob]) -> Json:
        shown = [
            _show_token(each) | {"top_logprobs": list(map(_show_token, each.alternatives))} for each in tokens
        ]
        return {"content": shown, "refusal": None}
