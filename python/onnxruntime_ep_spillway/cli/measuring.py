"""The commands that measure a model."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..sources.checks import blaming, require
from .model_flags import (
    Budget,
    Context,
    CpuThreads,
    DeviceName,
    Draft,
    Dtype,
    Extra,
    KvCache,
    ModelFlags,
    OffloadFlags,
    Source,
    choose_device,
)


def perplexity(
    source: Source,
    file: Annotated[Path, Argument(metavar="FILE", help="UTF-8 text.")],
    context: Annotated[int, Option(min=4, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, Option(min=1, help="How many chunks to score; all if not given.")] = None,
    kv_cache: KvCache = "auto",
    device: DeviceName = "auto",
    dtype: Dtype = "auto",
    *,
    offloading: OffloadFlags,
) -> None:
    """Measure perplexity on a text, by llama.cpp's method."""
    from ..text.tokenizer import read_enough

    text = read_enough(file, chunks and chunks * context)
    model = ModelFlags(
        context=context, kv_cache=kv_cache, draft="none", device=device, dtype=dtype, offload=offloading
    ).open(source)
    with blaming(file):
        figure = model.perplexity(text, chunks)
    print(f"perplexity: {figure:.4f}")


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
    context: Annotated[int | None, Option(min=2, help="Tokens in a chunk; 4096 if not given.")] = None,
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
    kv_cache: KvCache = "auto",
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
        read_model(source, context),
        chosen,
        offload,
        dtype,
        prompt_tokens,
        tokens,
        text,
        sequences,
        drafts,
        kv_cache,
    )
    print(json.dumps(result, indent=2) if as_json else timing.tabulate(result))
