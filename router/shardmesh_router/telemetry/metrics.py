"""The router's Prometheus metrics: what its clients see, and the load of its cells."""

import functools

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from shardmesh_common.telemetry.metrics import SECONDS, Load, exposition, family, process_metrics

_EVENTS = CollectorRegistry()


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"shardmesh_{name}", meaning, ["model", *labels], registry=_EVENTS)


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"shardmesh_{name}", meaning, ["model"], buckets=SECONDS, registry=_EVENTS)


REQUESTS = _counter("requests", "Requests to generate, embed or score that have ended.", "outcome")
_PROMPT_TOKENS = _counter("prompt_tokens", "Tokens of prompts that were answered.")
_OUTPUT_TOKENS = _counter("output_tokens", "Tokens that were generated for clients.")
_RECOVERIES = _counter("recoveries", "Times that an answer resumed after its group was lost.")
_FIRST_TOKEN = _histogram("time_to_first_token_seconds", "From a request to an answer's start.")
_BETWEEN_TOKENS = _histogram("time_between_tokens_seconds", "From one token to an answer's next.")
_DURATION = _histogram("request_duration_seconds", "From a request to its last token.")


class ModelMetrics:
    """Looked up once, since a look-up by label costs more than counting does."""

    def __init__(self, model: str) -> None:
        self.prompt_tokens = _PROMPT_TOKENS.labels(model)
        self.output_tokens = _OUTPUT_TOKENS.labels(model)
        self.recoveries = _RECOVERIES.labels(model)
        self.first_token = _FIRST_TOKEN.labels(model)
        self.between_tokens = _BETWEEN_TOKENS.labels(model)
        self.duration = _DURATION.labels(model)
        for outcome in ("ok", "cancelled", "resource_exhausted", "unavailable"):
            REQUESTS.labels(model, outcome)  # a rate would miss the first of a new series


of_model = functools.cache(ModelMetrics)  # only ever given the name of a model that is served


def page(load: Load, cells: dict[str, int], diagnoses: dict[str, int]) -> bytes:
    rows = (([state], count) for state, count in cells.items())
    states = family(GaugeMetricFamily, "cells", "This router's cells, by state.", ["state"], rows)
    rows = (([code], count) for code, count in diagnoses.items())
    meaning = "Active faults that only a router can see."
    faults = family(GaugeMetricFamily, "router_diagnoses_active", meaning, ["code"], rows)
    return exposition(
        process_metrics("router"), load.metrics(), [states, faults], _EVENTS.collect()
    )


def totals() -> dict[str, float]:
    """Each count and sum over all its labels, by its name without the prefix."""
    found: dict[str, float] = {}
    for sample in (sample for metric in _EVENTS.collect() for sample in metric.samples):
        if "le" not in sample.labels:
            name = sample.name.removeprefix("shardmesh_")
            found[name] = found.get(name, 0) + sample.value
    return found
