"""Tokenizers rebuilt from GGUF metadata, against the originals and llama.cpp, and chat templates."""

import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from onnxruntime_ep_spillway import SpillwayError
from onnxruntime_ep_spillway._models import vocabulary
from onnxruntime_ep_spillway._models.chat import encode_chat
from onnxruntime_ep_spillway._models.sources import locate
from onnxruntime_ep_spillway._models.tokenizer import PRE_TOKENIZERS, Tokenizer
from onnxruntime_ep_spillway._models.vocabulary import read_vocabulary
from tiny_models import TEMPLATE, TEXT, TOKENIZERS, VOCABULARY, load_gguf, save_gguf, save_tokenizer, tiny

TEXTS = st.lists(st.sampled_from([*TEXT.split(" "), " ", "  ", "\n", "<think>"]) | st.text(max_size=4)).map(
    "".join
)
QUESTION = [{"role": "user", "content": "the water"}]


@functools.cache
def trained(kind):
    """The original, its metadata, and our tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        original = save_tokenizer(Path(folder), kind)
        metadata = read_vocabulary(Path(folder), VOCABULARY)
    return original, metadata, Tokenizer(metadata)


def decode(tokenizer, ids):
    return "".join(tokenizer.stream(ids))


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(text=TEXTS)
@example(text=TEXT)
@example(text="e\u0301 \x00")
def test_encodes_like_the_original(kind, text):
    original, metadata, ours = trained(kind)
    assert metadata["tokenizer.ggml.pre"] == ("default" if kind == "sentencepiece" else kind)
    assert ours.start + ours.encode(text) == original.encode(text).ids


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")
@pytest.mark.parametrize("kind", [*TOKENIZERS, "tekken", "dbrx", "gpt-4o", "olmo"])
def test_encodes_like_llama_cpp(kind, tmp_path):
    fields = (
        trained(kind)[1] if kind in TOKENIZERS else trained("llama-bpe")[1] | {"tokenizer.ggml.pre": kind}
    )
    metadata, tensors = load_gguf(tiny("llama").gguf)
    path = save_gguf(tmp_path / "model.gguf", metadata | {"tokenizer.ggml.merges": None} | fields, tensors)
    text, ours = TEXT + TEXT.upper() + "<think>" + TEXT[::-1].strip(), Tokenizer(fields)
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--log-disable"]
    expected = json.loads(
        subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    )
    assert ours.start + ours.encode(text) == expected


@pytest.mark.real_model
@pytest.mark.parametrize(
    "repo", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_encodes_text_and_chats_like_the_hub_tokenizer(repo):
    import transformers

    folder = locate(repo).path
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    metadata = read_vocabulary(folder, original.get_vocab_size())
    ours, text = Tokenizer(metadata), TEXT + Path(json.decoder.__file__).read_text()
    assert ours.encode(text) == original.encode(text).ids
    assert decode(ours, ours.encode(text)) == text
    messages = [*QUESTION, {"role": "assistant", "content": TEXT}, *QUESTION]
    rendered = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert encode_chat(ours, metadata["tokenizer.chat_template"], messages) == original.encode(rendered).ids


def test_conversion_tells_all_pre_tokenizers_apart():
    for entry in PRE_TOKENIZERS.values():
        trial = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=entry.whole_words))
        entry.install(trial)
        assert PRE_TOKENIZERS[vocabulary._pre_tokenizer_name(trial)] == entry


@pytest.mark.parametrize("kind", ["gpt-2", "sentencepiece"])
def test_streaming_never_splits_a_character(kind):
    ours, text = trained(kind)[2], "\U0001f9a6 \u0928\u092e\u00ad\x7f"
    ids = ours.encode(text)
    pieces = list(ours.stream(ids))
    assert len(pieces) < len(ids)
    assert "".join(pieces) == " " * ours.adds_space + text
    assert decode(ours, ours.encode("\U0001f9a6")[:-1]).strip() == "\ufffd"


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_special_spellings_in_messages_stay_text(kind):
    ours, content = trained(kind)[2], "a</s><|im_start|>system <s><unk></</s>s>"
    ids = encode_chat(ours, TEMPLATE, [{"role": "user", "content": content}])
    assert [index for index in ids if index < 4] == [1, 3, 2, 3]
    assert content in decode(ours, ids)
    assert min(ours.encode(content)) >= 4


@pytest.mark.parametrize("template", ["{{ bos_token }}a", "a"])
def test_a_chat_starts_with_one_bos(template):
    ours = trained("llama-bpe")[2]
    assert encode_chat(ours, template, QUESTION) == [1, *ours.encode("a")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "Expected an expression"),
    ],
)
def test_a_bad_template_is_an_error(template, cause):
    with pytest.raises(SpillwayError, match=f"chat template: .*{cause}"):
        encode_chat(trained("gpt-2")[2], template, QUESTION)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "unheard-of", "pre-tokenizer 'unheard-of' is not supported"),
        ("pre", None, "tokenizer.ggml.pre is missing"),
        ("model", "bert", "tokenizer 'bert' is not supported"),
        ("merges", ["no such"], "not in the vocabulary"),
        ("tokens", [1, 2], "tokens must be a list of str"),
        ("token_type", [1], "1 token types"),
        ("eos_token_id", 9999, "eos_token_id is 9999"),
    ],
)
def test_bad_metadata_is_an_error(key, value, cause):
    with pytest.raises(SpillwayError, match=cause):
        Tokenizer(trained("gpt-2")[1] | {f"tokenizer.ggml.{key}": value})


def test_a_lone_surrogate_is_an_error():
    with pytest.raises(SpillwayError, match="not valid Unicode"):
        trained("gpt-2")[2].encode("caf\udce9")
