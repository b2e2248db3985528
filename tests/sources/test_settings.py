"""A safetensors model's config.json: each setting does what it does in transformers, or is refused."""

import json
import random
import shutil

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, SpillwayError
from onnxruntime_ep_spillway._opening import convert
from onnxruntime_ep_spillway.families.conversion import read_settings
from support.harness import assert_close
from support.tiny_models import random_tokens, tiny

TOKENS = random_tokens(40)
ABSENT = object()
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 128}


def edited(root, name, changes):
    folder = shutil.copytree(tiny(name).folder, root / "model")
    values = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}))
    return folder


def logits(folder, tokens=TOKENS):
    (folder.parent / "model.gguf").unlink(missing_ok=True)
    convert(folder, folder.parent / "model.gguf", "F32")
    return Model(folder.parent / "model.gguf", device="cpu").logits(tokens, len(tokens))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.7}}),
        ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.88, "extrapolation_factor": 1}}),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False}}),
        ("qwen3", {"rope_parameters": YARN | {"rope_type": "default", "beta_fast": 4}}),
        ("qwen3", {"rope_parameters": YARN, "original_max_position_embeddings": 32}),
        ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}, "rope_scaling": YARN}),
        ("qwen3", {"head_dim": ABSENT}),
        ("rope-llama3", {"original_max_position_embeddings": 16}),
        ("gpt-oss", {"rope_parameters": ABSENT}),
        ("mistral-window", {"layer_types": ["full_attention"] * 2}),
        ("llama", {"sliding_window": 4, "num_experts": 0, "auto_map": {"AutoConfig": "own.Config"}}),
    ],
)
def test_a_setting_does_what_it_does_in_transformers(name, changes, tmp_path):
    import torch
    import transformers

    folder = edited(tmp_path, name, changes)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    with torch.no_grad():
        assert_close(logits(folder), reference(torch.tensor([TOKENS])).logits[0].numpy(), 1e-4)


@pytest.mark.parametrize(("name", "window"), [("mistral-window", 4096), ("gpt-oss", 128)])
def test_an_absent_window_is_the_familys_usual_one(name, window, tmp_path):
    keys = read_settings(edited(tmp_path, name, {"sliding_window": ABSENT}))[2]
    assert keys["attention.sliding_window"] == window


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mistral-window", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("llama", {"auto_map": {"AutoModel": "own.Looped"}, "architectures": ["Looped"]}, "own code"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier is 0"),
        ("rope-linear", {"rope_scaling": {"type": "linear", "factor": 2}}, "lacks its rope_theta"),
        ("llama", {"rope_parameters": {"rope_theta": 10**400}}, "rope_theta is inf"),
        ("llama", {"rope_parameters": None, "rope_theta": 10**400}, "rope_theta is inf"),
    ],
)
def test_other_mathematics_is_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(SpillwayError, match=f"config.json: .*{cause}"):
        logits(edited(tmp_path, name, changes))


def test_weights_with_a_hadamard_transform_are_refused(tmp_path):
    folder = edited(tmp_path, "qwen3", {})
    (folder / "hadamard_packing.json").write_text("{}")
    with pytest.raises(SpillwayError, match="Hadamard"):
        logits(folder)


ODD = [
    10**400,
    -(10**400),
    2**63,
    2**32,
    2**31 - 1,
    0,
    -1,
    1e29,
    1e-29,
    1e308,
    float("nan"),
    True,
    "1",
    [10**400],
    {},
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "name",
    [
        "granitemoe-shared",
        "gpt-oss",
        "qwen35moe",
        "rope-llama3",
        "gemma4",
        "deepseek3",
        "nemotron",
        "granitehybrid",
    ],
)
def test_an_odd_value_anywhere_runs_or_gives_our_error(name, tmp_path):
    folder, chance, refusals = edited(tmp_path, name, {}), random.Random(name), 0
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters", {})
    rope_keys = {*rope, "mrope_section", "attention_factor", "beta_fast", "partial_rotary_factor"}
    changes = [{key: value} for key in config for value in ODD]
    changes += [{"rope_parameters": rope | {key: value}} for key in sorted(rope_keys) for value in ODD] * 2
    for change in chance.sample(changes, 25):
        (folder / "config.json").write_text(json.dumps(config | change))
        try:
            assert np.isfinite(logits(folder, TOKENS[:2])).all(), change
        except SpillwayError:
            refusals += 1
    assert 0 < refusals < 25
