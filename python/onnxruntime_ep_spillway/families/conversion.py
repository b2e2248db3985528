"""Describes a safetensors model in GGUF's terms, by what its family says."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from ..errors import SpillwayError
from ..sources.checkpoint import Checkpoint, Source, expert_half, stack, stored_tensors
from ..sources.checks import Fields, blaming, require
from ..sources.gguf_file import FLOAT32, Tensor
from ..sources.json_files import read_json
from . import registry
from .family import COMMON_NAMES, Family, Tensors
from .header import ANY_TARGET
from .settings import Keys, Settings, llama3_divisors, rope_parameters

_OUTER_KEYS = ("quantization_config", "tie_word_embeddings")  # of a model that also sees, beside its text's
_OUTSIDE_BLOCKS = {
    "token_embd": r"model\.(embed_tokens|embeddings)",
    "output_norm": r"model\.(norm|norm_f)",
    "output": r"lm_head",
}
_WITHOUT_SUFFIX = (".ssm_a", ".ssm_d")
_COPIES = (".embed_tokens.weight", ".shared_head.head.weight")  # of the model's, in a block for prediction
_UNNEEDED = re.compile(  # for images and sound, or derived
    r"model\.(visual|vision_tower|audio_tower|embed_vision|embed_audio)\..*|.*rotary_emb\.inv_freq"
)


def read_settings(folder: Path) -> tuple[Family, Settings, Keys]:
    """From config.json, which needs no other file."""
    values = read_json(folder / "config.json")
    require(
        not (folder / "hadamard_packing.json").exists(),
        "weights with a Hadamard transform folded in (hadamard_packing.json) are not supported",
    )
    with blaming("config.json"):
        kind, known = Fields(values).get("model_type", str), registry.BY_MODEL_TYPE
        if f"{kind}_text" in known:  # only the text model is converted
            kind = f"{kind}_text"
            outer = {key: values[key] for key in _OUTER_KEYS if key in values}
            values = Fields(values).get("text_config", dict) | {"model_type": kind} | outer
        require(kind in known, f"model_type '{kind:.80}' is not supported; {', '.join(known)} are")
        config = Settings({**known[kind].defaults.get(kind, {}), **values})
        return known[kind], config, known[kind].describe(config)


def _patterns(family: Family) -> dict[str, re.Pattern[str]]:
    """By GGUF's name, in the order of the output."""
    in_blocks = {**family.names, **COMMON_NAMES, **family.names}
    names = _OUTSIDE_BLOCKS | {
        f"blk.{{layer}}.{name}": rf"model\.layers\.(?P<layer>\d{{1,9}})\.{pattern}"
        for name, pattern in in_blocks.items()
    }
    return {name: re.compile(rf"{pattern}(\.weight|(?P<bias>[._]bias))?") for name, pattern in names.items()}


def _uniform(name: str) -> str:
    name = name.replace(".block_sparse_moe.", ".mlp.").replace(".language_model.", ".")
    return re.sub(r"^backbone\.", "model.", name)


def _split_off_prediction(stored: Tensors, config: Settings, layers: int) -> tuple[Tensors, Tensors]:
    """The model's own tensors; and those of its first block for multi-token prediction, as the next layer's.

    That block is stored under `mtp`, or is numbered after the model's own.
    """
    count = config.count("num_nextn_predict_layers", 0, least=0, most=64)
    prefixes = ("mtp.", *(f"model.layers.{layer}." for layer in range(layers, layers + count)))
    own, block, first = {}, {}, f"model.layers.{layers}."
    for name, source in stored.items():
        if not name.startswith(prefixes):
            own[name] = source
            continue
        name = re.sub(r"^mtp\.(layers\.0\.|(?!layers\.))", first, name)
        if name.startswith(first) and not name.endswith(_COPIES):
            block[name] = source
    return own, block


def with_one_more_layer(keys: Keys) -> Keys:
    """The block for prediction has attention."""
    keys = keys | {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    for key, of_attention in {"recurrent_layers": min, "compress_ratios": max, "head_count_kv": max}.items():
        if isinstance(by_layer := keys.get(f"attention.{key}"), list):
            keys[f"attention.{key}"] = [*by_layer, of_attention(by_layer)]
    return keys


def _renamed(stored: Tensors, family: Family) -> Tensors:
    """Experts that are stored one by one become one tensor."""
    patterns = _patterns(family)
    groups: dict[tuple[int, bool, int, str], dict[int, Source]] = {}
    for original, source in stored.items():
        matches = [
            (n, name, m) for n, (name, p) in enumerate(patterns.items()) if (m := p.fullmatch(original))
        ]
        require(matches, f"tensor {original} is not supported")
        order, name, match = matches[0]
        parts = match.groupdict()
        layer, bias = int(parts.get("layer", -1)), bool(parts["bias"])
        name = name.format(layer=layer) + (
            ".bias" if bias else "" if name.endswith(_WITHOUT_SUFFIX) else ".weight"
        )
        groups.setdefault((layer, bias, order, name), {})[int(parts.get("expert") or -1)] = source
    return {
        name: group[-1] if group.keys() == {-1} else stack(name, group)
        for (*_, name), group in sorted(groups.items())
    }


def _with_gate_and_up_apart(tensors: Tensors) -> Tensors:
    result = {}
    for name, source in tensors.items():
        if ".ffn_gate_up_exps." in name and len(source.shape) > 1 and source.shape[1] % 2 == 0:
            result[name.replace("gate_up", "gate")] = expert_half(source, 0)
            result[name.replace("gate_up", "up")] = expert_half(source, 1)
        else:
            result[name] = source
    return result


def describe_checkpoint(folder: Path) -> Checkpoint:
    """All but the tokenizer. The result has passed the checks of a GGUF file."""
    family, config, keys = read_settings(folder)
    stored = {
        _uniform(name): each for name, each in stored_tensors(folder).items() if not _UNNEEDED.fullmatch(name)
    }
    own, block = _split_off_prediction(stored, config, keys["block_count"])
    model = _describe(family, config, keys, own, folder)
    if block and family.predicts:
        try:
            return _describe(family, config, with_one_more_layer(keys), own | block, folder)
        except SpillwayError as error:
            logging.getLogger(__name__).warning("The layer for multi-token prediction is left out: %s", error)
    return model


def _describe(family: Family, config: Settings, keys: Keys, stored: Tensors, folder: Path) -> Checkpoint:
    stored = dict(stored)
    odd_tensors, more_keys = family.take_apart(stored)
    keys = keys | more_keys
    tensors = _with_gate_and_up_apart(family.arrange(_renamed(stored, family) | odd_tensors, Fields(keys)))
    tensors |= family.derive(config)
    tied = config.get("tie_word_embeddings", bool, False)
    require(
        tied or "output.weight" in tensors, "tensor lm_head.weight is missing, and embeddings are not tied"
    )
    require("output.bias" not in tensors, "tensor lm_head.bias is not supported")
    rope, kind, base = rope_parameters(config)
    if kind == "llama3":
        divisors = llama3_divisors(config, rope, base, keys["rope.dimension_count"])
        rope.refuse_unread({"partial_rotary_factor": (1,)})
        tensors["rope_freqs.weight"] = Source(divisors.shape, lambda: iter([divisors]))

    name = family.architectures[config.model_type]
    metadata = {"general.architecture": name} | {f"{name}.{key}": value for key, value in keys.items()}
    shapes = {key: Tensor(key, FLOAT32, source.shape, folder, 0) for key, source in tensors.items()}
    registry.build(
        metadata, shapes, replace(ANY_TARGET, drafter="mtp" if "nextn_predict_layers" in keys else None)
    )
    return Checkpoint(metadata, tensors)
