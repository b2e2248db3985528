"""The commands that measure a model, or predict how it will run."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..options import _parse_size
from ..sources.checks import blaming, require
from .model_flags import (
    Budget,
    CacheTokens,
    Context,
    CpuThreads,
    DeviceName,
    Draft,
    Dtype,
    Extra,
    ModelFlags,
    OffloadFlags,
    Sequences,
    Source,
    choose_device,
)


def perplexity(
    source: Source,
    file: Annotated[Path, Argument(metavar="FILE", help="UTF-8 text.")],
    context: Annotated[int, Option(min=4, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, Option(min=1, help="How many chunks to score; all if not given.")] = None,
    device: DeviceName = "auto",
    dtype: Dtype = "auto",
    *,
    offloading: OffloadFlags,
) -> None:
    """Measure perplexity on a text, by llama.cpp's method."""
    from ..text.tokenizer import read_enough

    text = read_enough(file, chunks and chunks * context)
    model = ModelFlags(context=context, draft="none", device=device, dtype=dtype, offload=offloading).open(
        source
    )
    with blaming(file):
        figure = model.perplexity(text, chunks)
    print(f"perplexity: {figure:.4f}")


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
    *,
    offloading: OffloadFlags,
) -> None:
    """Show what would go where on a GPU, and the speed to expect, without loading weights."""
    from .._opening import read_header
    from ..engine.sizes import Limits
    from ..tools import plan as planning
    from ..tools.partition import plan_onnx

    offload = offloading.options()
    if gpu_memory is None:
        with blaming("without --gpu-memory"):
            memory, overhead = choose_device("gpu").free_bytes, 0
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


def profile(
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
    offloading = OffloadFlags(device_expert_bytes=device_expert_bytes, cpu_threads=cpu_threads, extra=extra)
    offload, chosen = offloading.options(), choose_device(device)
    from .._opening import read_header
    from ..tools import profile as profiling

    outputs = {"profile": output, "picture": picture or output.parent / f"{output.stem}.svg"}
    outputs |= {"trace": trace} if trace else {}
    print(profiling.profile(read_header(source, context), file, chosen, offload, dtype, max_tokens, outputs))


def bench(
    source: Source,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the prompt.")] = 512,
    tokens: Annotated[int, Option(min=1, help="How many decode steps follow it.")] = 128,
    sequences: Annotated[int, Option(min=1, max=64, help="How many sequences decode together.")] = 1,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="UTF-8 text to run, in place of the default.")
    ] = None,
    acceptance: Annotated[
        float | None,
        Option(metavar="P", help="Also time drafts, simulating that each guess is right with this chance."),
    ] = None,
    draft: Draft = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    context: Context = None,
    device: DeviceName = "auto",
    dtype: Dtype = "auto",
    *,
    offloading: OffloadFlags,
) -> None:
    """Measure prefill, decode, the hit rate and this machine's ceilings."""
    offload, chosen = offloading.options(), choose_device(device)
    from .._opening import read_model
    from ..tools import bench as timing

    require(acceptance is None or 0 <= acceptance <= 1, f"--acceptance is {acceptance}, but must be 0 to 1")
    require(
        draft is None or acceptance is not None, "--draft needs --acceptance: the bench runs a given text"
    )
    drafts = None if acceptance is None else timing.Drafts(draft or "mtp", acceptance)
    result = timing.bench(
        read_model(source, context), chosen, offload, dtype, prompt_tokens, tokens, text, sequences, drafts
    )
    print(json.dumps(result, indent=2) if as_json else timing.tabulate(result))
