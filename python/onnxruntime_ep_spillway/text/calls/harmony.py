"""gpt-oss: a message whose header has to=functions.f, and whose text is {"x": 1}"""

from ..lark import Lark, either, literal
from ..tools import Tools
from .reader import MalformedError, parse_json
from .syntax import Call, Message, Syntax, one_call_a_message

_NAMESPACE = "functions."


def read_call(recipient: str, text: str) -> Call:
    arguments = parse_json(text)
    if not isinstance(arguments, dict):
        raise MalformedError
    return Call(recipient.removeprefix(_NAMESPACE), arguments)


def final_header(lark: Lark) -> str:
    return f'{lark.tag("<|channel|>")} "final" {_content_type(lark)} {lark.tag("<|message|>")}'


def _content_type(lark: Lark) -> str:
    return f'(" "? {lark.tag("<|constrain|>")} "json" | " json")?'


def _with_one_thought(message: Message) -> Message:
    """The template refuses a call that has both reasoning and content, and shows either as reasoning."""
    if "tool_calls" not in message or not message.get("thinking"):
        return message
    thinking = "\n\n".join(filter(None, [str(message["thinking"]), message["content"]]))
    return message | {"thinking": thinking, "reasoning_content": thinking, "content": ""}


class Harmony(Syntax):
    """It has no openers, since headers are found by their tokens."""

    def grammar(self, lark: Lark, tools: Tools) -> str:
        calls = either(
            f"{literal(name)} {_content_type(lark)} {lark.tag('<|message|>')} {lark.arguments(parameters)}"
            for name, parameters in tools.parameters.items()
        )
        return f'{lark.tag("<|channel|>")} "commentary to={_NAMESPACE}" {calls}'

    def adapt(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        return one_call_a_message(list(map(_with_one_thought, messages)))
