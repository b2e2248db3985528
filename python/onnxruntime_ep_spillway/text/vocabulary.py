"""Describes the text side of a safetensors model as GGUF metadata: tokenizer, templates and sampling."""

import json
import random
import re
import unicodedata
from itertools import takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from ..errors import SpillwayError
from ..sources.checks import Fields, blaming, require
from ..sources.file_names import TIKTOKEN
from ..sources.json_files import read_json
from ..sources.pre_tokenizers import PRE_TOKENIZERS
from ..sources.sampling_keys import describe_sampling
from ..sources.special_tokens import GEMMA_MARKS, NAMED_KEYS, TEMPLATE_TOKENS_KEY
from . import tiktoken_file
from .templates import KEY as TEMPLATE_KEY
from .tokenizer import ADDED_TOKEN_FLAGS, SPACE_MARK, Tokenizer, require_short

_GGML, _OURS = "tokenizer.ggml.", "tokenizer.spillway."
_NORMALIZERS = [
    {"type": "NFC"},
    {"type": "Prepend", "prepend": SPACE_MARK},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
]

# Every two distinct rules of PRE_TOKENIZERS cut some neighbours among these differently.
_PIECES = [
    *("It", "'s", "WE", "'LL", "camelCase", "the", "x", "1", "12345", "3.14", "\u00b2", "\u0663"),
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\x00", *"()+=/`$_.,!-"),
    *("e\u0301", "\u00e9", "\ufb01", "\u0416\u0436", "\u4e16\u754c", "\u3042", "\ud55c", "\u3002", "\uff21"),
    *("\u0915\u093f", "\u10d0", "\u0645", "\U0001f642", SPACE_MARK),
]
_PROBE = "".join(random.Random(0).choices(_PIECES, k=2000))


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json is nothing, one step, or a sequence of stages under `key`."""
    if stage and key in stage:
        return [step for inner in stage[key] for step in _steps(inner, key)]
    return [stage] if stage else []


def _words(splitter: tokenizers.pre_tokenizers.PreTokenizer | None) -> list[str]:
    return [word for word, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else [_PROBE]


def _normalized(original: tokenizers.Tokenizer, text: str) -> str:
    return str(original.normalizer.normalize_str(text)) if original.normalizer else text


def _describe_byte_level(original: tokenizers.Tokenizer) -> dict[str, Any]:
    words, whole_words = _words(original.pre_tokenizer), original.model.ignore_merges
    nfc = _normalized(original, _PROBE) == unicodedata.normalize("NFC", _PROBE)
    first_names = {rule: name for name, rule in reversed(PRE_TOKENIZERS.items())}
    rules = [rule for rule in dict.fromkeys(PRE_TOKENIZERS.values()) if _words(rule.splitter()) == words]
    require(rules, "its pre-tokenizer is not supported: it cuts words unlike any that GGUF has a name for")
    rule = min(rules, key=lambda rule: (rule.whole_words != whole_words, rule.nfc != nfc))
    values: dict[str, Any] = {_GGML + "model": "gpt2", _GGML + "pre": first_names[rule]}
    if rule.nfc != nfc:
        values[_GGML + "normalizer.nfc"] = nfc
    if rule.whole_words != whole_words:
        values[_OURS + "ignore_merges"] = whole_words
    return values


def _describe_sentencepiece(original: tokenizers.Tokenizer, described: dict[str, Any]) -> dict[str, Any]:
    """Older files mark spaces in the normalizer, and newer ones in the pre-tokenizer, Metaspace."""
    require(not described["model"]["ignore_merges"], "ignore_merges with byte_fallback is not supported")
    steps = _steps(described["pre_tokenizer"], "pretokenizers")
    metaspace: dict[str, Any] = next((step for step in steps if step.get("type") == "Metaspace"), {})
    prepends = _normalized(original, "a") != "a"
    scheme = "never" if prepends else metaspace.get("prepend_scheme", "never")
    values = {
        _GGML + "model": "llama",
        _GGML + "pre": "default",
        _GGML + "add_space_prefix": prepends or scheme != "never",
        _OURS + "metaspace": bool(metaspace) and not prepends,
        _OURS + "split_words": metaspace.get("split", False),
        _OURS + "fuse_unk": described["model"]["fuse_unk"],
    }
    return values | ({_GGML + "metaspace.prepend_scheme": scheme} if scheme == "first" else {})


def _describe(original: tokenizers.Tokenizer, size: int) -> dict[str, Any]:
    described = json.loads(original.to_str())
    model = described["model"]
    require(model["type"] == "BPE", f"a {model['type']} tokenizer is not supported; BPE is")
    require(not model["dropout"], "a tokenizer with dropout is not supported")
    tokens, types = [f"[PAD{index}]" for index in range(size)], [int(TokenType.UNUSED)] * size
    added = original.get_added_tokens_decoder()
    for token, index in original.get_vocab().items():
        require(index < size, f"token {token!r:.80} has id {index}, but the model has only {size} embeddings")
        if token == model["unk_token"] and model["byte_fallback"]:
            kind = TokenType.UNKNOWN
        elif index in added:
            kind = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        else:
            is_byte = model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
            kind = TokenType.BYTE if is_byte else TokenType.NORMAL
        tokens[index], types[index] = token, int(kind)

    values: dict[str, Any] = {_GGML + "tokens": tokens, _GGML + "token_type": types}
    for flag in ADDED_TOKEN_FLAGS:
        if flagged := [index for index, token in sorted(added.items()) if getattr(token, flag)]:
            values[f"{_OURS}{flag}_token_ids"] = flagged
    merges = [" ".join(pair) for pair in model["merges"]]
    if not model["byte_fallback"]:
        return values | _describe_byte_level(original) | {_GGML + "merges": merges}
    values |= _describe_sentencepiece(original, described)
    if not values[_GGML + "add_space_prefix"] and None not in map(original.token_to_id, GEMMA_MARKS):
        return values | {_GGML + "model": "gemma4", _GGML + "merges": merges}
    # For llama.cpp, a piece scores by the first merge that makes it.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return values | {_GGML + "scores": scores, _OURS + "merges": merges}


def _verify(original: tokenizers.Tokenizer, ours: Tokenizer) -> None:
    """A form of tokenizer.json that the metadata cannot express shows as other ids on some of these texts."""
    added = [token.content for _, token in sorted(original.get_added_tokens_decoder().items())]
    chance, texts = random.Random(0), [_PROBE]
    for token in chance.sample(added, min(len(added), 200)):
        texts += [token, f"a{token}b", f" a {token} b ", f"\n{token}\n{token} {chance.choice(added)}"]
    texts += ["".join(chance.choices(_PIECES, k=4)) for _ in range(100)]
    for text in texts:
        if ours.encode_prompt(text) != original.encode(text, add_special_tokens=False).ids:
            raise SpillwayError(
                f"its form is not supported: after conversion, {text!a:.60} would have other tokens"
            )


def _load(described: dict[str, Any], settings: dict[str, Any], size: int) -> tokenizers.Tokenizer:
    # Checked first, since the library would take its time over a huge token or a normalizer that multiplies.
    listed = Fields(settings).get("added_tokens_decoder", dict, {})
    for entry in [*described.get("added_tokens", ()), *listed.values()]:
        require_short(entry["content"])
    steps = _steps(described.get("normalizer"), "normalizers")
    known = len(steps) <= len(_NORMALIZERS) and all(step in _NORMALIZERS for step in steps)
    require(known, f"its normalizer is not supported: {steps!r:.200}")
    require(
        len(_steps(described.get("pre_tokenizer"), "pretokenizers")) <= 16, "it has over 16 pre-tokenizers"
    )

    original = tokenizers.Tokenizer.from_str(json.dumps(described))
    original.no_truncation()
    original.no_padding()
    # transformers also adds the tokens that only tokenizer_config.json lists.
    for index, entry in sorted(listed.items(), key=lambda item: int(item[0])):
        if int(index) < size and original.id_to_token(int(index)) is None:
            flags = {flag: entry[flag] for flag in (*ADDED_TOKEN_FLAGS, "special") if flag in entry}
            original.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
    return original


def _spellings(settings: dict[str, Any]) -> dict[str, str]:
    """The special tokens by name, such as pad_token. One that is set to null has an empty spelling."""
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    contents = {
        key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()
    }
    return {key: value or "" for key, value in contents.items() if isinstance(value, str | None)}


def _describe_ids(
    original: tokenizers.Tokenizer, spellings: dict[str, str], configs: list[dict[str, Any]], size: int
) -> dict[str, Any]:
    def ids(name: str) -> list[int]:
        spelling = spellings.get(f"{name}_token")
        found = [original.token_to_id(spelling)] if spelling else []
        for config in configs if name in ("bos", "eos") else ():
            listed = config.get(f"{name}_token_id")
            found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(index for index in found if type(index) is int and 0 <= index < size))

    values: dict[str, Any] = {
        NAMED_KEYS[name]: found[0]
        for name in ("bos", "unk", "pad", "sep", "cls", "mask")
        if (found := ids(name))
    }
    ends = ids("eos")
    values |= {NAMED_KEYS[name]: index for name, index in zip(("eos", "eot", "eom"), ends, strict=False)}
    if len(ends) > 3:  # llama.cpp has three keys, and Ollama this one
        values[_GGML + "eos_token_ids"] = ends

    sample = original.encode("a")
    start = [n for n, _ in takewhile(itemgetter(1), zip(sample.ids, sample.special_tokens_mask, strict=True))]
    require(len(start) <= 1, "a tokenizer that starts each text with several tokens is not supported")
    values[_GGML + "add_bos_token"] = bool(start)
    return values | ({NAMED_KEYS["bos"]: start[0]} if start else {})


def _describe_templates(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, files win over tokenizer_config.json. chat_template.json is an older place."""
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/[!.]*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    with blaming("chat template", ValueError, KeyError, TypeError):
        listed = settings.get("chat_template") or _optional(folder / "chat_template.json").get(
            "chat_template"
        )
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        named = listed if isinstance(listed, dict) else {"default": listed}
        named = named | {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
        sources = {name: Fields(named).get(name, str, "") for name in named}
    values: dict[str, Any] = {TEMPLATE_KEY: sources.pop("default", "")}
    values |= {f"{TEMPLATE_KEY}.{name}": source for name, source in sources.items()}
    return values | ({"tokenizer.chat_templates": list(sources)} if sources else {})


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_vocabulary(folder: Path, size: int, config: dict[str, Any] | None = None) -> dict[str, Any]:
    """`config` is the `model` section of an export's genai_config.json, in place of config.json."""
    settings, generation = (
        _optional(folder / "tokenizer_config.json"),
        _optional(folder / "generation_config.json"),
    )
    spellings = _spellings(_optional(folder / "special_tokens_map.json")) | _spellings(settings)
    search = Fields(_optional(folder / "genai_config.json") if config else {}).get("search", dict, {})
    config = config or _optional(folder / "config.json")
    configs = [generation, config, Fields(config).get("text_config", dict, {})]

    if (path := folder / TIKTOKEN).exists() and not (folder / "tokenizer.json").exists():
        described = tiktoken_file.describe_tiktoken(path, settings, size)
    else:
        described = read_json(path := folder / "tokenizer.json")
    with blaming(path.name, Exception):
        original = _load(described, settings, size)
        metadata = _describe(original, size) | _describe_ids(original, spellings, configs, size)
        ours = Tokenizer(metadata)
        _verify(original, ours)
    metadata[_GGML + "add_bos_token"] |= Fields(settings).get("add_bos_token", bool, False)
    implied = ours.special.variables
    if differing := [f"{name}={text}" for name, text in spellings.items() if implied.get(name, "") != text]:
        metadata[TEMPLATE_TOKENS_KEY] = differing
    return metadata | _describe_templates(folder, settings) | describe_sampling(search or generation)
