"""Reads the tools of a request, and the calls and results in its conversation."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..sources.checks import blaming, require
from .json_values import copy_as_json

MOST_TOOLS = 4096
NAME = re.compile(r"[\w.:/-]{1,256}")

Schema = dict[str, Any]


@dataclass(frozen=True)
class Tools:
    """What the model may call in one reply."""

    definitions: list[dict[str, Any]] = field(default_factory=list)  # for the prompt
    parameters: dict[str, Schema] = field(default_factory=dict)  # of those that may be called, by name
    required: bool = False
    parallel: bool = True


def _read_tool(tool: Any) -> dict[str, Any]:
    valid = isinstance(tool, dict) and tool.get("type", "function") == "function"
    require(
        valid and isinstance(tool.get("function"), dict),
        f"a tool must be like {{'type': 'function', 'function': {{'name': ...}}}}, but is {tool!r:.80}",
    )
    function = {key: value for key, value in tool["function"].items() if value is not None}
    name, parameters = function.get("name"), function.setdefault("parameters", {})
    require(
        isinstance(name, str) and NAME.fullmatch(name),
        f"a tool's name must be 1 to 256 letters, digits or characters of '_.:/-', but is {name!r:.80}",
    )
    require(isinstance(function.get("description", ""), str), f"the description of '{name}' is not a string")
    require(
        isinstance(parameters, dict)
        and parameters.get("type", "object") == "object"
        and isinstance(parameters.get("properties", {}), dict)
        and isinstance(parameters.get("required", []), list),
        f"the parameters of '{name}' must be the JSON schema of an object, but are {parameters!r:.80}",
    )
    function["parameters"] = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def read_tools(
    given: Sequence[Mapping[str, Any]] | None, choice: str | Mapping[str, Any], parallel: bool = True
) -> Tools:
    listed = copy_as_json(given or [], "the tools")
    require(isinstance(listed, list), "the tools must be a list")
    require(len(listed) <= MOST_TOOLS, f"there are {len(listed)} tools; the limit is {MOST_TOOLS}")
    definitions, parameters = list(map(_read_tool, listed)), {}
    for function in (tool["function"] for tool in definitions):
        require(function["name"] not in parameters, f"two tools have the name '{function['name']}'")
        parameters[function["name"]] = function["parameters"]

    if isinstance(choice, Mapping):
        name = (choice["function"] if isinstance(choice.get("function"), Mapping) else choice).get("name")
        require(
            isinstance(name, str) and name in parameters, f"tool_choice names {name!r:.80}, which is no tool"
        )
        return Tools(definitions, {str(name): parameters[str(name)]}, required=True, parallel=False)
    require(
        choice in ("auto", "none", "required"),
        f"tool_choice is {choice!r:.80}, but must be 'auto', 'none', 'required' or {{'name': ...}}",
    )
    require(definitions or choice != "required", "tool_choice is 'required', but there are no tools")
    return Tools() if choice == "none" else Tools(definitions, parameters, choice == "required", parallel)


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    require(
        isinstance(function, dict) and isinstance(function.get("name"), str),
        f"a tool call needs a function with a name, but is {call!r:.80}",
    )
    assert function
    arguments = function.get("arguments") or {}
    with blaming(f"the arguments of a call of '{function['name']:.80}'", ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        require(isinstance(arguments, dict), f"they must be a JSON object, but are {arguments!r:.80}")
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return read if call.get("id") is None else {"id": str(call["id"])} | read


def read_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Templates take the arguments as an object. Some take a message for a call if it has the key at all."""
    calls = message.get("tool_calls") or []
    require(isinstance(calls, list), f"tool_calls must be a list, but is {calls!r:.80}")
    if calls:
        return message | {"tool_calls": list(map(_read_call, calls))}
    return {key: value for key, value in message.items() if key != "tool_calls"}
