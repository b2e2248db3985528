"""Exports all-MiniLM-L6-v2, ResNet-18 and Whisper-tiny to a folder, for `ordinary_models.py` and its test.

It needs torch and transformers. With --without-weights the folder is under a megabyte, for a machine
that has no network, and `load` draws each large tensor with the mean and spread of the real one.
"""

import argparse
import io
import warnings
from pathlib import Path

import numpy as np
import onnx

MINILM, RESNET, WHISPER = "Xenova/all-MiniLM-L6-v2", "microsoft/resnet-18", "openai/whisper-tiny"
NAMES = ["minilm", "resnet18", "whisper-encoder", "whisper-decoder"]
LARGEST_KEPT = 2048  # elements


def inputs_of(name, batch, dtype=np.float32):
    rng = np.random.default_rng(0)

    def noise(*shape):
        return rng.standard_normal((batch, *shape), np.float32).astype(dtype)

    if name == "minilm":
        ids = rng.integers(1000, 30000, (batch, 128))
        mask = np.int64(np.arange(128) < rng.integers(40, 128, (batch, 1)))
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    if name == "resnet18":
        return {"image": noise(3, 224, 224)}
    if name == "whisper-encoder":
        return {"features": noise(80, 3000)}
    return {"input_ids": rng.integers(50000, size=(batch, 32)), "audio": noise(1500, 384)}


def module_of(name, folder, pretrained):
    """The PyTorch model, which takes the values of `inputs_of` in order and gives one tensor."""
    import torch
    import transformers

    class Called(torch.nn.Module):
        def __init__(self, model, call):
            super().__init__()
            self.model, self.call = model, call

        def forward(self, *inputs):
            return self.call(self.model, *inputs)

    def decode(model, ids, audio):
        states = model.model.decoder(ids, torch.ones_like(ids), encoder_hidden_states=audio, use_cache=False)
        return model.proj_out(states[0])

    if name == "resnet18":
        resnet = transformers.ResNetForImageClassification
        config = transformers.ResNetConfig.from_json_file(folder / "resnet.json")
        return Called(
            resnet.from_pretrained(RESNET) if pretrained else resnet(config), lambda m, x: m(x)[0]
        ).eval()
    if name == "minilm":
        config = transformers.BertConfig.from_json_file(folder / "minilm.json")
        return Called(transformers.BertModel(config, add_pooling_layer=False), lambda m, *x: m(*x)[0]).eval()
    whisper = transformers.WhisperForConditionalGeneration
    config = transformers.WhisperConfig.from_json_file(folder / "whisper.json")
    model = whisper.from_pretrained(WHISPER) if pretrained else whisper(config)
    return Called(model, decode if name == "whisper-decoder" else lambda m, x: m.model.encoder(x)[0]).eval()


def trace(name, folder):
    import torch

    inputs, file = inputs_of(name, 2 if name == "resnet18" else 1), io.BytesIO()
    axes = {key: {0: "batch"} | ({1: "tokens"} if key == "input_ids" else {}) for key in inputs}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module_of(name, folder, pretrained=True),
            tuple(map(torch.from_numpy, inputs.values())),
            file,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def export(folder, weights=True):
    from huggingface_hub import hf_hub_download

    folder.mkdir(parents=True, exist_ok=True)
    for name, source in (("minilm", MINILM), ("resnet", RESNET), ("whisper", WHISPER)):
        (folder / f"{name}.json").write_bytes(Path(hf_hub_download(source, "config.json")).read_bytes())
    for name in NAMES:
        model = (
            onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")) if name == "minilm" else trace(name, folder)
        )
        if not weights:
            drop_weights(model)
        onnx.save(model, folder / f"{name}.onnx")


def drop_weights(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > LARGEST_KEPT:
            values = onnx.numpy_helper.to_array(tensor)
            tensor.doc_string = f"{values.mean()} {values.std()}"
            tensor.ClearField("raw_data")


def load(name, folder, dtype=np.float32):
    model, rng = onnx.load(folder / f"{name}.onnx"), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string and not tensor.raw_data:
            mean, spread = map(float, tensor.doc_string.split())
            tensor.raw_data = (rng.standard_normal(tensor.dims, np.float32) * spread + mean).tobytes()
    if dtype == np.float16:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        return convert_float_to_float16(model, op_block_list=[], disable_shape_infer=True)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--without-weights", action="store_true")
    arguments = parser.parse_args()
    export(arguments.folder, not arguments.without_weights)
