"""Ports' load, waits, run times and sheds, for Prometheus. It needs the extra `prometheus`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from math import inf
from typing import Self, get_args

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from issue_runtime.api.events import Event, OpIssued, OpSettled
from issue_runtime.api.settlements import Faulted
from issue_runtime.errors import QueueFull, WaitTooLong
from issue_runtime.monitoring import PortLoad, observe, scoreboard
from issue_runtime.ports import Port
from issue_spec.machine.records import Obstacle

__all__ = ["Export", "export"]

BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_SHEDS: dict[type[BaseException], str] = {QueueFull: "queue_full", WaitTooLong: "wait_too_long"}


def export(
    ports: Mapping[str, Port], *, registry: CollectorRegistry = REGISTRY, by_key: bool = False
) -> "Export":
    """Add these ports' metrics to the registry, for the runs that start from now on.

    `by_key` labels the counts and times with each run's key. Every key then stays in memory.
    """
    if not isinstance(ports, Mapping) or not all(isinstance(p, Port) for p in ports.values()):
        raise TypeError(f"export takes ports by name, such as {{'llm': llm}}, not {ports!r}")
    metrics = _Metrics(dict(ports), by_key)
    with ExitStack() as undo:
        registry.register(metrics)
        undo.callback(registry.unregister, metrics)
        for name, port in ports.items():
            undo.enter_context(observe(partial(metrics.count, name), port=port))
        return Export(undo.pop_all())


class Export:
    """What `export` gives. It lasts until `stop`, or the end of a `with` block."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def stop(self) -> None:
        """Take the metrics out of the registry."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()


class _Metrics(Collector):
    """Counts and times come from events. The load is read from the scoreboard at each scrape."""

    def __init__(self, ports: dict[str, Port], by_key: bool) -> None:
        self._ports, self._by_key = ports, by_key
        self._issued: set[tuple[str, int, str]] = set()
        labels = ["port", "key"] if by_key else ["port"]
        histogram = partial(Histogram, labelnames=labels, buckets=BUCKETS, registry=None)
        counter = partial(Counter, registry=None)
        self._waits = histogram("issue_wait_seconds", "How long attempts queued before they issued")
        self._runs = histogram("issue_run_seconds", "How long ops ran, over all their attempts")
        self._ops = counter("issue_ops", "Ops that have settled", [*labels, "status"])
        self._sheds = counter("issue_shed", "Ops turned away from the queue", [*labels, "reason"])
        if not by_key:  # A series that appears with its first count would hide that from `rate`.
            for name in ports:
                for reason in _SHEDS.values():
                    self._sheds.labels(name, reason)
                for status in ("retired", "faulted", "squashed"):
                    self._ops.labels(name, status)

    def count(self, port: str, event: Event) -> None:
        if not isinstance(event, OpIssued | OpSettled):
            return
        labels = (port, event.key or "") if self._by_key else (port,)
        op = port, event.run_id, event.label
        if isinstance(event, OpIssued):
            self._issued.add(op)
            self._waits.labels(*labels).observe(event.waited)
            return
        settlement, has_run = event.settlement, op in self._issued
        self._issued.discard(op)
        self._ops.labels(*labels, settlement.status).inc()
        if has_run:
            self._runs.labels(*labels).observe(settlement.timing.run)
        if isinstance(settlement, Faulted) and (reason := _SHEDS.get(type(settlement.error))):
            # Work may raise such an error too, having got it from a nested run.
            is_raised = has_run and settlement.error.__traceback__ is not None
            self._sheds.labels(*labels, reason).inc(not is_raised)

    def collect(self) -> Iterator[Metric]:
        yield from _gauges(scoreboard(self._ports))
        for metric in (self._waits, self._runs, self._ops, self._sheds):
            yield from metric.collect()

    describe = collect


def _gauges(loads: Mapping[str, PortLoad]) -> list[GaugeMetricFamily]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"issue_{name}", meaning, labels=["port", *labels])

    size = gauge("slots", "The port's size")
    active = gauge("slots_in_use", "Slots that this process holds")
    pending = gauge("ops_waiting", "Ops in the queue")
    oldest = gauge("oldest_wait_seconds", "How long the oldest of them has waited")
    obstacle = gauge("waiting_for", "1 for what holds up the next op", "reason")
    headroom = gauge("rate_headroom", "How much more a rate allows now", "unit", "per")
    for port, load in loads.items():
        size.add_metric([port], inf if load.max is None else load.max)
        active.add_metric([port], load.active)
        pending.add_metric([port], load.pending)
        oldest.add_metric([port], load.oldest_wait)
        for reason in get_args(Obstacle):
            obstacle.add_metric([port, reason], load.waiting_for == reason)
        # Of rates with the same labels, the tightest is written last.
        by_room = sorted(load.headroom.items(), key=lambda item: -item[1])
        rates = {(rate.unit or "issues", f"{rate.per:.9g}"): left for rate, left in by_room}
        for labels, left in rates.items():
            headroom.add_metric([port, *labels], left)
    return [size, active, pending, oldest, obstacle, headroom]
