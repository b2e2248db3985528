"""How text is cut into words before byte-level BPE. A GGUF file stores only the name of the rule."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the words that the earlier ones left
    whole_words: bool = False  # a word in the vocabulary is taken as it is
    adds_bos: bool = False  # unless the file says
    nfc: bool = False

    def splitter(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# Most later rules take words, then numbers, then symbols, then white space.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+"
_MARKED_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_MARKED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K = rf"(?:{_CASED_WORDS})(?i:{_CONTRACTIONS})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_NOT_HAN_UPPER, _NOT_HAN_LOWER = (rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
_KIMI_WORDS = _CASED_WORDS.replace(_UPPER, _NOT_HAN_UPPER).replace(_LOWER, _NOT_HAN_LOWER)
_KIMI = rf"\p{{Han}}+|(?:{_KIMI_WORDS})(?i:{_CONTRACTIONS})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_SEED = rf"{_WORDS}|\p{{N}}|{_SYMBOLS}|{_SPACES}"
_MINICPM5 = (r"\p{N}{1,3}", rf"{_WORDS}|\p{{N}}+|{_SYMBOLS}[\r\n]*|{_SPACES}")
_UFAKZEKA = rf"{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"

_THREE_DIGITS = "[0-9][0-9][0-9]"
_DEFAULT = (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

# DeepSeek lists its letters one by one: those that have a case, but for these ranges.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f\U00010570-\U000105bf"
    "\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
_LISTED_LETTERS = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}{chr(0x295)}&&[^{_UNLISTED}]]"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_LISTED_LETTERS}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_RULES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt jais trillion granite-docling": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), nfc=True),
    "stablelm2 megrez kormo f2llmv2 hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe": PreTokenizer(
        (_QWEN2,)
    ),
    "qwen35": PreTokenizer((_QWEN35,), nfc=True),
    "tekken pixtral": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o": PreTokenizer((_O200K,), whole_words=True),
    "llama4 kanana2 talkie minimax-m2": PreTokenizer((_O200K,)),
    "kimi-k2": PreTokenizer((_KIMI,), whole_words=True),
    "seed-coder": PreTokenizer((_SEED,)),
    "minicpm5": PreTokenizer(_MINICPM5, whole_words=True),
    "ufakzeka": PreTokenizer((_UFAKZEKA,)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "poro-chat bloom gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, r"\p{N}")),
    "falcon": PreTokenizer(_FALCON),
    "default": PreTokenizer(_DEFAULT),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
