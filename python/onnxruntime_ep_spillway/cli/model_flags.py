"""The flags that say how a model is opened. A command takes a group of them as one parameter."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .. import provider
from ..errors import SpillwayError
from ..options import OffloadOptions, _parse_size
from ..sources.checks import require
from .load_bar import showing_load

if TYPE_CHECKING:
    from .._model import Model

Source = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a safetensors or onnxruntime-genai folder, or a hub id with an optional :QUANT.",
    ),
]
DeviceName = Annotated[str, Option(metavar="auto|gpu|cpu", help="auto takes a GPU if there is one.")]
Dtype = Annotated[str, Option(metavar="auto|bf16|fp16", help="The type of activations on the GPU.")]
Budget = Annotated[str | None, Option(metavar="SIZE", help="GPU memory for experts, such as 6G or 25%.")]
CpuThreads = Annotated[int, Option(help="Threads for misses, or for the CPU device; 0 is automatic.")]
Context = Annotated[
    int | None, Option(min=2, help="Tokens of prompt and reply; the model's own, or what memory allows.")
]
KvCache = Annotated[str, Option(metavar="auto|int8|int4", help="Store keys and values in fewer bits.")]
Sequences = Annotated[int | None, Option(min=1, max=64, help="The most replies that run at once.")]
CacheTokens = Annotated[int | None, Option(min=2, help="Tokens that the KV cache holds for all replies.")]
Draft = Annotated[
    str | None,
    Option(
        metavar="mtp|ngram|none|FILE",
        help="What guesses ahead: the model's own layer (the default, if it has one), the text so far, "
        "nothing, or a DFlash file or small model.",
    ),
]
Extra = Annotated[
    list[str] | None, Option("--option", metavar="KEY=VALUE", help="Any option key; repeatable.")
]


def choose_device(name: str) -> provider.Device:
    """Call it before importing what runs models: that is slow, and needs the runtime that this checks for."""
    try:
        return provider.choose_device(name.lower())
    except ValueError as error:
        raise SpillwayError(str(error)) from error


@dataclass(frozen=True)
class OffloadFlags:
    mode: Annotated[
        str, Option("--offload", metavar="auto|required|disabled", help="When experts are offloaded.")
    ] = "auto"
    placement: Annotated[
        str, Option(metavar="adaptive|static", help="Whether the cached experts follow their use.")
    ] = "adaptive"
    device_expert_bytes: Budget = None
    cpu_execution: Annotated[
        str, Option(metavar="auto|enabled|disabled", help="Whether the CPU serves misses.")
    ] = "auto"
    cpu_threads: CpuThreads = 0
    profile_file: Annotated[
        Path | None,
        Option("--profile", metavar="FILE", help="From `spillway profile`: the cache's first fill."),
    ] = None
    extra: Extra = None

    def options(self) -> OffloadOptions:
        extra = {}
        if self.profile_file:
            extra["session.moe.offload.popularity_file"] = str(self.profile_file.absolute())
        for entry in self.extra or ():
            key, equals, value = entry.partition("=")
            require(key and equals, f"--option takes KEY=VALUE, not '{entry}'")
            extra[key] = value
        try:
            return OffloadOptions(
                mode=self.mode,
                placement=self.placement,
                device_expert_bytes=self.device_expert_bytes,
                cpu_execution=self.cpu_execution,
                cpu_threads=self.cpu_threads,
                extra=extra,
            )
        except ValueError as error:
            raise SpillwayError(str(error)) from error


@dataclass(frozen=True)
class BatchFlags:
    """For a command that runs several replies at once."""

    sequences: Sequences = None
    cache_tokens: CacheTokens = None
    host_cache_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="Host memory for earlier texts that leave the KV cache.")
    ] = None

    def host_bytes(self) -> int | None:
        if self.host_cache_bytes is None:
            return None
        size = _parse_size(self.host_cache_bytes)
        require(
            size is not None, f"--host-cache-bytes is '{self.host_cache_bytes}'; it takes a size such as 8G"
        )
        return size


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    context: Context = None
    kv_cache: KvCache = "auto"
    chat_template: Annotated[
        str | None, Option(metavar="FILE|NAME", help="A Jinja template or a format, in place of the model's.")
    ] = None
    draft: Draft = None
    device: DeviceName = "auto"
    dtype: Dtype = "auto"
    offload: OffloadFlags

    def open(self, source: str, batch: BatchFlags | None = None) -> "Model":
        batch = batch or BatchFlags()
        offload, host_bytes, device = self.offload.options(), batch.host_bytes(), choose_device(self.device)
        from .._model import Model

        with showing_load(device):
            return Model(
                source,
                device=device,
                context=self.context,
                offload=offload,
                dtype=self.dtype,
                draft=self.draft,
                chat_template=self.chat_template,
                sequences=batch.sequences,
                cache_tokens=batch.cache_tokens,
                host_cache_bytes=host_bytes,
                kv_cache=self.kv_cache,
            )
