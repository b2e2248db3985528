"""OpenAI's /v1/responses, without state: each request brings its whole conversation."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field, to_builtins

from ...errors import SpillwayError
from ...sources.checks import require
from ..bodies import parse, refuse_parameters
from ..conversation import Conversation, function_tool, think_for
from ..query import Json, Query, Writer
from .common import Part, Sampled, text_of
from .responses_writer import FREE_TEXT, Callee, ResponseWriter


class _Item(Struct):
    """The fields of all the types that are supported."""

    type: str = "message"
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[Part] | None = None


class _Grammar(Struct):
    type: str
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: _Grammar | None = None
    tools: "list[_Tool] | None" = None  # of a namespace


class _ToolChoice(Struct):
    type: Literal["function", "custom"]
    name: str


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None
    name: str = ""
    strict: bool | None = None  # a schema is always enforced


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Request(Sampled, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    reasoning_budget: int | None = None
    chat_template_kwargs: Json | None = None
    metadata: Json = field(default_factory=dict)


def _flat_name(namespace: str | None, name: str) -> str:
    """Open models know no namespaces, in which Codex sends the tools of each MCP server."""
    return f"{namespace}__{name}" if namespace else name


def _add_item(conversation: Conversation, item: _Item) -> None:
    match item.type:
        case "message" if item.role == "assistant":
            conversation.add_to_reply("content", text_of(item.content))
        case "message":
            require(item.role and item.content is not None, "a message in input needs a role and a content")
            conversation.add(str(item.role), text_of(item.content))
        case "reasoning":
            if text := text_of(item.content or item.summary):
                conversation.add_to_reply("reasoning_content", text)
        case "function_call":
            conversation.add_call(item.call_id, _flat_name(item.namespace, item.name or ""), item.arguments)
        case "custom_tool_call":
            conversation.add_call(
                item.call_id, _flat_name(item.namespace, item.name or ""), {FREE_TEXT: item.input}
            )
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(item.call_id, text_of(item.output))
        case _:
            raise SpillwayError(f"an input item of type '{item.type:.80}' is not supported")


def _read_messages(request: _Request) -> list[Json]:
    conversation = Conversation()
    conversation.add("system", request.instructions or "")
    items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    for item in items:
        _add_item(conversation, item)
    return conversation.finish()


def _free_text_parameters(tool: _Tool) -> Json:
    """Open models know only tools with named arguments, so a custom one gets a single string."""
    argument = {"type": "string", "description": "The tool's whole input, as plain text."}
    if tool.format and tool.format.definition:
        argument["description"] += f" It follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return {"type": "object", "properties": {FREE_TEXT: argument}, "required": [FREE_TEXT]}


def _each_tool(tools: list[_Tool]) -> Iterator[tuple[str | None, _Tool]]:
    for tool in tools:
        if tool.type == "namespace":
            yield from ((tool.name, member) for member in tool.tools or ())
        else:
            yield None, tool


def _read_tools(request: _Request, ignored: list[str]) -> tuple[list[Json], dict[str, Callee]]:
    """As the model sees them, and for each of those names, how the client knows the tool."""
    tools, callees = [], {}
    for namespace, tool in _each_tool(request.tools):
        if tool.type not in ("function", "custom"):
            ignored.append(f"tools.{tool.type}")
            continue
        name, custom = _flat_name(namespace, tool.name), tool.type == "custom"
        parameters = _free_text_parameters(tool) if custom else tool.parameters
        tools.append(function_tool(name, tool.description, parameters))
        callees[name] = Callee(tool.name, namespace, custom)
    return tools, callees


def _read_schema(form: _Format) -> Json | None:
    if form.type == "json_schema":
        require(form.schema is not None, "a text.format of type json_schema needs the field schema")
        return form.schema
    return {"type": "object"} if form.type == "json_object" else None


def _echo(request: _Request, body: Json, model: str) -> Json:
    """A response repeats its request's settings, with the API's defaults for those that were not given."""
    unset = ("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key")
    defaults = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
    functions = [tool for tool in body.get("tools", ()) if tool["type"] in ("function", "custom")]
    return {
        **dict.fromkeys(unset),
        **{name: body.get(name, default) for name, default in defaults.items()},
        "model": model,
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "tools": [dict.fromkeys(("description", "parameters", "strict")) | tool for tool in functions],
        "tool_choice": to_builtins(request.tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "text": {"format": body.get("text", {}).get("format") or {"type": "text"}},
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "metadata": request.metadata,
        "truncation": "disabled",
        "top_logprobs": 0,
        "store": False,
        "background": False,
        "service_tier": "default",
    }


def read(body: Json, model: str) -> tuple[Query, Writer]:
    refuse_parameters(body, previous_response_id=None, conversation=None, prompt=None, background=False)
    request, ignored = parse(body, _Request)
    tools, callees = _read_tools(request, ignored)
    choice = request.tool_choice
    options = request.sampling() | {
        "max_tokens": request.max_output_tokens,
        "tools": tools,
        "tool_choice": choice if isinstance(choice, str) else {"name": choice.name},
        "parallel_tool_calls": request.parallel_tool_calls,
        "schema": _read_schema(request.text.format or _Format()),
        "think": think_for(request.reasoning.effort),
        "reasoning_budget": request.reasoning_budget,
        "template_arguments": request.chat_template_kwargs,
    }
    query = Query(messages=_read_messages(request), options=options, stream=request.stream, ignored=ignored)
    return query, ResponseWriter(_echo(request, body, model), callees)
