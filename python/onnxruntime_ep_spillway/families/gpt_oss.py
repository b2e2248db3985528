"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped SwiGLU."""

from ..graph.builder import Builder
from ..layers.attention import Attention, read_heads
from ..layers.experts import Experts
from ..layers.rotary import read_rotary
from ..layers.stream import Stream
from ..sources.checkpoint import expert_half, transposed
from ..sources.checks import Fields, require
from .family import Family, Tensors
from .settings import Keys, Settings, describe_decoder, describe_experts

_ALPHA, _LIMIT = 1.702, 7.0  # of the SwiGLU; GGUF has no keys for them
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


def build(g: Builder, keys: Fields) -> None:
    stream = Stream(g, keys)
    attention = Attention(g, keys, read_rotary(keys, read_heads(keys).size, truncates_yarn=False), sinks=True)
    window = keys.count("attention.sliding_window", least=0)
    alternating = [layer % 2 == 0 for layer in range(keys.count("block_count"))]
    keys.allow("attention.sliding_window_pattern", 2, alternating)
    keys.allow("rope.freq_base_swa", keys.positive("rope.freq_base", 10000.0))
    experts = Experts(
        g, keys, activation={"activation_alpha": _ALPHA, "activation_beta": 1.0, "swiglu_limit": _LIMIT}
    )
    for block, has_window in zip(stream.blocks, alternating, strict=False):
        stream.add(attention(block, stream.norm(f"{block}.attn_norm"), window if has_window else 0))
        stream.add(experts(block, stream.norm(f"{block}.post_attention_norm")))
    stream.finish()


def describe(config: Settings) -> Keys:
    keys = describe_decoder(config) | describe_experts(config)
    for key, usual in (("swiglu_alpha", _ALPHA), ("swiglu_limit", _LIMIT)):
        require(config.get(key, float, usual) == usual, f"only a {key} of {usual} is supported")
    for layer, kind in enumerate(config.items("layer_types", str, [])):
        require(
            (kind == "sliding_attention") == (layer % 2 == 0),
            "layer_types must alternate, starting with sliding_attention",
        )
    return keys | {
        "attention.sliding_window": config.count("sliding_window"),
        "expert_feed_forward_length": keys["feed_forward_length"],
    }


def arrange(tensors: Tensors, _: Fields) -> Tensors:
    """Transformers holds the experts by columns, with gate and up alternating."""
    arranged = {}
    for name, stored in tensors.items():
        source = transposed(stored) if len(stored.shape) == 3 else stored
        if ".ffn_gate_up_exps." in name and len(source.shape) > 1 and source.shape[1] % 2 == 0:
            for index, part in enumerate(("gate", "up")):
                arranged[name.replace("gate_up", part)] = expert_half(source, index, alternate=True)
        else:
            arranged[name] = source
    return arranged


FAMILY = Family(
    build,
    {"gpt_oss": "gpt-oss"},
    describe,
    names={
        "attn_sinks": r"self_attn\.sinks",
        "post_attention_norm": r"post_attention_layernorm",
        "ffn_gate_inp": r"mlp\.router",
    },
    arrange=arrange,
    defaults={
        "gpt_oss": {"head_dim": 64, "rope_theta": 1.5e5, "sliding_window": 128, "rope_parameters": _YARN}
    },
    own_keys=("attention.sliding_window*", "*_swa", "rope.scaling.yarn_truncate"),
)
