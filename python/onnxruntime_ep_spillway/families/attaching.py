"""Joins a model with a drafter that reads its insides. One that does not fit is refused, naming the cause."""

from dataclasses import replace

from ..graph.interface import Attached
from ..sources.checks import Fields, require
from ..sources.gguf_file import GgufFile
from ..sources.writers import standardize
from . import dflash, registry
from .header import Header, check_file, standardize_model

_COUNT = "nextn_predict_layers"
# In these, a file with the layer for prediction alone must agree with the model.
_SHARED_KEYS = ("embedding_length", "attention.head_count", "expert_count", "rope.freq_base")


def _keys(file: Header | GgufFile) -> Fields:
    return Fields(file.metadata, f"{file.metadata.get('general.architecture')}.")


def _own_layers(keys: Fields) -> int:
    return keys.count("block_count") - keys.count(_COUNT, 0, least=0)


def _has_layer(file: Header | GgufFile, layer: int) -> bool:
    return any(name.startswith(f"blk.{layer}.") for name in file.tensors)


def can_predict(model: Header) -> bool:
    """Whether its family can draft with a layer for multi-token prediction."""
    return registry.BY_ARCHITECTURE[str(model.metadata["general.architecture"])].predicts


def has_prediction_layer(model: Header) -> bool:
    return _has_layer(model, _own_layers(_keys(model)))


def is_attachable(file: GgufFile) -> bool:
    """Whether it is a DFlash drafter, or holds only a layer for prediction."""
    is_dflash = file.metadata.get("general.architecture") == dflash.ARCHITECTURE
    return is_dflash or (_COUNT in _keys(file) and not _has_layer(file, 0))


def _joined(model: Header, file: GgufFile, kind: Attached) -> Header:
    check_file(file, kind)
    return replace(model, metadata=file.metadata, tensors=file.tensors, drafter=kind)


def with_own_prediction(model: Header) -> Header:
    return _joined(model, GgufFile(model.metadata, model.tensors), "mtp")


def with_drafter(model: Header, drafter: GgufFile) -> Header:
    """`drafter` must be attachable."""
    if drafter.metadata["general.architecture"] == dflash.ARCHITECTURE:
        return _with_dflash(model, standardize(drafter, {dflash.ARCHITECTURE: dflash.OWN_KEYS}))
    return _with_prediction_file(model, standardize_model(drafter))


def _with_dflash(model: Header, drafter: GgufFile) -> Header:
    prefix = f"{dflash.ARCHITECTURE}."
    keys = {key: value for key, value in drafter.metadata.items() if key.startswith(prefix)}
    keys[f"{prefix}mask_token"] = Fields(drafter.metadata).count("tokenizer.ggml.mask_token_id", least=0)
    renamed = (replace(tensor, name=dflash.PREFIX + name) for name, tensor in drafter.tensors.items())
    tensors = model.tensors | {tensor.name: tensor for tensor in renamed}
    return _joined(model, GgufFile(model.metadata | keys, tensors), "dflash")


def _with_prediction_file(model: Header, file: GgufFile) -> Header:
    name, theirs_name = (each.metadata["general.architecture"] for each in (model, file))
    require(theirs_name == name, f"it is for the architecture {theirs_name}, but the model is {name}")
    require(can_predict(model), f"multi-token prediction is not supported for {name}")
    layers, theirs = _own_layers(_keys(model)), _own_layers(_keys(file))
    require(theirs == layers, f"it follows {theirs} layers, but the model has {layers}")
    for key in (f"{name}.{key}" for key in _SHARED_KEYS):
        ours, given = model.metadata.get(key), file.metadata.get(key)
        require(given == ours, f"its {key} is {given!r:.80}, but the model's is {ours!r:.80}")

    block = f"blk.{layers}."
    tensors = {key: tensor for key, tensor in model.tensors.items() if not key.startswith(block)}
    tensors |= {key: tensor for key, tensor in file.tensors.items() if key.startswith(block)}
    count = max(_keys(model).count(_COUNT, 0, least=0), 1)
    keys = {f"{name}.block_count": layers + count, f"{name}.{_COUNT}": count}
    return _joined(model, GgufFile(model.metadata | keys, tensors), "mtp")
