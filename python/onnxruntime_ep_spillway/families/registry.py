"""The supported families, and the one way in which each is built. What is not understood is refused."""

from collections.abc import Mapping
from typing import Any

from ..graph.builder import Builder
from ..graph.interface import Target
from ..sources.checks import Fields
from ..sources.gguf_file import Tensor
from . import (
    deepseek2,
    deepseek4,
    dflash,
    gemma4,
    glm4moe,
    glm5,
    gpt_oss,
    granite,
    granitehybrid,
    llama,
    minimax_m2,
    nemotron_h_moe,
    olmoe,
    qwen2,
    qwen2moe,
    qwen3,
    qwen3next,
    qwen4exp,
    qwen35,
)
from .family import Family

_MODULES = [
    deepseek2,
    deepseek4,
    gemma4,
    glm4moe,
    glm5,
    gpt_oss,
    granite,
    granitehybrid,
    llama,
    minimax_m2,
    nemotron_h_moe,
    olmoe,
    qwen2,
    qwen2moe,
    qwen3,
    qwen3next,
    qwen35,
    qwen4exp,
]
_FAMILIES: list[Family] = [module.FAMILY for module in _MODULES]
BY_MODEL_TYPE = {kind: family for family in _FAMILIES for kind in family.architectures}
BY_ARCHITECTURE = {name: family for family in _FAMILIES for name in family.architectures.values()}

# Keys that writers emit, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.finetuned": (True, False),
    "rope.section_order": ("tyxz",),
    "tensor_data_layout": ("Meta AI original pth", "reference"),
}


def build(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], target: Target) -> Builder:
    """Checks a model's keys and the names and shapes of its tensors, by building it. No weight is read.

    Those of a DFlash drafter may be among them.
    """
    name = metadata["general.architecture"]
    g, keys = Builder(tensors, target), Fields(metadata, f"{name}.")
    BY_ARCHITECTURE[name].build(g, keys)
    keys.skip("expert_shared_feed_forward_length")  # the tensors tell whether there is a shared expert
    keys.allow("attention.rope_pattern", [True] * keys.count("block_count"))
    keys.refuse_unread(_NEUTRAL)
    if target.drafter == "dflash":
        keys = Fields(metadata, f"{dflash.ARCHITECTURE}.")
        dflash.build(g, keys)
        keys.refuse_unread(_NEUTRAL)
    g.weights.refuse_unused()
    return g
