"""Judges the cache policy on recorded routes, against simpler ones. It needs no GPU and no model.

    python benchmarks/policy.py [TRACE ...]

A trace comes from `spillway profile --trace`. Those in traces/ are of granite-3.1-1b-a400m in Q4_K_M, on
texts that played no part in choosing the policy: a short story, C++, German and Japanese help pages, and
`shift`, which goes from Russian to a shell script, medicine and calculus.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from onnxruntime_ep_spillway import OffloadOptions
from onnxruntime_ep_spillway.graph.footprint import ExpertLayers
from onnxruntime_ep_spillway.tools.traces import count_uses, hit_rate, read_trace

TRACES = sorted((Path(__file__).parent / "traces").glob("*.npz"))
PERCENTS = (25, 50)


def least_recently_used(trace, experts, slots):
    """The hit rate of one cache for all layers, first filled as ours is. Every miss is a promotion."""
    layers = trace.shape[1]
    cache = OrderedDict.fromkeys([(layer, e) for e in range(experts) for layer in range(layers)][:slots])
    hits = 0
    for step in trace.tolist():
        for layer, chosen in enumerate(step):
            for expert in sorted(chosen, key=lambda e: (layer, e) not in cache):  # a miss evicts no hit
                hits += (layer, expert) in cache
                cache[layer, expert] = None
                cache.move_to_end((layer, expert))
                if len(cache) > slots:
                    cache.popitem(last=False)
    return hits / trace.size


def judge(path, percent):
    """Hit rates, and promotions a token, with experts of one size."""
    trace, experts = read_trace(path)
    tokens, depth, top_k = trace.shape
    layers = ExpertLayers(experts, top_k, 32, 32, [(GGMLQuantizationType.F32,) * 3] * depth)
    ours, static = (
        layers.simulate(OffloadOptions(placement=way, device_expert_bytes=f"{percent}%").entries(), trace)
        for way in ("adaptive", "static")
    )
    lru = least_recently_used(trace, experts, ours.cached_experts)
    best = np.sort(count_uses(trace, experts), axis=None)[::-1][: ours.cached_experts].sum() / trace.size
    rates = {"ours": hit_rate(ours), "LRU": lru, "first fill": hit_rate(static), "best static": best}
    return rates, {"ours": ours.promotions / tokens, "LRU": (1 - lru) * depth * top_k}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", nargs="*", type=Path, default=TRACES)
    traces = parser.parse_args().traces
    print("| Trace | Resident | Ours | LRU | First fill | Best static | Promotions a token: ours, LRU |")
    print("|---" * 7 + "|")
    for percent in PERCENTS:
        for path in traces:
            rates, promotions = judge(path, percent)
            cells = [path.stem, f"{percent}%", *(f"{rate:.1%}" for rate in rates.values())]
            print("|", " | ".join(cells), "| {ours:.1f}, {LRU:.0f} |".format(**promotions))


if __name__ == "__main__":
    main()
