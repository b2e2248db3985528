"""Writes a tiny model as onnxruntime-genai's builder would: ONNX Runtime's own operators, and a mask."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.harness import F32, MINOR_VERSION, onnx_type
from support.tiny_models import CONTEXT, VOCABULARY, load_gguf, tiny

PARTS = {"key": "keys", "value": "values", "conv": "history", "recurrent": "state"}


class _Writer:
    """For the tiny models "llama", "mistral-window", "qwen3" and "qwen35"."""

    def __init__(self, name, dtype):
        self.config, self.dtype = tiny(name).reference.config, dtype
        self.weights = {key: values for key, (_, _, values) in load_gguf(tiny(name).gguf)[1].items()}
        self.nodes, self.constants, self.held = [], {}, {}
        self.hybrid = hasattr(self.config, "linear_num_key_heads")

    def node(self, operator, inputs, *more_outputs, name=None, **attributes):
        name, (domain, _, kind) = name or f"value{len(self.nodes)}", operator.rpartition("::")
        self.nodes.append(
            helper.make_node(kind, inputs, [name, *more_outputs], name, domain=domain, **attributes)
        )
        return name

    def constant(self, values, dtype=None, name=None):
        name = name or f"constant{len(self.constants)}"
        self.constants[name] = np.ascontiguousarray(values, dtype or self.dtype).reshape(np.shape(values))
        return name

    def linear(self, x, name):
        return self.node("MatMul", [x, self.constant(self.weights[f"{name}.weight"].T)])

    def norm(self, x, name):
        weight = self.constant(self.weights[f"{name}.weight"])
        return self.node("SimplifiedLayerNormalization", [x, weight], epsilon=self.config.rms_norm_eps)

    def reshape(self, x, *shape):
        return self.node("Reshape", [x, self.constant([1, -1, *shape], np.int64)])

    def state(self, name, shape, dtype=None):
        self.held[name] = onnx_type(dtype or self.dtype), ["batch", *shape]
        return name, f"{name}.out"

    def attention(self, block, x):
        c, (query, key, value) = self.config, (self.linear(x, f"{block}.attn_{part}") for part in "qkv")
        heads, size = c.num_attention_heads, c.head_dim
        if self.hybrid:
            gate = f"{block}.gate"
            query = self.node("Split", [self.reshape(query, heads, 2 * size)], gate, axis=-1, num_outputs=2)
        if f"{block}.attn_q_norm.weight" in self.weights:
            query = self.reshape(self.norm(self.reshape(query, size), f"{block}.attn_q_norm"), heads * size)
            key = self.norm(self.reshape(key, size), f"{block}.attn_k_norm")
            key = self.reshape(key, c.num_key_value_heads * size)
        keys, values = (
            self.state(f"{block}.{part}", [c.num_key_value_heads, "past", "width"])
            for part in ("keys", "values")
        )
        mixed = self.node(
            "com.microsoft::GroupQueryAttention",
            [query, key, value, keys[0], values[0], "seqlens_k", "total", "cosines", "sines", "position_ids"],
            keys[1],
            values[1],
            num_heads=heads,
            kv_num_heads=c.num_key_value_heads,
            do_rotary=1,
            rotary_interleaved=int(c.model_type in ("llama", "mistral")),
            local_window_size=getattr(c, "sliding_window", None) or -1,
        )
        if self.hybrid:
            mixed = self.node("Mul", [mixed, self.node("Sigmoid", [self.reshape(gate, heads * size)])])
        return self.linear(mixed, f"{block}.attn_output")

    def delta_net(self, block, x):
        heads, size = self.config.linear_num_value_heads, self.config.linear_value_head_dim
        taps = self.weights[f"{block}.ssm_conv1d.weight"]
        history = self.state(f"{block}.history", [taps.shape[1] - 1, len(taps)])
        inputs = [self.linear(x, f"{block}.attn_qkv"), self.constant(taps[:, None]), "", history[0]]
        mixed = self.node(
            "com.microsoft::CausalConvWithState", inputs, history[1], activation="silu", channels_last=1
        )
        state = self.state(f"{block}.state", [heads, size, size], F32)
        inputs = [
            mixed,
            "",
            "",
            "",
            *(self.linear(x, f"{block}.ssm_{part}") for part in ("alpha", "beta")),
            state[0],
        ]
        inputs += [
            self.constant(np.log(-self.weights[f"{block}.ssm_a"]), F32),
            self.constant(self.weights[f"{block}.ssm_dt.bias"], F32),
        ]
        mixed = self.node(
            "com.microsoft::GatedDeltaNet",
            inputs,
            state[1],
            gate_activation="softplus",
            beta_activation="sigmoid",
            qk_l2_norm=1,
        )
        weight = self.constant(self.weights[f"{block}.ssm_norm.weight"])
        inputs = [self.reshape(mixed, heads * size), weight, self.linear(x, f"{block}.attn_gate")]
        return self.linear(
            self.node("com.microsoft::GatedRMSNorm", inputs, epsilon=self.config.rms_norm_eps),
            f"{block}.ssm_out",
        )

    def feed_forward(self, block, x):
        gate, up = (self.linear(x, f"{block}.ffn_{part}") for part in ("gate", "up"))
        activated = self.node("Mul", [gate, self.node("Sigmoid", [gate])])
        return self.linear(self.node("Mul", [activated, up]), f"{block}.ffn_down")

    def lengths_and_rotations(self):
        one, rope = self.constant([1], np.int64), self.config.rope_parameters
        ends = self.node("Sub", [self.node("ReduceSum", ["attention_mask", one], keepdims=0), one])
        self.node("Cast", [ends], name="seqlens_k", to=TensorProto.INT32)
        size = self.node("Gather", [self.node("Shape", ["attention_mask"]), self.constant(1, np.int64)])
        self.node("Cast", [size], name="total", to=TensorProto.INT32)
        rotated = int(self.config.head_dim * rope.get("partial_rotary_factor", 1))
        angles = np.outer(np.arange(CONTEXT), rope["rope_theta"] ** (-np.arange(0, rotated, 2) / rotated))
        self.constant(np.cos(angles), name="cosines"), self.constant(np.sin(angles), name="sines")

    def model(self, only_last):
        self.lengths_and_rotations()
        x = self.node(
            "Gather", [self.constant(self.weights["token_embd.weight"]), "input_ids"], name="token_embd"
        )
        for block in (f"blk.{layer}" for layer in range(self.config.num_hidden_layers)):
            mix = self.delta_net if f"{block}.ssm_a" in self.weights else self.attention
            x = self.node("Add", [x, mix(block, self.norm(x, f"{block}.attn_norm"))])
            second_norm = f"{block}.{'post_attention_norm' if self.hybrid else 'ffn_norm'}"
            x = self.node("Add", [x, self.feed_forward(block, self.norm(x, second_norm))])
        x = self.norm(x, "output_norm")
        if only_last:
            x = self.node("Gather", [x, self.constant(-1, np.int64)], axis=1)
            x = self.node("Unsqueeze", [x, self.constant([1], np.int64)])
        self.linear(x, "output" if "output.weight" in self.weights else "token_embd")
        self.nodes[-1].output[0] = "logits"

        declare = helper.make_tensor_value_info
        inputs = [
            declare(name, TensorProto.INT64, ["batch", "length"]) for name in ("input_ids", "position_ids")
        ]
        inputs += [declare("attention_mask", TensorProto.INT64, ["batch", "total"])]
        inputs += [declare(name, *kind) for name, kind in self.held.items()]
        outputs = [declare("logits", onnx_type(self.dtype), ["batch", "rows", VOCABULARY])]
        outputs += [
            declare(f"{name}.out", kind, ["total" if size == "past" else size for size in shape])
            for name, (kind, shape) in self.held.items()
        ]
        constants = [numpy_helper.from_array(values, name) for name, values in self.constants.items()]
        graph = helper.make_graph(self.nodes, "export", inputs, outputs, constants)
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )


def export(folder, name, dtype=F32, only_last=False):
    """Its weights are a link, as in a hub's cache."""
    writer = _Writer(name, dtype)
    if writer.hybrid and MINOR_VERSION < 32:
        pytest.skip("this export's operators need ONNX Runtime 1.32")
    onnx.save(
        writer.model(only_last), folder / "model.onnx", save_as_external_data=True, location="model.onnx.data"
    )
    (folder / "blobs").mkdir()
    (folder / "model.onnx.data").symlink_to((folder / "model.onnx.data").rename(folder / "blobs" / "weights"))
    for file in tiny(name).folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    decoder = {
        "filename": "model.onnx",
        "head_size": writer.config.head_dim,
        "num_hidden_layers": writer.config.num_hidden_layers,
        "inputs": {f"past_{kind}_names": f"blk.%d.{part}" for kind, part in PARTS.items()},
        "outputs": {f"present_{kind}_names": f"blk.%d.{part}.out" for kind, part in PARTS.items()}
        | {"logits": "logits"},
    }
    settings = {
        "context_length": CONTEXT,
        "vocab_size": VOCABULARY,
        "eos_token_id": [2, 77],
        "decoder": decoder,
    }
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    return folder


def edit(folder, change):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    change(model.graph)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
