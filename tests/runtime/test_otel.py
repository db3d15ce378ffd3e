import asyncio
import threading
import time

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import issue_runtime as issue
from issue_runtime import OPEN, maybe, otel, testing


@pytest.fixture
def provider():
    provider = TracerProvider(shutdown_on_exit=False)
    provider.exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(provider.exporter))
    return provider


def links_by_name(provider):
    spans = provider.exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    return [(span.name, [names[link.context.span_id] for link in span.links]) for span in spans]


def test_each_op_has_a_span_with_its_deps_and_waits(provider):
    def fails(ctx, *values):
        raise OSError("no disk")

    port = issue.Port(1, name="gpu")
    a, b = (issue.op(lambda ctx: testing.sleep(2), port=port) for _ in "ab")
    c = issue.op(fails, a, b, port=OPEN, retry=issue.Retry(2, backoff=3))
    graph = {"a": a, "b": b, "c": c, "d": issue.op(print, c, port=OPEN)}
    with provider.get_tracer("test").start_as_current_span("request") as request:
        outcome = testing.run(issue.retire(graph, observers=[otel.spans(provider)]))
    assert outcome.observer_failures == ()
    assert links_by_name(provider)[:4] == [("a", []), ("b", []), ("c", ["a", "b"]), ("d", ["c"])]
    _, b, c, d, _ = provider.exporter.get_finished_spans()
    assert b.parent.span_id == d.parent.span_id == request.get_span_context().span_id
    assert (b.start_time, b.end_time, b.status.status_code) == (2e9, 4e9, StatusCode.UNSET)
    assert dict(c.attributes) == {
        "issue.status": "faulted",
        "issue.port": "open",
        "issue.attempts": 2,
        "issue.blocked": 4,
        "issue.held": 0,
        "issue.queue": 0,
        "issue.run": 0,
        "issue.backoff": 3,
        "error.type": "OSError",
    }
    assert (b.attributes["issue.queue"], b.attributes["issue.port"]) == (2, "gpu")
    assert c.status.status_code is StatusCode.ERROR
    assert c.events[0].attributes["exception.message"] == "no disk"
    assert (d.attributes["issue.status"], d.start_time, d.end_time) == ("squashed", 7e9, 7e9)


@pytest.mark.parametrize(("remembered", "links"), [(1, ["ask"]), (0, [])])
def test_links_reach_across_a_pause_while_the_run_is_remembered(
    provider, monkeypatch, remembered, links
):
    monkeypatch.setattr(otel, "MOST_SUSPENDED", remembered)
    ask = issue.op(lambda ctx: ctx.pause(), port=OPEN, label="ask")
    graph = {"act": issue.op(lambda ctx, _: None, ask, port=OPEN)}
    paused = maybe.retire(graph, observers=[otel.spans(provider)])
    assert links_by_name(provider) == [("ask", [])]
    maybe.resume(paused.suspension)
    assert links_by_name(provider) == [("ask", []), ("act", links)]


def test_a_fan_outs_children_share_its_name_and_it_links_to_them(provider):
    items = issue.op(lambda ctx: ["x", "y"], port=OPEN, label="items")
    each = issue.fan_out(lambda ctx, item: item, items, port=OPEN)
    maybe.retire({"each": each}, observers=[otel.spans(provider)])
    *others, whole = provider.exporter.get_finished_spans()
    labels = [(span.name, span.attributes.get("issue.label")) for span in others]
    assert labels == [("items", None), ("each", "each[0]"), ("each", "each[1]")]
    assert [link.context for link in whole.links] == [span.context for span in others]


def parents_by_name(provider):
    spans = provider.exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    return {span.name: span.parent and names[span.parent.span_id] for span in spans}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_spans_made_in_an_op_are_its_children(provider, backend):
    tracer, port = provider.get_tracer("test"), issue.Port(1)

    def mark(name):
        tracer.start_span(name).end()

    async def flaky(ctx):
        mark(f"attempt {ctx.attempt}")
        assert ctx.attempt == 2
        await issue.retire({"inner": issue.op(issue.in_thread(lambda: mark("thread")), port=port)})

    async def main():
        with tracer.start_as_current_span("request"):
            first = issue.op(flaky, port=OPEN, retry=issue.Retry(2))
            batch = issue.Batch(lambda ctx, items: items, size=1, max_wait=0)
            await issue.retire({"batched": issue.op(batch, first, port=port)})
            async with port.slot(label="block"):
                mark("in the block")
            mark("afterwards")

    with issue.observe(otel.spans(provider)):
        anyio.run(main, backend=backend)
    assert parents_by_name(provider) == {
        **dict.fromkeys(["attempt 1", "attempt 2", "inner"], "flaky"),
        **dict.fromkeys(["flaky", "batched", "block", "afterwards"], "request"),
        "thread": "inner",
        "in the block": "block",
        "request": None,
    }


def test_spans_carry_the_runs_key_and_only_text_that_an_exporter_can_encode(provider):
    def fails(ctx):
        raise OSError("no \ud800")

    graph = {"a\ud800": issue.op(fails, port=issue.Port(1, name="p\ud800"))}
    maybe.retire(graph, key="ann\ud800", observers=[otel.spans(provider)])
    [span] = provider.exporter.get_finished_spans()
    assert span.attributes["issue.key"] == "ann\\ud800"
    values = span.name, *span.attributes.values(), *span.events[0].attributes.values()
    assert "".join(map(str, values)).isascii()


def test_a_span_is_sent_while_its_run_goes_on(provider):
    async def look(ctx, _):
        await asyncio.sleep(1)
        return links_by_name(provider)

    graph = {"look": issue.op(look, issue.op(lambda ctx: 1, port=OPEN, label="first"), port=OPEN)}
    outcome = testing.run(issue.retire(graph, observers=[otel.spans(provider)]))
    assert outcome["look"].value == [("first", [])]


async def test_times_follow_the_wall_clock_after_the_machine_has_slept(provider, monkeypatch):
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    await issue.retire({"a": issue.op(lambda ctx: 1, port=OPEN)}, observers=[otel.spans(provider)])
    [span] = provider.exporter.get_finished_spans()
    assert span.start_time == span.end_time == round(tomorrow * 1e9)


class GatedExporter(InMemorySpanExporter):
    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def export(self, spans):
        self.gate.wait()
        return super().export(spans)


@pytest.fixture
def batching():
    provider = TracerProvider(shutdown_on_exit=False)
    provider.exporter = GatedExporter()
    provider.add_span_processor(BatchSpanProcessor(provider.exporter))
    yield provider
    provider.exporter.gate.set()
    provider.shutdown()


def wide(ops):
    return {str(n): issue.op(lambda ctx: None, port=OPEN) for n in range(ops)}


async def many_runs(observers):
    await asyncio.gather(*(issue.retire(wide(30), observers=observers) for _ in range(100)))


@pytest.mark.parametrize(
    "play",
    [
        lambda observers: asyncio.run(issue.retire(wide(3000), observers=observers)),
        lambda observers: asyncio.run(many_runs(observers)),
        lambda observers: maybe.retire(wide(3000), observers=observers).raise_unless_succeeded(),
    ],
    ids=["one run", "many runs", "no loop"],
)
def test_a_burst_loses_no_span_to_a_slow_exporter(batching, monkeypatch, play):
    def opening_the_gate(wait):
        return lambda flusher: batching.exporter.gate.set() or wait(flusher)

    monkeypatch.setattr(otel, "LONGEST_FLUSH", 60)
    for name in ("wait", "block"):  # Nothing is exported until the observer has had to wait.
        monkeypatch.setattr(otel._Flusher, name, opening_the_gate(getattr(otel._Flusher, name)))
    play([otel.spans(batching)])
    batching.exporter.gate.set()
    batching.force_flush()
    assert len(batching.exporter.get_finished_spans()) == 3000


async def test_an_exporter_that_hangs_does_not_hold_runs_up(batching, monkeypatch):
    for name, value in {"FLUSH_AFTER": 2, "WAIT_AFTER": 4, "LONGEST_FLUSH": 0.05}.items():
        monkeypatch.setattr(otel, name, value)
    outcome = await issue.retire(wide(50), observers=[otel.spans(batching)])
    assert (outcome.status, outcome.observer_failures) == ("succeeded", ())
