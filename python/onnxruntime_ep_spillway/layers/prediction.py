"""Multi-token prediction (MTP): one more block, which guesses the token after the model's own.

At each position it takes that token's embedding, and what the model made of the position before. For further
guesses, what the block itself made of it stands in for that.
"""

from collections.abc import Callable

import numpy as np

from ..graph.builder import Builder
from ..graph.interface import ChainDrafts
from ..graph.values import Value
from ..sources.checks import Fields
from .convolution import delay
from .stream import Residual, Stream, add_logits


def run_blocks(g: Builder, keys: Fields, stream: Stream, add_block: Callable[[str], None]) -> None:
    """Adds the model's blocks and finishes the stream. If the target asks, the block after them then drafts.

    `add_block` adds the layers of the block of that name to the stream.
    """
    for block in stream.blocks:
        add_block(block)
    last = stream.finish()
    if g.target.drafter != "mtp":
        return
    assert g.ends
    block = f"blk.{len(stream.blocks)}"
    hidden_norm = f"{block}.nextn.hnorm"

    previous, offset = delay(g, f"{block}.nextn.previous", stream.pass_on(last, hidden_norm))
    stream.restart(_join(g, keys, stream, block, previous))
    add_block(block)

    g.begin_draft()
    g.cast(previous.name, g.input("previous", np.float32, "tokens", previous.width), g.dtype)
    stream.restart(_join(g, keys, stream, block, previous))
    add_block(block)
    last = stream.read_out(block)
    # Some files have copies of the embedding and of the head for this block. It was trained with the model's.
    logits = add_logits(g, last, g.ends.head)
    g.finish_draft(logits, stream.pass_on(last, hidden_norm), ChainDrafts(previous.width, offset))


def _join(g: Builder, keys: Fields, stream: Stream, block: str, previous: Value) -> Value:
    """One matrix takes the embedding beside `previous`. With several streams, it takes each of those."""
    name, width, streams = f"{block}.nextn", stream.width, stream.streams
    parts = [Residual(g, keys, stream.embedding).norm(f"{name}.enorm").name, previous.name]
    if streams > 1:
        parts[0] = g.add("Concat", f"{name}.embeddings", [parts[0]] * streams, axis=1)
        parts = [g.reshape(f"{part}.streams", part, width) for part in parts]
    both = Value(g.add("Concat", f"{name}.both", parts, axis=1), 2 * width)
    joined = g.linear(both, f"{name}.eh_proj", width, float_output=1)
    if streams > 1:
        return Value(g.reshape(f"{name}.joined", joined.name, previous.width), previous.width)
    return joined
