"""Tiny drafters that read a model's insides, with references in float64, and a way to watch ours."""

import copy
import functools
import json
import shutil
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from onnxruntime_ep_spillway._opening import convert
from onnxruntime_ep_spillway.engine.attached_drafters import BlockDrafter, ChainDrafter
from support.tiny_models import VOCABULARY, as_tensor, load_gguf, save_gguf, tiny

_QWEN_NAMES = {
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
}


def _in_float64(name):
    model = copy.deepcopy(tiny(name).reference).double()
    model.set_experts_implementation("eager")
    return model


def _run_watching(model, tokens, modules):
    """For each module, the arguments that it is called with."""
    import torch

    calls = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda m, *arguments: calls.__setitem__(m, arguments), with_kwargs=True
        )
        for module in modules
    ]
    with torch.no_grad():
        model(torch.tensor([tokens]), use_cache=False, logits_to_keep=0)
    for hook in hooks:
        hook.remove()
    return [calls[module] for module in modules]


class Predicting:
    """A tiny model with transformers' layer for multi-token prediction, stored as its family publishes it."""

    def __init__(self, name):
        import torch
        from transformers import modeling_layers

        self.model = _in_float64(name)
        base, config = self.model.model, self.model.config
        self._like = [layer for layer in base.layers if hasattr(layer, "self_attn")][-1]
        self._mixer = getattr(base, "hyper_connection_mixer", None)
        block = copy.deepcopy(self._like)
        norm = next(type(module) for key, module in block.named_modules() if key.endswith("norm"))
        if self._mixer:
            mixer = copy.deepcopy(self._mixer)
            self.layer = modeling_layers.MtpLayerHC(config, lambda *_: block, norm, lambda *_, **__: mixer, 0)
        else:
            self.layer = modeling_layers.MtpLayer(config, lambda *_: block, norm, 0)
        torch.manual_seed(0)
        for key, values in self.layer.double().requires_grad_(False).named_parameters():
            if key.startswith(("mtp_block", "hyper")):  # other numbers of the same size
                values.copy_(values.flatten()[torch.randperm(values.numel())].view_as(values))
            else:
                values.copy_((values + torch.randn_like(values) * values.shape[-1] ** -0.5).float())

        self.folder = shutil.copytree(tiny(name).folder, tiny(name).folder.with_name(f"{name}-predicting"))
        self._save(name.startswith("qwen"), len(base.layers))
        self.gguf = self.folder.with_suffix(".gguf")
        convert(self.folder, self.gguf, "F32")

    def _save(self, as_qwen, layers):
        tensors = {}
        for key, values in self.layer.state_dict().items():
            first, _, rest = key.partition(".")
            own = key.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
            key = f"mtp.{_QWEN_NAMES.get(first, first)}.{rest}" if as_qwen else f"model.layers.{layers}.{own}"
            tensors[key] = values.float().numpy()
        save_file(tensors, self.folder / "model-mtp.safetensors")
        index, config = self.folder / "model.safetensors.index.json", self.folder / "config.json"
        listing = json.loads(index.read_text())
        listing["weight_map"] |= dict.fromkeys(tensors, "model-mtp.safetensors")
        index.write_text(json.dumps(listing))
        count = {"mtp_num_hidden_layers" if as_qwen else "num_nextn_predict_layers": 1}
        config.write_text(json.dumps(json.loads(config.read_text()) | count))

    def expected(self, text, guesses):
        """The logits from which each of `guesses` is drawn, after the text and the guesses before it."""
        import torch

        (((hidden,), _),) = _run_watching(self.model, text[:-1], [self._mixer or self.model.lm_head])
        previous, logits = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], dim=1), []
        streams = []
        hook = self.layer.mtp_block.register_forward_hook(lambda *call: streams.append(call[2]))
        for depth in range(len(guesses)):
            tokens = text + guesses[:depth]
            ((_, given),) = _run_watching(self.model, tokens, [self._like])
            given = {key: given.get(key) for key in ("position_embeddings", "attention_mask", "position_ids")}
            with torch.no_grad():
                embeddings = self.model.model.embed_tokens(torch.tensor([tokens]))
                last = self.layer(embeddings, previous, cache=None, **given)[:, -1:]
                logits.append(self.model.lm_head(last)[0, 0].numpy())
            previous = torch.cat([previous, streams[-1][:, -1:] if self._mixer else last], dim=1)
        hook.remove()
        return np.array(logits)


predicting = functools.cache(Predicting)


@functools.cache
def with_prediction_block(name):
    """Where transformers has no such layer: a GGUF file with a shuffled copy of the last block."""
    metadata, tensors = load_gguf(tiny(name).gguf)
    prefix, random = metadata["general.architecture"], np.random.default_rng(0)
    layers, width = metadata[f"{prefix}.block_count"], metadata[f"{prefix}.embedding_length"]
    metadata |= {f"{prefix}.block_count": layers + 1, f"{prefix}.nextn_predict_layers": 1}
    by_layer, value, left_out = {
        "deepseek4": ("attention.compress_ratios", 0, ("compressor", "indexer")),
        "glm5": ("attention.head_count_kv", 1, ("hc_",)),
    }[name]
    metadata[f"{prefix}.{by_layer}"].append(value)
    last = {
        key.removeprefix(f"blk.{layers - 1}."): each[2]
        for key, each in tensors.items()
        if f"blk.{layers - 1}." in key
    }
    block = {
        key: random.permutation(values.ravel()).reshape(values.shape)
        for key, values in last.items()
        if not any(word in key for word in left_out)
    }
    block |= {
        f"nextn.{part}.weight": random.normal(1, 0.2, width)
        for part in ("enorm", "hnorm", "shared_head_norm")
    }
    block["nextn.eh_proj.weight"] = random.normal(0, (2 * width) ** -0.5, (width, 2 * width))
    tensors |= {f"blk.{layers}.{key}": as_tensor(values) for key, values in block.items()}
    return save_gguf(tiny(name).gguf.with_name(f"{name}-predicting.gguf"), metadata, tensors)


def split_off_prediction(name, folder, model="X-F32.gguf", own="mtp-X-F32.gguf", **changes):
    """The model without its layer for prediction, and that layer in a file of its own."""
    metadata, tensors = load_gguf(predicting(name).gguf)
    architecture = metadata["general.architecture"]
    block = f"blk.{metadata[f'{architecture}.block_count'] - 1}."
    kept = {key: each for key, each in tensors.items() if key.startswith((block, "token_embd", "output"))}
    (folder / own).parent.mkdir(parents=True, exist_ok=True)
    (folder / model).parent.mkdir(parents=True, exist_ok=True)
    save_gguf(folder / own, metadata | changes, kept)
    return shutil.copy(tiny(name).gguf, folder / model)


def _rms(x, weight):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + DFlash.EPSILON) * weight


class DFlash:
    """A drafter for a tiny model. Its first layer has a window. With `second`, it is a DFlash2."""

    WIDTH, HEADS, KV_HEADS, HEAD, INNER, GROUP, RANK, CANDIDATES = 256, 4, 2, 64, 96, 16, 32, 6
    EPSILON, BASE, WINDOW, MASK, TARGET_LAYERS = 1e-5, 1e4, 24, VOCABULARY - 1, (1, 2)

    def __init__(self, name, second=True):
        self.model, self.second = _in_float64(name), second
        self._name, random, width = name, np.random.default_rng(0), self.WIDTH
        shapes = {"fc": (width, 2 * width), "enc.output_norm": (width,), "output_norm": (width,)}
        own = {
            "attn_norm": (width,),
            "ffn_norm": (width,),
            "attn_q_norm": (self.HEAD,),
            "attn_k_norm": (self.HEAD,),
        }
        own |= {"attn_q": (width, width), "attn_output": (width, width)}
        own |= dict.fromkeys(("attn_k", "attn_v"), (self.KV_HEADS * self.HEAD, width))
        own |= {
            "ffn_gate": (self.INNER, width),
            "ffn_up": (self.INNER, width),
            "ffn_down": (width, self.INNER),
        }
        if second:
            own |= dict.fromkeys(("attn_conv_proj", "ffn_conv_proj"), (4 * width // self.GROUP, width))
            own |= dict.fromkeys(("attn_conv_base", "ffn_conv_base"), (2, 2, width))
            shapes |= dict.fromkeys(("selector_predecessor", "selector_successor"), (VOCABULARY, self.RANK))
            shapes["selector_hidden"] = self.RANK, width
        shapes |= {f"blk.{layer}.{key}": shape for layer in range(2) for key, shape in own.items()}

        def draw(key, shape):
            if "_conv_base" in key or len(shape) == 1:
                return random.normal(1 if len(shape) == 1 else 0.5, 0.2, shape)
            gain = 0.3 if "_conv_proj" in key else 3 if "cessor" in key else 1
            return random.normal(0, gain / shape[1] ** 0.5, shape)

        self.weights = {key: np.float64(np.float32(draw(key, shape))) for key, shape in shapes.items()}

    def save(self, path, **changes):
        keys = {
            "block_count": 2,
            "context_length": 4096,
            "embedding_length": self.WIDTH,
            "feed_forward_length": self.INNER,
            "attention.head_count": self.HEADS,
            "attention.head_count_kv": self.KV_HEADS,
            "attention.key_length": self.HEAD,
            "attention.value_length": self.HEAD,
            "attention.layer_norm_rms_epsilon": self.EPSILON,
            "attention.causal": False,
            "attention.sliding_window": self.WINDOW,
            "attention.sliding_window_pattern": [True, False],
            "rope.freq_base": self.BASE,
            "block_size": 8,
            "target_layers": list(self.TARGET_LAYERS),
        }
        if self.second:
            keys |= {"conv_kernel_size": 2, "conv_group_size": self.GROUP}
            keys |= {"selector_rank": self.RANK, "selector_top_k": self.CANDIDATES}
        metadata = {"general.architecture": "dflash"} | {
            f"dflash.{key}": value for key, value in keys.items()
        }
        metadata |= {
            key: value for key, value in load_gguf(tiny(self._name).gguf)[0].items() if "tokenizer" in key
        }
        metadata["tokenizer.ggml.mask_token_id"] = self.MASK
        tensors = {
            key if key.endswith("_base") else f"{key}.weight": as_tensor(values)
            for key, values in self.weights.items()
        }
        return save_gguf(path, metadata | changes, tensors)

    def features(self, tokens):
        """[tokens, target layers x width]. Several residual streams give their mean."""
        base = self.model.model
        following = [*base.layers, getattr(base, "hyper_connection_mixer", None) or base.norm]
        calls = _run_watching(self.model, tokens, [following[layer] for layer in self.TARGET_LAYERS])
        return np.hstack([call[0][0].numpy().reshape(len(tokens), -1, self.WIDTH).mean(1) for call in calls])

    def _heads(self, block, part, x, first):
        """Normalized, and turned to the positions from `first` on."""
        heads = (x @ self.weights[f"{block}.attn_{part}"].T).reshape(len(x), -1, self.HEAD)
        a, b = np.split(_rms(heads, self.weights[f"{block}.attn_{part}_norm"]), 2, axis=-1)
        speeds = self.BASE ** -(np.arange(0, self.HEAD, 2) / self.HEAD)
        turned = (a + 1j * b) * np.exp(1j * np.arange(first, first + len(x))[:, None, None] * speeds)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def _attend(self, block, context, x):
        both, group = np.vstack([context, x]), self.HEADS // self.KV_HEADS
        keys = self._heads(block, "k", both, 0).repeat(group, axis=1)
        values = (
            (both @ self.weights[f"{block}.attn_v"].T).reshape(len(both), -1, self.HEAD).repeat(group, axis=1)
        )
        scores = np.einsum("qhd,khd->hqk", self._heads(block, "q", x, len(context)), keys) / self.HEAD**0.5
        distances = np.arange(len(context), len(both))[:, None] - np.arange(len(both))
        shares = np.exp(scores) * (block != "blk.0" or distances < self.WINDOW)
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values)
        return mixed.reshape(len(x), -1) @ self.weights[f"{block}.attn_output"].T

    def _feed_forward(self, block, x):
        gate, up = (x @ self.weights[f"{block}.ffn_{part}"].T for part in ("gate", "up"))
        return (gate / (1 + np.exp(-gate)) * up) @ self.weights[f"{block}.ffn_down"].T

    def _branch(self, name, stream, layer):
        x = _rms(stream, self.weights[f"{name}_norm"])
        if not self.second:
            return layer(x)
        deltas = (x @ self.weights[f"{name}_conv_proj"].T).reshape(len(x), 2, 2, -1)
        taps = self.weights[f"{name}_conv_base"] + deltas.repeat(self.GROUP, axis=-1)

        def convolve(side, rows):
            return taps[:, side, 0] * rows + taps[:, side, 1] * np.vstack([0 * rows[:1], rows[:-1]])

        return convolve(1, layer(convolve(0, x)))

    def run(self, text):
        """The logits of the block that follows the text, without its first row; and their last norms."""
        context = _rms(self.features(text[:-1]) @ self.weights["fc"].T, self.weights["enc.output_norm"])
        stream = self.model.model.embed_tokens.weight.detach().numpy()[[text[-1], *[self.MASK] * 7]]
        for block in ("blk.0", "blk.1"):
            stream = stream + self._branch(
                f"{block}.attn", stream, functools.partial(self._attend, block, context)
            )
            stream = stream + self._branch(
                f"{block}.ffn", stream, functools.partial(self._feed_forward, block)
            )
        last = _rms(stream, self.weights["output_norm"])[1:]
        return last @ self.model.lm_head.weight.detach().numpy().T, last

    def expected(self, text, guesses):
        return self.run(text)[0][: len(guesses)]

    def greedy_guesses(self, text):
        path, w = text[-1:], self.weights
        for logits, last in zip(*self.run(text), strict=True):
            best = logits.argsort()[-self.CANDIDATES :]
            before = w["selector_predecessor"][path[-1]] * (w["selector_hidden"] @ last)
            path.append(int(best[(logits[best] + w["selector_successor"][best] @ before).argmax()]))
        return path[1:]


class Draft(NamedTuple):
    text: list
    guesses: list
    logits: np.ndarray  # from which each guess was drawn
    batch: int  # how many sequences had a draft in that step


def watch_drafts(monkeypatch, correct=lambda text, guesses: guesses):
    """A list to which every draft is added. The model is given what `correct` makes of it."""
    seen = []

    def watching(guess):
        def spy(drafter, counts):
            rows, run = {}, drafter._runner.run

            def record(pieces):
                results, size = run(pieces), len(pieces[0].tokens)
                for index, piece in enumerate(pieces):
                    rows.setdefault(piece.place, []).extend(results.logits(index * size, size)[size > 1 :])
                return results

            drafter._runner.run = record
            guesses = guess(drafter, counts)
            del drafter._runner.run
            for request, own in guesses.items():
                if own:
                    logits = np.array(rows[request.place][: len(own)])
                    seen.append(Draft(list(request.tokens), own, logits, len(rows)))
            return {request: correct(request.tokens, own) for request, own in guesses.items()}

        return spy

    for kind in (ChainDrafter, BlockDrafter):
        monkeypatch.setattr(kind, "guess", watching(kind.guess))
    return seen
