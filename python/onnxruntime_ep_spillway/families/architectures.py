"""The supported architectures, and what a file of each must hold. What is not understood is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..layers.delta_net import DeltaNet, read_delta_net
from ..layers.rotary import Rotary, read_rotary
from ..sources.checks import Fields, require
from ..sources.gguf_file import MOST_ENTRIES

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Architecture:
    """How a family departs from the common decoder. Biases and experts are told by the file."""

    model_types: tuple[str, ...]  # in a safetensors model's config.json
    interleaved_rotary: bool = False  # Q and K rows are stored so that neighbours rotate together
    qk_norm: Literal["head", "all heads"] | None = None  # what one norm of Q or K covers
    multipliers: bool = False
    sinks: bool = False
    window_period: int = 1  # only layers whose number is a multiple of this have the sliding window
    truncates_yarn: bool = True  # unless the file says
    ffn_norm: str = "ffn_norm"
    normalizes_routing: bool = True  # unless the file says
    shared_expert: bool = False  # a dense feed-forward beside the experts, with a sigmoid gate
    experts_by_columns: bool = False  # in safetensors, where gate and up then alternate
    swiglu: Mapping[str, float] = field(default_factory=dict)  # attributes of the expert node
    gated_attention: bool = False  # Q's matrix has, after each head, a sigmoid gate for that head's result
    rotary_share: float = 1.0  # of a head, unless the file says; only families below 1 may say
    norms_around_zero: bool = False  # in safetensors, where a norm multiplies by its weight plus one
    # Most layers are Gated DeltaNet. Value head i has key head i // group, or if tiled, i % key heads.
    delta_net: Literal["grouped", "tiled"] | None = None


_QWEN3_NEXT = Architecture(
    ("qwen3_next",),
    qk_norm="head",
    ffn_norm="post_attention_norm",
    shared_expert=True,
    gated_attention=True,
    rotary_share=0.25,
    norms_around_zero=True,
    delta_net="grouped",
)

ARCHITECTURES = {
    "gpt-oss": Architecture(
        ("gpt_oss",),
        sinks=True,
        window_period=2,
        truncates_yarn=False,
        ffn_norm="post_attention_norm",
        experts_by_columns=True,
        swiglu={"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 7.0},
    ),
    "granite": Architecture(("granite",), interleaved_rotary=True, multipliers=True),
    "granitemoe": Architecture(("granitemoe", "granitemoeshared"), interleaved_rotary=True, multipliers=True),
    "llama": Architecture(("llama", "mistral", "mixtral"), interleaved_rotary=True),
    "olmoe": Architecture(("olmoe",), qk_norm="all heads", normalizes_routing=False),
    "qwen2moe": Architecture(("qwen2_moe",), normalizes_routing=False, shared_expert=True),
    "qwen3": Architecture(("qwen3",), qk_norm="head"),
    "qwen3moe": Architecture(("qwen3_moe",), qk_norm="head"),
    "qwen3next": _QWEN3_NEXT,
    "qwen35": replace(_QWEN3_NEXT, model_types=("qwen3_5_text",), delta_net="tiled", shared_expert=False),
    "qwen35moe": replace(_QWEN3_NEXT, model_types=("qwen3_5_moe_text",), delta_net="tiled"),
}

# Keys that writers emit, with the values at which they change nothing.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "rope.scaling.alpha": (0,),
    "rope.section_order": ("tyxz",),
    "tensor_data_layout": ("Meta AI original pth", "reference"),
}


@dataclass(frozen=True)
class Config:
    architecture: Architecture
    vocabulary: int
    layers: int
    draft_layers: int  # after the others, for multi-token prediction; they are not run
    delta_net: DeltaNet | None
    hidden: int
    intermediate: int  # of one expert, where there are experts
    shared_intermediate: int  # 0 without a shared expert
    heads: int
    kv_heads: int
    head_size: int
    window: int  # 0 for none
    epsilon: float
    rotary: Rotary
    experts: int
    experts_used: int
    normalize_routing: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float

    @property
    def attention_layers(self) -> list[int]:
        return [n for n in range(self.layers) if not (self.delta_net and n in self.delta_net.layers)]

    def uses(self, tensor: str) -> bool:
        block = re.match(r"blk\.([0-9]+)\.", tensor)
        return not (block and self.layers <= int(block[1]) < self.layers + self.draft_layers)

    def merges(self, layer: int) -> dict[str, dict[str, int]]:
        """The matrices that a file may hold as one: under that one's name, each part and its rows."""
        if not (self.delta_net and layer in self.delta_net.layers):
            weights = _attention_weights(self)
            return {"attn_qkv": {part: weights[part][0] for part in ("attn_q", "attn_k", "attn_v")}}
        d = self.delta_net
        return {
            "attn_qkv_gate": {"attn_qkv": d.channels, "attn_gate": d.value_heads * d.head_size},
            "ssm_beta_alpha": {"ssm_beta": d.value_heads, "ssm_alpha": d.value_heads},
        }


def find_architecture(name: str) -> Architecture:
    supported = ", ".join(ARCHITECTURES)
    require(name in ARCHITECTURES, f"architecture '{name:.80}' is not supported; {supported} are")
    return ARCHITECTURES[name]


def read_config(metadata: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Config:
    """Checks a model's metadata, and the names and shapes of its tensors against it."""
    name = Fields(metadata).get("general.architecture", str)
    architecture, fields = find_architecture(name), Fields(metadata, f"{name}.")
    require("token_embd.weight" in shapes, "tensor token_embd.weight is missing")

    hidden, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    kv_heads = fields.count("attention.head_count_kv", heads)
    require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} key and value heads")
    head_size = fields.count("attention.key_length", hidden // heads, most=512)
    require(head_size % 16 == 0, f"the head size is {head_size}, but must be a multiple of 16")
    require(fields.count("attention.value_length", head_size) == head_size, "key and value lengths differ")
    experts = fields.count("expert_count", 0, least=0)
    used = fields.count("expert_used_count", 0, least=min(experts, 1), most=experts)
    dense = fields.count("feed_forward_length", 0, least=0)
    expert = fields.count("expert_feed_forward_length", 0, least=0)
    intermediate = (expert if experts else 0) or fields.count("feed_forward_length")
    shared = fields.count("expert_shared_feed_forward_length", 0, least=0)
    if architecture.shared_expert:
        shared = shared or dense  # as early files give it
    elif not (architecture.multipliers and experts):  # Granite's has no gate; the other families have none
        shared = 0
    # Granite uses this key as a switch; for the others it is only a remark.
    rotates = fields.get("rope.scaling.finetuned", bool, True) or not architecture.multipliers
    require(rotates, "attention without rotary positions (rope.scaling.finetuned = false) is not supported")
    blocks = fields.count("block_count", most=4096)
    drafts = fields.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    layers, tiled = blocks - drafts, architecture.delta_net == "tiled"
    only_drafts = drafts and not any(tensor.startswith("blk.0.") for tensor in shapes)
    require(not only_drafts, "this file holds only a model's layers for multi-token prediction")
    alternates = architecture.window_period > 1

    def multiplier(key: str, default: float = 1.0) -> float:
        return fields.positive(key, default) if architecture.multipliers else default

    config = Config(
        architecture=architecture,
        vocabulary=fields.count("vocab_size", shapes["token_embd.weight"][0], most=MOST_ENTRIES),
        layers=layers,
        draft_layers=drafts,
        delta_net=read_delta_net(fields, layers, tiled) if architecture.delta_net else None,
        hidden=hidden,
        intermediate=intermediate,
        shared_intermediate=shared,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        window=fields.count("attention.sliding_window", None if alternates else 0, least=0),
        epsilon=fields.positive("attention.layer_norm_rms_epsilon"),
        rotary=read_rotary(fields, head_size, architecture.rotary_share, architecture.truncates_yarn),
        experts=experts,
        experts_used=used,
        normalize_routing=fields.get("expert_weights_norm", bool, architecture.normalizes_routing),
        attention_scale=multiplier("attention.scale", head_size**-0.5),
        embedding_scale=multiplier("embedding_scale"),
        residual_scale=multiplier("residual_scale"),
        logit_divisor=multiplier("logit_scale"),
    )
    usual: dict[str, tuple[object, ...]] = {
        "attention.rope_pattern": ([True] * blocks,),
        "attention.sliding_window_pattern": (2, [layer % 2 == 0 for layer in range(blocks)]) * alternates,
        "rope.freq_base_swa": (fields.positive("rope.freq_base", 10000.0),),
    }
    fields.refuse_unread(_NEUTRAL | usual)
    _check_tensors(config, {name: shape for name, shape in shapes.items() if config.uses(name)})
    return config


def _attention_weights(c: Config) -> dict[str, Shape]:
    queries, keys = c.heads * c.head_size, c.kv_heads * c.head_size
    weights: dict[str, Shape] = {
        "attn_q": (queries * (2 if c.architecture.gated_attention else 1), c.hidden),
        "attn_k": (keys, c.hidden),
        "attn_v": (keys, c.hidden),
        "attn_output": (c.hidden, queries),
    }
    if c.architecture.qk_norm == "head":
        weights |= {"attn_q_norm": (c.head_size,), "attn_k_norm": (c.head_size,)}
    elif c.architecture.qk_norm:
        weights |= {"attn_q_norm": (queries,), "attn_k_norm": (keys,)}
    if c.architecture.sinks:
        weights["attn_sinks"] = (c.heads,)
    return weights


def _feed_forward_weights(c: Config, prefix: str, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    up, down = (c.intermediate, c.hidden), (c.hidden, c.intermediate)
    if not c.experts:
        return {"ffn_gate": up, "ffn_up": up, "ffn_down": down}
    weights: dict[str, Shape] = {"ffn_gate_inp": (c.experts, c.hidden), "ffn_down_exps": (c.experts, *down)}
    if size := c.shared_intermediate:
        weights |= dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), (size, c.hidden))
        weights["ffn_down_shexp"] = (c.hidden, size)
    if c.architecture.shared_expert:
        is_vector = shapes.get(f"{prefix}ffn_gate_inp_shexp.weight") == (c.hidden,)
        weights["ffn_gate_inp_shexp"] = (c.hidden,) if is_vector else (1, c.hidden)
    if f"{prefix}ffn_gate_up_exps.weight" in shapes:
        return weights | {"ffn_gate_up_exps": (c.experts, 2 * c.intermediate, c.hidden)}
    return weights | {"ffn_gate_exps": (c.experts, *up), "ffn_up_exps": (c.experts, *up)}


def _companions(name: str, shape: Shape) -> dict[str, Shape]:
    """What may come with a matrix: a bias, and one scale, or one for each expert."""
    if len(shape) == 1:
        return {}
    if name.endswith(("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")):
        return {f"{name}.bias": shape[:-1]}
    return {f"{name}.bias": shape[:-1], f"{name}.scale": shape[:-2] or (1,)}


def _check_tensors(c: Config, shapes: Mapping[str, Shape]) -> None:
    required = {"token_embd.weight": (c.vocabulary, c.hidden), "output_norm.weight": (c.hidden,)}
    optional = {"output.weight": (c.vocabulary, c.hidden), "rope_freqs.weight": c.rotary.frequencies.shape}
    if "output.weight" in shapes:
        optional |= _companions("output", optional["output.weight"])
    for layer in range(c.layers):
        prefix = f"blk.{layer}."
        weights: dict[str, Shape] = {"attn_norm": (c.hidden,), c.architecture.ffn_norm: (c.hidden,)}
        if c.delta_net and layer in c.delta_net.layers:
            weights |= c.delta_net.weights(c.hidden, prefix, shapes)
            required |= dict.fromkeys((f"{prefix}ssm_a", f"{prefix}ssm_dt.bias"), (c.delta_net.value_heads,))
        else:
            weights |= _attention_weights(c)
        for merged, parts in c.merges(layer).items():
            if f"{prefix}{merged}.weight" in shapes and parts.keys() <= weights.keys():
                weights = {name: shape for name, shape in weights.items() if name not in parts}
                weights[merged] = (sum(parts.values()), c.hidden)
                if f"{prefix}{merged}.bias" not in shapes:  # the biases may have stayed apart
                    optional |= {f"{prefix}{part}.bias": (rows,) for part, rows in parts.items()}
        for name, shape in (weights | _feed_forward_weights(c, prefix, shapes)).items():
            required[f"{prefix}{name}.weight"] = shape
            optional |= _companions(prefix + name, shape)
    for name in required:
        require(name in shapes, f"tensor {name} is missing")
    known = required | optional
    for name, shape in shapes.items():
        require(name in known, f"tensor {name} is not supported in this architecture")
        require(
            shape == known[name], f"tensor {name} has shape {list(shape)}, but must have {list(known[name])}"
        )
        require(
            name.endswith((".bias", ".ssm_conv1d.weight")) or len(shape) == 1 or shape[-1] % 32 == 0,
            f"tensor {name} has rows of {shape[-1]} elements, but they must be a multiple of 32",
        )
