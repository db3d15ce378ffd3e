"""U1 to U5, and M6's promise that a cancelled caller keeps no effect."""

import asyncio
import itertools
import signal
import sys
import threading
from contextlib import suppress

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on, on_every_loop, on_virtual_clocks, turns, watchdog
from tests.runtime.props import (
    Book,
    Boom,
    SlowBook,
    forever,
    gives,
    load,
    meanwhile,
    nothing,
    op,
    raises,
    statuses,
    takes,
)


@on_virtual_clocks
async def test_j3_a_participants_key_is_the_same_in_every_attempt():
    seen = []

    class Cloud(Book):
        def prepare(self, ctx, payload):
            seen.append((ctx.label, ctx.key))

    async def create(ctx):
        await ctx.prepare(Cloud(), None)
        await anyio.sleep(5 if ctx.attempt == 1 else 0)

    await issue.retire({"vm": op(create, timeout=1, retry=issue.Retry(2))})
    assert seen == [("vm#0", "vm#0"), ("vm#1", "vm#0")]


@on_every_loop
async def test_u1_an_undo_is_called_with_the_value_only_if_the_run_does_not_succeed():
    undone = []

    def graph(last):
        made = op(gives("vm-1"), label="vm", undo=lambda ctx, vm: undone.append((ctx.key, vm)))
        return {"z": op(last, made)}

    assert ((await issue.retire(graph(nothing))).trace.committed, undone) == (("vm#0",), [])
    await issue.retire(graph(raises(Boom())))
    assert undone == [("vm#0", "vm-1")]


@on("asyncio", "trio")
async def test_u1_work_in_a_thread_that_returns_after_its_cancellation_is_undone():
    undone = []

    def create(ctx):
        aborted = threading.Event()
        while not ctx.signal.aborted:
            aborted.wait(0.001)
        aborted.wait(0.02)
        return "vm-1"

    made = op(issue.in_thread(create, context=True), undo=lambda ctx, vm: undone.append(vm))
    assert ((await issue.retire({"vm": made}, deadline=0.01)).status, undone) == (
        "aborted",
        ["vm-1"],
    )


@on_every_loop
async def test_u2_an_undo_that_raises_is_left_behind_and_named():
    error = PermissionError("locked")
    made = op(gives("vm-1"), label="vm", undo=raises(error))
    outcome = await issue.retire({"z": op(raises(Boom()), made)})
    assert outcome.left_behind == (issue.LeftBehind("vm#0", "vm", "vm-1", error),)
    assert (outcome.trace.compensated, issue.summarize(outcome).left_behind) == ((), ["vm#0"])
    with pytest.raises(Boom, match=r"left behind: 'vm#0'.*locked"):
        outcome.raise_unless_succeeded()


@on_virtual_clocks
async def test_u2_retry_and_timeout_cover_each_call():
    calls = []

    async def destroy(ctx, value):
        calls.append((value, now()))
        await anyio.sleep(100 if value == "stuck" or len(calls) == 1 else 0)

    stuck = op(gives("stuck"), undo=destroy)
    graph = {"z": op(raises(Boom()), op(gives("slow"), stuck, undo=destroy))}
    outcome = await issue.retire(graph, undo=issue.Undo(retry=issue.Retry(2, 1), timeout=5))
    assert calls == [("slow", 0), ("slow", 6), ("stuck", 6), ("stuck", 12)]
    assert [(one.prepared, type(one.error)) for one in outcome.left_behind] == [
        ("stuck", TimeoutError)
    ]


@on_virtual_clocks
async def test_u5_resuming_gives_the_faulted_ops_new_attempts_and_repeats_nothing_else():
    book, starts, error = Book(), [], Boom()

    def flaky(ctx, *values):
        if ctx.attempt < 4:
            raise error

    made = op(takes(1, book.asks(), starts), label="made")
    step = op(takes(1, flaky, starts), made, retry=issue.Retry(2))
    graph = {"step": step, "last": op(nothing, step), "beside": op(takes(9))}
    paused = await issue.retire(graph, on_fault="suspend")
    assert (paused.status, now(), book.calls) == ("suspended", 9, ["prepare made#0"])
    assert (paused.suspension.label, paused.suspension.reason) == ("step", error)
    done = await issue.resume(paused.suspension)
    assert (done.status, [label for label, _ in starts]) == ("succeeded", ["made", *["step"] * 4])
    assert statuses(paused) == {"step": "faulted", "beside": "retired"}
    assert [failure.error for failure in paused.failures] == [error]


@pytest.mark.parametrize("kind", [Book, SlowBook])
@pytest.mark.parametrize("observers", [[], [lambda event: turns(1)]], ids=["alone", "observed"])
@pytest.mark.parametrize("undo", [None, issue.Undo(parallel=True)], ids=["in turn", "parallel"])
@on_every_loop
async def test_m6_whenever_retire_raises_a_cancellation_all_is_compensated(kind, observers, undo):
    port, returned, recalled = issue.Port(1), [], 0

    async def call(book, undone):
        first = op(nothing, port=port, undo=lambda *_: undone.append(True), label="first")
        graph = {"z": op(book.asks(), first, port=port)}
        returned.append(await issue.retire(graph, observers=observers, undo=undo))

    for turn in itertools.count():
        book, undone = kind(), []
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            task = asyncio.create_task(call(book, undone))
            await turns(turn + 1)
            task.cancel()
            await asyncio.wait([task])
        else:
            async with meanwhile(call(book, undone)) as caller:
                await turns(turn + 1)
                caller.scope.cancel()
        if returned:
            break
        assert (book.keys("compensate"), undone) == (book.keys("prepare"), [True]), turn
        assert load(port) == (0, 0)
        recalled += bool(book.keys("commit"))
    assert (book.keys("commit"), book.keys("compensate"), undone) == (["z#0"], [], [])
    assert recalled or anyio.get_cancelled_exc_class() is not asyncio.CancelledError


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.pure_python
def test_m6_with_no_loop_ctrl_c_between_any_two_lines_of_ours_compensates(caplog):
    def play(place, places):
        book, port, raised = Book(), issue.Port(1), True
        graph = {"b": op(book.asks(), op(book.asks(), port=port), port=port)}

        def trace(frame, event, arg):
            if "issue_" not in frame.f_globals["__name__"]:
                return None
            line = frame.f_code.co_filename, frame.f_lineno
            if (
                event == "line"
                and signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            ):
                places[line] = None
                if line == place:
                    sys.settrace(None)
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            return trace

        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                issue.maybe.retire(graph)
            finally:
                sys.settrace(tracing)
            raised = False
        assert raised == (place in places), place
        assert sorted(book.keys("compensate")) == sorted(book.keys("prepare") * raised), place
        assert (load(port), signal.getsignal(signal.SIGINT)) == ((0, 0), signal.default_int_handler)

    tracing, earlier = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with watchdog():
            play(None, places := {})
            assert len(places) > 100
            for place in places:
                play(place, {})
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert not caplog.records


@on_virtual_clocks
async def test_b6_the_deadline_that_cancels_a_nested_run_does_not_bind_its_undo():
    api, left = issue.Port(1), []

    async def destroy(ctx, value):
        async with api.slot() as slot:
            left.append(slot.remaining)

    async def outer(ctx):
        await issue.retire({"b": op(takes(9), op(nothing, undo=destroy))})

    assert (await issue.retire({"outer": op(outer)}, deadline=1)).status == "aborted"
    assert left == [None]


@on_virtual_clocks
async def test_l9_a_parallel_undo_is_refused_the_port_whose_slot_it_holds():
    api = issue.Port(1, name="api")

    async def destroy(ctx, value):
        async with api.slot():
            pass

    graph = {"b": op(raises(Boom()), op(nothing, port=api, label="vm", undo=destroy))}
    (left,) = (await issue.retire(graph, undo=issue.Undo(parallel=True))).left_behind
    assert str(left.error).startswith("the undo of 'vm#0' holds a slot of port 'api'")
    assert load(api) == (0, 0)


@on_virtual_clocks
async def test_l9_parallel_undos_that_wait_for_each_others_ports_do_not_hang():
    one, other = issue.Port(1), issue.Port(1)

    def through(port):
        async def destroy(ctx, value):
            async with port.slot():
                pass

        return destroy

    made = op(nothing, port=one, undo=through(other)), op(nothing, port=other, undo=through(one))
    outcome = await issue.retire({"b": op(raises(Boom()), *made)}, undo=issue.Undo(parallel=True))
    assert [type(left.error) for left in outcome.left_behind] == [issue.Deadlock]


@on_virtual_clocks
async def test_u4_a_cancelled_op_is_halted_and_its_value_raises_the_fault():
    graph = {"stuck": op(forever), "bad": op(takes(1, raises(Boom())))}
    outcome = await issue.retire(graph, on_fault="cancel")
    assert ([failure.label for failure in outcome.failures], now()) == (["bad"], 1)
    assert type(outcome["stuck"].error) is issue.Halted
    with pytest.raises(Boom):
        outcome.value("stuck")


@on_every_loop
async def test_u2_a_blocking_undo_that_returns_after_its_timeout_has_succeeded():
    calls = []

    def destroy(value):
        calls.append(value)
        threading.Event().wait(0.1)

    graph = {"b": op(raises(Boom()), op(gives("vm"), undo=issue.in_thread(destroy)))}
    outcome = await issue.retire(graph, undo=issue.Undo(timeout=0.001, retry=issue.Retry(2)))
    assert (calls, outcome.left_behind) == (["vm"], ())
