"""M4."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on_virtual_clocks


class Sink:
    def __init__(self, takes=0):
        self.takes, self.flushes = takes, []

    async def __call__(self, ctx, items):
        self.flushes.append((now(), items))
        self.ctx = ctx
        await anyio.sleep(self.takes)
        if "bad" in items:
            raise OSError("refused")
        return len(items)


@on_virtual_clocks
async def test_m4_push_calls_nothing():
    batches = []
    async with issue.buffer(lambda _, items: batches.append(items), label="b", max_items=1) as b:
        b.push(1)
        b.push(2)
        assert (batches, b.state.pending, b.state.flushing) == ([], 2, False)
    assert batches == [[1, 2]]


@on_virtual_clocks
async def test_m4_flushes_coalesce():
    async with issue.buffer(sink := Sink(10), label="b", max_items=2, max_wait=3) as b:
        for item in range(9):
            b.push(item)
            await anyio.sleep(1)
        state = b.state
        assert (state.pushed, state.flushed, state.pending, state.flushing) == (9, 0, 7, True)
        await anyio.sleep(100)
    assert sink.flushes == [(1, [0, 1]), (11, [2, 3, 4, 5, 6, 7, 8])]


@on_virtual_clocks
async def test_items_pushed_during_a_flush_wait_for_a_trigger_of_their_own():
    async with issue.buffer(sink := Sink(2), label="b", max_items=2, max_wait=10) as b:
        b.push(1)
        b.push(2)
        await anyio.sleep(1)
        b.push(3)
        await anyio.sleep(100)
    assert sink.flushes == [(0, [1, 2]), (11, [3])]


@on_virtual_clocks
async def test_the_buffers_timer_fires_once():
    async with issue.buffer(sink := Sink(), label="b", max_wait=5) as b:
        for item in range(3):
            b.push(item)
            await anyio.sleep(2)
        await anyio.sleep(100)
    assert sink.flushes == [(5, [0, 1, 2])]


@on_virtual_clocks
async def test_m4_a_flush_has_its_timing_and_its_context():
    await anyio.sleep(0.1)
    async with issue.buffer(sink := Sink(3), label="b", max_wait=0.2, opts="mine") as b:
        b.push(1)
        await anyio.sleep(1)
        b.push(2)
    first, second = await b.drain()
    assert (first.timing.blocked, first.timing.run, first.value) == (0.2, 3, 1)
    assert (second.timing.blocked, second.timing.queue, second.label) == (2.2, 0, "b")
    assert (sink.ctx.opts, sink.ctx.label, sink.ctx.signal.aborted) == ("mine", "b", False)


@on_virtual_clocks
async def test_m4_a_failed_flush_that_drain_has_returned_is_not_raised():
    async with issue.buffer(Sink(), label="b", max_items=1) as b:
        b.push("bad")
        await anyio.sleep(1)
        b.push("good")
        failed, fine = await b.drain()
    assert (failed.status, fine.status) == ("faulted", "retired")
    assert (b.state.failures, b.state.flushed) == ((failed.error,), 1)


@on_virtual_clocks
async def test_m4_leaving_raises_with_the_items_of_every_other_failed_flush():
    def flush(ctx, items):
        if items.pop() != "good":
            raise OSError("refused")

    with pytest.raises(issue.FlushFailed, match=r"'b' could not flush 3.*refused") as raised:
        async with issue.buffer(flush, label="b", max_items=2) as b:
            for item in [1, 2, 3, "good", 5]:
                b.push(item)
                await anyio.sleep(1)
    assert raised.value.items == [1, 2, 5]
    assert raised.value.__cause__.exceptions == b.state.failures
    assert [flush.status for flush in await b.drain()] == ["faulted", "retired", "faulted"]


@pytest.mark.parametrize("ends", ["error", "cancelled inside", "cancelled while leaving"])
@on_virtual_clocks
async def test_m4_a_failed_flush_masks_nothing_and_is_logged(caplog, ends):
    with suppress(KeyError), anyio.move_on_after(1):
        async with issue.buffer(Sink(0.5 if ends == "error" else 5), label="b") as b:
            b.push("bad")
            if ends == "error":
                raise KeyError
            await anyio.sleep(100 if ends == "cancelled inside" else 0)
        pytest.fail("the block ended normally")

    [record] = caplog.records
    assert "['bad']" in record.getMessage()
    assert record.exc_info[1].items == ["bad"]


@on_virtual_clocks
async def test_m4_drain_is_final():
    async with issue.buffer(sink := Sink(1), label="b", max_wait=60) as b:
        b.push(1)
        settlements = await b.drain()
        with pytest.raises(issue.BufferDrained):
            b.push(2)
        assert await b.drain() == settlements
    assert (sink.flushes, anyio.current_time()) == ([(0, [1])], 1)


@on_virtual_clocks
async def test_an_empty_buffer_never_flushes():
    async with issue.buffer(Sink(), label="b", max_wait=0) as b:
        await anyio.sleep(1)
    assert await b.drain() == []


@on_virtual_clocks
async def test_an_error_in_the_block_drains_and_goes_on_unwrapped():
    with pytest.raises(KeyError):
        async with issue.buffer(sink := Sink(1), label="b") as b:
            b.push(1)
            raise KeyError
    assert (sink.flushes, b.state.flushed) == ([(0, [1])], 1)


@pytest.mark.parametrize("stays", [0, 100])
@on_virtual_clocks
async def test_a_cancelled_block_drains_and_tells_the_flush(stays):
    with anyio.move_on_after(1) as scope:
        async with issue.buffer(sink := Sink(5), label="b") as b:
            b.push(1)
            await anyio.sleep(stays)
    assert (scope.cancelled_caught, sink.ctx.signal.aborted, b.state.flushed) == (True, True, 1)


async def test_native_cancellation_at_every_turn_loses_nothing():
    batches = []

    async def flush(ctx, items):
        for _ in range(5):
            await asyncio.sleep(0)
        batches.append(items)

    async def service():
        async with issue.buffer(flush, label="b") as b:
            b.push(1)
            await anyio.sleep_forever()

    task = asyncio.create_task(service())
    await asyncio.sleep(0)
    while task.cancel():
        await asyncio.sleep(0)
    assert (task.cancelled(), batches) == (True, [[1]])


@on_virtual_clocks
async def test_an_exit_in_a_flush_is_raised_on_leaving():
    def flush(ctx, items):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        async with issue.buffer(flush, label="b") as b:
            b.push(1)


async def test_misuse_says_what_to_do():
    with pytest.raises(ValueError, match="max_items must be 1 or more"):
        issue.buffer(print, label="b", max_items=0)
    with pytest.raises(TypeError, match="without calling it"):
        issue.buffer(None, label="b")
    with pytest.raises(TypeError, match="a label is text"):
        issue.buffer(print, label=None)
    with pytest.raises(issue.IssueError, match="inside `async with"):
        issue.buffer(print, label="b").push(1)
    async with issue.buffer(lambda *_: b.drain(), label="b") as b:
        with ThreadPoolExecutor() as pool, pytest.raises(issue.IssueError, match="block's thread"):
            pool.submit(b.push, 0).result()
        b.push(1)
        await b.drain()
    assert "would wait for itself" in str(b.state.failures[0])
    with pytest.raises(issue.IssueError, match="entered once"):
        await b.__aenter__()
