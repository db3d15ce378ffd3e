import asyncio
import sys
import threading

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import issue_runtime as issue
from issue_runtime import prometheus, testing


@pytest.fixture
def registry():
    return CollectorRegistry()


def scrape(registry):
    """The samples as Prometheus reads them, by name and label values in the labels' order."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


def call(port, key=None, seconds=2, **options):
    op = issue.op(lambda ctx: asyncio.sleep(seconds), port=port, **options)
    return asyncio.ensure_future(issue.retire({"call": op}, key=key))


def test_a_scrape_has_load_waits_run_times_sheds_and_headroom(registry):
    port = issue.Port(1, max_pending=2, rates=[issue.Rate(100, 60, "tokens"), issue.Rate(9, 60)])

    async def main():
        calls = [call(port, "ann", spend={"tokens": 30}), call(port, "ann")]
        calls += [call(port, "ann", max_wait=1.5), call(port, "ann")]
        await asyncio.sleep(1)
        during = scrape(registry)
        await asyncio.gather(*calls)
        return during

    with prometheus.export({"llm": port}, registry=registry):
        during, after = testing.run(main), scrape(registry)
    assert (
        during.items()
        >= {
            ("issue_slots", "llm"): 1,
            ("issue_slots_in_use", "llm"): 1,
            ("issue_ops_waiting", "llm"): 2,
            ("issue_oldest_wait_seconds", "llm"): 1,
            ("issue_waiting_for", "llm", "slots"): 1,
            ("issue_waiting_for", "llm", "rate"): 0,
            ("issue_rate_headroom", "60", "llm", "tokens"): 70,
            ("issue_rate_headroom", "60", "llm", "issues"): 8,
            ("issue_shed_total", "llm", "wait_too_long"): 0,
        }.items()
    )
    assert (
        after.items()
        >= {
            ("issue_slots_in_use", "llm"): 0,
            ("issue_wait_seconds_count", "llm"): 2,
            ("issue_wait_seconds_sum", "llm"): 2,
            ("issue_run_seconds_count", "llm"): 2,
            ("issue_run_seconds_sum", "llm"): 4,
            ("issue_ops_total", "llm", "retired"): 2,
            ("issue_ops_total", "llm", "faulted"): 2,
            ("issue_shed_total", "llm", "queue_full"): 1,
            ("issue_shed_total", "llm", "wait_too_long"): 1,
        }.items()
    )
    assert not any("ann" in sample for sample in after)
    assert scrape(registry) == {}


def test_keys_are_labels_if_asked_for_and_stay_text(registry):
    port, odd = issue.Port(None), issue.Port(1, rates=[issue.Rate(1, 1, "\ud800")])

    async def main():
        await asyncio.gather(call(port, 'a"\n}'), call(port), call(port, "\ud800"))

    with prometheus.export({"p": port, "\udfff": odd}, registry=registry, by_key=True):
        testing.run(main)
        samples = scrape(registry)
    assert samples["issue_run_seconds_count", 'a"\n}', "p"] == 1
    assert samples["issue_run_seconds_count", "", "p"] == 1
    assert samples["issue_run_seconds_count", "\\ud800", "p"] == 1
    assert samples["issue_rate_headroom", "1", "\\udfff", "\\ud800"] == 1
    assert samples["issue_slots", "p"] == float("inf")


def test_a_shed_counts_only_at_the_port_that_shed(registry):
    outer, inner = issue.Port(1), issue.Port(1, max_pending=0)

    async def nested(ctx):
        async with inner.slot():
            pass

    async def main():
        await asyncio.gather(call(inner), issue.retire({"a": issue.op(nested, port=outer)}))

    with prometheus.export({"outer": outer, "inner": inner}, registry=registry):
        testing.run(main)
        samples = scrape(registry)
    assert [samples["issue_shed_total", at, "queue_full"] for at in ("inner", "outer")] == [1, 0]


async def test_another_thread_may_scrape_a_busy_port(registry):
    port, done = issue.Port(2, per_key=1, rates=[issue.Rate(1e6, 0.01)]), threading.Event()

    def keep_scraping():
        while not done.is_set():
            list(registry.collect())

    interval = sys.getswitchinterval()
    with prometheus.export({"p": port}, registry=registry):
        scraper = asyncio.ensure_future(asyncio.to_thread(keep_scraping))
        sys.setswitchinterval(1e-5)
        try:
            await asyncio.gather(*(call(port, str(n % 50), 0, priority=n % 3) for n in range(600)))
        finally:
            sys.setswitchinterval(interval)
            done.set()
        await scraper
        assert scrape(registry)["issue_ops_total", "p", "retired"] == 600


def test_a_refused_export_leaves_nothing_behind(registry):
    with pytest.raises(TypeError, match="by name"):
        prometheus.export([issue.Port(1)], registry=registry)
    with pytest.raises(issue.IssueError, match="OPEN"):
        prometheus.export({"p": issue.Port(1), "open": issue.OPEN}, registry=registry)
    assert scrape(registry) == {}
