"""What a syntax for tool calls provides, and the parts that several share."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..lark import Lark, either, literal
from ..tools import Schema, Tools
from .reader import MalformedError, Reader, parse_json

Message = dict[str, Any]

_GAP = r"/[ \n]{1,16}/?"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Syntax:
    openers: tuple[str, ...] = ()  # a call may begin with one of these anywhere
    first_openers: tuple[str, ...] = ()  # and with one of these, where no text is before it

    def __init__(self, template: str) -> None:
        self.template = template
        self.shows_tools = bool(re.search(r"\btools\b", template))

    @classmethod
    def is_in(cls, template: str) -> bool:
        """Whether a chat template that takes tools has the model call them in this syntax."""
        return cls.openers[0] in template

    def read(self, reader: Reader, tools: Mapping[str, Schema]) -> Iterator[Call]:
        """The calls that begin with the opener in front of the reader. It may raise MalformedError."""
        raise NotImplementedError

    def grammar(self, lark: Lark, tools: Tools) -> str:
        """Of a reply that consists of calls."""
        raise NotImplementedError

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The conversation in the form that this family's templates want."""
        return messages

    def finish(self, prompt: str) -> str:
        """The rendered conversation, with what this family's templates leave out at its end."""
        return prompt


def read_json_call(reader: Reader) -> Call:
    """From an object with a name and arguments. Some models write those as a string of JSON."""
    call = reader.json_object()
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    if arguments is None and call.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        arguments = {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedError
    return Call(name, arguments)


def read_json_list(reader: Reader) -> Iterator[Call]:
    reader.expect("[")
    more = True
    while more:
        call = read_json_call(reader)
        reader.skip_space()
        if not (more := reader.take(",")):
            reader.expect_closing("]")
        yield call


def json_call_grammar(lark: Lark, tools: Tools, key: str = "arguments") -> str:
    calls = (
        f"{literal(literal(name) + ',')} {_GAP} {literal(literal(key) + ': ')} {lark.arguments(parameters)}"
        for name, parameters in tools.parameters.items()
    )
    name_key = literal('"name": ')
    return lark.rule(f'"{{" {_GAP} {name_key} {either(calls)} {_GAP} "}}"')


def json_list_grammar(lark: Lark, tools: Tools) -> str:
    call = f"{_GAP} {json_call_grammar(lark, tools)}"
    return f'"[" {repeated(call, literal(","), tools)} {_GAP} "]"'


def repeated(call: str, separator: str, tools: Tools) -> str:
    return f"{call} ({separator} {call})*" if tools.parallel else call


def functions_as_json(message: Message) -> list[str]:
    return [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]


def with_calls_as_text(message: Message, calls: str, separator: str = "\n") -> Message:
    """For a template that shows only a message's content."""
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": separator.join(filter(None, [message["content"], calls]))}


def with_instruction(messages: list[Message], instruction: str, role: str = "system") -> list[Message]:
    """After the system's text, or for another `role` before the first message's."""
    first = messages[0]
    if first["role"] != role:
        return [{"role": role, "content": instruction}, *messages]
    parts = [first["content"], instruction] if role == "system" else [instruction, first["content"]]
    return [first | {"content": "\n\n".join(parts)}, *messages[1:]]


def one_call_a_message(messages: list[Message]) -> list[Message]:
    """Parallel calls become a series, in which each is followed by its result."""
    series: list[Message] = []
    waiting: list[Message] = []  # calls whose results are still to come
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [each["tool_calls"][0].get("id") for each in waiting]
            wanted = message.get("tool_call_id")
            series += [waiting.pop(ids.index(wanted) if wanted in ids else 0), message]
            continue
        series += waiting
        waiting = [
            (message if index == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            for index, call in enumerate(message.get("tool_calls", ()))
        ]
        series += [] if waiting else [message]
    return series + waiting
