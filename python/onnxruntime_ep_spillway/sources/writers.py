"""Brings the GGUF files of llama.cpp, Ollama and our converter to one form.

What cannot change a logit is dropped here. The family then refuses whatever is left and not understood.
"""

import fnmatch
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from gguf import MODEL_ARCH_NAMES

from .checks import Fields, require
from .gguf_file import GgufFile, Tensor


def _any_of(*wildcards: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, wildcards)))


# By general.type or general.architecture.
_COMPANIONS = {
    "adapter": "an adapter (LoRA), not a model; merge it into its base model first",
    "controlvector": "a control vector, not a model",
    "dflash": "a drafter, not a model; give it with --draft, beside the model that it was made for",
    "imatrix": "an importance matrix for quantizing, not a model",
    **dict.fromkeys(("clip", "mmproj", "projector"), "a projector for images or sound, not a language model"),
}

# The first words of keys that configure no decoder. No reader looks under another architecture's name.
_OTHER_NAMESPACES = {
    *("general", "tokenizer", "split", "quantize", "imatrix", "training", "provenance"),
    *("bartowski", "huggingface", "lmstudio", "mergekit", "mradermacher", "nicoboss", "ollama", "unsloth"),
    *MODEL_ARCH_NAMES.values(),
}
# The last words of keys under which any publisher may leave a line of text.
_CREDIT = re.compile(
    r"[._](author|by|comment|commit|contact|date|description|license|notes?|sha256|timestamp|url)$"
)

# Under the architecture's name.
_IRRELEVANT_KEYS = _any_of(
    # For embeddings and classifiers.
    *("pooling_type", "embedding_length_out", "classifier.*", "decision.*"),
    # For images. Text has the same position on each axis of the rotary sections.
    *("vision.*", "mm.*", "*_token_id", "*deepstack*", "*mrope_*", "rope.dimension_sections"),
    # The tensors tell these.
    *("attention.head_dim", "expert_shared_count", "leading_dense_block_count", "vocab_size"),
    # Neither llama.cpp nor transformers reads these for our architectures.
    *("attention.layer_norm_epsilon", "rope.scaling.yarn_ext_factor"),
    # llama.cpp fills this from either of two settings with opposite effects, and then does not read it.
    "rope.scaling.yarn_attn_factor",
)
# llama.cpp reads these for few architectures, or for none.
_SELDOM_READ_KEYS = _any_of(
    *("attention.sliding_window*", "*_swa", "expert_weights_norm"),
    *("rope.scaling.yarn_truncate", "rope.scaling.yarn_beta_*", "rope.scaling.yarn_log_multiplier", "ssm.*"),
)
# Those among them that our converter writes for any architecture.
_OUR_KEYS = _any_of(
    "attention.sliding_window",
    "expert_weights_norm",
    "rope.scaling.yarn_truncate",
    "rope.scaling.yarn_beta_*",
)

# Vision towers, draft layers and classifiers; and scales for activations and caches, which stay unquantized.
_IRRELEVANT_TENSORS = _any_of(
    *("v.*", "mm.*", "mtp.*", "cls.*"), *("*.input_scale", "*.attn_k.k_scale", "*.attn_v.v_scale")
)
_ONE_EXPERT = re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.\d+\.weight")


def _require_model(file: GgufFile, architectures: Collection[str]) -> None:
    for key in ("general.type", "general.architecture"):
        kind = Fields(file.metadata).get(key, str, "")
        require(kind not in _COMPANIONS or kind in architectures, f"this file is {_COMPANIONS.get(kind)}")
    require(file.tensors, "this file holds no tensors")
    for name in file.tensors:
        require(
            not _ONE_EXPERT.fullmatch(name),
            f"this file has the old layout with a tensor for each expert, such as {name}; "
            "convert the model again, or download a newer file",
        )


def _renamed(tensors: dict[str, Tensor], pattern: str, replacement: str) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for old, tensor in tensors.items():
        new = re.sub(pattern, replacement, old)
        require(new not in result, f"tensor {new} appears under two names")
        result[new] = replace(tensor, name=new)
    return result


def _with_architecture(file: GgufFile, name: str) -> GgufFile:
    """For a file that spells it otherwise."""
    old = re.escape(file.metadata["general.architecture"])
    metadata = {re.sub(rf"^{old}\.", f"{name}.", key): value for key, value in file.metadata.items()}
    return GgufFile(metadata | {"general.architecture": name}, file.tensors)


def _from_ollamas_gpt_oss(file: GgufFile) -> GgufFile:
    """Its engine knew the kind of rotary scaling and the pre-tokenizer without being told."""
    require(
        "blk.0.ffn_gate_up_exps.weight" not in file.tensors,
        "this file has Ollama's first layout, whose ffn_gate_up_exps alternates rows; download a newer file",
    )
    metadata: dict[str, Any] = {"gpt-oss.rope.scaling.type": "yarn"}
    metadata |= _with_architecture(file, "gpt-oss").metadata | {"tokenizer.ggml.pre": "gpt-4o"}
    tensors = _renamed(file.tensors, r"\.attn_out\.", ".attn_output.")
    tensors = _renamed(tensors, r"\.attn_sinks$", ".attn_sinks.weight")
    return GgufFile(metadata, _renamed(tensors, r"\.ffn_norm\.", ".post_attention_norm."))


def _is_our_conversion(metadata: dict[str, Any], keys: dict[str, Any]) -> bool:
    """Only our converter begins with the rotary keys: llama.cpp's begin with sizes, and Ollama's sorts them.

    llama-quantize and gguf-split keep the order.
    """
    return list(keys)[:2] == ["rope.freq_base", "rope.dimension_count"] and "general.type" not in metadata


def _is_read(key: str, own_keys: tuple[str, ...], ours: bool) -> bool:
    """A published file was tried with llama.cpp, so it runs without the settings that llama.cpp skips."""
    if any(fnmatch.fnmatchcase(key, own) for own in own_keys):
        return True
    if _SELDOM_READ_KEYS.match(key):
        return bool(ours and _OUR_KEYS.match(key))
    return not _IRRELEVANT_KEYS.match(key)


def _standard_keys(keys: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """From the ways in which Ollama and early converters say things, or leave them out."""
    keys = dict(keys)
    if "norm_top_k_prob" in keys:
        keys["expert_weights_norm"] = keys.pop("norm_top_k_prob")
    if bank := tensors.get("blk.0.ffn_down_exps.weight"):
        keys.setdefault("expert_feed_forward_length", bank.shape[-1])
    by_layer = keys.get("attention.head_count_kv")
    hybrid = any(key.startswith("ssm.") for key in keys)
    if hybrid and isinstance(by_layer, list) and 0 in by_layer:
        keys.setdefault("attention.recurrent_layers", [not heads for heads in by_layer])
    return keys


def standardize(file: GgufFile, architectures: Mapping[str, tuple[str, ...]]) -> GgufFile:
    """`architectures` has, for each that is supported, the seldom read keys that llama.cpp reads for it."""
    _require_model(file, architectures)
    if file.metadata.get("general.architecture") == "gptoss":
        file = _from_ollamas_gpt_oss(file)
    if file.metadata.get("general.architecture") == "glm5next":
        file = _with_architecture(file, "glm5-next")
    name = Fields(file.metadata).get("general.architecture", str)
    require(
        name in architectures, f"architecture '{name:.80}' is not supported; {', '.join(architectures)} are"
    )
    prefix, namespaces = f"{name}.", _OTHER_NAMESPACES.union(architectures)

    keys, metadata = {}, {}
    for key, value in file.metadata.items():
        if not key.startswith(prefix) and key.split(".")[0].lower() in namespaces:
            metadata[key] = value
        elif not (isinstance(value, str) and _CREDIT.search(key)):
            require(key.startswith(prefix), f"{key} = {value!r:.80} is not supported")
            keys[key.removeprefix(prefix)] = value

    ours = _is_our_conversion(metadata, keys)
    keys = {key: value for key, value in keys.items() if _is_read(key, architectures[name], ours)}
    tensors = {key: tensor for key, tensor in file.tensors.items() if not _IRRELEVANT_TENSORS.match(key)}
    tensors = _renamed(tensors, r"\.ssm_dt$", ".ssm_dt.bias")
    keys = _standard_keys(keys, tensors)
    if name == "deepseek4" and not any(".nextn." in key for key in tensors):
        keys.pop("nextn_predict_layers", None)  # some files name a layer that they neither hold nor count
    return GgufFile(metadata | {prefix + key: value for key, value in keys.items()}, tensors)
