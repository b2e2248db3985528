"""gpt-oss's replies, whose channels become think tags."""

import re

import pytest

from onnxruntime_ep_spillway import Model
from onnxruntime_ep_spillway.engine.sampling import Sampler
from support.tiny_models import load_gguf, save_gguf, tiny

MARKS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
FINAL = "<|channel|>final<|message|>Yes, 溢洪道.<|return|>more"
THINKING = "<|channel|>analysis<|message|>Is it final?<|end|><|start|>assistant"


@pytest.fixture(scope="module", params=[3, 4], ids=["control", "user-defined"])
def speaker(tmp_path_factory, request):
    metadata, tensors = load_gguf(tiny("gpt-oss").gguf)
    metadata["tokenizer.ggml.tokens"][-5:], metadata["tokenizer.ggml.token_type"][-5:] = (
        MARKS,
        [request.param] * 5,
    )
    return Model(
        save_gguf(tmp_path_factory.mktemp("harmony") / "model.gguf", metadata, tensors), device="cpu"
    )


def script(monkeypatch, speaker, text):
    """Makes `text` the next reply."""
    tokens = []
    for part in re.split(r"(<\|\w+\|>)", text):
        tokens += [596 + MARKS.index(part)] if part in MARKS else speaker.encode(part)
    replies = iter(tokens)
    monkeypatch.setattr(Sampler, "choose", lambda *_, **__: next(replies))


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (FINAL, "Yes, 溢洪道."),
        (THINKING + FINAL, "<think>\nIs it final?\n</think>\n\nYes, 溢洪道."),
        ("No header<|return|>", "No header"),
        ("<|channel|>fin<|return|>", ""),
    ],
)
def test_only_the_final_channel_is_outside_think_tags(speaker, monkeypatch, reply, shown):
    script(monkeypatch, speaker, reply)
    assert "".join(speaker.generate("Is it?")) == shown
    assert speaker.usage.stop == "end"


def test_earlier_reasoning_is_left_out_of_the_prompt(speaker, monkeypatch):
    def prompt_length(role, content):
        script(monkeypatch, speaker, FINAL)
        list(speaker.generate([{"role": role, "content": content}, {"role": "user", "content": "Why?"}]))
        return speaker.usage.reused_tokens + speaker.usage.prefill_tokens

    reasoned = "<think>\nIs\nit?\n</think>\n\nYes."
    assert prompt_length("assistant", reasoned) == prompt_length("assistant", "Yes.")
    assert prompt_length("user", reasoned) > prompt_length("user", "Yes.")
