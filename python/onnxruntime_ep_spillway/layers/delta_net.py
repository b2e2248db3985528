"""The Gated DeltaNet layers of a hybrid model, as a GGUF file describes them."""

from collections.abc import Container
from dataclasses import dataclass

from ..sources.checks import Fields, require


@dataclass(frozen=True)
class DeltaNet:
    layers: frozenset[int]  # the others have attention
    tiled: bool
    key_heads: int
    value_heads: int
    head_size: int  # of keys and of values
    taps: int  # of the convolution

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Queries, keys and values together."""
        return (2 * self.key_heads + self.value_heads) * self.head_size

    @property
    def convolution_state(self) -> tuple[int, ...]:
        return (1, self.taps - 1, self.channels)

    @property
    def recurrent_state(self) -> tuple[int, ...]:
        return (1, self.value_heads, self.head_size, self.head_size)

    def weights(self, hidden: int, prefix: str, names: Container[str]) -> dict[str, tuple[int, ...]]:
        """A layer's tensors, in the form that `names` have under `prefix`."""
        values = self.value_heads * self.head_size
        rows = {"attn_qkv": self.channels, "attn_gate": values}
        if self.tiled:
            rows |= {"ssm_beta": self.value_heads, "ssm_alpha": self.value_heads}
        elif f"{prefix}ssm_in.weight" in names:  # early files
            rows = {"ssm_in": self.channels + values, "ssm_ba": 2 * self.value_heads}
        else:
            rows["ssm_ba"] = 2 * self.value_heads
        return {name: (count, hidden) for name, count in rows.items()} | {
            "ssm_conv1d": (self.channels, self.taps),
            "ssm_norm": (self.head_size,),
            "ssm_out": (hidden, values),
        }


def read_delta_net(fields: Fields, layers: int, tiled: bool) -> DeltaNet:
    """llama.cpp keeps these sizes under Mamba's keys."""
    interval = fields.count("full_attention_interval", 4)
    periodic = [(layer + 1) % interval > 0 for layer in range(layers)]
    marks = fields.items("attention.recurrent_layers", bool, periodic)[:layers]
    require(len(marks) == layers, f"attention.recurrent_layers has {len(marks)} entries for {layers} layers")
    require(not all(marks), "a model with no attention layer is not supported")
    keys, values = fields.count("ssm.group_count"), fields.count("ssm.time_step_rank")
    require(values % keys == 0, f"{values} value heads cannot share {keys} key heads")
    size = fields.count("ssm.state_size", most=256)
    require(
        fields.count("ssm.inner_size") == values * size,
        f"ssm.inner_size must be {values * size}: keys and values need heads of one size",
    )
    require(
        fields.get("ssm.v_head_reordered", bool, tiled) == tiled,
        f"ssm.v_head_reordered = {not tiled} is not supported",
    )
    fields.items("rope.dimension_sections", int, [])  # text has the same position on each section's axis
    recurrent = frozenset(layer for layer, mark in enumerate(marks) if mark)
    return DeltaNet(recurrent, tiled, keys, values, size, fields.count("ssm.conv_kernel", least=2))
