"""Nemotron 3: each layer is one of Mamba-2, attention without positions, and experts with ReLU squared."""

from ..graph.builder import Builder
from ..layers.attention import Attention
from ..layers.experts import Experts, WithSharedExpert, latent_experts
from ..layers.feed_forward import relu2_feed_forward
from ..layers.mamba2 import Mamba2
from ..layers.routing import read_sigmoid_router
from ..layers.stream import Normalized, Stream, Sum
from ..sources.checks import Fields, require
from .family import Family
from .mamba2_checkpoint import ATTENTION, MAMBA, arrange_mamba, layer_kinds, mamba_names, refuse_step_limits
from .settings import Keys, Settings, describe_decoder, describe_sigmoid_experts

_LETTERS = {"M": MAMBA, "*": ATTENTION, "E": "moe", "-": "mlp"}  # of hybrid_override_pattern
_NAMES = {
    "attn_norm": r"norm",
    **mamba_names("mixer"),
    **{f"attn_{part}": rf"mixer\.{part}_proj" for part in "qkv"},
    "attn_output": r"mixer\.o_proj",
    "ffn_gate_inp": r"mixer\.gate",
    "exp_probs_b": r"mixer\.gate\.e_score_correction",
    "ffn_latent_down": r"mixer\.fc1_latent_proj",
    "ffn_latent_up": r"mixer\.fc2_latent_proj",
    **{f"ffn_{part}": rf"mixer\.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_shexp": rf"mixer\.shared_experts\.{part}_proj" for part in ("up", "down")},
    **{
        f"ffn_{part}_exps": rf"mixer\.experts\.((?P<expert>\d{{1,9}})\.)?{part}_proj"
        for part in ("up", "down")
    },
}


def build(g: Builder, keys: Fields) -> None:
    stream, mamba, attention = Stream(g, keys), Mamba2(g, keys), Attention(g, keys, None)
    router = read_sigmoid_router(keys, keys.positive("expert_weights_scale", 1.0))
    experts = Experts(
        g, keys, router=router, normalizes=False, activation={"activation": "relu2"}, gated=False
    )
    latent_size = keys.count("moe_latent_size", 0, least=0)
    keys.skip("attention.recurrent_layers", "expert_shared_count")  # the tensors tell these
    keys.skip("attention.layer_norm_epsilon")  # llama.cpp asks for it, though no norm uses it

    def mixture(block: str, x: Normalized) -> Sum:
        shared_size = keys.count("expert_shared_feed_forward_length")
        if latent_size:
            return latent_experts(g, experts, block, x, latent_size, shared_size)
        return WithSharedExpert(g, experts, shared_size, gated=False)(block, x)

    for block in stream.blocks:
        x = stream.norm(f"{block}.attn_norm")
        if mamba.is_in(block):
            stream.add(mamba(block, x))
        elif f"{block}.ffn_gate_inp.weight" in g.weights:
            stream.add(mixture(block, x))
        elif f"{block}.ffn_up.weight" in g.weights:
            stream.add(relu2_feed_forward(g, block, x, g.weights.shape_of(f"{block}.ffn_up.weight")[0]))
        else:
            stream.add(attention(block, x))
    stream.finish()


def describe(config: Settings) -> Keys:
    if "layers_block_type" not in config:
        pattern = config.get("hybrid_override_pattern", str)
        require(set(pattern) <= set(_LETTERS), f"hybrid_override_pattern may hold only {' '.join(_LETTERS)}")
        config = config.changed(layers_block_type=[_LETTERS[letter] for letter in pattern])
    kinds = layer_kinds(config, "layers_block_type", set(_LETTERS.values()))
    require("moe" in kinds, "Nemotron-H without expert layers is not supported")
    config.allow("mlp_hidden_act", "relu2")
    config.allow("mamba_hidden_act", "silu", "swish")
    refuse_step_limits(config)

    epsilon, heads = config.positive("layer_norm_epsilon", 1e-5), config.count("mamba_num_heads")
    keys = describe_decoder(config.changed(num_hidden_layers=len(kinds), rms_norm_eps=epsilon))
    keys |= describe_sigmoid_experts(config)
    sizes = {"moe": keys["expert_feed_forward_length"], "mlp": keys["feed_forward_length"]}
    return keys | {
        "rope.scaling.finetuned": False,
        "feed_forward_length": [sizes.get(kind, 0) for kind in kinds],
        "attention.head_count_kv": [keys["attention.head_count_kv"] * (kind == ATTENTION) for kind in kinds],
        "attention.layer_norm_epsilon": epsilon,
        "expert_shared_feed_forward_length": config.count("moe_shared_expert_intermediate_size"),
        "moe_latent_size": config.count("moe_latent_size", 0, least=0),
        "ssm.conv_kernel": config.count("conv_kernel", 4),
        "ssm.state_size": config.count("ssm_state_size", 128),
        "ssm.group_count": config.count("n_groups", 8),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.count("mamba_head_dim", 64),
    }


FAMILY = Family(
    build,
    {"nemotron_h": "nemotron_h_moe"},
    describe,
    _NAMES,
    arrange_mamba,
    defaults={"nemotron_h": {"head_dim": 128, "num_key_value_heads": 8}},
    own_keys=("expert_weights_norm", "ssm.*"),
)
