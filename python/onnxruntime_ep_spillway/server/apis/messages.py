"""Anthropic's /v1/messages. Its count_tokens reads the same body."""

from typing import Any, Literal

from msgspec import Struct, field

from ...events import Done, Event, Progress, Reasoning, Text, ToolCall
from ...sources.checks import require
from ..bodies import parse, refuse_content, refuse_parameters
from ..conversation import BETWEEN_PARTS, Conversation, function_tool
from ..failures import Failure
from ..query import Json, Query, Writer, json_text, new_id, server_event
from .common import Sampled

# Claude Code opens its system prompt with a line that changes each time, and would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # clients expect a thinking block to have one, and hand it back unread
_STOP_REASONS = {"max_tokens": "max_tokens", "context": "model_context_window_exceeded"}


class _Block(Struct):
    """The fields of all the types that are supported."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    caller: Json | None = None
    id: str = ""
    name: str = ""
    input: Json = field(default_factory=dict)
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None
    tool_name: str = ""


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str = "disabled"
    budget_tokens: int | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Request(Sampled, kw_only=True):
    messages: list[_Message]
    system: str | list[_Block] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    chat_template_kwargs: Json | None = None


def _blocks(content: str | list[_Block] | None) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content or []


def _text(blocks: list[_Block]) -> str:
    """A search for tools answers with references. The model has all the definitions from the start."""
    for block in blocks:
        if block.type not in ("text", "tool_reference"):
            refuse_content(block.type)
    return BETWEEN_PARTS.join(block.text or block.tool_name for block in blocks)


def _add_reply(conversation: Conversation, blocks: list[_Block]) -> None:
    for block in blocks:
        if block.type == "thinking":
            conversation.add_to_reply("reasoning_content", block.thinking)
        elif block.type == "tool_use":
            conversation.add_call(block.id, block.name, block.input)
        elif block.type != "redacted_thinking":  # which only the model that wrote it could read
            conversation.add_to_reply("content", _text([block]))


def _add_question(conversation: Conversation, role: str, blocks: list[_Block]) -> None:
    others = [block for block in blocks if block.type != "tool_result"]
    for block in blocks:
        if block.type == "tool_result":
            mark = "Error: " if block.is_error else ""
            conversation.add_result(block.tool_use_id, mark + _text(_blocks(block.content)))
    if others:
        conversation.add(role, _text(others))


def _read_messages(request: _Request) -> list[Json]:
    conversation, system = Conversation(), _text(_blocks(request.system))
    conversation.add("system", system.partition("\n")[2] if system.startswith(_BILLING_LINE) else system)
    for message in request.messages:
        if message.role == "assistant":
            _add_reply(conversation, _blocks(message.content))
        else:
            _add_question(conversation, message.role, _blocks(message.content))
    return conversation.finish()


def _read_think(request: _Request) -> bool | str:
    """A client that does not ask for thinking expects the first block to be text."""
    if request.thinking and request.thinking.type == "disabled":
        return False
    return request.output_config.effort or request.thinking is not None


def read_for_counting(body: Json, model: str) -> tuple[Query, Writer]:
    refuse_parameters(body, container=None, mcp_servers=[])
    request, ignored = parse(body, _Request)
    require(request.messages, "messages is empty")
    tools, choice = [], request.tool_choice
    for tool in request.tools:
        if tool.type in (None, "custom"):
            tools.append(function_tool(tool.name, tool.description, tool.input_schema))
        else:
            ignored.append(f"tools.{tool.type}")
    form = request.output_config.format or request.output_format
    options = request.sampling() | {
        "max_tokens": request.max_tokens,
        "stop": request.stop_sequences,
        "tools": tools,
        "tool_choice": {"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "schema": form.schema if form else None,
        "think": _read_think(request),
        "reasoning_budget": request.thinking.budget_tokens if request.thinking else None,
        "template_arguments": request.chat_template_kwargs,
        "progress": True,
    }
    query = Query(messages=_read_messages(request), options=options, stream=request.stream, ignored=ignored)
    return query, _Writer(model)


def read(body: Json, model: str) -> tuple[Query, Writer]:
    query, writer = read_for_counting(body, model)
    require(
        not query.messages or query.messages[-1]["role"] != "assistant",
        "prefill of the assistant's message is not supported: the conversation must end with the user's",
    )
    return query, writer


def _event(kind: str, **fields: Any) -> bytes:
    return server_event({"type": kind, **fields}, named=True)


class _Writer(Writer):
    def __init__(self, model: str) -> None:
        self._blocks: list[Json] = []
        self._usage: Json = {
            "input_tokens": 0,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": 0,
            "output_tokens_details": None,
            "server_tool_use": None,
        }
        self._ending: Json = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._started = False
        self._open: str | None = None  # the type of the last block, while that can grow

    def write(self, event: Event) -> bytes:
        match event:
            case Text(text):
                return self._extend("text", text, citations=None)
            case Reasoning(text):
                return self._extend("thinking", text, signature="")
            case ToolCall():
                return self._call(event)
            case Progress(_, total):
                self._usage["input_tokens"] = total
                return self._start_message()
            case Done():
                return self._close() + self._finish(event)
        return b""

    def keep_alive(self) -> bytes:
        return self._start_message() + _event("ping")

    def fail(self, failure: Failure) -> bytes:
        return server_event(failure.for_anthropic(), named=True)

    def whole(self) -> Json:
        usage = self._usage | dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))
        return self._head | self._ending | {"content": self._blocks, "usage": usage}

    def _start_message(self) -> bytes:
        """It tells the prompt's length, so it waits for the first Progress if it can."""
        started, self._started = self._started, True
        return b"" if started else _event("message_start", message=self.whole())

    def _begin(self, block: Json) -> bytes:
        before = self._start_message() + self._close()
        self._blocks.append(block)
        self._open = block["type"]
        return before + _event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _delta(self, kind: str, **fields: Any) -> bytes:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _close(self) -> bytes:
        kind, self._open = self._open, None
        signature = b""
        if kind == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            signature = self._delta("signature_delta", signature=_SIGNATURE)
        return signature + _event("content_block_stop", index=len(self._blocks) - 1) if kind else b""

    def _extend(self, kind: str, text: str, **fields: Any) -> bytes:
        opening = b"" if self._open == kind else self._begin({"type": kind, kind: "", **fields})
        self._blocks[-1][kind] += text
        return opening + self._delta(f"{kind}_delta", **{kind: text})

    def _call(self, call: ToolCall) -> bytes:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "caller": {"type": "direct"}}
        opening = self._begin(block | {"input": {}})
        self._blocks[-1]["input"] = call.arguments
        return (
            opening + self._delta("input_json_delta", partial_json=json_text(call.arguments)) + self._close()
        )

    def _finish(self, done: Done) -> bytes:
        usage, called = done.usage, any(block["type"] == "tool_use" for block in self._blocks)
        natural = "stop_sequence" if done.stop_string else "tool_use" if called else "end_turn"
        self._ending["stop_reason"] = _STOP_REASONS.get(usage.stop or "", natural)
        self._ending["stop_sequence"] = done.stop_string
        self._usage |= {
            "input_tokens": usage.prefill_tokens,
            "cache_read_input_tokens": usage.reused_tokens,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
        return _event("message_delta", delta=self._ending, usage=self._usage) + _event("message_stop")
