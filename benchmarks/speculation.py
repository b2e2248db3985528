"""Decode speed with a draft and without, in alternating greedy replies.

python benchmarks/speculation.py MODEL --draft ngram --device cpu
"""

import argparse
import statistics

from onnxruntime_ep_spillway import Model, OffloadOptions

NOTICE = (
    "The reservoir at Harlow Creek will be lowered by two metres in March so that the spillway can be "
    "inspected. During the work, the footpath along the dam is closed to walkers and cyclists, and boats "
    "must be removed from the eastern shore. Anglers may still use the northern bank, but should take care "
    "on the exposed mud. Drinking water is not affected. The engineers expect to refill the reservoir at "
    "Harlow Creek before the summer, provided that the spring brings the usual amount of rain."
)
PROGRAM = """def release(level, inflow, gates):
    if level < MINIMUM_LEVEL:
        return 0.0
    capacity = sum(gate.width * gate.opening for gate in gates if gate.works)
    wanted = inflow + (level - TARGET_LEVEL) * SURFACE / SECONDS_PER_DAY
    if wanted > capacity:
        logging.warning("the gates pass %.1f of %.1f", capacity, wanted)
    return max(0.0, min(wanted, capacity))
"""
TASKS = {
    "edit code": f"Rename `wanted` to `demand`. Reply with the code only.\n\n```python\n{PROGRAM}```",
    "edit prose": f"Correct the spelling. Reply with the text only.\n\n{NOTICE.replace('ould', 'oud')}",
    "paraphrase": f"Say this in other words.\n\n{NOTICE}",
    "story": "Write a story about a lighthouse keeper.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--device-expert-bytes")
    parser.add_argument("--cpu-threads", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    offload = OffloadOptions(device_expert_bytes=given.device_expert_bytes, cpu_threads=given.cpu_threads)
    models = [Model(given.model, device=given.device, offload=offload, draft=d) for d in (None, given.draft)]

    for task, prompt in TASKS.items():
        rates: list[list[float]] = [[], []]
        texts = set()
        for _ in range(given.runs):
            for model, measured in zip(models, rates, strict=True):
                texts.add("".join(model.generate(prompt, max_tokens=given.tokens, temperature=0)))
                measured.append(model.usage.decode_tokens / model.usage.decode_seconds)
        ratios, usage = [drafted / plain for plain, drafted in zip(*rates, strict=True)], models[1].usage
        print(
            f"{task}: {usage.decode_tokens} tokens at {statistics.median(rates[0]):.1f}/s plain and "
            f"{statistics.median(rates[1]):.1f}/s drafted; ratio {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}); {usage.accepted_tokens} of {usage.drafted_tokens} "
            f"accepted; {len(texts)} distinct texts",
            flush=True,
        )


if __name__ == "__main__":
    main()
