"""The perplexity of a real model under pruning and substitution, beside the misses that they save.

The rules of docs/offload.md are applied to the routers of the transformers model, so this needs no GPU.
Each layer's most used quarter of experts on the text counts as resident.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT, CHUNKS, RESIDENT_SHARE = 512, 2, 0.25


@dataclass
class Shortcuts:
    min_expert_weight: float = 0
    skip_tail_cold_only: bool = True
    tail_substitution_threshold: float = 0
    tail_substitution_min_rank: int = 6


CASES = [
    Shortcuts(),
    Shortcuts(min_expert_weight=0.05),
    Shortcuts(min_expert_weight=0.08),
    Shortcuts(min_expert_weight=0.08, skip_tail_cold_only=False),
    Shortcuts(tail_substitution_threshold=0.08),
    Shortcuts(tail_substitution_threshold=0.1, tail_substitution_min_rank=4),
]


class Router:
    """A forward hook. Its first pass, which must be exact, chooses the resident experts."""

    def __init__(self) -> None:
        self.rule, self.miss_rate = Shortcuts(), 0.0
        self.resident: torch.Tensor | None = None

    def __call__(
        self, module: object, inputs: object, outputs: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        (scores, weights, chosen), rule = outputs, self.rule
        if self.resident is None:
            uses = torch.bincount(chosen.flatten(), minlength=scores.shape[1])
            self.resident = (-uses).argsort().argsort() < RESIDENT_SHARE * len(uses)
        spare = scores.masked_fill(~self.resident, -math.inf).scatter(1, chosen, -math.inf)
        for rank in range(rule.tail_substitution_min_rank, chosen.shape[1]):
            score, best = spare.max(dim=1)
            swap = (
                (weights[:, rank] < rule.tail_substitution_threshold)
                & ~self.resident[chosen[:, rank]]
                & (score > -math.inf)
            )
            chosen[swap, rank], spare[swap, best[swap]] = best[swap], -math.inf
        absent = ~self.resident[chosen]
        drop = (weights < rule.min_expert_weight) & (absent | (not rule.skip_tail_cold_only))
        drop[:, 0] = False
        self.miss_rate = (absent & ~drop).float().mean().item()
        return scores, weights.masked_fill(drop, 0), chosen


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", type=Path, help=f"at least {CHUNKS * CONTEXT} tokens that the model has not memorised"
    )
    text = parser.parse_args().text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    tokens = tokens[0, : CHUNKS * CONTEXT].view(CHUNKS, CONTEXT)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    routers = [Router() for _ in model.model.layers]
    for layer, router in zip(model.model.layers, routers, strict=True):
        layer.block_sparse_moe.router.register_forward_hook(router)
    for rule in CASES:
        for router in routers:
            router.rule = rule
        perplexity = model(tokens, labels=tokens).loss.exp()
        misses = sum(router.miss_rate for router in routers) / len(routers)
        print(f"perplexity {perplexity:.2f}, misses {misses:.1%}: {rule}", flush=True)


if __name__ == "__main__":
    main()
