"""M6: under any cancellation no slot or task leaks, and every entry is committed or compensated."""

import asyncio
import gc
import itertools
import logging
import random
import time
from contextlib import suppress

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import (
    LOOPS,
    count_tasks,
    now,
    on,
    on_a_clock,
    on_asyncio_loops,
    on_every_loop,
    on_trio,
    on_virtual_clocks,
    run_on,
    turns,
    until,
    watchdog,
)
from tests.runtime.props import (
    Book,
    Boom,
    Layer,
    SlowBook,
    forever,
    load,
    meanwhile,
    nothing,
    op,
    parts,
    pauses,
    raises,
    statuses,
    takes,
)


class Scene:
    """A run with contention, effects, a retry, a fan-out, a nested run, hooks and an observer."""

    def __init__(self, pause):
        self.port, self.book, self.hooks = issue.Port(2), SlowBook(), []
        self.limiter = anyio.CapacityLimiter(1)
        self.inner_book, self.running, self.ended, self.pause = SlowBook(), 0, False, pause

    async def work(self, ctx, *values):
        self.running += 1
        try:
            await ctx.prepare(self.book, None)
            await turns(1)
            if ctx.label == "flaky" and ctx.attempt == 1:
                raise Boom
            return [1, 2]
        finally:
            self.running -= 1

    async def nest(self, ctx):
        await issue.retire({"inner": op(self.inner_book.asks())})

    async def run(self):
        port, layer = self.port, Layer("m", self.hooks)
        flaky = op(self.work, port=port, retry=issue.Retry(2), middleware=[layer], label="flaky")
        each = issue.fan_out(self.work, flaky, port=issue.Port.adopt(self.limiter))
        last = op(self.book.asks(then=pauses if self.pause else nothing), each, port=port)
        graph = {"a": op(self.book.asks(), port=port), "nest": op(self.nest, port=port), "z": last}
        try:
            outcome = await issue.retire(graph, observers=[lambda event: turns(1)])
            if self.pause:
                outcome = await issue.resume(outcome.suspension)
            outcome.raise_unless_succeeded()
        finally:
            self.at_the_end = self.running, load(port), self.limiter.borrowed_tokens
            self.calls_at_the_end = len(self.book.calls) + len(self.inner_book.calls)
            self.ended = True

    def check(self):
        assert self.at_the_end == (0, (0, 0), 0)
        assert self.calls_at_the_end == len(self.book.calls) + len(self.inner_book.calls)
        assert self.hooks[::2] == ["before m"] * len(self.hooks[1::2])
        self.inner_book.assert_closed()
        book = self.book
        assert sorted(book.begun) == sorted(book.calls), "a participant's call was cut short"
        if book.keys("compensate") == ["flaky#0"] and book.keys("commit"):
            assert sorted([*book.keys("commit"), "flaky#0"]) == sorted(book.keys("prepare"))
        else:
            book.assert_closed()


async def by_scope(scene, turn):
    async with meanwhile(scene.run()) as run:
        await turns(turn)
        in_time = not scene.ended
        run.scope.cancel()
    return in_time


async def natively(scene, turn, again=False, scope_too=False):
    scope = anyio.CancelScope()

    async def run():
        with scope:
            await scene.run()

    task = asyncio.create_task(run())
    await turns(turn + 1)
    if scope_too:
        scope.cancel()
        await turns(2)
    in_time = task.cancel()
    while not task.done():
        await turns(1)
        if again:
            task.cancel()
    assert task.cancelled() == in_time, "the cancellation must go on"
    return in_time or scope.cancelled_caught or bool(task.result())


async def natively_at_every_turn(scene, turn):
    return await natively(scene, turn, again=True)


async def by_scope_and_natively(scene, turn):
    return await natively(scene, turn, again=True, scope_too=True)


NATIVE = [natively, natively_at_every_turn, by_scope_and_natively]


@pytest.mark.parametrize(
    ("loop", "cancel", "pause"),
    [
        *itertools.product(["asyncio"], [by_scope, *NATIVE], [False, True]),
        *itertools.product(["eager", "uvloop"], [by_scope, *NATIVE], [True]),
        ("trio", by_scope, True),
    ],
)
def test_m6_cancelling_at_any_turn_of_the_loop_leaks_nothing(loop, cancel, pause, caplog):
    async def main():
        reached, tasks = set(), count_tasks()
        for turn in itertools.count():
            scene = Scene(pause)
            in_time = await cancel(scene, turn)
            await turns(3)
            scene.check()
            assert count_tasks() == tasks
            reached.add((bool(scene.book.keys("commit")), "a#0" in scene.book.keys("compensate")))
            if not in_time:
                break
        assert reached >= {(False, True), (True, True), (True, False)}

    run_on(loop, main)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@on_every_loop
async def test_m6_thousands_of_runs_with_random_timeouts_keep_their_ports_sound():
    pick = random.Random(0)
    ports = [issue.Port(20), issue.Port(8), issue.Port.adopt(anyio.CapacityLimiter(30))]
    running, most, books, ends = dict.fromkeys(ports, 0), dict.fromkeys(ports, 0), [], []

    def stage(book, port, *deps):
        async def work(ctx, *values):
            running[port] += 1
            most[port] = max(most[port], running[port])
            try:
                await turns(pick.randrange(4))
                ctx.request(book, None)
            finally:
                running[port] -= 1

        return op(work, *deps, port=port)

    async def request(seconds):
        books.append(book := Book())
        graph = {"b": stage(book, pick.choice(ports), stage(book, pick.choice(ports)))}
        with suppress(TimeoutError):
            if on_trio() or pick.random() < 0.5:
                with anyio.move_on_after(seconds):
                    ends.append((await issue.retire(graph)).status)
            else:
                async with asyncio.timeout(seconds):
                    ends.append((await issue.retire(graph)).status)

    async with anyio.create_task_group() as group:
        for _ in range(2000):
            group.start_soon(request, pick.choice([0, 1000, *[10 ** pick.uniform(-2, 0)] * 4]))
    for book in books:
        book.assert_closed()
    assert (set(ends), 0 < len(ends) < 2000) == ({"succeeded"}, True)
    assert all(most[port] <= size for port, size in zip(ports, [20, 8, 30], strict=True))
    assert [load(port) for port in ports] == [(0, 0)] * 3


@on_virtual_clocks
async def test_m6_a_cancelled_run_waits_for_its_work_and_its_compensation():
    book, seen = SlowBook(seconds=2), []

    async def tidy(ctx, value):
        try:
            await anyio.sleep_forever()
        finally:
            seen.append(str(ctx.signal.reason))
            with anyio.CancelScope(shield=True):
                await anyio.sleep(3)

    with pytest.raises(TimeoutError), anyio.fail_after(10):
        await issue.retire({"b": op(tidy, op(book.asks()))})
    assert (now(), seen, len(book.keys("compensate"))) == (15, ["the run was cancelled"], 1)


@on_virtual_clocks
async def test_m6_cancelling_one_run_disturbs_no_other_on_its_port():
    port = issue.Port(1)

    async def second():
        await anyio.sleep(1)
        return await issue.retire({"b": op(takes(5), port=port)})

    async with meanwhile(second()) as other:
        with anyio.move_on_after(2):
            await issue.retire({"a": op(forever, port=port)})
    assert parts(other.result["b"].timing) == {"queue": 1, "run": 5}


@on_virtual_clocks
async def test_m6_cancelling_an_aborted_run_still_cancels_its_work():
    async def deaf(ctx):
        ctx.signal.abort()
        await anyio.sleep(100)

    with anyio.move_on_after(1):
        await issue.retire({"a": op(deaf)})
    assert now() == 1


@on_asyncio_loops
async def test_m6_waiting_under_a_cancelled_scope_does_not_spin():
    class Slow(Book):
        def compensate(self, ctx, prepared, receipt):
            return asyncio.sleep(0.05)

    class Counting:
        def __init__(self, coroutine):
            self.coroutine, self.steps = coroutine, 0

        def __await__(self):
            step, answer = self.coroutine.send, None
            while True:
                self.steps += 1
                try:
                    step, answer = self.coroutine.send, (yield step(answer))
                except asyncio.CancelledError as error:
                    if self.coroutine.cr_frame is None:
                        raise
                    step, answer = self.coroutine.throw, error

    with anyio.CancelScope() as scope:
        graph = {"b": op(lambda *_: scope.cancel() or forever(None), op(Slow().asks()))}
        await (run := Counting(issue.retire(graph)))
    assert (scope.cancelled_caught, run.steps) == (True, 3)


@on_asyncio_loops
async def test_m6_a_task_of_ours_that_is_cancelled_before_its_first_step_loses_no_op():
    def cancel_the_others(ctx):
        for task in asyncio.all_tasks() - known - {asyncio.current_task()}:
            cancelled.append(task.cancel())

    known, cancelled, root = asyncio.all_tasks(), [], op(nothing)
    graph = {"a": op(lambda ctx, _: cancel_the_others(ctx), root), "b": op(takes(0), root)}
    assert ((await issue.retire(graph)).status, cancelled) == ("succeeded", [True])


@on_every_loop
async def test_m6_work_that_raises_cancelled_error_by_itself_has_faulted():
    async def work(ctx):
        await turns(1)
        raise asyncio.CancelledError

    port = issue.Port(1)
    outcome = await issue.retire({"a": op(work, port=port), "b": op(takes(0), port=port)})
    assert (outcome.status, statuses(outcome)) == ("failed", {"a": "faulted", "b": "retired"})


@on_virtual_clocks
async def test_m6_a_compensation_that_fails_in_a_cancelled_run_is_logged(caplog):
    book = Book({"compensate a#1": raises(error := Boom())})
    with anyio.move_on_after(1):
        await issue.retire({"b": op(forever, op(book.asks(0, 1), label="a"))})
    (record,) = caplog.records
    assert ("'a#1' was left undone" in record.message, record.exc_info[1]) == (True, error)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("wrap", [lambda error: error, lambda e: BaseExceptionGroup("", [e])])
@on("asyncio", "trio")
async def test_m6_an_exit_in_work_cancels_the_run_and_is_raised_at_its_end(kind, wrap):
    book, error = SlowBook(), kind()
    graph = {"stuck": op(forever), "exits": op(raises(wrap(error)), op(book.asks()))}
    with pytest.raises(kind) as raised:
        await issue.retire(graph)
    assert (raised.value, len(book.keys("compensate"))) == (error, 1)


@pytest.mark.parametrize("loop", ["asyncio", "eager", "uvloop"])
def test_m6_the_loops_shutdown_at_any_turn_leaves_each_entry_closed_or_logged(loop, caplog):
    """`asyncio.run` cancels every task, ours too."""

    async def leave_early(scene, turn):
        left.append(asyncio.create_task(scene.run()))
        await turns(turn + 1)
        return not scene.ended

    for turn in itertools.count():
        scene, left = Scene(pause=False), []
        caplog.clear()
        with watchdog():
            in_time = LOOPS[loop](lambda: leave_early(scene, turn))  # noqa: B023
        assert scene.at_the_end == (0, (0, 0), 0)
        closed = scene.book.keys("compensate")
        if "a#0" not in closed:
            closed += scene.book.keys("commit")
        for key in scene.book.keys("prepare"):
            assert key in closed or f"{key!r} was left undone" in caplog.text
        if not in_time:
            break


def test_m6_a_loop_closed_under_a_run_frees_its_ports_and_logs_its_entries(caplog, monkeypatch):
    port, book, loop = issue.Port(1), Book(), asyncio.new_event_loop()

    async def tidy(ctx, value):
        try:
            loop.stop()
            await loop.create_future()
        finally:
            raise Boom  # Much later, when the collector closes this.

    monkeypatch.setattr("sys.unraisablehook", lambda unraisable: None)
    loop.set_exception_handler(lambda loop, context: None)
    loop.create_task(issue.retire({"b": op(tidy, op(book.asks(), label="a"), port=port)}))
    loop.run_forever()
    loop.close()
    assert load(port) == load(issue.OPEN) == (0, 0)

    def collect(ctx):
        gc.collect()
        return load(port)

    assert issue.maybe.retire({"a": op(collect, port=port)})["a"].value == (1, 0)
    assert "'a#0' was left undone" in caplog.text


async def longest_stretch(graph, work_done, **settings):
    """The most pieces of work that were done in one turn of the loop."""
    counts = [0]

    async def watch():
        while True:
            counts.append(len(work_done))
            await turns(1)

    async with meanwhile(watch()) as watching:
        await issue.retire(graph, **settings)
        watching.scope.cancel()
    return max(b - a for a, b in itertools.pairwise([*counts, len(work_done)]))


@pytest.mark.parametrize("shape", ["chain", "wide", "effects", "events"])
@on("asyncio", "uvloop", "trio")
async def test_a_long_synchronous_stretch_lets_the_loop_breathe(shape):
    book, size, settings = Book(), 1500, {}
    done = book.calls
    link = op(raises(Boom()) if shape == "events" else nothing)
    graph = {"effects": op(book.asks(*range(size)))}
    if shape != "effects":
        graph = {}
        for number in range(size):
            link = op(lambda *_: done.append("op"), *[link] * (shape != "wide"))
            graph[str(number)] = link
        settings = {"observers": [done.append] * (shape == "events")}
    assert await longest_stretch(graph, done, **settings) < 500
    assert len(done) >= size


@on_asyncio_loops
async def test_slow_plain_work_lets_the_loop_breathe_with_few_tasks_spinning():
    done = []

    def work(ctx):
        time.sleep(0.003 if len(done) < 10 else 0)
        done.append(count_tasks() if len(done) < 10 else 0)

    async def watch():
        while len(done) < 10:
            seen.append(len(done))
            await turns(1)

    seen = []
    async with meanwhile(watch()):
        await issue.retire({str(number): op(work) for number in range(300)})
    assert max(b - a for a, b in itertools.pairwise(seen)) <= 2
    assert max(done[2:]) < 30


@on("asyncio", "uvloop", "trio")
async def test_m6_cancelling_a_wide_run_ends_only_so_many_ops_in_a_turn():
    began, ended, counts = [], [], [0]

    async def work(ctx, item):
        began.append(item)
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(item)

    async with meanwhile(issue.all(range(2000), work, port=issue.OPEN)) as run:
        await until(lambda: len(began) == 2000)
        run.scope.cancel()
        while counts[-1] < 2000:
            await turns(1)
            counts.append(len(ended))
    assert max(b - a for a, b in itertools.pairwise(counts)) < 800


@on_a_clock
async def test_s5_many_runs_that_wait_for_a_rate_are_aborted_in_parts_too():
    port, stop = issue.Port(None, rates=[issue.Rate(1, 60)]), issue.Signal()
    runs = [issue.retire({"a": op(nothing, port=port)}, signal=stop) for _ in range(1000)]
    asyncio.get_running_loop().call_later(1, stop.abort)
    assert [one.status for one in await asyncio.gather(*runs)] == ["succeeded"] + ["aborted"] * 999
    assert (await issue.retire({"a": op(nothing, port=port)}))["a"].timing.queue == 59


@on_a_clock
async def test_l2_no_correction_is_lost_among_many_in_one_turn():
    port = issue.Port(None, rates=[issue.Rate(1000, 60, "tokens")])

    def work(ctx):
        for _ in range(300):
            ctx.spent(tokens=500)
        ctx.spent(tokens=1)

    await issue.retire({name: op(work, port=port, spend={"tokens": 900}) for name in "ab"})
    assert now() == 0


@on("asyncio", "trio")
async def test_s5_one_signal_aborts_many_runs_in_parts_and_none_of_them_issues_meanwhile():
    port, stop, began, outcomes = issue.Port(4), issue.Signal(), [], []

    async def work(ctx):
        began.append(ctx)
        await ctx.signal.wait()

    async def request():
        outcomes.append(await issue.retire({"a": op(work, port=port)}, signal=stop))

    async with anyio.create_task_group() as group:
        for _ in range(1500):
            group.start_soon(request)
        await until(lambda: load(port) == (4, 1496))
        stop.abort()
        assert load(port)[1] > 1000
        assert (await issue.retire({"other": op(nothing, port=port)})).status == "succeeded"
    assert (len(began), {outcome.status for outcome in outcomes}) == (4, {"aborted"})
