"""Small exports of common architectures, with random weights, and the forms in which people deploy them."""

import functools
import io
import warnings

import numpy as np
import onnx
import torch
import transformers
from torch import nn

TEXT = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = TEXT | {"intermediate_size": 96}
DECODER = ENCODER | {"num_key_value_heads": 2, "use_cache": False}
WHISPER = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 96}
WAVE = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}

# The class in transformers, its configuration, and the kind of its inputs.
PUBLISHED = {
    "bert": ("BertModel", ENCODER, "tokens"),
    "distilbert": ("DistilBertModel", TEXT | {"hidden_dim": 96}, "tokens"),
    "deberta": ("DebertaV2Model", ENCODER | {"relative_attention": True}, "tokens"),
    "gpt2": ("GPT2LMHeadModel", TEXT | {"use_cache": False}, "tokens"),
    "llama": ("LlamaForCausalLM", DECODER, "tokens"),
    "t5": ("T5EncoderModel", TEXT | {"d_kv": 16, "d_ff": 96}, "tokens"),
    "vit": ("ViTModel", ENCODER | {"image_size": 32, "patch_size": 8}, "image"),
    "resnet": ("ResNetForImageClassification", {"hidden_sizes": [32, 64], "depths": [1, 2]}, "image"),
    "convnext": ("ConvNextModel", {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}, "image"),
    "mobilenet": ("MobileNetV2Model", {"depth_multiplier": 0.25, "finegrained_output": False}, "image"),
    "whisper": ("WhisperModel", WHISPER | {"max_source_positions": 20, "decoder_layers": 0}, "spectrum"),
    "wav2vec2": ("Wav2Vec2Model", ENCODER | WAVE, "wave"),
}


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(99, 32), nn.Linear(48, 7)
        self.lstm = nn.LSTM(32, 24, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens, mask):
        return self.head(self.lstm(self.embed(tokens))[0] * mask[..., None]).log_softmax(-1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        down = [nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.LeakyReLU()]
        self.inner = nn.Sequential(*down, nn.ConvTranspose2d(32, 16, 2, 2), nn.Upsample(scale_factor=2))
        self.last = nn.Conv2d(32, 2, 1)

    def forward(self, image):
        skip = self.first(image)
        return self.last(torch.cat([skip, self.inner(skip)], 1)).sigmoid()


def perceptron():
    return nn.Sequential(nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


OTHERS = {"lstm": (Tagger, "tokens"), "unet": (UNet, "image"), "perceptron": (perceptron, "wave")}
NAMES = [*PUBLISHED, *OTHERS]


def inputs_of(name, batch=2):
    rng, kind = np.random.default_rng(batch), (PUBLISHED | OTHERS)[name][-1]
    if kind == "tokens":
        mask = np.int64(np.arange(12) < 12 - 2 * np.arange(batch)[:, None])
        return {"input_ids": rng.integers(3, 99, (batch, 12)), "attention_mask": mask}
    key, shape = {
        "image": ("pixel_values", (3, 32, 32)),
        "spectrum": ("input_features", (80, 40)),
        "wave": ("input_values", (400,)),
    }[kind]
    return {key: rng.standard_normal((batch, *shape), np.float32)}


def module_of(name):
    if name in OTHERS:
        return OTHERS[name][0]()
    class_name, settings, _ = PUBLISHED[name]
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**settings, attn_implementation="eager"))
    for layer in model.modules():  # the usual start lets the signal fade through a deep network
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return FirstOutput(model.encoder if name == "whisper" else model, list(inputs_of(name)))


@functools.cache
def exported(name):
    torch.manual_seed(0)
    inputs, file = inputs_of(name), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module_of(name).eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            file,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes={key: {0: "batch"} for key in inputs},
            opset_version=17,
            dynamo=False,
        )
    return file.getvalue()


def deployed(name, form, folder):
    """The path of a model as it was exported, or after one of ONNX Runtime's own tools."""
    from onnxruntime import quantization
    from onnxruntime.transformers import float16, optimizer

    plain, path = folder / "plain.onnx", folder / f"{form}.onnx"
    plain.write_bytes(exported(name))
    if form == "dynamic":
        quantization.quantize_dynamic(plain, path, weight_type=quantization.QuantType.QUInt8)
    elif form == "static":

        class Samples(quantization.CalibrationDataReader):
            samples = iter([inputs_of(name)])

            def get_next(self):
                return next(self.samples, None)

        quantization.quantize_static(plain, path, Samples())
    elif form == "half":
        onnx.save(float16.convert_float_to_float16(onnx.load(plain), keep_io_types=True), path)
    elif form == "fused":
        optimizer.optimize_model(str(plain), "bert", 4, 64, opt_level=0).save_model_to_file(str(path))
    return path
