"""Hands out a file's tensors by name and shape, and refuses a file that has others."""

from collections.abc import Mapping
from dataclasses import replace

from ..sources.checks import require
from ..sources.gguf_file import Shape, Tensor

# The matrices that a file may hold as one, under that one's name.
_MERGED = {
    ("attn_q", "attn_k", "attn_v"): "attn_qkv",
    ("attn_qkv", "attn_gate"): "attn_qkv_gate",
    ("ssm_beta", "ssm_alpha"): "ssm_beta_alpha",
    ("hc_attn_down", "hc_attn_inject"): "hc_attn_down_inject",
    ("hc_ffn_down", "hc_ffn_inject"): "hc_ffn_down_inject",
}


class Weights:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self._unused = dict(tensors), dict.fromkeys(tensors)
        self.used: dict[str, Tensor] = {}
        self.integer_names: set[str] = set()  # of those among them that must be I32

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def shape_of(self, name: str) -> Shape:
        require(name in self, f"tensor {name} is missing")
        return self._tensors[name].shape

    def take(self, name: str, shape: Shape) -> Tensor:
        """Writers leave out leading axes of size 1."""
        found = self.shape_of(name)
        whole = (1,) * (len(shape) - len(found)) + found
        require(whole == shape, f"tensor {name} has shape {list(found)}, but must have {list(shape)}")
        self._unused.pop(name, None)
        self.used[name] = replace(self._tensors[name], shape=shape)
        return self.used[name]

    def optional(self, name: str, shape: Shape) -> Tensor | None:
        return self.take(name, shape) if name in self else None

    def matrix(self, name: str, shape: Shape) -> Tensor:
        """For the quantized product."""
        tensor = self.take(name, shape)
        require(
            shape[-1] % 32 == 0,
            f"tensor {name} has rows of {shape[-1]} elements, but they must be a multiple of 32",
        )
        return tensor

    def integers(self, name: str, shape: Shape) -> Tensor:
        self.integer_names.add(name)
        return self.take(name, shape)

    def unmerge(self, block: str, parts: Mapping[str, int], columns: int) -> None:
        """If the file holds these matrices as one, they become views of it. `parts` has each one's rows."""
        merged, rows = f"{block}.{_MERGED.get(tuple(parts))}", sum(parts.values())
        if f"{merged}.weight" not in self:
            return
        for suffix, shape in (("weight", (rows, columns)), ("bias", (rows,)), ("scale", (1,))):
            whole, start = self.optional(f"{merged}.{suffix}", shape), 0
            for part, count in parts.items():
                name = f"{block}.{part}.{suffix}"
                # Only biases may stay apart where the weights are merged.
                allowed = name not in self or (suffix == "bias" and not whole)
                require(allowed, f"tensor {name} is not supported beside {merged}.weight")
                if whole:
                    self._tensors[name] = whole if suffix == "scale" else whole.rows(name, start, count)
                start += count

    def ignore(self, prefix: str) -> None:
        """The tensors whose names start so are not needed."""
        self._unused = {name: None for name in self._unused if not name.startswith(prefix)}

    def refuse_unused(self) -> None:
        require(
            not self._unused, f"tensor {next(iter(self._unused), '')} is not supported in this architecture"
        )
