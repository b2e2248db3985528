"""Which tokens are special, which end a reply, and which a reply shows.

Files often name only one of the tokens that end a turn, or give it the wrong type. So, as in llama.cpp,
the well-known spellings count too.
"""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from .checks import Fields, require

HARMONY_MARKS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
# Special in Gemma 4's own tokenizer. GGUF files give them the type of ordinary added tokens.
GEMMA_MARKS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
_BAR, _SPACE = "\uff5c", "\u2581"  # as DeepSeek and SentencePiece write them

# The tokens that a template knows by name, and their keys.
NAMED_KEYS = {
    name: f"tokenizer.ggml.{key}_token_id"
    for name, key in (
        {"unk": "unknown", "pad": "padding", "sep": "seperator"}
        | {name: name for name in ("bos", "eos", "eot", "eom", "cls", "mask")}
    ).items()
}
TEMPLATE_TOKENS_KEY = "tokenizer.spillway.template_tokens"
_USUAL_IDS = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}

_TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<|ifm|im_end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    *("[e~[", f"<{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}>"),
)
# The tokens of fill-in-the-middle prompts. Where a file has no id for a role, its spellings are looked for.
_INFILL = {
    "pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", f"<{_BAR}fim{_SPACE}begin{_BAR}>"),
    "suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", f"<{_BAR}fim{_SPACE}hole{_BAR}>"),
    "mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", f"<{_BAR}fim{_SPACE}end{_BAR}>"),
    "pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "sep": ("<|file_sep|>",),
}
_INFILL_ENDS = ("pad", "rep", "sep")

# Control tokens that only fill the vocabulary, or say where a text or a turn begins and whose it is.
_FRAMING = re.compile(
    r"^</?s>$|^\W*(bos|unk|sep|cls|start|message)\W*$|\bpad|pad\b|mask|unused|reserved|place.?holder|special_\d"
    r"|control_\d|dummy|im_start|im_sep|im_middle|inst\]|header|role|turn|of.?(text|sentence)"
    r"|user|system|assistant|developer|observation|tool.?(result|response|output)|available_tools"
    r"|^\]~!?b[\[\]]$|^<sop>$",
    re.IGNORECASE,
)


class SpecialTokens:
    def __init__(self, metadata: Mapping[str, Any], tokens: list[str], types: list[int]) -> None:
        self._metadata, self._size = metadata, len(tokens)
        self._ids = {token: index for index, token in enumerate(tokens)}

        usual = _USUAL_IDS[metadata["tokenizer.ggml.model"]]
        self.named = {
            name: n for name, n in usual.items() if n < len(tokens) and types[n] != TokenType.NORMAL
        }
        self.named |= {name: found[0] for name, key in NAMED_KEYS.items() if (found := self._listed(key))}

        # What a template sees. Conversion lists where tokenizer_config.json differs, as NAME=SPELLING.
        variables = {f"{name}_token": tokens[n] for name, n in self.named.items()}
        for entry in Fields(metadata).items(TEMPLATE_TOKENS_KEY, str, []):
            name, _, spelling = entry.partition("=")
            variables[name] = spelling
        self.variables = {name: spelling for name, spelling in variables.items() if spelling}

        infill = {
            role: self._listed(f"tokenizer.ggml.fim_{role}_token_id") or self._spelled(*spellings)
            for role, spellings in _INFILL.items()
        }
        self.harmony = self._has(*HARMONY_MARKS, "<|return|>")
        self.stops = self._find_stops() | {n for role in _INFILL_ENDS for n in infill[role]}

        # Only a template can produce these. A stop that is an ordinary word stays one.
        marks = self._spelled(*HARMONY_MARKS, "<|constrain|>") if self.harmony else []
        framing = {*self.stops, *self.named.values(), *marks}
        special = {n for n, kind in enumerate(types) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
        special |= {n for found in infill.values() for n in found}
        special |= {n for n in framing if types[n] != TokenType.NORMAL or _looks_like_tag(tokens[n])}
        special.update(self._spelled(*GEMMA_MARKS) if self._has(*GEMMA_MARKS) else ())
        self.spellings = {tokens[n]: n for n in sorted(special) if tokens[n]}

        # The rest, such as [THINK] and [TOOL_CALLS], are part of what the model says.
        self.hidden = {n for n in special if n in framing or _FRAMING.search(tokens[n])}

    def _listed(self, key: str) -> list[int]:
        """An id outside the vocabulary, such as 2**32 - 1, is a writer's way to say none."""
        value = self._metadata.get(key)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        require(all(type(n) is int for n in ids), f"{key} must hold token ids, but is {value!r:.80}")
        return [n for n in ids if 0 <= n < self._size]

    def _spelled(self, *spellings: str) -> list[int]:
        return [self._ids[spelling] for spelling in spellings if spelling in self._ids]

    def _has(self, *spellings: str) -> bool:
        return all(spelling in self._ids for spelling in spellings)

    def _find_stops(self) -> set[int]:
        stops = {self.named[name] for name in ("eos", "eot", "eom") if name in self.named}
        stops.update(self._listed(NAMED_KEYS["eos"]), self._listed("tokenizer.ggml.eos_token_ids"))
        stops.update(self._spelled(*_TURN_ENDS))
        # Where a reply is several messages, <|end|> closes only one of them.
        if self.harmony or self._has("<|return|>", "<|call|>") or self._has("<|calls|>", "<|flush|>"):
            stops.difference_update(self._spelled("<|end|>"))
        if self._has("<|tool_response>"):  # in Gemma's vocabulary, </s> is the HTML tag
            stops.difference_update(self._spelled("</s>"))
        if self._has("[gMASK]", "<|observation|>"):  # GLM ends its turn by opening the next
            stops.update(self._spelled("<|user|>", "<|observation|>"))
        return stops


def _looks_like_tag(token: str) -> bool:
    return len(token) > 2 and token.startswith(("<", "[", "_<")) and token.endswith((">", "]", "["))
