"""What a family of models says of itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..graph.builder import Builder
from ..sources.checkpoint import Source
from ..sources.checks import Fields
from .settings import Keys, Settings

Tensors = dict[str, Source]

# Within a block: the GGUF name of a tensor, and a pattern for its name in safetensors. A converted file has
# this order, in which Q, K and V, and gate and up, are neighbours and so multiply as one.
COMMON_NAMES = {
    "attn_norm": r"input_layernorm",
    "attn_q": r"self_attn\.q_proj",
    "attn_k": r"self_attn\.k_proj",
    "attn_v": r"self_attn\.v_proj",
    "attn_q_norm": r"self_attn\.q_norm",
    "attn_k_norm": r"self_attn\.k_norm",
    "attn_output": r"self_attn\.o_proj",
    "ffn_norm": r"post_attention_layernorm",
    "ffn_gate": r"mlp\.gate_proj",
    "ffn_up": r"mlp\.up_proj",
    "ffn_down": r"mlp\.down_proj",
    "ffn_gate_shexp": r"mlp\.shared_expert\.gate_proj",
    "ffn_up_shexp": r"mlp\.shared_expert\.up_proj",
    "ffn_down_shexp": r"mlp\.shared_expert\.down_proj",
    "ffn_gate_inp_shexp": r"mlp\.shared_expert_gate",
    "ffn_gate_inp": r"mlp\.gate",
    "ffn_gate_up_exps": r"mlp\.experts\.gate_up_proj",
    "ffn_gate_exps": r"mlp\.experts\.(?P<expert>\d{1,9})\.(w1|gate_proj)",
    "ffn_up_exps": r"mlp\.experts\.(?P<expert>\d{1,9})\.(w3|up_proj)",
    "ffn_down_exps": r"mlp\.experts\.(down_proj|(?P<expert>\d{1,9})\.(w2|down_proj))",
    "nextn.eh_proj": r"(eh_proj|fc)",
    "nextn.enorm": r"(enorm|pre_fc_norm_embedding)",
    "nextn.hnorm": r"(hnorm|pre_fc_norm_hidden)",
    "nextn.shared_head_norm": r"(shared_head\.)?norm",
}


@dataclass(frozen=True)
class Family:
    """`build` runs a GGUF file. The other members convert a safetensors model into one."""

    # Composes the layers from the keys under the architecture's name. A key that it leaves unread is refused.
    build: Callable[[Builder, Fields], None]
    # For each `model_type` of config.json, GGUF's `general.architecture`.
    architectures: Mapping[str, str]
    # From config.json to those keys.
    describe: Callable[[Settings], Keys]
    # Changes to COMMON_NAMES. They come first where two patterns match.
    names: Mapping[str, str] = field(default_factory=dict)
    # From transformers' layout of the renamed tensors to llama.cpp's. It is given the keys.
    arrange: Callable[[Tensors, Fields], Tensors] = lambda tensors, _: tensors
    # Tensors that GGUF has in place of settings.
    derive: Callable[[Settings], Tensors] = lambda _: {}
    # By `model_type`: what transformers takes for a setting that is absent, where that is not the usual.
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Wildcards for keys that llama.cpp reads for this family, though it skips them for most.
    own_keys: tuple[str, ...] = ()
    # Whether `build` can make a drafter of a layer for multi-token prediction.
    predicts: bool = False
    # Removes the stored tensors that no pattern suits. Returns them under GGUF's names, or as keys.
    take_apart: Callable[[Tensors], tuple[Tensors, Keys]] = lambda _: ({}, {})
