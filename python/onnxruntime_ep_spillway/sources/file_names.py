"""Tells, from the names in a folder or a hub repository, which files make up the model that is meant."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..errors import SpillwayError
from .checks import Fields, blaming, require
from .json_files import read_json

EXPORT_CONFIG = "genai_config.json"
SHARD_SUFFIX = re.compile(r"-(\d{5})(-of-(\d{5})\.gguf)$", re.IGNORECASE)
TIKTOKEN = "tiktoken.model"  # Kimi's, in place of tokenizer.json
_INDEX = "model.safetensors.index.json"
_DESCRIPTIONS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    rf"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja|{re.escape(_INDEX)}"
    rf"|{re.escape(TIKTOKEN)}"
)

# A weight type, such as Q4_K_M, IQ2_XS, BF16 or MXFP4_MOE.
_TYPE = r"(?<![a-z0-9])([it]?q\d|b?fp?(16|32)|(mx|nv)fp4)(_[a-z0-9]{1,3}(?![a-z0-9]))*"
# Files that publishers put beside a model, and that are none themselves.
_COMPANION = re.compile(
    rf"""
    mmproj[^/]*$                                         # a projector for images
    | (^|/)(?-i:mtp|dflash|dspark|eagle3|lora|adapter)[-._]  # a head for drafts, or an adapter
    | (^|/)(mtp|dflash|dspark|eagle3|lora|adapter)/      # a folder of those
    | (^|/)ggml-vocab- | (^|[-._/])vocab\.gguf$          # a tokenizer alone
    | (^|/)imatrix[^/]*$ | \.imatrix\.gguf$              # an importance matrix,
    | (^|/)(?![^/]*q\d_)[^/]*imatrix(?!.*{_TYPE})[^/]*$  # which a quantized model's name may mention too
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Elsewhere in a name, these may be the model's own words. They mark a companion when added to another's name.
_COMPANION_WORD = re.compile(r"mtp|(?i:dflash|dspark|eagle\d?|draft|lora|adapter|vocab)")
# Editions of one model and type: Unsloth's, one made with an importance matrix, one with its MTP layers.
_EDITION_WORDS = {"ud", "i", "i1", "imat", "imatrix", "mtp"}
_RAW_PART = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z])$", re.IGNORECASE)


def shard_name(name: str, number: int) -> str:
    return SHARD_SUFFIX.sub(rf"-{number:05}\2", name)


def names_in(folder: Path) -> list[str]:
    """The files in the folder and one level below. A broken link counts, since it names a missing file."""
    paths = [*folder.iterdir(), *folder.glob("*/*")]
    # Path.is_dir fails on a link to where one may not look.
    return [str(path.relative_to(folder)) for path in paths if not os.path.isdir(path)]  # noqa: PTH112


def _visible(names: Collection[str]) -> list[str]:
    """Leaves out hidden files, such as the `._NAME` that macOS puts beside each file."""
    return sorted(name for name in names if not re.search(r"(^|/)\.", name))


def description_names(names: Collection[str]) -> list[str]:
    """What conversion reads besides the weights."""
    return [name for name in _visible(names) if _DESCRIPTIONS.fullmatch(name)]


def _unindexed_weights(names: Collection[str]) -> list[str]:
    """Mistral publishes the weights a second time, in its own layout, as `consolidated`."""
    files = [name for name in _visible(names) if re.fullmatch(r"(?i)[^/]+\.safetensors", name)]
    usual = [name for name in files if name.lower().startswith("model")]
    return usual or [name for name in files if not name.lower().startswith(("consolidated", "adapter"))]


def weight_names(folder: Path, names: Collection[str]) -> list[str]:
    """The safetensors files of the model. If `names` has an index, it must be in `folder`."""
    if _INDEX not in names:
        return _unindexed_weights(names)
    index = Fields(read_json(folder / _INDEX))
    with blaming(_INDEX):
        return sorted({str(name) for name in index.get("weight_map", dict).values()})


def _stem(name: str) -> str:
    """Without the shard's number and `.gguf`, which some have twice: `X.Q8_0.gguf-00001-of-00002.gguf`."""
    return re.sub(r"(?i)\.gguf$", "", SHARD_SUFFIX.sub("", name))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text))


def _without_companions(files: list[str]) -> list[str]:
    files = [name for name in files if not _COMPANION.search(name)]
    words = {name: _words(re.sub(_TYPE, "", _stem(Path(name).name), flags=re.IGNORECASE)) for name in files}

    def goes_with(name: str, model: str) -> bool:
        title = {word for word in words[model] if word.lower() not in _EDITION_WORDS}
        added = words[name] - words[model]
        return title <= words[name] and any(_COMPANION_WORD.fullmatch(word) for word in added)

    return [name for name in files if not any(goes_with(name, model) for model in files)]


def _plainest(models: list[str]) -> list[str]:
    """Of a model's editions, the one without such a word; and one file rather than the same in shards."""
    words = {name: _words(_stem(name).lower()) for name in models}
    rank = {name: (len(words[name] & _EDITION_WORDS), bool(SHARD_SUFFIX.search(name))) for name in models}

    def beats(one: str, other: str) -> bool:
        return rank[one] < rank[other] and (words[one] ^ words[other]) <= _EDITION_WORDS

    return [name for name in models if not any(beats(other, name) for other in models)]


def _named(files: list[str], wanted: str) -> list[str]:
    """By a whole name: with the folder before without it, and in the same letter case before any."""
    for spell in (str, str.lower, lambda stem: Path(stem).name.lower()):
        if found := [name for name in files if spell(_stem(name)) == spell(_stem(wanted))]:
            return found
    return []


def _of_type(models: list[str], quant: str) -> list[str]:
    """The type ends the name. Failing that, other words may follow it, but no other type."""
    for rest in ("$", rf"[-./ ](?!.*{_TYPE})"):
        pattern = re.compile(rf"(^|[-._/ ]){re.escape(quant)}{rest}", re.IGNORECASE)
        if found := [name for name in models if pattern.search(_stem(name))]:
            return found
    return []


def _shards(first: str) -> list[str]:
    split = SHARD_SUFFIX.search(first)
    return [first, *(shard_name(first, number) for number in range(2, int(split[3]) + 1 if split else 0))]


def _first_shards(names: Collection[str]) -> list[str]:
    return sorted({shard_name(name, 1) for name in _visible(names) if name.lower().endswith(".gguf")})


def gguf_models(names: Collection[str]) -> list[str]:
    """The first shard of each."""
    return _without_companions(_first_shards(names))


def choose_gguf(names: Collection[str], quant: str) -> list[str]:
    """All shards of the GGUF model that is meant, present or not; nothing if the safetensors model is.

    A `quant` that ends with a slash is a folder.
    """
    if quant.endswith("/"):
        names = [name for name in names if name.startswith(quant)]
        require(_first_shards(names), f"has no GGUF file in {quant}")
        quant = ""
    files = _first_shards(names)
    models = _without_companions(files)
    matches = _plainest((_named(files, quant) or _of_type(models, quant)) if quant else models)
    convertible = "config.json" in names and (_INDEX in names or _unindexed_weights(names))
    if convertible and not (quant and matches):
        return []
    if not matches:
        parts = [name for name in sorted(names) if _RAW_PART.search(name) and quant.lower() in name.lower()]
        require(not parts, f"{', '.join(parts)} are pieces of a file; join them with cat, and run the result")
        require(
            files or EXPORT_CONFIG not in names,
            "is an onnxruntime-genai export, which only run, serve, perplexity and bench take, "
            "as a local folder",
        )
        require(files, "holds neither a GGUF file nor config.json with safetensors weights")
        require(models, f"holds no model, only files that go with one: {', '.join(files)}")
    require(matches, f"no GGUF file is {quant}; there are {', '.join(models)}")
    require(len(matches) == 1, f"add :QUANT with one of these names, or its end: {', '.join(matches)}")
    return _shards(matches[0])


def shortest_choice(names: Collection[str], first: str) -> str:
    """What to put after the colon to choose this model: its type if that is enough, or else its name."""
    for kind in re.finditer(rf"(UD-)?{_TYPE}", Path(first).name, re.IGNORECASE):
        with suppress(SpillwayError):
            if choose_gguf(names, kind[0])[:1] == [first]:
                return kind[0]
    return first


def choose_prediction_file(names: Collection[str], model: str) -> str | None:
    """The file with this model's layer for multi-token prediction: `mtp-` and its name, of any type.

    The model's own type comes first, and then the one with the fewest bits.
    """

    def title(name: str) -> set[str]:
        return _words(re.sub(_TYPE, "", _stem(Path(name).name).lower())) - _EDITION_WORDS - {"shared"}

    def weight_type(name: str) -> str:
        found = re.search(_TYPE, Path(name).name.lower())
        return found[0] if found else ""

    def rank(name: str) -> tuple[bool, int, str]:
        bits = re.search(r"\d+", weight_type(name))
        return weight_type(name) != weight_type(model), int(bits[0]) if bits else 32, name

    marked = [name for name in _first_shards(names) if re.search(r"(?i)(^|/)mtp[-/]", name) and name != model]
    return min((name for name in marked if title(name) == title(model)), key=rank, default=None)


def find_prediction_file(model: Path) -> Path | None:
    """Beside the model, or in a folder `MTP` there. If its folder is named for its type, also above."""
    in_own_folder = re.fullmatch(rf"(ud-)?{_TYPE}", model.parent.name.lower())
    for folder in (model.parent, model.parent.parent)[: 2 if in_own_folder else 1]:
        paths = [*folder.glob("[mM][tT][pP]-*"), *folder.glob("[mM][tT][pP]/*")]
        names = [str(path.relative_to(folder)) for path in paths]
        if name := choose_prediction_file(names, str(model.relative_to(folder))):
            return folder / name
    return None
