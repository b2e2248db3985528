"""Describes a safetensors model's tokenizer.json and chat template as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from ..errors import SpillwayError
from .checks import Fields, blaming, require
from .settings import read_json
from .tokenizer import PRE_TOKENIZERS

# Every two distinct entries of PRE_TOKENIZERS cut this differently.
_PROBE = (
    "It's WE'LL camelCase  12345 a1 3.14\n\n  (x) +=/\r\n/ \t e\u0301 \u00e9 \u4e16\u754c \U0001f642!"
    " \u0915\u093f  end  "
)


def _words(tokenizer: tokenizers.Tokenizer) -> list[str]:
    text = tokenizer.normalizer.normalize_str(_PROBE) if tokenizer.normalizer else _PROBE
    splitter = tokenizer.pre_tokenizer
    return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def _pre_tokenizer_name(original: tokenizers.Tokenizer) -> str:
    for name, candidate in PRE_TOKENIZERS.items():
        trial = tokenizers.Tokenizer(tokenizers.models.BPE())
        candidate.install(trial)
        if _words(trial) == _words(original) and candidate.whole_words == original.model.ignore_merges:
            return name
    raise SpillwayError(f"its pre-tokenizer is not supported; those of {', '.join(PRE_TOKENIZERS)} are")


def _describe(original: tokenizers.Tokenizer, size: int) -> dict[str, Any]:
    model = json.loads(original.to_str())["model"]
    require(model["type"] == "BPE", f"a {model['type']} tokenizer is not supported; BPE is")
    tokens, types = [f"[PAD{index}]" for index in range(size)], [int(TokenType.UNUSED)] * size
    added = original.get_added_tokens_decoder()
    for token, index in original.get_vocab().items():
        require(index < size, f"token {token!r} has id {index}, but the model has only {size} embeddings")
        if token == model["unk_token"] and model["byte_fallback"]:
            kind = TokenType.UNKNOWN
        elif index in added:
            kind = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        else:
            is_byte = model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
            kind = TokenType.BYTE if is_byte else TokenType.NORMAL
        tokens[index], types[index] = token, int(kind)

    values: dict[str, Any] = {"tokens": tokens, "token_type": types}
    if not model["byte_fallback"]:
        merges = [" ".join(pair) for pair in model["merges"]]
        return values | {"model": "gpt2", "pre": _pre_tokenizer_name(original), "merges": merges}
    # SentencePiece: a piece scores by the first merge that makes it.
    spelled = "".join(_words(original))
    require(spelled.lstrip("\u2581") == _PROBE.replace(" ", "\u2581"), "its normalizer is not supported")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return values | {
        "model": "llama",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": spelled[0] != "I",
    }


def _chat_template(folder: Path, settings: dict[str, Any]) -> str:
    file = folder / "chat_template.jinja"
    with blaming("chat template", ValueError, KeyError, TypeError):
        template = file.read_text(encoding="utf-8-sig") if file.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
    return Fields({"chat_template": template}).get("chat_template", str, "")


def read_vocabulary(folder: Path, size: int, config: dict[str, Any] | None = None) -> dict[str, Any]:
    """`config` names special tokens in place of the folder's config.json."""

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    with blaming("tokenizer.json", Exception):
        original = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
        values = _describe(original, size)
    settings = optional("tokenizer_config.json")

    def ids(name: str) -> list[int]:
        token = settings.get(f"{name}_token")
        found = [original.token_to_id(str(token.get("content") if isinstance(token, dict) else token))]
        found = found if token else []
        for source in (optional("generation_config.json"), config or optional("config.json")):
            listed = source.get(f"{name}_token_id")
            found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(index for index in found if isinstance(index, int) and 0 <= index < size))

    values |= dict(zip(("bos_token_id",), ids("bos"), strict=False))
    values |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ids("eos"), strict=False))
    adds_bos = original.encode("").ids[:1] == [values.get("bos_token_id")]
    values["add_bos_token"] = adds_bos or Fields(settings).get("add_bos_token", bool, False)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | {"tokenizer.chat_template": _chat_template(folder, settings)}
