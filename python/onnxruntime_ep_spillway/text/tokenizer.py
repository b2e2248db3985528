"""Tokenizers built from GGUF metadata: byte-level BPE and SentencePiece.

Conversion keeps what llama.cpp's keys cannot say of a tokenizer.json under `tokenizer.spillway.`.
"""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, pre_tokenizers

from ..sources.checks import Fields, blaming, require
from ..sources.pre_tokenizers import PRE_TOKENIZERS
from ..sources.special_tokens import SpecialTokens
from .added_tokens import AddedToken, TokenFinder
from .piece_cache import PieceCache

LONGEST_TOKEN = 4096  # in characters
SPACE_MARK = "\u2581"
ADDED_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")

_KINDS = ("gpt2", "llama", "gemma4")  # the last is SentencePiece with its merges listed
# A SentencePiece vocabulary is searched for its merges. The largest published ones need a quarter of these.
_MOST_SEARCH, _MOST_MERGES = 2**26, 2**21
# Cutting a text changes its last word, and so its last few tokens. Those this far before the cut are right.
_MARGIN = 1024
_LONG_TEXT = 4096  # characters, which take about a millisecond

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FROM_LATIN1 = {byte: code for code, byte in _TO_LATIN1.items()}


def spell_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(_FROM_LATIN1)


def require_short(token: str) -> None:
    require(
        len(token) <= LONGEST_TOKEN, f"a token has {len(token):,} characters; the limit is {LONGEST_TOKEN:,}"
    )


def read_enough(path: Path, tokens: int | None) -> str:
    """As much of a text file as its first `tokens` tokens can depend on; all of it for None."""
    with blaming(path, UnicodeError), path.open(encoding="utf-8-sig") as file:
        needed = None if tokens is None else (tokens + _MARGIN) * LONGEST_TOKEN
        return file.read(needed if needed and needed < path.stat().st_size else None)


def _listed_merges(merges: list[str], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Without the stray ones, which make no token. Of a merge that is repeated, the first rank counts."""
    pairs = (merge.partition(" ")[::2] for merge in dict.fromkeys(merges))
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _scored_merges(fields: Fields, tokens: list[str], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored piece, which is BPE in that order."""
    scores = fields.get("scores", list)
    require(set(map(type, scores)) <= {int, float}, "the scores must be numbers")
    require(len(scores) >= len(tokens), f"there are {len(tokens)} tokens but {len(scores)} scores")
    pieces = {token: scores[n] for n, token in enumerate(tokens) if types[n] == TokenType.NORMAL}
    return find_merges(sorted(pieces, key=pieces.__getitem__, reverse=True))


def find_merges(ranked: list[str]) -> list[tuple[str, str]]:
    """All the ways to make each piece of two others, in the order of the pieces."""
    pieces = set(ranked)
    require(
        sum(len(piece) ** 2 for piece in pieces) <= _MOST_SEARCH,
        f"the pieces are too long: the squares of their lengths add up to over {_MOST_SEARCH:,}",
    )
    found = (
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    merges = list(islice(found, _MOST_MERGES + 1))
    require(len(merges) <= _MOST_MERGES, f"the pieces can be joined in over {_MOST_MERGES:,} ways")
    return merges


def _encode_plain(bpe: tokenizers.Tokenizer, text: str) -> list[int]:
    """Only the call for a batch lets other threads run meanwhile, such as the engine's."""
    if len(text) < _LONG_TEXT:
        return list(bpe.encode(text, add_special_tokens=False).ids)
    return list(bpe.encode_batch_fast([text], add_special_tokens=False)[0].ids)


class Tokenizer:
    """Finds the added tokens as the `tokenizers` library would, and gives it the text between them."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        fields, ours = Fields(metadata, "tokenizer.ggml."), Fields(metadata, "tokenizer.spillway.")
        kind = fields.get("model", str)
        require(kind in _KINDS, f"tokenizer '{kind:.80}' is not supported; {', '.join(_KINDS)} are")
        self._byte_level, self._gemma = kind == "gpt2", kind == "gemma4"
        self.tokens = tokens = fields.items("tokens", str)
        self._types = types = fields.items("token_type", int, [1] * len(tokens))[: len(tokens)]
        self._check_tokens()
        self.special = SpecialTokens(metadata, tokens, types)
        self.stops = self.special.stops

        self.adds_space = kind == "llama" and fields.get("add_space_prefix", bool, True)
        # SentencePiece puts a space before each stretch of text between added tokens. Metaspace does so
        # only where there is none yet, and in its scheme "first" only at the very start.
        scheme = fields.get("metaspace.prepend_scheme", str, "never")
        known = ("never",) if self._byte_level else ("never", "first", "always")
        require(scheme in known, f"tokenizer.ggml.metaspace.prepend_scheme = {scheme!r:.80} is not supported")
        self._first_only = scheme == "first"
        self._metaspace = self._first_only or ours.get("metaspace", bool, False)

        # Without the control tokens, so that no merge can make one of a user's text.
        vocabulary = {t: n for n, t in enumerate(tokens) if types[n] != TokenType.CONTROL or len(t) == 1}
        with blaming("tokenizer", Exception):
            build = self._build_byte_level if self._byte_level else self._build_sentencepiece
            self._bpe, adds_bos = build(fields, ours, vocabulary)
        self._pieces = PieceCache(partial(_encode_plain, self._bpe))
        # Gemma 4 needs the token, though its first files deny that.
        adds_bos = (
            self._gemma or fields.get("add_bos_token", bool, adds_bos)
        ) and "bos" in self.special.named
        self.start = [self.special.named["bos"]] if adds_bos else []  # what every sequence begins with

        flagged = {flag: set(ours.items(f"{flag}_token_ids", int, [])) for flag in ADDED_TOKEN_FLAGS}
        user_defined = {n for n, kind in enumerate(types) if kind == TokenType.USER_DEFINED and tokens[n]}
        special = set(self.special.spellings.values())
        if re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE):  # all that such a file says
            plain = ("<unk>", "<s>", "<|endoftext|>")
            flagged["rstrip"] |= {n for n in user_defined | special if tokens[n] not in plain}
        self._added = {tokens[n]: n for n in user_defined | special}
        self._text_finders = self._build_finders(user_defined - special, flagged)
        self._prompt_finders = self._build_finders(user_defined | special, flagged)

    def _check_tokens(self) -> None:
        tokens, types = self.tokens, self._types
        require(len(types) == len(tokens), f"there are {len(tokens)} tokens but {len(types)} token types")
        require_short(max(tokens, key=len, default=""))
        for n in (n for n, kind in enumerate(types) if kind == TokenType.BYTE):
            require(_BYTE_TOKEN.fullmatch(tokens[n]), f"byte token {n} is {tokens[n]!r:.80}, not like <0x0A>")

    def _build_byte_level(
        self, fields: Fields, ours: Fields, vocabulary: dict[str, int]
    ) -> tuple[tokenizers.Tokenizer, bool]:
        name = fields.get("pre", str, "") or "default"
        require(name in PRE_TOKENIZERS, f"pre-tokenizer '{name:.80}' is not supported")
        rule, merges = PRE_TOKENIZERS[name], _listed_merges(fields.items("merges", str, []), vocabulary)
        whole_words = ours.get("ignore_merges", bool, rule.whole_words)
        bpe = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
        bpe.pre_tokenizer = rule.splitter()
        if fields.get("normalizer.nfc", bool, rule.nfc):
            bpe.normalizer = normalizers.NFC()
        return bpe, rule.adds_bos

    def _build_sentencepiece(
        self, fields: Fields, ours: Fields, vocabulary: dict[str, int]
    ) -> tuple[tokenizers.Tokenizer, bool]:
        tokens, types = self.tokens, self._types
        if self._gemma or "merges" in ours:
            merges = _listed_merges((fields if self._gemma else ours).items("merges", str), vocabulary)
        else:
            merges = _scored_merges(fields, tokens, types)
        unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
        fuse = ours.get("fuse_unk", bool, False)
        bpe = tokenizers.Tokenizer(
            models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True, fuse_unk=fuse)
        )
        bpe.normalizer = normalizers.Replace(" ", SPACE_MARK)
        if ours.get("split_words", bool, False):
            bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        return bpe, True

    def _build_finders(self, ids: set[int], flagged: dict[str, set[int]]) -> tuple[TokenFinder, TokenFinder]:
        """For the text as it is given, and for what is left of it once that is normalized."""
        raw, normalized = {}, {}
        for n in ids:
            token = AddedToken(n, n in flagged["lstrip"], n in flagged["rstrip"], n in flagged["single_word"])
            if n in flagged["normalized"]:
                normalized[self._normalize(self.tokens[n])] = token
            else:
                raw[self.tokens[n]] = token
        return TokenFinder(raw), TokenFinder(normalized)

    def _normalize(self, text: str) -> str:
        if self._metaspace or not self._bpe.normalizer:
            return text
        normalized: str = self._bpe.normalizer.normalize_str(" " + text if self.adds_space else text)
        return normalized

    def _encode_all(
        self, text: str, finders: tuple[TokenFinder, TokenFinder], reveal: Callable[[str], str]
    ) -> list[int]:
        with blaming("the text is not valid Unicode", UnicodeError):
            text.encode()
        ids: list[int] = []
        for part in finders[0].split(text):
            for piece in [part] if isinstance(part, int) else finders[1].split(self._normalize(part)):
                if isinstance(piece, int):
                    ids.append(piece)
                    continue
                piece = reveal(piece)
                wants_space = self._metaspace and self.adds_space and not (self._first_only and ids)
                if wants_space and not piece.startswith((" ", SPACE_MARK)):
                    piece = " " + piece
                ids += self._pieces.encode(piece)
        return ids

    def _encode(
        self,
        text: str,
        most: int | None,
        finders: tuple[TokenFinder, TokenFinder],
        reveal: Callable[[str], str],
    ) -> list[int]:
        length = len(text) if most is None else 4 * (most + _MARGIN)
        while True:
            ids = self._encode_all(text[:length], finders, reveal)
            if length >= len(text) or len(ids) >= (most or 0) + _MARGIN:
                return ids[:most]
            length *= 2

    def encode(self, text: str, most: int | None = None) -> list[int]:
        """The spelling of a special token is ordinary text. With `most`, only the start is worked on."""
        return self._encode(text, most, self._text_finders, str)

    def encode_prompt(
        self, text: str, most: int | None = None, reveal: Callable[[str], str] = str
    ) -> list[int]:
        """Spellings become special tokens. The text between them then passes through `reveal`."""
        return self._encode(text, most, self._prompt_finders, reveal)

    def find(self, spelling: str) -> int | None:
        """The special or added token that is spelled so."""
        return self._added.get(spelling)

    def spell(self, text: str) -> list[int]:
        """A tag or a short text of ASCII as it would stand within a reply, so with no space put before it."""
        if text in self._added:
            return [self._added[text]]
        if not self.adds_space:
            return self.encode(text)
        return [token.id for token in self._bpe.model.tokenize(text)]

    def token_bytes(self, index: int) -> bytes:
        token, kind = self.tokens[index], self._types[index]
        if kind == TokenType.UNUSED or index in self.special.hidden:
            return b""
        if kind == TokenType.BYTE:
            return bytes.fromhex(token[3:5])
        if token in self.special.spellings:
            return token.encode()
        if not self._byte_level:
            return token.replace(SPACE_MARK, " ").encode()
        if kind != TokenType.USER_DEFINED:
            with contextlib.suppress(UnicodeError):  # older files give added tokens no type of their own
                return token.translate(_TO_LATIN1).encode("latin-1")
        return token.encode()

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as it becomes known; a character that spans tokens waits for its last byte."""
        return codecs.iterdecode(map(self.token_bytes, ids), "utf-8", errors="replace")


def unpadded_tokens(metadata: Mapping[str, Any]) -> list[str]:
    """Without the unused ones that round up the size of the embedding."""
    fields = Fields(metadata, "tokenizer.ggml.")
    tokens, types = fields.items("tokens", str), fields.items("token_type", int, [])
    count = len(tokens)
    while types[count - 1 : count] == [TokenType.UNUSED]:
        count -= 1
    return tokens[:count]


def padded_vocabulary(metadata: Mapping[str, Any], embeddings: int) -> dict[str, Any]:
    """Rows that only round up the embedding's size get unused tokens, as most writers give them."""
    fields = Fields(metadata, "tokenizer.ggml.")
    fields.get("model", str)  # the first thing to miss in a file with no tokenizer
    tokens = fields.items("tokens", str)
    known, missing = len(tokens), embeddings - len(tokens)
    require(0 <= missing < known, f"there are {known} tokens but {embeddings} embeddings")
    if not missing:
        return {}
    padded: dict[str, Any] = {
        "tokens": tokens + [f"[PAD{index}]" for index in range(known, embeddings)],
        "token_type": fields.items("token_type", int, [1] * known) + [int(TokenType.UNUSED)] * missing,
    }
    if "scores" in fields:
        padded["scores"] = fields.items("scores", float) + [0.0] * missing
    return {f"tokenizer.ggml.{key}": values for key, values in padded.items()}
