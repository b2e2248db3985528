"""What /metrics shows, in Prometheus's format."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..events import Usage

if TYPE_CHECKING:
    from .._model import Model

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_SUMS = {
    "reused_tokens": "Prompt tokens that came from the prefix cache.",
    "prefill_tokens": "Prompt tokens that were computed.",
    "prefill_seconds": "The time that prompts took, summed over requests.",
    "output_tokens": "Tokens of replies.",
    "decode_tokens": "Tokens of replies, but for the first of each.",
    "decode_seconds": "The time that those took, summed over requests.",
    "drafted_tokens": "Tokens that the drafter proposed.",
    "accepted_tokens": "Drafted tokens that were right.",
}


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"spillway_{name}", meaning, value)


def _ratio(name: str, meaning: str, part: float, whole: float) -> Metric:
    return _gauge(name, f"{meaning}, since the start.", part / whole if whole else float("nan"))


class Metrics(Collector):
    def __init__(self, model: "Model") -> None:
        self._model, self._sums = model, Usage()
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "spillway_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "spillway_request_seconds", "The time of whole replies.", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def add(self, usage: Usage, seconds: float) -> None:
        self._seconds.observe(seconds)
        for name in _SUMS:
            setattr(self._sums, name, getattr(self._sums, name) + getattr(usage, name))

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        load, experts, sums = self._model.load(), self._model.statistics(), self._sums
        yield _gauge("requests_running", "Requests that have a sequence.", load.running)
        yield _gauge("requests_waiting", "Requests that wait for a sequence.", load.waiting)
        for name, meaning in _SUMS.items():
            yield CounterMetricFamily(f"spillway_{name}", meaning, getattr(sums, name))
        yield CounterMetricFamily("spillway_expert_hits", "Routes to a resident expert.", experts.hits)
        yield CounterMetricFamily("spillway_expert_misses", "Routes to any other expert.", experts.misses)
        prompts, routes = sums.reused_tokens + sums.prefill_tokens, experts.hits + experts.misses
        for ratio in (
            ("prefill_tokens_per_second", "A prompt's speed", sums.prefill_tokens, sums.prefill_seconds),
            ("decode_tokens_per_second", "A reply's speed", sums.decode_tokens, sums.decode_seconds),
            ("prefix_hit_ratio", "The share of prompt tokens from the cache", sums.reused_tokens, prompts),
            ("expert_hit_ratio", "The share of routes to a resident expert", experts.hits, routes),
            (
                "draft_acceptance_ratio",
                "The share of right drafts",
                sums.accepted_tokens,
                sums.drafted_tokens,
            ),
        ):
            yield _ratio(*ratio)
