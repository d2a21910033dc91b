"""Prometheus metrics, of the requests and of each language model's engine."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from opwright.server.catalog import Catalog
from opwright.server.records import Record

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
#: For each field of `model.status()`, the metric's name and its meaning.
_GAUGES = {
    "running": ("streams_running", "Sequences in the engine's batch"),
    "waiting": ("streams_waiting", "Sequences that wait for a place in the batch or the cache"),
    "max_streams": ("streams_max", "The most sequences in a batch"),
    "cache_blocks": ("cache_blocks", "Blocks of the KV cache"),
    "held_blocks": ("cache_held_blocks", "Blocks that living sequences hold"),
    "prefix_blocks": ("cache_prefix_blocks", "Free blocks that are remembered for reuse"),
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that were found in the cache",
    "generated_tokens": "Tokens of answers",
    "preemptions": "Sequences that gave up their cache for a time",
    "drafted_tokens": "Tokens that speculation proposed",
    "accepted_tokens": "Proposed tokens that were right",
}


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_Models(catalog))
        ProcessCollector(registry=self.registry)
        self._requests = Counter(
            "opwright_requests", "Requests that have ended", ["route", "model", "status"], registry=self.registry
        )
        self._seconds = self._histogram("request_seconds", "The time for a whole request", "route", "model")
        self._first_token = self._histogram("time_to_first_token_seconds", "From a request to its first token", "model")
        self._per_token = self._histogram("time_per_output_token_seconds", "An answer's mean time a token", "model")

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(f"opwright_{name}", meaning, labels, buckets=_SECONDS, registry=self.registry)

    def observe(self, record: Record) -> None:
        self._requests.labels(record.route, record.model, record.status).inc()
        if record.model and record.status == 200:
            self._seconds.labels(record.route, record.model).observe(record.seconds)
        if record.first_token is not None:
            self._first_token.labels(record.model).observe(record.first_token)
        if record.token_seconds is not None:
            self._per_token.labels(record.model).observe(record.token_seconds)


class _Models(Collector):
    """These are read when they are scraped, so they cost a token nothing."""

    def __init__(self, catalog: Catalog) -> None:
        self._served = catalog.served

    def collect(self) -> Iterator[Metric]:
        admitted = GaugeMetricFamily("opwright_admitted", "Answers that are running or waiting", labels=["model"])
        for each in self._served:
            admitted.add_metric([each.name], each.admitted)
        yield admitted
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for key, (name, meaning) in _GAUGES.items():
            families[key] = GaugeMetricFamily(f"opwright_{name}", meaning, labels=["model"])
        for key, meaning in _COUNTERS.items():
            families[key] = CounterMetricFamily(f"opwright_{key}", meaning, labels=["model"])
        for each in self._served:
            if each.task == "generation":
                status = each.model.status()
                for key, family in families.items():
                    family.add_metric([each.name], getattr(status, key))
        yield from families.values()
