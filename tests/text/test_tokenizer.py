"""Tokenizers rebuilt from GGUF metadata, against the originals and llama.cpp."""

import base64
import functools
import json
import random
import shutil
import tempfile
from pathlib import Path

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from onnxruntime_ep_spillway import SpillwayError
from onnxruntime_ep_spillway.sources.locate import locate
from onnxruntime_ep_spillway.sources.pre_tokenizers import PRE_TOKENIZERS
from onnxruntime_ep_spillway.text.chat import encode_chat
from onnxruntime_ep_spillway.text.tokenizer import Tokenizer
from onnxruntime_ep_spillway.text.vocabulary import read_vocabulary
from support.scripted import BYTES, CONTROL, Scripted, assert_prompt, open_model
from support.tiny_models import (
    SPECIALS,
    TEMPLATE,
    TEXT,
    TOKENIZERS,
    VOCABULARY,
    save_gguf,
    save_tokenizer,
    tiny,
)

from .families import GEMMA

TEXTS = st.lists(st.sampled_from([*TEXT.split(" "), " ", "  ", "\n", "<think>"]) | st.text(max_size=4)).map(
    "".join
)
PIECES = [
    *("It", "'s", "'LL", "camelCase", "the", "1", "12345", "²", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0"),
    *"()+=/`$_.,!-é溢洪。あ한🙂ა€",
]
ALPHABET = sorted({BYTES[byte] for byte in "".join(PIECES).encode()})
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


def joined_pairs(folder, name):
    """A model whose tokens show where the pre-tokenizer cuts: any two neighbours in a word are merged."""
    pairs = [(a, b) for a in ALPHABET for b in ALPHABET]
    random.Random(0).shuffle(pairs)
    script = Scripted(folder)
    keys = {
        "tokens": [*BYTES, "<|im_start|>", "<|im_end|>", *map("".join, pairs)],
        "token_type": [1] * 256 + [3, 3] + [1] * len(pairs),
        "merges": list(map(" ".join, pairs)),
        "pre": name,
        "add_bos_token": False,
    }
    return script.metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("name", "words"),  # as llama.cpp cuts them
    [
        (None, "It|'|s| |123|45|  |$(|x|)|\n| 溢洪|+|`|é"),
        ("default", "It|'|s| |123|45|  |$(|x|)|\n| 溢洪|+|`|é"),
        ("deepseek-coder", "It|'|s| |1|2|3|4|5|  $|(|x|)|\n| |溢洪|+`|é"),
        ("deepseek-llm", "It|'|s| |12345| | $(|x|)|\n| |溢洪|+`|é"),
        ("falcon3", "It|'s| |123|45| | $(|x|)\n| 溢洪|+`|é"),
        ("kimi-k2", "It's| |123|45| | $(|x|)\n| |溢洪|+`|é"),
        ("viking", "It's| |1|2|3|4|5| | $|(|x|)\n| 溢洪+`é"),
    ],
)
def test_where_a_pre_tokenizer_cuts(tmp_path, name, words):
    """Each stretch of the text is a token, and each is made by any merge that can make it."""
    text = "It's 12345  $(x)\n 溢洪+`é"
    spelled = "".join(BYTES[byte] for byte in text.encode())
    stretches = {spelled[a:b]: None for a in range(len(spelled)) for b in range(a + 2, len(spelled) + 1)}
    merges = [f"{token[:cut]} {token[cut:]}" for token in stretches for cut in range(1, len(token))]
    keys = {"model": "gpt2", "pre": name, "tokens": [*BYTES, *stretches], "merges": merges}
    ours = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert "|".join(decode(ours, [token]) for token in ours.encode(text)) == words


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", [None, *PRE_TOKENIZERS, "sentencepiece"])
def test_encodes_like_llama_cpp(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    metadata = joined_pairs(tmp_path, name)
    if name == "sentencepiece":
        fields = {key: value for key, value in trained(name)[1].items() if ".spillway." not in key}
        metadata |= {"tokenizer.ggml.merges": None} | fields
    theirs = llama_cpp.Llama(
        str(save_gguf(tmp_path / "model.gguf", metadata, {})), vocab_only=True, verbose=False
    )
    ours, chance = Tokenizer(metadata), random.Random(0)
    for text in ("".join(chance.choices(PIECES, k=8)) for _ in range(300)):
        text = text.lower() if name == "kimi-k2" else text  # llama.cpp does not cut its words at capitals
        assert ours.start + ours.encode(text) == theirs.tokenize(text.encode()), text


def metaspace(scheme, split=False):
    def change(tokenizer):
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)

    return change


def setting(name, value):
    return lambda tokenizer: setattr(tokenizer.model if name == "ignore_merges" else tokenizer, name, value)


def convert_changed(folder, kind, change, **flags):
    original = tokenizers.Tokenizer.from_str(trained(kind)[0].to_str())
    change(original)
    original.add_special_tokens([tokenizers.AddedToken("[INST]", **{"normalized": False} | flags)])
    original.add_tokens([tokenizers.AddedToken(token, **flags) for token in ("<tag>", "wat", "é x")])
    original.save(str(folder / "tokenizer.json"))
    return original, Tokenizer(read_vocabulary(folder, VOCABULARY))


@pytest.mark.parametrize(
    "flags",
    [{"normalized": False}, {"normalized": True}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("sentencepiece", metaspace("first")),
        ("sentencepiece", metaspace("always")),
        ("sentencepiece", metaspace("always", split=True)),
        ("sentencepiece", metaspace("never")),
        ("sentencepiece", setting("normalizer", normalizers.Replace(" ", "▁"))),
        ("sentencepiece", lambda _: None),
        ("qwen2", setting("normalizer", None)),
        ("llama-bpe", setting("normalizer", normalizers.NFC())),
        ("gpt-2", setting("ignore_merges", True)),
    ],
)
def test_conversion_keeps_the_ids_of_tokenizer_json(tmp_path, kind, change, flags):
    original, ours = convert_changed(tmp_path, kind, change, **flags)
    chance, pieces = random.Random(0), [*PIECES, *["[INST]", "<tag>", "<s>", "water", "e\u0301 x", " "] * 4]
    for text in ("".join(chance.choices(pieces, k=6)) for _ in range(300)):
        assert ours.encode_prompt(text) == original.encode(text, add_special_tokens=False).ids, text


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("gpt-2", setting("normalizer", normalizers.Replace("rare", "")), "its normalizer"),
        (
            "gpt-2",
            setting("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
            "its (pre-tokenizer|form)",
        ),
        ("sentencepiece", setting("pre_tokenizer", pre_tokenizers.Whitespace()), "its form"),
        ("gpt-2", lambda tokenizer: tokenizer.add_tokens(["a" * 5000]), "a token has 5,000 characters"),
    ],
)
def test_conversion_refuses_what_it_would_change(tmp_path, kind, change, cause):
    with pytest.raises(SpillwayError, match=f"tokenizer.json: {cause}"):
        convert_changed(tmp_path, kind, change)


def gemma(folder):
    """The original, which transformers' class for Gemma builds, and its metadata."""
    import transformers

    model = json.loads(trained("sentencepiece")[0].to_str())["model"]
    original = transformers.GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    original.add_tokens([*GEMMA, "<|tool_response>", "<turn|>"], special_tokens=True)
    original.save_pretrained(folder)
    return original.backend_tokenizer, read_vocabulary(folder, len(original))


def test_gemma_has_the_ids_of_its_tokenizer_json_and_always_a_bos(tmp_path):
    original, metadata = gemma(tmp_path)
    ours = Tokenizer(metadata)
    assert (metadata["tokenizer.ggml.model"], ours.start) == ("gemma4", [original.token_to_id("<bos>")])
    assert {ours.tokens[n] for n in ours.stops} == {"<eos>", "<turn|>", "<|tool_response>"}
    assert ours.encode(TEXT) == original.encode(TEXT).ids and decode(ours, ours.encode(TEXT)) == TEXT


@pytest.mark.llama_cpp
def test_gemma_encodes_like_llama_cpp(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    fields = {key: value for key, value in gemma(tmp_path)[1].items() if ".ggml." in key}
    path = save_gguf(tmp_path / "model.gguf", Scripted(tmp_path).metadata | fields, {})
    theirs, ours = llama_cpp.Llama(str(path), vocab_only=True, verbose=False), Tokenizer(fields)
    chance, pieces = random.Random(0), [*PIECES, *TEXT.split(" ")[:20], *GEMMA]
    for text in ("".join(chance.choices(pieces, k=8)) for _ in range(300)):
        assert ours.start + ours.encode_prompt(text) == theirs.tokenize(text.encode(), special=True), text


@pytest.mark.parametrize(("others", "ends"), [(["[gMASK]"], ["<|user|>", "<|observation|>"]), ([], [])])
def test_only_glm_ends_a_reply_by_opening_the_next_turn(others, ends):
    script = Scripted(None, marked=dict.fromkeys(["<|user|>", "<|observation|>", *others], CONTROL))
    assert Tokenizer(script.metadata).stops == {script.ids[token] for token in ["<|im_end|>", *ends]}


def save_tiktoken(folder):
    """The tokens of a trained tokenizer, whose ids are in the order of its merges."""
    vocabulary = trained("gpt-2")[0].get_vocab(with_added_tokens=False)
    tokens = [token for token in sorted(vocabulary, key=vocabulary.get) if token not in SPECIALS]
    spelled = (base64.b64encode(bytes(map(BYTES.index, token))).decode() for token in tokens)
    (folder / "tiktoken.model").write_text("".join(f"{text} {n}\n" for n, text in enumerate(spelled)))
    added = {
        len(tokens): {"content": "[BOS]", "special": True},
        len(tokens) + 2: {"content": "<|im_end|>", "special": True},
        len(tokens) + 5: {"content": "<think>", "special": False},
    }
    classes = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    settings = {"auto_map": classes, "added_tokens_decoder": added, "bos_token": "[BOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return len(tokens)


def test_conversion_reads_the_tiktoken_file_of_kimi(tmp_path):
    size, text = save_tiktoken(tmp_path), " the water that the river brings"
    metadata = read_vocabulary(tmp_path, VOCABULARY)
    ours = Tokenizer(metadata)
    assert (metadata["tokenizer.ggml.pre"], ours.start, ours.stops) == ("kimi-k2", [], {size + 2})
    assert [ours.tokens[n] for n in ours.encode(text)] == trained("gpt-2")[0].encode(text).tokens
    assert ours.encode("<think>") == [size + 5] and size not in ours.encode("[BOS]")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer_config.json", "{}", "only Kimi's rule"),
        ("tiktoken.model", "YQ== 1", "counted from 0"),
        ("tiktoken.model", "?? 0", "base64"),
    ],
)
def test_a_bad_tiktoken_file_is_an_error(tmp_path, name, content, cause):
    save_tiktoken(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(SpillwayError, match=f"tiktoken.model: .*{cause}"):
        read_vocabulary(tmp_path, VOCABULARY)


def test_a_converted_chat_has_the_ids_of_its_tokenizer_json(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    original, _ = convert_changed(folder, "sentencepiece", metaspace("first"), rstrip=True)
    model = open_model(folder, chat_template="the[INST] {{ messages[0].content }}</s>dam")
    assert_prompt(model, "river", original.encode("the[INST] river</s>dam").ids)


def test_conversion_keeps_every_end_token_and_the_tokens_that_only_the_settings_list(tmp_path):
    size = save_tokenizer(tmp_path).get_vocab_size()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 10, 11, 12, 13]}')
    listed = {"added_tokens_decoder": {size: {"content": "</think>", "special": False}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(listed))
    ours = Tokenizer(read_vocabulary(tmp_path, VOCABULARY))
    assert (ours.stops, ours.encode("</think>")) == ({2, 10, 11, 12, 13}, [size])


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_start_of_a_text_has_the_tokens_of_the_whole(kind):
    ours = trained(kind)[2]
    for text in (TEXT * 60, " " * 9000 + "\n", "1234567890" * 900, "the water that " * 2000):
        for most in (1, 100, 5000):
            assert ours.encode(text, most) == ours.encode(text)[:most]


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


def test_conversion_tells_all_pre_tokenizers_apart(tmp_path):
    for rule in set(PRE_TOKENIZERS.values()):
        trial = tokenizers.Tokenizer.from_str(trained("gpt-2")[0].to_str())
        trial.model.ignore_merges, trial.pre_tokenizer = rule.whole_words, rule.splitter()
        trial.normalizer = normalizers.NFC() if rule.nfc else None
        trial.save(str(tmp_path / "tokenizer.json"))
        found = PRE_TOKENIZERS[read_vocabulary(tmp_path, VOCABULARY)["tokenizer.ggml.pre"]]
        assert (found.patterns, found.whole_words, found.nfc) == (rule.patterns, rule.whole_words, rule.nfc)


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


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_a_chat_starts_with_one_bos(start):
    ours = trained("llama-bpe")[2]
    assert encode_chat(ours, start + "{{ messages[0].content }}", QUESTION) == [1, *ours.encode("the water")]


@pytest.mark.parametrize("kind", ["llama-bpe", "sentencepiece"])
@pytest.mark.parametrize(
    ("key", "change"),
    [
        *((f"{name}_token_id", lambda _: 2**32 - 1) for name in ("eos", "eot", "padding", "unknown")),
        ("padding_token_id", lambda _: -1),
        ("merges", lambda merges: ["no such", "q q", "x", *(merges or [])]),
        ("merges", lambda merges: merges and merges + merges[::-1]),
        ("token_type", lambda types: [*types, 1]),
        ("scores", lambda scores: scores and [*map(int, scores), 0]),
        ("remove_extra_whitespaces", lambda _: True),
        ("add_eos_token", lambda _: True),
    ],
)
def test_keys_that_change_nothing(kind, key, change):
    metadata = {key: value for key, value in trained(kind)[1].items() if ".spillway." not in key}
    plain, key = Tokenizer(metadata), f"tokenizer.ggml.{key}"
    ours = Tokenizer(metadata | {key: change(metadata.get(key))})
    assert (ours.start, ours.stops, ours.encode(TEXT)) == (plain.start, plain.stops, plain.encode(TEXT))


def test_the_special_tokens_of_phi_3_swallow_the_space_after_them():
    ours = Tokenizer(trained("sentencepiece")[1] | {"general.name": "Phi-3.5 Mini"})
    assert ours.encode_prompt("<|im_start|>\n the") == [3, *ours.encode("the")]


@pytest.mark.parametrize(
    ("tokens", "kind", "cause"),
    [
        (["<0xZZ>"], 6, "byte token 0 is '<0xZZ>'"),
        (["a" * 2_000_000], 1, "a token has 2,000,000 characters"),
        (["a" * 2_000_000], 4, "a token has 2,000,000 characters"),
        (["a" * length for length in range(1, 4000)], 1, "the pieces are too long"),
    ],
    ids=range(4),
)
def test_a_bad_sentencepiece_vocabulary_is_an_error(tokens, kind, cause):
    keys = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [kind] * len(tokens),
        "scores": [0.0] * len(tokens),
    }
    with pytest.raises(SpillwayError, match=cause):
        Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "unheard-of", "pre-tokenizer 'unheard-of' is not supported"),
        ("model", "bert", "tokenizer 'bert' is not supported"),
        ("metaspace.prepend_scheme", "first", "prepend_scheme = 'first' is not supported"),
        ("tokens", [1, 2], "tokens must be a list of str"),
        ("token_type", [1], "1 token types"),
        ("eos_token_id", "2", "eos_token_id must hold token ids"),
    ],
)
def test_bad_metadata_is_an_error(key, value, cause):
    with pytest.raises(SpillwayError, match=cause):
        Tokenizer(trained("gpt-2")[1] | {f"tokenizer.ggml.{key}": value})


def test_a_lone_surrogate_is_an_error():
    with pytest.raises(SpillwayError, match="not valid Unicode"):
        trained("gpt-2")[2].encode("caf\udce9")
