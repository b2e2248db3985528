"""The metadata of the models that random_gguf.py writes. Their tensors follow from it, by their families."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Size(NamedTuple):
    layers: int
    hidden: int
    heads: int
    experts: int
    inner: int
    vocabulary: int


SMALL = Size(8, 256, 4, 16, 256, 2048)


@dataclass(frozen=True)
class Shape:
    architecture: str
    keys: dict
    # A family looks at some tensors to learn what a model has. This gives those of a layer, with the shapes
    # that no key tells.
    telling_tensors: Callable[[int], dict] = field(default=lambda layer: {})
    outer_tensors: dict = field(default_factory=dict)  # the same for those outside the layers


def common_keys(size, kv_heads, head_size, used):
    return {
        "block_count": size.layers,
        "embedding_length": size.hidden,
        "expert_feed_forward_length": size.inner,
        "expert_count": size.experts,
        "expert_used_count": used,
        "attention.head_count": size.heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }


def sigmoid_routing(scale):
    return {
        "expert_gating_func": 2,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": scale,
    }


def qwen3(size):
    keys = common_keys(size, 4, 128, 8) | {
        "context_length": 40960,
        "feed_forward_length": size.inner * 8,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    return Shape("qwen3moe", keys)


def qwen35(size):
    keys = common_keys(size, 2, 256, 8) | {
        "context_length": 262144,
        "expert_shared_feed_forward_length": size.inner,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": size.heads,
        "ssm.time_step_rank": 2 * size.heads,
        "ssm.inner_size": 256 * size.heads,
    }
    return Shape("qwen35moe", keys, lambda _: {"ffn_down_shexp.weight": (size.hidden, size.inner)})


def flash_next(size):
    """The n-gram table has 20 million rows a head in the published model, and here a hundredth of that."""
    rows, heads = 200_003 if size.layers > SMALL.layers else 1009, 16 if size.layers > SMALL.layers else 8
    keys = qwen35(size).keys | {
        "expert_used_count": 10,
        "ssm.group_count": max(size.heads * 2 // 3, 1),
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": size.hidden // 8,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (layer % 4 == 3) for layer in range(size.layers)],
        "embedding_length_per_layer_input": size.hidden // heads,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": heads // 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": size.vocabulary - 3,
        "ple.layer_multipliers": [2**44 + 7, 2**43 + 29, 2**42 + 15],
        "ple.head_offsets": [head * rows for head in range(heads)],
        "ple.head_vocab_sizes": [rows] * heads,
    }
    return Shape("qwen4exp", keys, outer_tensors={"per_layer_token_embd.weight": (heads * rows,)})


def gpt_oss(size):
    keys = common_keys(size, min(size.heads, 8), 64, 4) | {
        "context_length": 131072,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp"]
    matrices += [f"ffn_{part}_exps" for part in ("gate", "up", "down")]
    return Shape("gpt-oss", keys, lambda _: dict.fromkeys(f"{name}.bias" for name in matrices))


def gemma4(size):
    windowed = [layer % 6 < 5 for layer in range(size.layers)]
    kv_heads = [size.heads // 2 if each else max(size.heads // 8, 1) for each in windowed]
    keys = common_keys(size, kv_heads, 512, 8) | {
        "context_length": 262144,
        "feed_forward_length": 3 * size.inner,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": windowed,
        "embedding_length_per_layer_input": 0,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }
    return Shape("gemma4", keys, lambda layer: {"attn_v.weight": None} if windowed[layer] else {})


def glm_flash(size):
    keys = (
        common_keys(size, 1, 576, 4)
        | sigmoid_routing(1.8)
        | {
            "context_length": 202752,
            "feed_forward_length": 5 * size.hidden,
            "leading_dense_block_count": 1,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.q_lora_rank": 768,
            "attention.kv_lora_rank": 512,
            "attention.value_length": 512,
            "attention.key_length_mla": 256,
            "attention.value_length_mla": 256,
            "rope.freq_base": 1e6,
            "rope.dimension_count": 64,
        }
    )
    experts = {"ffn_gate_inp.weight": None, "ffn_down_shexp.weight": (size.hidden, size.inner)}
    return Shape("deepseek2", keys, lambda layer: {"attn_k_b.weight": None} | (experts if layer else {}))


def nemotron(size):
    kinds = ("MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME")[: size.layers]  # Mamba-2, experts, attention
    keys = (
        common_keys(size, [2 * (kind == "*") for kind in kinds], 128, 6)
        | sigmoid_routing(2.5)
        | {
            "context_length": 1048576,
            "feed_forward_length": [size.inner * (kind == "E") for kind in kinds],
            "expert_shared_feed_forward_length": 2 * size.inner,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.layer_norm_epsilon": 1e-5,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": size.heads // 4,
            "ssm.time_step_rank": 2 * size.heads,
            "ssm.inner_size": 128 * size.heads,
        }
    )
    telling = {"M": ["ssm_in.weight", "ssm_conv1d.bias"], "E": ["ffn_gate_inp.weight"], "*": []}
    return Shape("nemotron_h_moe", keys, lambda layer: dict.fromkeys(telling[kinds[layer]]))


SINKHORN_KEYS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "swiglu_clamp_exp": 10.0,
    "expert_shared_count": 1,
    "expert_weights_norm": True,
    "context_length": 2**20,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.indexer.key_length": 128,
}


def with_shared_expert(size):
    return {"ffn_gate_inp.weight": None, "ffn_down_shexp.weight": (size.hidden, size.inner)}


def deepseek4(size):
    ratios = [0 if layer < 2 else 128 if layer % 2 else 4 for layer in range(size.layers)]
    keys = (
        common_keys(size, 1, 512, 6)
        | SINKHORN_KEYS
        | {
            "rope.dimension_count": 64,
            "rope.freq_base": 1e4,
            "attention.compress_rope_freq_base": 1.6e5,
            "attention.compress_ratios": ratios,
            "attention.sliding_window": 128,
            "attention.q_lora_rank": size.hidden // 4,
            "attention.output_group_count": max(size.heads // 8, 1),
            "attention.output_lora_rank": size.hidden // 4,
            "attention.indexer.head_count": size.heads,
            "attention.indexer.top_k": 512,
            "expert_gating_func": 4,
            "expert_weights_scale": 1.5,
            "hash_layer_count": 3,
        }
    )

    def telling_tensors(layer):
        has_indexer = ratios[layer : layer + 1] == [4]
        return with_shared_expert(size) | ({"indexer.proj.weight": None} if has_indexer else {})

    return Shape("deepseek4", keys, telling_tensors)


def glm5(size):
    keys = (
        common_keys(size, [int(layer % 4 == 3) for layer in range(size.layers)], 512, 8)
        | SINKHORN_KEYS
        | {
            "feed_forward_length": 3 * size.hidden,
            "rope.dimension_count": 0,
            "ssm.conv_kernel": 4,
            "kda.head_dim": 128,
            "kda.gate_lower_bound": -5.0,
            "attention.q_lora_rank": size.hidden * 3 // 8,
            "attention.kv_lora_rank": 512,
            "attention.key_length_mla": 256,
            "attention.value_length_mla": 256,
            "attention.indexer.head_count": size.heads // 2,
            "attention.indexer.top_k": 2048,
            "attention.indexer.kpool": 4,
            "expert_weights_scale": 2.5,
        }
    )
    always = {"ssm_a": (size.heads,), "attn_k_b.weight": None}
    return Shape("glm5-next", keys, lambda layer: always | (with_shared_expert(size) if layer >= 3 else {}))


# For each name, what gives its shape at any size, and its published size.
MODELS = {
    "qwen3": (qwen3, Size(48, 2048, 32, 128, 768, 151936)),
    "qwen3.5": (qwen35, Size(40, 2048, 16, 256, 512, 248320)),
    "flash-next": (flash_next, Size(48, 2560, 24, 512, 640, 248320)),
    "gpt-oss": (gpt_oss, Size(24, 2880, 64, 32, 2880, 201088)),
    "gemma4": (gemma4, Size(30, 2816, 16, 128, 704, 262144)),
    "glm-flash": (glm_flash, Size(47, 2048, 20, 64, 1536, 154880)),
    "nemotron": (nemotron, Size(52, 2688, 32, 128, 1856, 131072)),
    "deepseek4": (deepseek4, Size(43, 4096, 64, 256, 2048, 129280)),
    "glm5": (glm5, Size(45, 4096, 64, 288, 2048, 154880)),
}
