"""The scheduler's Prometheus metrics: counts of events, and its state when it is asked."""

import collections

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shardmesh_common.telemetry.metrics import SECONDS, Load, exposition, family, process_metrics
from shardmesh_protos.v1.status_pb2 import GetStatusResponse

_EVENTS = CollectorRegistry()


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"shardmesh_{name}", meaning, labels, registry=_EVENTS)


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"shardmesh_{name}", meaning, buckets=SECONDS, registry=_EVENTS)


PREFIX_QUERIED = _counter("prefix_cache_queried_tokens", "Tokens looked for in the prefix cache.")
PREFIX_HITS = _counter("prefix_cache_hit_tokens", "Tokens found in the prefix cache.")
PREEMPTIONS = _counter("preemptions", "Times that an answer gave up its KV blocks.")
ADAPTER_LOADS = _counter("adapter_loads", "Times that an adapter was sent to a group's ranks.")
GROUP_FAILURES = _counter("group_failures", "Times that a serving group was lost.")
DIAGNOSES = _counter("diagnoses", "Faults that were found.", "code")
QUEUE_SECONDS = _histogram("queue_seconds", "From an answer's arrival to its first step.")
STEP_SECONDS = _histogram("step_seconds", "The time of a step, on its slowest rank.")


def page(status: GetStatusResponse) -> bytes:
    return exposition(process_metrics("scheduler"), Load.of(status.groups).metrics(), own(status))


def own(status: GetStatusResponse) -> list[Metric]:
    """Those that no other service has, so that they can be summed over all targets."""
    serving = [group for group in status.groups if group.state == "serving"]
    states = {"serving": len(serving), "forming": len(status.groups) - len(serving)}
    codes = collections.Counter(diagnosis.code for diagnosis in status.diagnoses)
    metrics = [
        *_EVENTS.collect(),
        GaugeMetricFamily("shardmesh_workers", "Workers that have joined.", len(status.workers)),
    ]
    for name, meaning, label, counts in (
        ("groups", "Groups, by state.", "state", states),
        ("diagnoses_active", "Active faults, by code.", "code", codes),
    ):
        rows = (([key], count) for key, count in counts.items())
        metrics.append(family(GaugeMetricFamily, name, meaning, [label], rows))
    for name, meaning, field in (
        ("requests_running", "A group's answers that hold KV blocks.", "running"),
        ("requests_waiting", "Answers in a group's queue.", "waiting"),
        ("kv_blocks", "The size of a group's KV cache.", "kv_blocks"),
        ("kv_blocks_used", "Blocks that answers hold.", "kv_blocks_used"),
        ("kv_blocks_cached", "Blocks that only the prefix cache holds.", "kv_blocks_cached"),
    ):
        by_group = (([group.id], getattr(group, field)) for group in status.groups)
        metrics.append(family(GaugeMetricFamily, f"group_{name}", meaning, ["group"], by_group))
    for field, meaning in (
        ("compute_seconds", "A rank's time in steps, outside collectives."),
        ("wait_seconds", "A rank's time in collectives. The slowest rank has the least."),
    ):
        by_rank = (
            ((group.id, rank.rank, rank.host), getattr(rank, field))
            for group in serving
            for rank in group.ranks
        )
        labels = ["group", "rank", "host"]
        metrics.append(family(CounterMetricFamily, f"rank_{field}", meaning, labels, by_rank))
    return metrics
