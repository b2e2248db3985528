"""Tiny GGUF models whose replies are written in advance, and a way to see a model's prompt."""

import re
import uuid

import numpy as np
from gguf import TokenType

from onnxruntime_ep_spillway import Model, OffloadOptions, ToolCall
from onnxruntime_ep_spillway.engine.batch import Scores
from onnxruntime_ep_spillway.engine.requests import Generation
from support.tiny_models import as_tensor, save_gguf

NORMAL, CONTROL, USER_DEFINED = (int(TokenType[name]) for name in ("NORMAL", "CONTROL", "USER_DEFINED"))
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTES = [chr(256 + _UNPRINTABLE.index(byte)) if byte in _UNPRINTABLE else chr(byte) for byte in range(256)]
WIDTH = 320


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def open_model(path, **options):
    return Model(path, device="cpu", offload=OffloadOptions(cpu_threads=1), **options)


def reply(model, prompt="?", **settings):
    return "".join(model.generate(prompt, **{"temperature": 0, "max_tokens": 20} | settings))


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


def calls_in(events):
    return [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)]


def intend(monkeypatch, tokens):
    """The model's best token is the next of these. It moves on when that is drawn, and stays on the last."""
    left, draw = list(tokens), getattr(Generation._draw, "original", Generation._draw)

    def drawing(request, scores):
        logits = scores.read_all().copy()
        logits[left[0]] += 1000
        token = draw(request, Scores(lambda: logits))
        if token == left[0] and len(left) > 1:
            del left[0]
        return token

    drawing.original = draw
    monkeypatch.setattr(Generation, "_draw", drawing)


def assert_prompt(model, messages, ids, **options):
    """The KV cache holds `ids`, so a prompt that is the same runs only its last token."""
    model.logits(ids)
    list(model.chat(messages, max_tokens=1, **options)) if options else reply(model, messages, max_tokens=1)
    assert (model.usage.reused_tokens, model.usage.prefill_tokens) == (len(ids) - 1, 1)


class Scripted:
    """A byte's id is its value, and the `marked` tokens follow. Each token of `chain` leads to the next."""

    def __init__(self, folder, chain=(), marked=None, template=CHATML, keys=None):
        self.marked = dict.fromkeys(("<|im_start|>", "<|im_end|>"), CONTROL) | (marked or {})
        self.ids = {chr(n): n for n in range(128)} | {token: 256 + n for n, token in enumerate(self.marked)}
        self.folder, tokens = folder, [*BYTES, *self.marked]
        self.head = np.zeros((len(tokens), WIDTH))
        for before, after in zip(chain, [*chain[1:], "<|im_end|>"], strict=False):
            self.head[self.ids[after], self.ids[before]] = 2
        self.metadata = {
            "general.architecture": "llama",
            "llama.context_length": 1024,
            "llama.block_count": 1,
            "llama.embedding_length": WIDTH,
            "llama.feed_forward_length": 32,
            "llama.attention.head_count": WIDTH // 64,
            "llama.attention.layer_norm_rms_epsilon": 1e-9,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": [NORMAL] * 256 + list(self.marked.values()),
            "tokenizer.ggml.eos_token_id": self.ids["<|im_end|>"],
            "tokenizer.chat_template": template,
        } | (keys or {})

    def encode(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, self.marked))})", text)
        return [n for part in parts for n in ([self.ids[part]] if part in self.marked else part.encode())]

    def save(self):
        """The layer adds nothing, so a token's logits are its column of `head`, times the root of WIDTH."""
        tensors = {"token_embd": np.eye(*self.head.shape), "output": self.head}
        tensors |= {name: np.ones(WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
        tensors |= {f"blk.0.attn_{name}": np.zeros((WIDTH, WIDTH)) for name in ("q", "k", "v", "output")}
        tensors |= {f"blk.0.ffn_{name}": np.zeros((32, WIDTH)) for name in ("gate", "up")}
        tensors["blk.0.ffn_down"] = np.zeros((WIDTH, 32))
        weights = {f"{name}.weight": as_tensor(values) for name, values in tensors.items()}
        return save_gguf(self.folder / f"{uuid.uuid4().hex}.gguf", self.metadata, weights)

    def open(self, **options):
        return open_model(self.save(), **options)
