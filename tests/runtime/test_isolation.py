"""M5, and all else that must not pass from op to op."""

import asyncio
import sys
import weakref
from contextlib import suppress
from contextvars import ContextVar

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on, on_asyncio_loops, on_every_loop, on_virtual_clocks, turns
from tests.runtime.props import (
    Book,
    Boom,
    SlowBook,
    gives,
    meanwhile,
    nothing,
    op,
    pauses,
    raises,
    takes,
    waits_for,
)

user = ContextVar("user", default="nobody")


async def pause_and_answer(ctx, *values):
    await turns(5)
    return "undisturbed"


@on_every_loop
async def test_m5_each_op_has_its_own_copy_of_the_callers_context():
    async def work(ctx, *values):
        inherited = user.get()
        user.set(ctx.label)
        await turns(2)
        return inherited, user.get()

    user.set("caller")
    a = op(work)
    each = issue.fan_out(work, a, port=issue.Port(1))
    outcome = await issue.retire({"a": a, "b": op(work, a), "c": op(work), "each": each})
    assert [outcome[name].value for name in "abc"] == [("caller", name) for name in "abc"]
    assert outcome[each].value == [("caller", "each[0]"), ("caller", "each[1]")]
    assert user.get() == "caller"


@on_every_loop
async def test_m5_all_user_code_has_its_own_runs_context_whoever_freed_the_slot():
    port, seen = issue.Port(1), []

    def note(name):
        def write(*_):
            seen.append((name, user.get()))
            user.set("spoiled")
            return {}

        return write

    async def request(name):
        user.set(name)
        book = Book({"commit a#0": note(name)})
        a = op(book.asks(then=note(name)), op(pause_and_answer, port=port), spend=note(name))
        await issue.retire({"a": a}, observers=[lambda event: seen.append((name, user.get()))])

    async with meanwhile(request("ann")), meanwhile(request("bob")):
        pass
    assert set(seen) == {("ann", "ann"), ("bob", "bob")}


@on_every_loop
async def test_m5_a_retry_and_a_resumed_op_start_from_the_first_callers_context():
    seen = []

    def work(ctx, value):
        seen.append(user.get())
        user.set("spoiled")
        raise Boom

    user.set("starter")
    paused = await issue.retire({"a": op(work, op(pauses), retry=issue.Retry(2))})
    user.set("approver")
    await issue.resume(paused.suspension)
    assert seen == ["starter"] * 2


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Task.get_context came with Python 3.12")
@on_asyncio_loops
async def test_m5_an_ops_task_shows_the_ops_context():
    user.set("caller")
    outcome = await issue.retire({"a": op(lambda ctx: asyncio.current_task().get_context())})
    assert outcome["a"].value[user] == "caller"


@pytest.mark.parametrize("keep", [lambda task: lambda: task, weakref.ref], ids=["strong", "weak"])
@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
@pytest.mark.parametrize("waits", [0, 2])
@on("asyncio", "uvloop")
async def test_a_late_cancel_of_a_remembered_task_hits_no_other_op(keep, options, waits):
    async def remember(ctx):
        await turns(waits)
        return keep(asyncio.current_task())

    async def bystander(ctx, recall):
        if (task := recall()) is not None:
            task.cancel()
        return await pause_and_answer(ctx)

    outcome = await issue.retire({"b": op(bystander, op(remember, **options))})
    assert outcome["b"].unwrap() == "undisturbed"


@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
@on_asyncio_loops
async def test_work_that_cancels_itself_as_it_returns_hits_no_other_op(options):
    async def work(ctx):
        asyncio.current_task().cancel()

    outcome = await issue.retire({"b": op(pause_and_answer, op(work, **options))})
    assert outcome["b"].unwrap() == "undisturbed"


@on_asyncio_loops
async def test_an_ops_task_ends_with_the_op_for_whoever_waits_on_it():
    ended = asyncio.Event()
    first = op(lambda ctx: asyncio.current_task().add_done_callback(lambda _: ended.set()))
    second = op(lambda *_: [asyncio.current_task()], op(waits_for(ended), first))
    outcome = await issue.retire({"third": op(lambda ctx, tasks: asyncio.wait(tasks), second)})
    assert outcome.status == "succeeded"


@on_asyncio_loops
async def test_what_is_kept_by_task_or_on_it_is_not_seen_by_the_next_op():
    sessions = weakref.WeakKeyDictionary()
    marks = [
        lambda task: sessions.setdefault(task, "open"),
        lambda task: setattr(task, "session", "open"),
        lambda task: task.set_name("open"),
    ]

    def look(ctx, value):
        task = asyncio.current_task()
        return [sessions.get(task), getattr(task, "session", None), task.get_name()]

    for mark in marks:
        first = op(lambda ctx, mark=mark: mark(asyncio.current_task()))
        assert "open" not in (await issue.retire({"b": op(look, first)}))["b"].value


@on_asyncio_loops
async def test_a_scope_that_an_op_leaves_open_does_not_cover_the_next_op():
    async def bystander(ctx, scope):
        scope.cancel()
        return await pause_and_answer(ctx)

    outcome = await issue.retire(
        {"b": op(bystander, op(lambda _: anyio.CancelScope().__enter__()))}
    )
    assert outcome["b"].unwrap() == "undisturbed"


async def with_timeout(ctx, *values):
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            await anyio.sleep_forever()


async def with_task_group(ctx, *values):
    async def fail():
        raise Boom

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            await anyio.sleep_forever()


async def with_scopes(ctx, *values):
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep_forever)
        with anyio.move_on_after(0):
            await anyio.sleep_forever()
        group.cancel_scope.cancel()


async def swallows_a_cancel(ctx, *values):
    asyncio.current_task().cancel()
    with suppress(asyncio.CancelledError):
        await anyio.sleep_forever()


@pytest.mark.parametrize("first", [with_timeout, with_task_group, with_scopes, swallows_a_cancel])
@on_asyncio_loops
async def test_cancellation_inside_an_op_stays_inside_it(first):
    async def second(ctx, value):
        cancelling = asyncio.current_task().cancelling()
        for use in (with_timeout, with_scopes):
            await use(ctx)
        return cancelling

    book = SlowBook()

    async def asking(ctx):
        ctx.request(book, None)
        await first(ctx)

    outcome = await issue.retire({"a": op(second, op(first)), "b": op(second, op(asking))})
    assert [one.unwrap() for one in outcome.values()] == [0, 0]
    assert book.keys("commit") == ["asking#0"]


@on_every_loop
async def test_an_ops_timeout_passes_through_its_scopes_and_spares_the_next_op():
    async def nested(ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            with anyio.move_on_after(60):
                await anyio.sleep_forever()

    port = issue.Port(1)
    graph = {"a": op(nested, port=port, timeout=0.001), "b": op(pause_and_answer, port=port)}
    outcome = await issue.retire(graph | {"c": op(with_scopes, port=port)})
    assert type(outcome["a"].error) is TimeoutError
    assert (outcome["b"].unwrap(), outcome["c"].status) == ("undisturbed", "retired")


@on_virtual_clocks
async def test_a_timeout_that_was_met_does_not_go_off_later():
    outcome = await issue.retire({"b": op(takes(10), op(takes(1), timeout=2))})
    assert (outcome.status, now()) == ("succeeded", 11)


@on_every_loop
async def test_one_ops_error_is_not_the_context_of_anothers():
    def spend(*values):
        raise KeyError

    bad = op(raises(Boom()))
    each = issue.fan_out(raises(Boom()), op(gives([1])), port=issue.OPEN, tolerant=True)
    graph = {"bad": bad, "spends": op(nothing, spend=spend), "next": op(nothing, each, spend=spend)}
    outcome = await issue.retire(graph, window=1)
    assert [failure.error.__context__ for failure in outcome.failures] == [None] * 3
