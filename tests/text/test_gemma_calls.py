"""What is Gemma 4's alone: its notation for values, and a turn that goes on after a tool's result."""

import json

import jsonschema
import pytest

from onnxruntime_ep_spillway.text.chat import encode_chat
from onnxruntime_ep_spillway.text.grammar import Grammars
from onnxruntime_ep_spillway.text.tokenizer import Tokenizer
from onnxruntime_ep_spillway.text.tools import read_tools
from onnxruntime_ep_spillway.text.turn import Turn
from support.scripted import user

from .families import FAMILIES, family, tool
from .test_call_parsers import parse

SCRIPT = family("gemma")
TOKENIZER = Tokenizer(SCRIPT.metadata)
GRAMMARS = Grammars(TOKENIZER)


def written(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def reply(arguments):
    return f"<|tool_call>call:f{written(arguments)}<tool_call|>"


def is_allowed(tools, text):
    turn = Turn(TOKENIZER, FAMILIES["gemma"][0], [user("Q")], read_tools(tools, "required"), None, None, None)
    steering = turn.steer(GRAMMARS, None, None)
    for token in SCRIPT.encode(text + "<|im_end|>"):
        if not steering.allows(token):
            return False
        steering.accept(token)
    return True


VALUES = [
    *(None, True, 0, 7, -2.5, "", "a", 'a "b",\n}', [], [1], [1, 2], [1, 2, 3], ["a", None], {}),
    *({"a": 1}, {"B": "a"}, {"a": 1, "B": "a"}, {"a": "a"}, {"a": {"a": {}}}),
]
PAIR = {"a": {"type": "integer"}, "B": {"type": "string"}}
SCHEMAS = [
    {},
    {"type": ["string", "null"]},
    {"type": "integer", "minimum": 1},
    {"anyOf": [{"type": "number"}, {"type": "boolean"}, {"const": "a"}, {"type": "string"}]},
    {"enum": ["a", 7, [1, 2], {"a": 1}]},
    {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
    {"type": "array", "maxItems": 1},
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {"type": "object", "properties": PAIR, "additionalProperties": False},
    {"type": "object", "properties": PAIR, "required": ["B"]},
    {"type": "object", "properties": {"a": {"$ref": "#/properties/value"}}, "additionalProperties": False},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_the_grammar_allows_what_the_schema_does(schema):
    tools = [tool("f", ["value"], value=schema)]
    validator = jsonschema.Draft202012Validator(tools[0]["function"]["parameters"])
    for arguments in ({"value": value} for value in VALUES):
        assert is_allowed(tools, reply(arguments)) == validator.is_valid(arguments), arguments
        assert parse("gemma", list(reply(arguments)), tools) == ("", "", [("f", arguments)])


def test_a_tool_may_have_as_many_parameters_as_the_limit_says():
    tools = [tool("f", **{f"key{number}": {"type": "integer"} for number in range(1000)})]
    assert is_allowed(tools, reply({"key5": 1, "key999": 2}))


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "NaN", "1e999", "word", "1 2"], ids=range(5))
def test_a_bad_value_stays_text(value):
    text = f"<|tool_call>call:write{{text:{value}}}<tool_call|>"
    assert parse("gemma", [text]) == ("", text, [])


def test_a_turn_is_opened_where_the_template_closed_the_last():
    template = "{# tools <|tool_call> #}{% for m in messages %}{{ m.content }}{% endfor %}{{ '<turn|>\\n' }}"
    ids = encode_chat(TOKENIZER, template, [user("Q"), {"role": "tool", "content": "R"}])
    assert bytes(ids) == b"QR<turn|>\n<|turn>model\n"
