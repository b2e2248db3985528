"""Many clients at once, and what the metrics make of them."""

import collections
import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    body_for,
    events_in,
    serving,
    wait_until,
)
from support.tools import benchmark_script, small_model

# Memory grows with the caches until they are full.
FULL_SOON = ["--context", 1024, "--cache-tokens", 2048, "--host-cache-bytes", "1M"]


def text_in(route, data, stream):
    if not stream:
        whole = json.loads(data)
        if route in (RESPONSES, MESSAGES):
            return whole.get("output", [whole])[0]["content"][0]["text"]
        return (
            whole["choices"][0]["text"] if route == COMPLETIONS else whole["choices"][0]["message"]["content"]
        )
    piece = {
        CHAT: lambda event: event["choices"][0]["delta"].get("content", ""),
        COMPLETIONS: lambda event: event["choices"][0]["text"],
        RESPONSES: lambda event: event.get("delta", ""),
        MESSAGES: lambda event: event.get("delta", {}).get("text", ""),
    }[route]
    return "".join(map(piece, events_in(data)))


def act(served, number):
    """One request of a random kind. Returns that kind."""
    rng = random.Random(number)
    route, stream, length = rng.choice(ROUTES), rng.random() < 0.6, rng.randint(1, 20)
    kind = rng.choices(["reply", "bad", "hang up", "half a body"], [6, 1, 2, 1])[0]
    # The padding has no effect, but a leak of bodies would show.
    body = body_for(
        route, f"{number}~" if route == COMPLETIONS else "endless", stream=stream, pad="x" * 50_000
    )
    if kind == "reply":
        response = served.ask(route, body_for(route, "", max_tokens=length) | body)
        assert text_in(route, response.data, stream) == "~" * length
    elif kind == "bad":
        wrong = rng.choice([json.dumps(body).encode()[:-9], body | {"top_p": 7}, body_for(route, "x" * 5000)])
        assert served.ask(route, wrong).status == 400
    elif kind == "hang up":
        with contextlib.closing(served.send(route, body)) as connection:
            if stream and rng.random() < 0.5:
                connection.getresponse().read(rng.randint(1, 400))
    else:
        served.send(route, b"{" * 50_000, {"Content-Length": "99999"}).close()
    return kind


def test_mixed_requests_lose_nothing_and_leave_memory_flat(scripted):
    kinds, memory = collections.Counter(), []
    with serving(scripted, *FULL_SOON) as served, ThreadPoolExecutor(32) as clients:
        for start in range(0, 2000, 500):
            kinds.update(clients.map(lambda number: act(served, number), range(start, start + 500)))
            wait_until(lambda: served.load() == (0, 0))
            memory.append(served.metrics()["process_resident_memory_bytes"] / 2**20)
        statuses = collections.Counter()
        for name, count in served.metrics().items():
            if name.startswith("requests_total"):
                statuses[name[-3:]] += count
        assert "Traceback" not in served.log()
    print(f"MiB after each 500: {memory}")
    assert statuses == {
        "200": kinds["reply"],
        "400": kinds["bad"],
        "499": kinds["hang up"] + kinds["half a body"],
    }
    assert memory[-1] - memory[1] < 10


def test_the_metrics_add_up_the_usage(scripted):
    with serving(scripted, "--draft", "ngram") as served:
        body = body_for(COMPLETIONS, "~" * 300, max_tokens=200)
        usages = [json.loads(served.ask(COMPLETIONS, body).data)["usage"] for _ in range(2)]
        metrics, reused = served.metrics(), usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert metrics["output_tokens_total"] == 400 and metrics["request_seconds_count"] == 2
    assert metrics["prefix_hit_ratio"] == reused / 600 > 0.4
    assert metrics["draft_acceptance_ratio"] == 1 and metrics["drafted_tokens_total"] > 0
    assert metrics["decode_tokens_per_second"] == pytest.approx(398 / metrics["decode_seconds_total"])
    assert {"expert_hit_ratio", "prefill_tokens_per_second"} < metrics.keys()


def test_the_load_benchmark():
    with serving(small_model()) as served:
        result = benchmark_script("serve_load")["measure"](
            served.url, clients=2, prompt_tokens=16, tokens=100
        )
        metrics = served.metrics()
    assert result["tokens_per_second"] == pytest.approx(2 * metrics["decode_tokens_per_second"], rel=0.5)
