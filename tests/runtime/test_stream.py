"""`stream`: a run per item, within a window, and nothing left running or half done."""

import asyncio
import itertools
import weakref

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on, on_a_clock, on_every_loop, on_virtual_clocks, turns
from tests.runtime.props import Book, Boom, SlowBook, forever, gives, load, meanwhile, op, takes


def plain(items, pulled):
    for item in items:
        pulled.append(item)
        if isinstance(item, BaseException):
            raise item
        yield item


async def awaited(items, pulled):
    for item in plain(items, pulled):
        await turns(1)
        yield item


either_source = pytest.mark.parametrize("source", [plain, awaited])


@pytest.mark.parametrize(("ordered", "order"), [(False, [1, 3, 4]), (True, [3, 1, 4])])
@either_source
@on_virtual_clocks
async def test_each_item_comes_with_its_outcome(source, ordered, order):
    def build(item):
        return {"twice": op(takes(item, gives(2 * item)))}

    async with issue.stream(source([3, 1, 4], []), build, window=2, ordered=ordered) as results:
        got = [(item, outcome.value("twice")) async for item, outcome in results]
    assert got == [(item, 2 * item) for item in order]


@either_source
@on_virtual_clocks
async def test_a_slow_reader_holds_an_endless_source_to_the_window(source):
    pulled, ahead = [], []
    async with issue.stream(source(itertools.count(), pulled), lambda _: {}, window=4) as results:
        async for _ in results:
            await anyio.sleep(1)
            ahead.append(len(pulled) - len(ahead) - 1)
            if len(ahead) == 10:
                break
    assert ahead == [4] * 10


@either_source
@on_virtual_clocks
async def test_leaving_early_undoes_every_run_that_was_not_handed_over(source):
    books, port = [SlowBook(seconds=0.1) for _ in range(4)], issue.Port(4)

    def build(number):
        return {"z": op(takes(number if number < 2 else 100), op(books[number].asks()), port=port)}

    async with issue.stream(source(range(4), []), build, window=4) as results:
        async for _ in results:
            await anyio.sleep(5)
            break
    assert [len(book.keys("compensate")) for book in books] == [0, 1, 1, 1]
    assert ([len(book.keys("commit")) for book in books], load(port)) == ([1, 1, 0, 0], (0, 0))


@pytest.mark.parametrize("last", [Boom(), "cannot be built"])
@either_source
@on_every_loop
async def test_a_source_or_a_build_that_raises_ends_the_stream_after_undoing(source, last):
    book = SlowBook()

    def build(item):
        if item == "cannot be built":
            raise Boom
        return {"z": op(forever, op(lambda ctx: item, undo=lambda *_: book.prepare(_[0], None)))}

    async with issue.stream(source([1, 2, last], []), build, window=9) as results:
        with pytest.raises(Boom):
            await anext(results)
        assert len(book.calls) == 2
        assert [result async for result in results] == []


@either_source
@on_every_loop
async def test_m6_a_reader_that_is_cancelled_at_any_turn_keeps_only_what_it_was_handed(source):
    async def read(books, handed):
        def build(number):
            return {"a": op(books[number].asks())}

        async with issue.stream(source(range(3), []), build, window=2) as results:
            async for number, _ in results:
                handed.append(number)

    for turn in itertools.count():
        books, handed = [SlowBook() for _ in range(3)], []
        async with meanwhile(read(books, handed)) as reader:
            await turns(turn)
            reader.scope.cancel()
        kept = [
            n for n, book in enumerate(books) if book.keys("prepare") != book.keys("compensate")
        ]
        assert kept == sorted(handed), turn
        if len(handed) == 3:
            break


@on_virtual_clocks
async def test_an_abort_ends_the_pulling_even_from_a_source_that_waits():
    stop, closed = issue.Signal(), []

    async def source():
        try:
            yield 1
            await anyio.sleep_forever()
        finally:
            closed.append(now())

    def build(item):
        return {"a": op(takes(2, lambda ctx: stop.abort()))}

    async with issue.stream(source(), build, window=2, signal=stop, key="k") as results:
        got = [(outcome.status, outcome.trace.key) async for _, outcome in results]
    assert (got, closed) == ([("aborted", "k")], [2])


@on("asyncio")
async def test_m7_nothing_of_an_item_is_kept_once_it_is_handed_over():
    seen = []
    async with issue.stream(range(50), lambda _: {"a": op(lambda _: Book())}, window=2) as results:
        async for _, outcome in results:
            seen.append(weakref.ref(outcome.value("a")))
            assert sum(one() is not None for one in seen) <= 2


@on("asyncio")
async def test_a_build_that_raises_stop_async_iteration_does_not_end_the_stream_quietly():
    def build(item):
        raise StopAsyncIteration

    async with issue.stream([1], build, window=1) as results:
        with pytest.raises(RuntimeError, match="StopAsyncIteration"):
            await anext(results)


@on("asyncio")
async def test_an_exit_in_work_ends_the_stream():
    def build(item):
        return {"a": op(lambda ctx: exit_now())}

    def exit_now():
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        async with issue.stream([1], build, window=1):
            await asyncio.sleep(0.01)


@on_a_clock
async def test_progress_has_a_rate_and_the_time_left_if_the_length_is_known(capsys):
    def build(item):
        return {"a": op(takes(2, lambda ctx: 1 / item))}

    for items in [1, 0, 1], iter([1]):
        async with issue.stream(items, build, window=1, progress=True) as results:
            async for _ in results:
                pass
    assert capsys.readouterr().err.splitlines()[::2] == [
        "1 of 3, 0.50 a second, 0:00:04 left",
        "3 of 3, 1 not succeeded, 0.50 a second",
        "1 done, 0.50 a second",
    ]


@on_every_loop
async def test_leaving_early_lets_the_source_finish_its_cleanup():
    closed = []

    async def source():
        try:
            for item in itertools.count():
                yield item
        finally:
            await turns(5)
            closed.append(True)

    async with issue.stream(source(), lambda item: {"a": op(gives(item))}, window=1) as results:
        await anext(results)
    assert closed


@on_virtual_clocks
async def test_a_run_that_a_raising_progress_keeps_from_the_reader_is_undone():
    undone = []

    def build(item):
        return {"a": op(takes(2), undo=lambda ctx, value: undone.append(item))}

    def report(progress):
        raise Boom

    with pytest.raises(Boom):
        async with issue.stream([1], build, window=1, progress=report) as results:
            await anext(results)
    assert undone == [1]


@on("asyncio")
async def test_leaving_waits_for_the_undoing_that_a_reader_in_another_task_began():
    undoing, undone = asyncio.Event(), []

    async def undo(ctx, value):
        undoing.set()
        await turns(20)
        undone.append(value)

    async def source():
        yield 1
        await turns(20)
        raise Boom

    def build(item):
        return {"b": op(forever, op(gives(item), undo=undo))}

    async with issue.stream(source(), build, window=2) as results:
        reader = asyncio.ensure_future(anext(results))
        await undoing.wait()
    assert undone == [1]
    with pytest.raises(Boom):
        await reader
