"""Tokenizers built from GGUF metadata: byte-level BPE and SentencePiece."""

import codecs
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ..errors import SpillwayError
from .checks import Fields, blaming, require


@dataclass(frozen=True)
class PreTokenizer:
    """How text is cut into words before byte-level BPE. GGUF stores only its name."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word in the vocabulary is taken as it is
    adds_bos: bool = False  # unless the file says
    nfc: bool = False

    def install(self, tokenizer: tokenizers.Tokenizer) -> None:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        if self.nfc:
            tokenizer.normalizer = normalizers.NFC()


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_MARKED_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}[\p{{L}}\p{{M}}]+"
_QWEN35 = _MARKED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_O200K = rf"(?:{_CASED_WORDS})(?i:{_CONTRACTIONS})?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2,), nfc=True)),
    "qwen35": PreTokenizer((_QWEN35,), nfc=True),
    "tekken": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o": PreTokenizer((_O200K,), whole_words=True),
    "olmo": PreTokenizer((_GPT2,), nfc=True),
}

# Files often name only one of the tokens that end a turn.
_TURN_ENDS = {
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
}
_SPACE_MARK = "\u2581"

# Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level(fields: Fields, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    name = fields.get("pre", str)
    require(
        name in PRE_TOKENIZERS, f"pre-tokenizer '{name}' is not supported; {', '.join(PRE_TOKENIZERS)} are"
    )
    merges = [merge.partition(" ")[::2] for merge in fields.items("merges", str, [])]
    for merge in merges:
        if "".join(merge) not in vocabulary:
            raise SpillwayError(f"the result of merge {merge} is not in the vocabulary")
    words = PRE_TOKENIZERS[name]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=words.whole_words))
    words.install(tokenizer)
    return tokenizer, words.adds_bos


def _sentencepiece(fields: Fields, tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the best-scored piece, which is BPE in that order."""
    scores = fields.items("scores", float)
    require(len(scores) == len(tokens), f"there are {len(tokens)} tokens but {len(scores)} scores")
    require(
        not fields.get("remove_extra_whitespaces", bool, False), "remove_extra_whitespaces is not supported"
    )
    pieces = {token: scores[n] for n, token in enumerate(tokens) if types[n] == TokenType.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=pieces.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(" ")] if fields.get("add_space_prefix", bool, True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE_MARK)])
    return tokenizer


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        fields = Fields(metadata, "tokenizer.ggml.")
        kind = fields.get("model", str)
        require(kind in ("gpt2", "llama"), f"tokenizer '{kind}' is not supported; gpt2 and llama are")
        self._byte_level = kind == "gpt2"
        self.tokens = tokens = fields.items("tokens", str)
        self._types = types = fields.items("token_type", int, [1] * len(tokens))
        require(len(types) == len(tokens), f"there are {len(tokens)} tokens but {len(types)} token types")
        marked = [(n, tokens[n], t) for n, t in enumerate(types) if t != 1 and tokens[n]]

        with blaming("tokenizer", Exception):
            if self._byte_level:
                self._encoder, adds_bos = _byte_level(fields, {token: n for n, token in enumerate(tokens)})
            else:
                self._encoder, adds_bos = _sentencepiece(fields, tokens, types), True
            literal = [token for _, token, t in marked if t == TokenType.USER_DEFINED]
            self._encoder.add_tokens([AddedToken(token, normalized=False) for token in literal])
        self.adds_space = not self._byte_level and fields.get("add_space_prefix", bool, True)

        self.named = {
            name: fields.count(f"{name}_token_id", least=0, most=len(tokens) - 1)
            for name in ("bos", "eos", "eot", "eom")
            if f"{name}_token_id" in fields
        }
        self.specials = {token: n for n, token, t in marked if t in (TokenType.CONTROL, TokenType.UNKNOWN)}
        self.specials |= {tokens[n]: n for n in self.named.values() if tokens[n]}
        self.stops = {n for name, n in self.named.items() if name != "bos"}
        self.stops |= {n for token, n in self.specials.items() if token in _TURN_ENDS}
        adds_bos = fields.get("add_bos_token", bool, adds_bos) and "bos" in self.named
        self.start = [self.named["bos"]] if adds_bos else []  # what every sequence begins with

    def encode(self, text: str) -> list[int]:
        """The spelling of a special token is encoded as ordinary text."""
        with blaming("the text is not valid Unicode", UnicodeError):
            text.encode()
        ids: list[int] = self._encoder.encode(text, add_special_tokens=False).ids
        return ids

    def unpadded(self) -> list[str]:
        """The tokens, without the unused ones that round up the size of the embedding."""
        used = (n for n in reversed(range(len(self.tokens))) if self._types[n] != TokenType.UNUSED)
        return self.tokens[: next(used, -1) + 1]

    def _bytes(self, index: int) -> bytes:
        token, kind = self.tokens[index], self._types[index]
        if kind in (TokenType.CONTROL, TokenType.UNUSED):
            return b""
        if self._byte_level:
            literal = kind == TokenType.USER_DEFINED
            return token.encode() if literal else token.translate(_TO_LATIN1).encode("latin-1", "replace")
        return (
            bytes.fromhex(token[3:5]) if kind == TokenType.BYTE else token.replace(_SPACE_MARK, " ").encode()
        )

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as it becomes known; a character that spans tokens waits for its last byte."""
        return codecs.iterdecode(map(self._bytes, ids), "utf-8", errors="replace")
