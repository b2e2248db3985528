"""Which drafter a model gets, from which file; and how one that does not fit is refused."""

import json
import shutil

import numpy as np
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions, SpillwayError
from onnxruntime_ep_spillway._drafting import with_usual_drafter
from onnxruntime_ep_spillway._opening import convert, read_header
from onnxruntime_ep_spillway.engine import sizes
from onnxruntime_ep_spillway.graph.interface import Target
from onnxruntime_ep_spillway.sources.file_names import choose_prediction_file
from support.drafters import DFlash, predicting, split_off_prediction, watch_drafts
from support.engine import open_model, tokens_of
from support.genai_export import export
from support.harness import BF16, F16, assert_close
from support.tiny_models import as_tensor, load_gguf, random_tokens, save_gguf, tiny
from support.tools import command

pytestmark = pytest.mark.usefixtures("every_length")

PROMPT = random_tokens(20)


def drafts(path, **settings):
    model = open_model(path, "cpu", **settings)
    tokens_of(model, PROMPT, 10)
    return model.usage.drafted_tokens > 0


def test_none_turns_the_models_own_layer_off():
    path = predicting("qwen35moe").gguf
    assert [drafts(path, draft=each) for each in (None, "none", "None")] == [True, False, False]
    assert not drafts(tiny("qwen35moe").gguf)


@pytest.mark.parametrize(
    ("name", "model", "own"),
    [
        ("qwen4exp", "X-F32.gguf", "mtp-X-F32.gguf"),
        ("qwen35moe", "my models/X-UD-Q2_K_XL.gguf", "my models/MTP-x-Q8_0.GGUF"),
        ("glm4moe", "UD-IQ2_M/X-UD-IQ2_M.gguf", "MTP/mtp-X-shared-Q8_0.gguf"),
    ],
)
def test_the_layer_may_be_in_a_file_beside_the_model(name, model, own, tmp_path, monkeypatch):
    path, seen = split_off_prediction(name, tmp_path, model, own), watch_drafts(monkeypatch)
    for draft in (None, "mtp", tmp_path / own):
        seen.clear()
        assert drafts(path, draft=draft)
        assert_close(seen[0].logits, predicting(name).expected(seen[0].text, seen[0].guesses), 1e-4)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("mtp-X-BF16.gguf mtp-X-Q4_K_M.gguf mtp-X-Q4_0.gguf", "mtp-X-Q4_K_M.gguf"),
        ("mtp-X-BF16.gguf mtp-X-Q8_0.gguf", "mtp-X-Q8_0.gguf"),
        ("MTP/X-Q8_0-MTP.gguf", "MTP/X-Q8_0-MTP.gguf"),
        ("mtp-Y-Q4_K_M.gguf mtp-X-Coder-Q4_K_M.gguf X-MTP-Q4_K_M.gguf ._mtp-X-Q8_0.gguf", None),
    ],
)
def test_the_file_beside_it_has_the_models_name(names, chosen):
    assert choose_prediction_file(names.split(), "X-Q4_K_M.gguf") == chosen


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"qwen35moe.block_count": 5}, "it follows 4 layers, but the model has 3"),
        ({"qwen35moe.expert_count": 8}, "its qwen35moe.expert_count is 8, but the model's is 16"),
        ({"tokenizer.ggml.tokens": ["a"]}, "its vocabulary is not that of"),
    ],
)
def test_a_file_for_another_model_is_refused_or_passed_over(changes, cause, tmp_path, caplog):
    path = split_off_prediction("qwen35moe", tmp_path, **changes)
    with pytest.raises(SpillwayError, match=f"mtp-X-F32.gguf: {cause}"):
        Model(path, device="cpu", draft="mtp")
    assert not drafts(path) and cause in caplog.text


def test_a_damaged_layer_does_not_stop_its_model(tmp_path, caplog):
    metadata, tensors = load_gguf(predicting("glm4moe").gguf)
    path = save_gguf(tmp_path / "damaged.gguf", metadata, tensors | {"blk.3.nextn.hnorm.weight": None})
    assert not drafts(path) and "blk.3.nextn.hnorm.weight is missing" in caplog.text
    with pytest.raises(SpillwayError, match=r"blk\.3\.nextn\.hnorm\.weight is missing"):
        Model(path, device="cpu", draft="mtp")


def test_a_layer_that_gives_no_numbers_does_not_change_the_text(tmp_path):
    metadata, tensors = load_gguf(predicting("qwen35").gguf)
    tensors["blk.3.nextn.eh_proj.weight"] = as_tensor(np.full((256, 512), np.nan))
    model = open_model(save_gguf(tmp_path / "nan.gguf", metadata, tensors), "cpu")
    assert tokens_of(model, PROMPT, 20) == tokens_of(open_model(tiny("qwen35").gguf, "cpu"), PROMPT, 20)
    assert model.usage.drafted_tokens


def test_what_has_no_layer_is_refused_by_name(tmp_path):
    split_off_prediction("qwen35moe", tmp_path)
    for model, draft, cause in [
        (tiny("qwen35").gguf, "mtp", "has no layer for multi-token prediction, and no mtp- file"),
        (tiny("llama").gguf, "mtp", "multi-token prediction is not supported for this kind of model"),
        (
            tiny("glm4moe").gguf,
            tmp_path / "mtp-X-F32.gguf",
            "is for the architecture qwen35moe, but the model is glm4moe",
        ),
    ]:
        with pytest.raises(SpillwayError, match=cause):
            Model(model, device="cpu", draft=draft)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dflash.embedding_length": 512}, "its embedding_length is 512, but the model's is 256"),
        ({"dflash.target_layers": [1, 3]}, r"it reads what the layers \[1, 3\] make, but the model has 2"),
        ({"dflash.target_layers": [1]}, r"tensor draft.fc.weight has shape \[256, 512\]"),
        ({"tokenizer.ggml.mask_token_id": 601}, "mask_token is 601, but must be 0 to 600"),
        ({"tokenizer.ggml.mask_token_id": None}, "tokenizer.ggml.mask_token_id is missing"),
        ({"tokenizer.ggml.tokens": ["<other>"] * 601}, "its token 0 is '<other>', not '<unk>'"),
        ({"dflash.hyper_connection.count": 4}, "dflash.hyper_connection.count = 4 is not supported"),
        ({"dflash.selector_rank": None}, "selector_top_k = 6 is not supported"),
    ],
)
def test_a_dflash_file_that_does_not_fit_is_refused_by_name(changes, cause, tmp_path):
    path = DFlash("qwen3moe").save(tmp_path / "other.gguf", **changes)
    with pytest.raises(SpillwayError, match=f"the draft model: .*other.gguf: .*{cause}"):
        Model(tiny("qwen3moe").gguf, device="cpu", draft=path)


def test_a_dflash_file_needs_a_gguf_model(tmp_path):
    path = DFlash("llama").save(tmp_path / "dflash.gguf")
    with pytest.raises(SpillwayError, match="a drafter, not a model; give it with --draft"):
        Model(path, device="cpu")
    with pytest.raises(SpillwayError, match="which an export does not show"):
        Model(export(tmp_path, "llama"), device="cpu", draft=path)


def test_a_checkpoint_with_a_part_of_the_layer_converts_without_it(tmp_path, caplog):
    folder = shutil.copytree(predicting("qwen35").folder, tmp_path / "partial")
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model-mtp.safetensors")
    del tensors["mtp.fc.weight"]
    save_file(tensors, folder / "model-mtp.safetensors")
    convert(folder, tmp_path / "model.gguf", "F32")
    assert "eh_proj.weight is missing" in caplog.text
    assert (tmp_path / "model.gguf").read_bytes() == tiny("qwen35").gguf.read_bytes()


def test_a_small_gpu_keeps_its_memory_for_the_experts(monkeypatch, caplog):
    """The drafter is as large as a third of this model's experts."""
    monkeypatch.setattr(sizes, "_HEADROOM", 8 << 20)
    header, roomy, tight = read_header(predicting("qwen35moe").gguf), 1 << 30, 32 << 20
    assert with_usual_drafter(header, OffloadOptions(), roomy).drafter == "mtp"
    assert with_usual_drafter(header, OffloadOptions(device_expert_bytes="25%"), roomy).drafter == "mtp"
    assert not caplog.text
    assert with_usual_drafter(header, OffloadOptions(), tight).drafter is None
    assert "--draft mtp takes them" in caplog.text


def test_a_gpu_holds_the_embedding_and_the_head_once():
    header = with_usual_drafter(read_header(predicting("qwen35moe").gguf), OffloadOptions(), None)
    graph = header.build(Target(True, BF16, F16, speculative=True)).graph()
    assert {"token_embd.weight", "output.weight"} <= graph.inputs & graph.drafter[0].inputs


def test_the_plan_counts_the_drafter():
    with_it, without = (
        command("plan", each("qwen35moe").gguf, "--gpu-memory", "8GiB") for each in (predicting, tiny)
    )
    assert "drafter" in with_it and "drafter" not in without


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_the_bench_simulates_an_acceptance(kind, tmp_path, monkeypatch):
    """Drafts have every length in turn. The drafter really runs."""
    draft = [] if kind == "mtp" else ["--draft", DFlash("qwen35").save(tmp_path / "dflash.gguf")]
    flags = [
        "bench",
        predicting("qwen35").gguf,
        "--device",
        "cpu",
        "--prompt-tokens",
        20,
        "--tokens",
        200,
        *draft,
    ]
    seen, chance, lengths = watch_drafts(monkeypatch), 0.6, np.array([7, 2, 0, 5, 1, 3, 7, 4, 6])
    result = json.loads(command(*flags, "--acceptance", chance, "--json"))["drafted"]
    expected = np.mean((1 - chance ** (lengths + 1)) / (1 - chance))
    assert result["tokens_per_step"] == pytest.approx(expected, rel=0.2)
    assert (result["simulated_acceptance"], result["cycle"]["rows"]) == (chance, 8) and len(seen) > 80
    assert "simulated, at an acceptance of 0" in command(*flags, "--tokens", 20, "--acceptance", 0)
