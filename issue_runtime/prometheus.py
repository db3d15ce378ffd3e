"""Ports' load, waits, run times and sheds, for Prometheus. It needs the extra `prometheus`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from math import inf
from typing import Any, get_args

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from issue_runtime.api.events import BuiltInObserver, Event, OpIssued, OpSettled
from issue_runtime.api.settlements import Faulted
from issue_runtime.errors import QueueFull, WaitTooLong
from issue_runtime.monitoring import PortLoad, observe, scoreboard
from issue_runtime.ports import Port
from issue_spec.machine.records import Obstacle

__all__ = ["Export", "export"]

BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_SHEDS: dict[type[BaseException], str] = {QueueFull: "queue_full", WaitTooLong: "wait_too_long"}


class Export(ExitStack[None]):
    """What `export` gives. It lasts until `stop`, or the end of a `with` block."""

    def stop(self) -> None:
        """Take the metrics out of the registry."""
        self.close()


def export(
    ports: Mapping[str, Port], *, registry: CollectorRegistry = REGISTRY, by_key: bool = False
) -> Export:
    """Add these ports' metrics to the registry, for the runs that start from now on.

    `by_key` labels the counts and times with each run's key. Every key then stays in memory.
    """
    if not isinstance(ports, Mapping) or not all(isinstance(p, Port) for p in ports.values()):
        raise TypeError(f"export takes ports by name, such as {{'llm': llm}}, not {ports!r}")
    ports = {_as_text(name): port for name, port in ports.items()}
    metrics = _Metrics(ports, by_key)
    with Export() as undo:
        registry.register(metrics)
        undo.callback(registry.unregister, metrics)
        for name, port in ports.items():
            undo.enter_context(observe(_PortCounts(metrics, name), port=port))
        return undo.pop_all()


class _Metrics(Collector):
    """Counts and times come from events. The load is read from the scoreboard at each scrape."""

    def __init__(self, ports: dict[str, Port], by_key: bool) -> None:
        self._ports, self.by_key = ports, by_key
        labels = ["port", "key"] if by_key else ["port"]
        histogram = partial(Histogram, labelnames=labels, buckets=BUCKETS, registry=None)
        counter = partial(Counter, registry=None)
        self.waits = histogram("issue_wait_seconds", "How long attempts queued before they issued")
        self.runs = histogram("issue_run_seconds", "How long ops ran, over all their attempts")
        self.ops = counter("issue_ops", "Ops that have settled", [*labels, "status"])
        self.sheds = counter("issue_shed", "Ops turned away from the queue", [*labels, "reason"])
        if not by_key:  # A series that appears with its first count would hide that from `rate`.
            for name in ports:
                for reason in _SHEDS.values():
                    self.sheds.labels(name, reason)
                for status in ("retired", "faulted", "squashed"):
                    self.ops.labels(name, status)

    def collect(self) -> Iterator[Metric]:
        yield from _gauges(scoreboard(self._ports))
        for metric in (self.waits, self.runs, self.ops, self.sheds):
            yield from metric.collect()

    describe = collect


class _PortCounts(BuiltInObserver):
    """Counts the ops of one port."""

    wants = (OpIssued, OpSettled)

    def __init__(self, metrics: _Metrics, port: str) -> None:
        self._metrics, self._port = metrics, port
        self._issued: set[tuple[int, str]] = set()
        self._series = cache(self._find_series)  # The client takes a lock to find one.

    def _find_series(self, metric: Histogram | Counter, key: str | None, *more: str) -> Any:
        keys = [_as_text(key or "")] if self._metrics.by_key else []
        return metric.labels(self._port, *keys, *more)

    def __call__(self, event: Event) -> None:
        assert isinstance(event, (OpIssued, OpSettled))
        metrics, series, op = self._metrics, self._series, (event.run_id, event.label)
        key = event.key if metrics.by_key else None
        if isinstance(event, OpIssued):
            self._issued.add(op)
            series(metrics.waits, key).observe(event.waited)
            return
        settlement, has_run = event.settlement, op in self._issued
        series(metrics.ops, key, settlement.status).inc()
        if has_run:
            self._issued.remove(op)
            series(metrics.runs, key).observe(settlement.timing.run)
        if isinstance(settlement, Faulted) and (reason := _SHEDS.get(type(settlement.error))):
            # Work may raise such an error too, having got it from a nested run.
            is_raised = has_run and settlement.error.__traceback__ is not None
            series(metrics.sheds, key, reason).inc(not is_raised)


def _as_text(text: object) -> str:
    """A lone surrogate is escaped, as it would fail the whole scrape."""
    return str(text).encode(errors="backslashreplace").decode()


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
        rates = {
            (_as_text(rate.unit or "issues"), f"{rate.per:.9g}"): left for rate, left in by_room
        }
        for labels, left in rates.items():
            headroom.add_metric([port, *labels], left)
    return [size, active, pending, oldest, obstacle, headroom]
