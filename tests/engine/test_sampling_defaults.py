"""The sampling settings that come with a model."""

import json
import shutil

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model
from sources.test_exports import export
from support.harness import DEVICES
from support.scripted import WIDTH, Scripted, open_model
from support.tiny_models import load_gguf, save_gguf, tiny
from support.tools import command

KEY = "general.sampling."


def sample(model, prompt="the water", **settings):
    return "".join(model.generate(prompt, **{"max_tokens": 16, "seed": 5} | settings))


def with_keys(tmp_path, keys):
    metadata, tensors = load_gguf(tiny("llama").gguf)
    return save_gguf(tmp_path / "model.gguf", metadata | keys, tensors)


@pytest.mark.parametrize(
    ("key", "value", "name", "same", "usual"),
    [
        ("temp", 0.0, "temperature", 0, 0.7),
        ("temp", -1.0, "temperature", 0, 0.7),
        ("temp", 3, "temperature", 3, 0.7),
        ("top_k", 2, "top_k", 2, 40),
        ("top_p", 0.3, "top_p", 0.3, 0.95),
        ("min_p", 0.7, "min_p", 0.7, 0),
        ("penalty_repeat", 0.2, "repetition_penalty", 0.2, 1),
    ],
)
def test_a_files_setting_holds_unless_the_user_gives_one(tmp_path, key, value, name, same, usual):
    path, plain = with_keys(tmp_path, {KEY + key: value}), open_model(tiny("llama").gguf)
    model = open_model(path)
    assert sample(model) == sample(plain, **{name: same}) != sample(plain)
    assert sample(model, **{name: usual}) == sample(plain)
    flags = ["run", path, "--prompt", "the water", "--max-tokens", 16, "--seed", 5, "--device", "cpu"]
    assert command(*flags) == sample(model).replace("\r\n", "\n") + "\n"
    assert command(*flags, "--" + name.replace("_", "-"), usual) == sample(plain).replace("\r\n", "\n") + "\n"


@pytest.mark.parametrize(
    ("config", "same"),
    [
        (
            {"do_sample": True, "temperature": 2, "top_k": 5, "top_p": 0.8},
            {"temperature": 2, "top_k": 5, "top_p": 0.8},
        ),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"temperature": None, "top_k": -1, "min_p": 0.5}, {"top_k": 0, "min_p": 0.5}),
    ],
)
def test_generation_config(tmp_path, monkeypatch, config, same):
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    plain = open_model(tiny("llama").gguf)
    assert sample(open_model(f"{folder}:F32")) == sample(plain, **same) != sample(plain)


def test_the_search_section_of_an_export(tmp_path):
    config = export(tmp_path, "llama") / "genai_config.json"
    search = {"do_sample": False, "top_k": 1, "temperature": 1.0, "num_beams": 1}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"search": search}))
    model = open_model(tmp_path)
    assert sample(model) == sample(model, temperature=0) != sample(model, temperature=1)


@pytest.mark.parametrize("draft", [None, "ngram", "model"])
def test_a_repetition_penalty_is_that_of_transformers(tmp_path, monkeypatch, draft):
    import tokenizers
    import torch

    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "generation_config.json").write_text('{"do_sample": false, "repetition_penalty": 0.7}')
    model = open_model(f"{folder}:F32", draft=tiny("mixtral").gguf if draft == "model" else draft)
    prompt = "A spillway carries the water that the dam can't hold" + ", and" * 70
    tokens = torch.tensor([model.encode(prompt)])
    expected = tiny("llama").reference.generate(tokens, max_new_tokens=16, repetition_penalty=0.7)
    text = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(expected[0, -16:].tolist())
    assert sample(model, prompt) == text != sample(model, prompt, repetition_penalty=1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_penalty_reaches_past_the_best_logits_and_only_as_far_back_as_its_window(tmp_path, device):
    favoured = "".join(map(chr, range(33, 123)))

    def first(window):
        keys = {KEY + "penalty_repeat": 4.0, KEY + "penalty_last_n": window, KEY + "temp": 0.0}
        script = Scripted(tmp_path, template=None, keys=keys)
        script.head[33:123, ord("z")], script.head[[33, ord("~")], ord("z")] = 1, (1.5, 0.5)
        return sample(Model(script.save(), device=device), favoured, max_tokens=1)

    assert (first(90), first(89)) == ("~", "!")


def test_min_p_keeps_the_tokens_that_are_likely_beside_the_best(tmp_path):
    script = Scripted(
        tmp_path, template=None, keys={KEY + "min_p": 0.3, KEY + "temp": 1.0, KEY + "top_p": 1.0}
    )
    script.head[list(b"abc")] = (20 + np.log([[1], [0.35], [0.25]])) / WIDTH**0.5
    model = script.open()
    assert set(sample(model, max_tokens=100)) == {"a", "b"}
    assert set(sample(model, max_tokens=100, min_p=0)) == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("key", "value"),
    [("mirostat", 2), ("xtc_probability", 0.5), ("top_p", 7.0), ("temp", "hot"), ("top_k", np.nan)],
)
def test_a_setting_that_cannot_be_honoured_is_logged(tmp_path, caplog, key, value):
    assert sample(open_model(with_keys(tmp_path, {KEY + key: value}))) == sample(
        open_model(tiny("llama").gguf)
    )
    assert [f"{KEY}{key} has no effect" in message for message in caplog.messages] == [True]


def test_a_setting_that_a_greedy_model_makes_idle_is_logged(tmp_path, caplog):
    sample(open_model(with_keys(tmp_path, {KEY + "temp": 0.0})), top_k=5)
    assert "top_k has no effect" in caplog.text
