"""Granite 4: Granite in which most layers have Mamba-2 in place of attention."""

from ..graph.builder import Builder
from ..layers.experts import has_experts
from ..layers.mamba2 import Mamba2
from ..sources.checks import Fields, require
from . import granite
from .family import Family, Tensors
from .mamba2_checkpoint import ATTENTION, MAMBA, arrange_mamba, layer_kinds, mamba_names, refuse_step_limits
from .settings import Keys, Settings


def build(g: Builder, keys: Fields) -> None:
    keys.skip("attention.recurrent_layers")  # the tensors tell
    granite.build(g, keys, Mamba2(g, keys))


def describe(config: Settings) -> Keys:
    kinds = layer_kinds(config, "layer_types", {MAMBA, ATTENTION})
    require(len(kinds) == config.count("num_hidden_layers"), "layer_types must have an entry a layer")
    refuse_step_limits(config)
    if not config.count("num_local_experts", least=0):  # the shared expert is then the feed-forward layer
        config = config.changed(intermediate_size=config.count("shared_intermediate_size"))
    keys = granite.describe(config)
    return keys | {
        "rope.scaling.finetuned": config.get("position_embedding_type", str, "") == "rope",
        "attention.head_count_kv": [keys["attention.head_count_kv"] * (kind == ATTENTION) for kind in kinds],
        "ssm.conv_kernel": config.count("mamba_d_conv", 4),
        "ssm.state_size": config.count("mamba_d_state", 256),
        "ssm.group_count": config.count("mamba_n_groups", 1),
        "ssm.time_step_rank": config.count("mamba_n_heads", 128),
        "ssm.inner_size": config.count("mamba_expand", 2) * config.count("hidden_size"),
    }


def arrange(tensors: Tensors, keys: Fields) -> Tensors:
    arranged = arrange_mamba(granite.arrange(tensors, keys), keys)
    return (
        arranged
        if has_experts(keys)
        else {name.replace("_shexp", ""): source for name, source in arranged.items()}
    )


FAMILY = Family(
    build,
    {"granitemoehybrid": "granitehybrid"},
    describe,
    {**mamba_names("mamba"), **granite.FAMILY.names},
    arrange,
    defaults={"granitemoehybrid": {"num_local_experts": 8, "shared_intermediate_size": 1024}},
    own_keys=("ssm.*",),
)
