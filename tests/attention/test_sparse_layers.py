"""An indexer and the attention that follows it, against transformers' layers of Qwen4-Exp and DeepSeek V4."""

import numpy as np
import pytest

from support.harness import F16, F32, assert_close
from support.sparse_nodes import DYNAMIC, PACKED, Node

DEVICES = pytest.mark.parametrize("device", ["formula", pytest.param("gpu", marks=pytest.mark.gpu)])
I32 = np.dtype(np.int32)
TOKENS, HIDDEN, HEADS, SIZE, RATIO, KEPT = 61, 48, 8, 64, 4, 5


class Trace:
    """Gives a layer random weights, and keeps what each of its modules takes and gives."""

    def __init__(self, layer):
        import torch

        torch.manual_seed(0)
        self.layer, self.inputs, self.outputs = layer.eval().requires_grad_(False), {}, {}
        for weight in layer.parameters():
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.7)
        for name, module in layer.named_modules():

            def keep(_, inputs, output, name=name):
                self.inputs[name], self.outputs[name] = inputs, output

            module.register_forward_hook(keep)
        self.hidden, self.positions = torch.randn(1, TOKENS, HIDDEN), torch.arange(TOKENS)[None]
        self.counts = torch.arange(TOKENS + 1)[None]  # of the tokens before each

    def __getitem__(self, name):
        return self.outputs[name][0]


def evaluate(node, device):
    return node.formula() if device == "formula" else node.run()


def select(x, attributes, expected, device):
    """A whole prompt. The order of equal scores is free in transformers."""
    gated, size, capacity = attributes["policy_mode"] == "csa", len(x["q_norm"]), TOKENS // RATIO
    states = dict.fromkeys(["buffer", "gate_buffer"][: 1 + gated], (1, 2 * RATIO - 1, size << gated))
    states = {name: np.zeros(shape, F32) for name, shape in (states | {"state": (1, capacity, size)}).items()}
    states["lengths"] = np.int32([[0, 0]])
    x = {name: np.asarray(value) for name, value in x.items()} | states
    x |= {"starts": np.int32([0, TOKENS]), "past": np.int32([0])}
    types = {"chosen": I32, "counts": I32} | {f"{name}_out": value.dtype for name, value in states.items()}
    y = evaluate(
        Node(PACKED, x, attributes | {"compress_ratio": RATIO, "state_capacity": capacity}, types), device
    )
    np.testing.assert_array_equal(np.sort(y["chosen"]), np.sort(expected))
    return {name: y[name] for name in ("chosen", "counts")}


def attend(x, selection, attributes, expected, device):
    x = {name: np.asarray(value, F16 if device == "gpu" else F32) for name, value in x.items()} | selection
    x |= {"last": np.int32([TOKENS - 1]), "total": np.int32([TOKENS])}
    y = evaluate(Node(DYNAMIC, x, attributes | {"num_heads": HEADS, "do_rotary": 1}, {"y": F16}), device)["y"]
    assert_close(y, expected.reshape(y.shape), 2e-3 if device == "gpu" else 2e-6)


@DEVICES
def test_qwen4_exp(device):
    pytest.importorskip("transformers", "5.27")
    qwen = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    config = qwen.Qwen4ExpTextConfig(
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        head_dim=SIZE,
        indexer_n_heads=8,
        indexer_kv_heads=1,
        indexer_head_dim=32,
        indexer_budget=KEPT * RATIO,
        indexer_compress_ratio=RATIO,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
        attn_implementation="eager",
    )
    trace = Trace(layer := qwen.Qwen4ExpTextAttention(config, 0))
    cos, sin = qwen.Qwen4ExpTextRotaryEmbedding(config)(trace.hidden, trace.positions)
    layer(trace.hidden, (cos, sin), trace.counts)

    x = {"q": trace["indexer.index_qk_proj"], "cos": cos[0], "sin": sin[0]}
    x |= {"q_norm": 1 + layer.indexer.q_layernorm.weight, "k_norm": 1 + layer.indexer.k_layernorm.weight}
    selection = select(x, {"policy_mode": "qsa", "token_budget": KEPT * RATIO}, trace["indexer"], device)

    query, gate = (part.flatten(-2) for part in trace["q_proj"].view(1, TOKENS, HEADS, -1).chunk(2, -1))
    x = {"q": query, "k": trace["k_proj"][None], "v": trace["v_proj"][None]}
    x |= {"q_norm": 1 + layer.q_norm.weight, "k_norm": 1 + layer.k_norm.weight}
    x |= {"cos": cos[0, :, :8], "sin": sin[0, :, :8]}
    attend(x, selection, {"kv_num_heads": 2}, trace.inputs["o_proj"][0] / gate.sigmoid(), device)


@DEVICES
def test_deepseek_v4(device):
    pytest.importorskip("transformers", "5.27")
    deepseek = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    window = 9
    config = deepseek.DeepseekV4Config(
        hidden_size=HIDDEN,
        num_hidden_layers=1,
        layer_types=["compressed_sparse_attention"],
        num_attention_heads=HEADS,
        head_dim=SIZE,
        partial_rotary_factor=0.25,
        q_lora_rank=24,
        o_lora_rank=8,
        sliding_window=window,
        index_n_heads=16,
        index_head_dim=32,
        index_topk=KEPT,
        attn_implementation="eager",
    )
    trace = Trace(layer := deepseek.DeepseekV4Attention(config, 0))
    cos, sin = deepseek.DeepseekV4RotaryEmbedding(config)(trace.hidden, trace.positions, "compress")
    back = trace.positions.T - trace.positions
    masks = {"sliding_attention": ((back >= 0) & (back < window)).float().log()[None, None]}
    layer(trace.hidden, {"compress": (cos, sin)}, trace.positions, masks | {"compression": trace.counts})
    tables = {"cos": cos[0, :, ::2], "sin": sin[0, :, ::2]}

    # This model's indexer has no norm for queries, so the heads' weights undo the operator's.
    indexer, at = layer.compressor.indexer, "compressor.indexer"
    query = trace[f"{at}.q_b_proj"]
    norms = (query.view(TOKENS, -1, 32).square().mean(-1) + 1e-6).sqrt()
    x = {"q": query, "k": trace[f"{at}.kv_proj"], "gate": trace[f"{at}.gate_proj"], **tables}
    x |= {"q_norm": np.ones(32, F32), "k_norm": indexer.kv_norm.weight, "bias": indexer.position_bias}
    x |= {"mixing": trace[f"{at}.scorer.weights_proj"] * norms, "positions": trace.positions[0]}
    selection = select(x, {"policy_mode": "csa", "index_topk": KEPT}, trace[at], device)

    # Its values are its rotated keys, and it turns the output back.
    x = {"q": trace["q_b_proj"][None], "k": trace["kv_proj"][None], "aux_k": trace["compressor"], **tables}
    x |= {"v": deepseek.apply_rotary_pos_emb(trace["kv_norm"][None, None], cos, sin)[0]}
    x |= {"q_norm": np.ones(SIZE), "k_norm": layer.kv_norm.weight, "sink": layer.sinks}
    attributes = {"attention_mode": "local_plus_selected", "local_window_size": window, "kv_num_heads": 1}
    attributes |= {"selected_kv_source": "auxiliary", "auxiliary_kv_shared": 1}
    attributes |= {"rotary_interleaved": 1, "rotary_offset": SIZE - cos.shape[-1]}
    output = trace.inputs["o_a_proj"][0].view(1, TOKENS, HEADS, SIZE)
    attend(x, selection, attributes, deepseek.apply_rotary_pos_emb(output, cos, sin, 2), device)
