"""The operators of a model's graph, with a wrong attribute, input or batch: each is refused or runs."""

import contextlib

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway.engine import runner
from support.harness import DEVICES, assert_close
from support.tiny_models import random_tokens, tiny

# Between them they have every operator.
NAMES = ["gpt-oss", "qwen4exp", "deepseek3", "nemotron", "gemma4", "deepseek4", "glm5"]
INTEGERS = st.sampled_from([-(2**31), -1, 0, 1, 3, 9, 64, 1000, 2**20, 2**31 - 1])
TOKENS = random_tokens(70)


def change_node(node, draw):
    numeric = [each for each in node.attribute if each.type in (each.INT, each.INTS)]
    if not numeric or draw(st.booleans()):
        node.input[draw(st.integers(0, len(node.input) - 1))] = draw(st.sampled_from(["", *node.input]))
    elif (attribute := draw(st.sampled_from(numeric))).ints:
        attribute.ints[draw(st.integers(0, len(attribute.ints) - 1))] = draw(INTEGERS)
    else:
        attribute.i = draw(INTEGERS)


def run_both_kinds_of_step(model):
    with contextlib.suppress(SpillwayError):
        model.logits(TOKENS[:-1])
        model.logits(TOKENS)


def assert_unharmed(name, device):
    assert_close(Model(tiny(name).gguf, device=device).logits(TOKENS, 70), tiny(name).expected(TOKENS), 0.03)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", DEVICES)
def test_a_changed_node_never_crashes(device, name):
    session = runner.Session

    @settings(max_examples=20)
    @given(st.data())
    def attempt(data):
        def open_changed(serialized, *rest):
            model = onnx.load_from_string(serialized)
            ours = [node for node in model.graph.node if node.domain == "ai.spillway"]
            operator = data.draw(st.sampled_from(sorted({node.op_type for node in ours})))
            change_node(next(node for node in ours if node.op_type == operator), data.draw)
            return session(model.SerializeToString(), *rest)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SpillwayError):
            patch.setattr(runner, "Session", open_changed)
            run_both_kinds_of_step(Model(tiny(name).gguf, device=device))

    attempt()
    assert_unharmed(name, device)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_that_points_anywhere_never_crashes(device, name):
    pack, model = runner._pack, Model(tiny(name).gguf, device=device, draft="ngram")
    inputs = ["tokens", "positions", "rows", "starts", "pasts", "slots", "tentative", "replays"]

    @settings(max_examples=40)
    @given(st.sampled_from(inputs), st.sampled_from([0, -1]), INTEGERS)
    def attempt(key, place, value):
        def pack_wrongly(*arguments):
            packed = pack(*arguments)
            packed[key][place] = value
            return packed

        model._engine.forget()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "_pack", pack_wrongly)
            run_both_kinds_of_step(model)

    attempt()
    assert_unharmed(name, device)
