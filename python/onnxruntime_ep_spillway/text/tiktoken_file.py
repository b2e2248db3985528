"""Kimi has no tokenizer.json.

Its tiktoken.model has a line for each token: the bytes in Base64, and the id.
"""

import base64
import json
from pathlib import Path
from typing import Any

import tokenizers

from ..sources.checks import Fields, blaming, require
from ..sources.pre_tokenizers import PRE_TOKENIZERS
from .tokenizer import find_merges, require_short, spell_bytes

_LARGEST = 2**24  # in bytes; Kimi's has a sixth of that


def _read_tokens(path: Path) -> list[str]:
    require(path.stat().st_size <= _LARGEST, f"it is larger than the limit of {_LARGEST:,} bytes")
    rows = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line]
    in_order = all(row[1:] == [str(index)] for index, row in enumerate(rows))
    require(in_order, "each line must have a token in Base64 and its id, counted from 0")
    return [spell_bytes(base64.b64decode(row[0], validate=True)) for row in rows]


def describe_tiktoken(path: Path, settings: dict[str, Any], size: int) -> dict[str, Any]:
    """What a tokenizer.json would hold. `settings` is tokenizer_config.json, and `size` bounds the ids."""
    with blaming(path.name, ValueError):
        require(
            "tokenization_kimi" in str(settings.get("auto_map")),
            "it does not say how text is cut into words, and only Kimi's rule is known",
        )
        tokens = _read_tokens(path)
        merges = find_merges(tokens)
        listed, added = Fields(settings).get("added_tokens_decoder", dict, {}), []
        # Added tokens get the next free ids, so the gaps between them have to be filled.
        for index in range(len(tokens), min(max(map(int, listed), default=0) + 1, size)):
            entry = Fields(Fields(listed).get(str(index), dict, {}))
            content = entry.get("content", str, f"<|reserved_token_{index}|>")
            require_short(content)
            added.append(tokenizers.AddedToken(content, special=entry.get("special", bool, True)))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = PRE_TOKENIZERS["kimi-k2"].splitter()
    tokenizer.add_tokens(added)
    return dict(json.loads(tokenizer.to_str()))
