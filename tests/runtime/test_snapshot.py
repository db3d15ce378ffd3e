import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import anyio

import issue_runtime as issue
from tests.runtime.harness import on, on_a_clock, on_virtual_clocks, until
from tests.runtime.props import Boom, SlowBook, gives, meanwhile, nothing, op, raises


async def call_provider():
    await anyio.sleep(100)


async def ask(ctx, *values):
    await call_provider()


AT = f"in call_provider (test_snapshot.py:{call_provider.__code__.co_firstlineno + 1})"


@on_virtual_clocks
async def test_a_snapshot_says_what_each_op_waits_for():
    gpu, llm = issue.Port(1, name="gpu"), issue.Port(9, name="llm", rates=[issue.Rate(1, 60)])
    draw = op(ask, port=gpu, label="draw")
    batch = issue.Batch(lambda ctx, items: items, size=9, max_wait=30)
    graph = {
        "flaky": op(raises(Boom()), port=llm, retry=issue.Retry(2, backoff=20)),
        "rated": op(nothing, port=llm),
        "queued": op(nothing, port=gpu),
        "batched": op(batch, op(nothing)),
    }
    async with meanwhile(issue.retire({"cut": op(nothing, draw)}, key="ann")):
        await anyio.sleep(2)
        async with meanwhile(issue.retire(graph)):
            await anyio.sleep(3)
            seen = issue.snapshot()
    assert str(seen).splitlines() == [
        "2 live runs",
        "run 1 (key 'ann'), 5 s old",
        f"  'draw' on 'gpu': running, for 5 s, {AT}",
        "  'cut' on 'open': waiting for 'draw', for 5 s",
        "run 2, 3 s old",
        "  'queued' on 'gpu': waiting for a slot, for 3 s; held by 'draw' of run 1 (key 'ann')",
        "  'rated' on 'llm': waiting for a rate, for 3 s, 57 s to go",
        "  'batched' on 'open': waiting for its batch to fill, for 3 s, 27 s to go",
        "  'flaky' on 'llm': in a backoff, for 3 s, 17 s to go, attempt 2",
    ]
    data = json.loads(json.dumps(asdict(seen)))
    assert data["runs"][1]["ops"][2]["holders"] == [["draw", 1, "ann"]]
    assert str(issue.snapshot()) == "0 live runs"


@on_a_clock
async def test_a_large_snapshot_is_grouped_and_cut():
    port = issue.Port(4, name="llm")
    wide = issue.fan_out(ask, op(gives(range(1000))), port=port)
    async with anyio.create_task_group() as group:
        group.start_soon(issue.retire, {"ask": wide})
        await anyio.sleep(1)
        for key in range(200):
            group.start_soon(lambda key=key: issue.retire({"a": op(ask, port=port)}, key=key))
        await anyio.sleep(1)
        seen = issue.snapshot()
        group.cancel_scope.cancel()
    assert (len(seen.runs), len(seen.runs[0].ops)) == (201, 1001)
    assert len(str(seen).splitlines()) == 7
    assert "and 199 more like it" in str(seen) and "and 993 more on 'llm'" in str(seen)


@on_virtual_clocks
async def test_a_snapshot_shows_blocks_nested_runs_and_commits():
    port = issue.Port(1)

    async def in_a_block():
        async with port.slot(label="block"):
            await issue.retire({"a": op(SlowBook(seconds=10).asks())})

    async with meanwhile(in_a_block()):
        await anyio.sleep(15)
        outer, inner = issue.snapshot().runs
    assert outer.ops[0].function.endswith("in_a_block")
    assert (inner.phase, inner.inside.label) == ("committing", "block")
    assert [(one.label, one.seconds, one.function) for one in inner.ops] == [
        ("a#0", 5, "SlowBook._call")
    ]


@on("asyncio")
async def test_a_snapshot_sees_into_threads_and_can_be_taken_from_one():
    taken, go_on = [], threading.Event()

    def blocks():
        taken.append(issue.snapshot())
        go_on.wait()

    async with meanwhile(issue.retire({"a": op(issue.in_thread(blocks))})):
        await until(lambda: taken)
        seen = issue.snapshot()
        go_on.set()
    assert [one.label for one in taken[0].runs[0].ops] == ["a"]
    assert seen.runs[0].ops[0].function.endswith("blocks")


@on_a_clock
async def test_a_snapshot_finds_the_line_that_blocks_the_loop():
    def wait_for_a_watchdog():
        with ThreadPoolExecutor() as watchdog:
            go = threading.Lock()
            go.acquire()
            seen = watchdog.submit(lambda: go.acquire() and issue.snapshot())
            return go.release() or seen.result()

    def blocks(ctx):
        return wait_for_a_watchdog(), issue.snapshot()

    seen = (await issue.retire({"a": op(blocks)})).value("a")
    places = [(one.runs[0].ops[0].function, one.runs[0].ops[0].line) for one in seen]
    assert places == [
        (wait_for_a_watchdog.__qualname__, wait_for_a_watchdog.__code__.co_firstlineno + 5),
        (blocks.__qualname__, blocks.__code__.co_firstlineno + 1),
    ]


@on_a_clock
async def test_a_signal_handler_may_take_a_snapshot_at_any_line():
    counts, earlier = set(), sys.gettrace()

    def at_each_line(*_):
        counts.add(str(issue.snapshot()).splitlines()[0])
        return at_each_line

    graph = {"a": issue.fan_out(nothing, op(gives([1, 2])), port=issue.Port(1))}
    sys.settrace(at_each_line)
    try:
        outcome = await issue.retire(graph)
    finally:
        sys.settrace(earlier)
    assert (outcome.status, counts) == ("succeeded", {"0 live runs", "1 live run"})
