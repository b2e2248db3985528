"""JSON schemas: replies keep to them, and those that cannot be enforced are refused."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from onnxruntime_ep_spillway import SpillwayError, Text
from support.pacing import dictate_drafts
from support.scripted import NORMAL, Scripted, joined, open_model
from support.tiny_models import tiny

GATE = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}},
    "required": ["open"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "code": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        "level": {"type": "integer", "minimum": -5, "maximum": 120},
        "gates": {"type": "array", "items": {"$ref": "#/$defs/gate"}, "minItems": 2, "maxItems": 3},
    },
    "required": ["name", "code", "level", "gates"],
    "additionalProperties": False,
    "$defs": {"gate": GATE},
}


def answer(model, seed, **settings):
    spaces = {n: -3 for n in range(600) if model._tokenizer.token_bytes(n).isspace()}
    settings = {"schema": SCHEMA, "seed": seed, "temperature": 1, "logit_bias": spaces} | settings
    return joined(model.complete("the water", **settings), Text)


@pytest.mark.parametrize("name", ["llama", "qwen3next"])
def test_replies_keep_to_the_schema_and_are_the_same_in_a_batch_and_with_drafts(name, monkeypatch):
    dictate_drafts(
        monkeypatch, lambda offers, most: [min(each.tokens, most // len(offers)) for each in offers]
    )
    path = tiny(name).gguf
    model = open_model(path)
    alone = [answer(model, seed) for seed in range(4)]
    assert len(set(alone)) == 4
    for text in alone:
        jsonschema.validate(json.loads(text), SCHEMA)
    for draft in (None, "ngram", path):
        model = open_model(path, draft=draft)
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(answer, [model] * 4, range(4))) == alone
        assert answer(model, 0) == alone[0]
    assert 0 < model.usage.accepted_tokens < model.usage.drafted_tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Scripted(tmp_path_factory.mktemp("schemas"), ["\n", *"No."], {"long" * 1000: NORMAL}).open()


def test_json_mode_gives_an_object(model):
    events = model.chat("?", schema={"type": "object"}, temperature=0, logit_bias={ord("}"): 1})
    assert joined(events, Text) == "{}"


def test_white_space_is_bounded(model):
    *events, done = model.chat("?", schema={"type": "object"}, temperature=0, logit_bias={32: 2, ord("}"): 1})
    assert json.loads(joined(events, Text)) == {} and done.usage.stop == "end"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain(length):
    return {
        "$ref": "#/$defs/0",
        "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)} | {str(length): {}},
    }


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"type": "string", "format": "dam"}, "format: dam"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#"}, "no text can satisfy it"),
        ({"multipleOf": 1000003}, "multipleOf"),
        ({"description": "a" * 2**18}, "limit of 262,144 characters"),
        (nested(100), "limit of 100 levels"),
        (chain(6000), r"\$ref"),
        ({"required": list(map(str, range(1001)))}, "1,000 in one object"),
        ("object", "must be a JSON object"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_quickly(model, schema, cause):
    started = time.thread_time()
    with pytest.raises(SpillwayError, match=f"the schema.*{cause}"):
        model.chat("?", schema=schema)
    assert time.thread_time() - started < 1


@pytest.mark.parametrize("schema", [nested(99), chain(990)], ids=["deep", "references"])
def test_a_schema_at_the_limits_runs_in_any_thread(model, schema):
    with ThreadPoolExecutor() as pool:
        events = pool.submit(
            model.chat, "?", schema=schema, temperature=0, max_tokens=1, logit_bias={ord("7"): 1}
        ).result()
    assert joined(events, Text) == "7"


def test_a_reference_opens_no_file(model, tmp_path):
    (tmp_path / "gate.json").write_text(json.dumps(GATE))
    with pytest.raises(SpillwayError, match="does not fetch"):
        model.chat("?", schema={"$ref": (tmp_path / "gate.json").as_uri()})
