"""The `spillway` command."""

import contextlib
import io
import json
import os
import select
import signal
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from .. import provider
from ..errors import SpillwayError
from ..options import OffloadOptions, _parse_size
from ..sources.checks import blaming, require
from ..sources.files import require_new
from ..text.sandbox import LONGEST_PROMPT

if TYPE_CHECKING:
    from .._model import Model

__all__ = ["main"]

app = typer.Typer(
    help="Runs Mixture-of-Experts models that are larger than the GPU's memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a safetensors or onnxruntime-genai folder, or a hub id with an optional :QUANT.",
    ),
]
DeviceName = Annotated[str, Option(metavar="auto|gpu|cpu", help="auto takes a GPU if there is one.")]
Dtype = Annotated[str, Option(metavar="auto|bf16|fp16", help="The type of activations on the GPU.")]
Mode = Annotated[
    str, Option("--offload", metavar="auto|required|disabled", help="When experts are offloaded.")
]
Placement = Annotated[
    str, Option(metavar="adaptive|static", help="Whether the cached experts follow their use.")
]
Budget = Annotated[str | None, Option(metavar="SIZE", help="GPU memory for experts, such as 6GiB or 25%.")]
CpuExecution = Annotated[str, Option(metavar="auto|enabled|disabled", help="Whether the CPU serves misses.")]
CpuThreads = Annotated[int, Option(help="Threads for misses, or for the CPU device; 0 is automatic.")]
Profile = Annotated[
    Path | None, Option("--profile", metavar="FILE", help="From `spillway profile`: the cache's first fill.")
]
Context = Annotated[int | None, Option(min=2, help="Tokens of prompt and reply; 4096 if not given.")]
Sequences = Annotated[int | None, Option(min=1, max=64, help="The most replies that run at once.")]
CacheTokens = Annotated[int | None, Option(min=2, help="Tokens that the KV cache holds for all replies.")]
Extra = Annotated[
    list[str] | None, Option("--option", metavar="KEY=VALUE", help="Any option key; repeatable.")
]


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _offload(flags: typer.Context) -> OffloadOptions:
    """From the flags that the commands share."""
    given, extra = flags.params, {}
    if given.get("profile_file"):
        extra["session.moe.offload.popularity_file"] = str(Path(given["profile_file"]).absolute())
    for entry in given["extra"] or ():
        key, equals, value = entry.partition("=")
        require(key and equals, f"--option takes KEY=VALUE, not '{entry}'")
        extra[key] = value
    names = ("mode", "placement", "device_expert_bytes", "cpu_execution", "cpu_threads")
    try:
        return OffloadOptions(**{name: given[name] for name in names if name in given}, extra=extra)
    except ValueError as error:
        raise SpillwayError(str(error)) from error


def _device(name: str) -> provider.Device:
    """Call it before importing what runs models: that is slow, and needs the runtime that this checks for."""
    try:
        return provider.choose_device(name.lower())
    except ValueError as error:
        raise SpillwayError(str(error)) from error


def _open(source: str, flags: typer.Context) -> "Model":
    given, offload, device = flags.params, _offload(flags), _device(flags.params["device"])
    from .._model import Model

    return Model(
        source,
        device=device,
        context=given["context"],
        offload=offload,
        dtype=given["dtype"],
        draft=given.get("draft"),
        chat_template=given.get("chat_template"),
    )


def _report(model: "Model") -> None:
    usage, statistics = model.usage, model.statistics()
    if usage.stop == "context":
        _note(f"The context of {model.context} tokens is full; raise --context for a longer reply.")
    parts = [f"prompt: {usage.prefill_tokens} tokens at {usage.prefill_tokens / usage.prefill_seconds:.1f}/s"]
    if usage.reused_tokens:
        parts[0] += f", {usage.reused_tokens} reused"
    if usage.decode_tokens:
        parts.append(
            f"decode: {usage.decode_tokens} tokens at {usage.decode_tokens / usage.decode_seconds:.1f}/s"
        )
    if usage.drafted_tokens:
        parts.append(f"draft: {usage.accepted_tokens} of {usage.drafted_tokens} accepted")
    if model.device.kind == "gpu" and statistics.expert_bytes:
        parts.append(f"experts resident: {statistics.resident_bytes / statistics.expert_bytes:.0%}")
        if statistics.hit_rate is not None:
            parts.append(f"hit rate: {statistics.hit_rate:.1%}")
    _note(" | ".join([model.device.kind, *parts]))


def _typed_lines() -> Iterator[str]:
    require(sys.stdin and sys.stdout, "a chat needs standard input and output; give --prompt")
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        _note("Type a message. Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError), blaming("standard input", UnicodeError):
        while True:
            if (line := input("> " if interactive else "")).strip():
                yield line


def _wait_for_input() -> bool:
    """False if standard output is closed first, so that nobody would read the reply."""
    events = select.poll()
    events.register(sys.stdin, select.POLLIN)
    if sys.stdout:
        events.register(sys.stdout, select.POLLERR)
    if not events.poll(1000):
        _note("Waiting for the text on standard input. If there is none, run with </dev/null.")
    return sys.stdin.fileno() in dict(events.poll())


def _piped_text() -> str:
    """All of standard input, unless that is a terminal or another device, such as the one nohup leaves."""
    if not sys.stdin:
        return ""
    with contextlib.suppress(io.UnsupportedOperation):  # a caller's own stream may have no descriptor
        if stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
            return ""
        if not _wait_for_input():
            return ""
    with blaming("standard input", UnicodeError):
        text = sys.stdin.read(LONGEST_PROMPT + 1)
        require(len(text) <= LONGEST_PROMPT, f"is longer than the limit of {LONGEST_PROMPT:,} characters")
    return text.rstrip("\n") if text.strip() else ""


@app.command()
def run(
    flags: typer.Context,
    source: Source,
    prompt: Annotated[
        str | None, Option(help="Answer this, after any piped text, and exit. Without it, chat.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE|NAME", help="A Jinja template or a format, in place of the model's.")
    ] = None,
    device: DeviceName = "auto",
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="Sample among this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample within this much probability.")] = None,
    min_p: Annotated[
        float | None, Option(min=0, max=1, help="Drop tokens under this share of the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, discourages tokens that came before.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None,
    draft: Annotated[
        str | None,
        Option(metavar="MODEL|ngram", help="Speculate with a small model, or from the text so far."),
    ] = None,
    context: Annotated[
        int | None, Option(min=2, help="Tokens of prompt and reply; 4096 if not given.")
    ] = None,
    dtype: Dtype = "auto",
    mode: Mode = "auto",
    placement: Placement = "adaptive",
    device_expert_bytes: Budget = None,
    cpu_execution: CpuExecution = "auto",
    cpu_threads: CpuThreads = 0,
    profile_file: Profile = None,
    extra: Extra = None,
) -> None:
    """Answer a prompt, or chat. Text goes to stdout, speed and hit rate to stderr.

    Sampling follows the model's own settings, unless a flag says otherwise.
    """
    model = _open(source, flags)

    def reply(asked: str | list[dict[str, str]]) -> str:
        text = ""
        for piece in model.generate(
            asked,
            system=system,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        ):
            print(piece, end="", flush=True)
            text += piece
        print(flush=True)
        _report(model)
        return text

    if prompt is not None:
        reply("\n\n".join(filter(None, [_piped_text(), prompt])))
        return
    messages = []
    for line in _typed_lines():
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": reply(messages)})


@app.command()
def perplexity(
    flags: typer.Context,
    source: Source,
    file: Annotated[Path, Argument(metavar="FILE", help="UTF-8 text.")],
    context: Annotated[int, Option(min=4, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, Option(min=1, help="How many chunks to score; all if not given.")] = None,
    device: DeviceName = "auto",
    dtype: Dtype = "auto",
    mode: Mode = "auto",
    placement: Placement = "adaptive",
    device_expert_bytes: Budget = None,
    cpu_execution: CpuExecution = "auto",
    cpu_threads: CpuThreads = 0,
    profile_file: Profile = None,
    extra: Extra = None,
) -> None:
    """Measure perplexity on a text, by llama.cpp's method."""
    from ..text.tokenizer import read_enough

    text = read_enough(file, chunks and chunks * context)
    model = _open(source, flags)
    with blaming(file):
        figure = model.perplexity(text, chunks)
    print(f"perplexity: {figure:.4f}")


@app.command()
def plan(
    flags: typer.Context,
    source: Annotated[str, Argument(metavar="MODEL", help="As for `run`, or an .onnx file.")],
    gpu_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="A GPU's memory, such as 8GiB; else what is free on this one."),
    ] = None,
    context: Context = None,
    sequences: Sequences = None,
    cache_tokens: CacheTokens = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="From `spillway profile`: gives the hit rate.")
    ] = None,
    hit_rate: Annotated[float | None, Option(help="The hit rate to assume, 0 to 1.")] = None,
    device_rate: Annotated[float, Option(help="GB/s of device memory.")] = 3000,
    upload_rate: Annotated[float, Option(help="GB/s from pinned memory to the GPU.")] = 39,
    combined_rate: Annotated[float, Option(help="GB/s of upload and host reads at once.")] = 89,
    compute_rate: Annotated[float, Option(help="TFLOP/s that a prompt reaches.")] = 200,
    mode: Mode = "auto",
    placement: Placement = "adaptive",
    device_expert_bytes: Budget = None,
    cpu_execution: CpuExecution = "auto",
    cpu_threads: CpuThreads = 0,
    profile_file: Profile = None,
    extra: Extra = None,
) -> None:
    """Show what would go where on a GPU, and the speed to expect, without loading weights."""
    from .._opening import read_header
    from ..engine.sizes import Limits
    from ..tools import plan as planning
    from ..tools.partition import plan_onnx

    offload = _offload(flags)
    if gpu_memory is None:
        with blaming("without --gpu-memory"):
            memory, overhead = _device("gpu").free_bytes, 0
    else:
        memory, overhead = _parse_size(gpu_memory) or 0, planning.CUDA_CONTEXT_BYTES
        require(
            memory > overhead, f"--gpu-memory is '{gpu_memory}'; it takes a size above 512MiB, such as 8GiB"
        )
    if source.lower().endswith(".onnx"):
        for flag in flags.command.params:
            for_speed = flag.name in ("context", "sequences", "cache_tokens", "trace") or str(
                flag.name
            ).endswith("_rate")
            unset = flags.params[str(flag.name)] == flag.default
            require(unset or not for_speed, f"{flag.opts[0]} does not apply to an ONNX file")
        print(plan_onnx(Path(source), offload, memory - overhead))
        return
    limits = Limits(sequences, cache_tokens)
    rates = planning.Rates(device_rate, upload_rate, combined_rate, compute_rate)
    print(
        planning.plan(read_header(source, context), offload, memory, overhead, rates, hit_rate, trace, limits)
    )


@app.command()
def profile(
    flags: typer.Context,
    source: Source,
    file: Annotated[Path, Argument(metavar="TEXT", help="A file of UTF-8 text.")],
    output: Annotated[Path, Option(metavar="FILE", help="The profile.")] = Path("expert-profile.bin"),
    picture: Annotated[
        Path | None, Option(metavar="FILE", help="The SVG; beside the profile if not given.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Also save every token's experts, as .npz.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Read only this many tokens of the text.")] = None,
    context: Context = None,
    device: DeviceName = "auto",
    dtype: Dtype = "auto",
    device_expert_bytes: Budget = None,
    cpu_threads: CpuThreads = 0,
    extra: Extra = None,
) -> None:
    """Rank the experts by their use on a text, and picture the hit rate at each budget."""
    offload, chosen = _offload(flags), _device(device)
    from .._opening import read_header
    from ..tools import profile as profiling

    outputs = {"profile": output, "picture": picture or output.parent / f"{output.stem}.svg"}
    outputs |= {"trace": trace} if trace else {}
    print(profiling.profile(read_header(source, context), file, chosen, offload, dtype, max_tokens, outputs))


@app.command()
def bench(
    flags: typer.Context,
    source: Source,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the prompt.")] = 512,
    tokens: Annotated[int, Option(min=1, help="How many decode steps follow it.")] = 128,
    sequences: Annotated[int, Option(min=1, max=64, help="How many sequences decode together.")] = 1,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="UTF-8 text to run, in place of the default.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    context: Context = None,
    device: DeviceName = "auto",
    dtype: Dtype = "auto",
    mode: Mode = "auto",
    placement: Placement = "adaptive",
    device_expert_bytes: Budget = None,
    cpu_execution: CpuExecution = "auto",
    cpu_threads: CpuThreads = 0,
    profile_file: Profile = None,
    extra: Extra = None,
) -> None:
    """Measure prefill, decode, the hit rate and this machine's ceilings."""
    offload, chosen = _offload(flags), _device(device)
    from .._opening import read_model
    from ..tools import bench as timing

    result = timing.bench(
        read_model(source, context), chosen, offload, dtype, prompt_tokens, tokens, text, sequences
    )
    print(json.dumps(result, indent=2) if as_json else timing.tabulate(result))


@app.command()
def convert(
    source: Annotated[str, Argument(metavar="MODEL", help="A safetensors folder or hub id.")],
    output: Annotated[
        Path | None, Argument(metavar="[OUTPUT]", help="A new file; the cache if not given.")
    ] = None,
    weight_type: Annotated[
        str | None, Option("--type", metavar="Q8_0|Q4_0|BF16|F16|F32", help="Q8_0 if not given.")
    ] = None,
) -> None:
    """Convert a safetensors model to GGUF, and print its path."""
    from .. import _opening
    from ..sources.convert import DEFAULT_TYPE

    if output:
        require_new(output)
    found = _opening.find(source)
    require(found.path.is_dir(), f"{found.path}: is not a safetensors folder; GGUF files run as they are")
    chosen = (weight_type or found.quant or DEFAULT_TYPE).upper()
    require(found.quant in ("", chosen), f"--type {chosen} contradicts :{found.quant}")
    if output:
        _opening.convert(found.path, output, chosen)
    print(output or _opening.converted(found, chosen))


@app.command()
def devices() -> None:
    """List the devices that models can run on."""
    for device in provider.devices():
        memory = f"{device.free_bytes / 2**30:.1f} of {device.total_bytes / 2**30:.1f} GiB free"
        print(f"{device.kind} {device.index}  {device.name}  {memory}")


def main() -> None:
    # An exception removes partial files. A signal that is ignored, as SIGHUP is under nohup, stays so.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    # A stream is None if its descriptor is closed.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name that is not UTF-8 goes out as it came in
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app(prog_name="spillway")
    except (SpillwayError, OSError, MemoryError) as error:
        _note(f"spillway: {str(error) or 'out of memory'}")
        # What could not be written would fail again, loudly, when Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
