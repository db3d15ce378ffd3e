"""L8 and L9, and `all`."""

import itertools

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import (
    count_tasks,
    now,
    on,
    on_every_loop,
    on_virtual_clocks,
    turns,
    until,
)
from tests.runtime.props import (
    Book,
    Boom,
    gives,
    load,
    meanwhile,
    nothing,
    op,
    pauses,
    raises,
)


def fan_out(work, items, *deps, port=issue.OPEN, **options):
    return issue.fan_out(work, op(gives(items), label="items"), *deps, port=port, **options)


def every_tenth_fails(ctx, item):
    if item % 10 == 3:
        raise Boom(item)
    return item


@on_virtual_clocks
async def test_l8_a_fan_out_gives_its_childrens_values_in_item_order():
    async def child(ctx, item, extra):
        await anyio.sleep(item)
        return ctx.label, ctx.index, item + extra

    each = fan_out(child, iter([3, 1, 2]), op(gives(10)), port=issue.Port(3))
    outcome = await issue.retire({"each": each, "plain": op(lambda ctx: ctx.index)}, window=3)
    assert outcome[each].value == [("each[0]", 0, 13), ("each[1]", 1, 11), ("each[2]", 2, 12)]
    assert (outcome["plain"].value, now()) == (None, 3)


@pytest.mark.parametrize(("items", "expected"), [([], []), ([1, 2], [4, 8])])
@on_every_loop
async def test_l8_fan_outs_chain_and_may_be_empty(items, expected):
    def double(ctx, item):
        return 2 * item

    again = issue.fan_out(double, fan_out(double, items), port=issue.Port(1))
    assert (await issue.retire({"again": again}))[again].value == expected


@on_every_loop
async def test_l8_a_strict_fan_out_is_squashed_and_names_the_cause():
    outcome = await issue.retire({"each": fan_out(every_tenth_fails, range(100))})
    cause = outcome["each"].cause
    assert (cause.label, cause.__cause__.args, len(outcome.failures)) == ("each[3]", (3,), 10)


@on_every_loop
async def test_l8_a_tolerant_fan_out_gives_settlements_and_fails_nothing():
    each = fan_out(every_tenth_fails, range(100), tolerant=True, port=issue.Port(4))
    outcome = await issue.retire({"each": each}, on_fault="halt")
    got = [one.value if one.status == "retired" else one.error.args for one in outcome[each].value]
    assert got == [(item,) if item % 10 == 3 else item for item in range(100)]
    assert (outcome.status, outcome.failures) == ("succeeded", ())


@pytest.mark.parametrize(("items", "kind"), [(5, TypeError), (map(int, "1x"), ValueError)])
def test_l8_items_that_cannot_be_listed_fault_the_fan_out(items, kind):
    outcome = issue.maybe.retire({"each": fan_out(nothing, items)})
    assert (type(outcome["each"].error), outcome.trace.issued) == (kind, ("items",))


def test_l8_endless_items_are_refused():
    class Endless:
        def __iter__(self):
            return itertools.repeat(0)

    outcome = issue.maybe.retire({"each": fan_out(nothing, Endless())})
    assert "at most 10,000,000 items" in str(outcome["each"].error)


@pytest.mark.pure_python
def test_l8_an_endless_iterator_is_read_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr("issue_runtime.engine.results.MOST_CHILDREN", 100)
    outcome = issue.maybe.retire({"each": fan_out(nothing, items := itertools.count())})
    assert ("at most 100 items" in str(outcome["each"].error), next(items)) == (True, 101)


@on("asyncio", "trio")
async def test_l8_many_children_cost_no_task_until_they_issue():
    port, before, seen = issue.Port(4), count_tasks(), []

    async def child(ctx, item):
        await turns(2)
        seen.append((count_tasks() - before, load(port)[1]))
        if item == 50:
            ctx.signal.abort()

    await issue.retire({"each": fan_out(child, range(10_000), port=port)})
    tasks, queued = map(max, zip(*seen, strict=True))
    assert (tasks <= 8, queued) == (True, 9_996)


def nests(port):
    async def work(ctx, *values):
        return (await issue.retire({"inner": op(gives(1), port=port)}))["inner"].unwrap()

    return work


@on_every_loop
async def test_l9_a_nested_run_is_refused_the_port_that_an_enclosing_op_holds():
    port = issue.Port(9, name="llm")

    async def two_deep(ctx):
        (await issue.retire({"middle": op(nests(port))})).raise_unless_succeeded()

    async def in_a_task(ctx):
        async with meanwhile(issue.retire({"middle": op(nests(port))})) as run:
            pass
        run.result.raise_unless_succeeded()

    for work in (nests(port), two_deep, in_a_task):
        outcome = await issue.retire({"outer": op(work, port=port)})
        with pytest.raises(issue.PortReentry, match=r"'outer' holds .* 'llm'.* use fan_out"):
            outcome["outer"].unwrap()


@on_every_loop
async def test_l9_other_ports_and_unbounded_ones_are_allowed():
    one, other, unbounded = issue.Port(1), issue.Port(1), issue.Port(None)
    pairs = [(one, other), (unbounded, unbounded), (issue.OPEN, issue.OPEN), (issue.OPEN, one)]
    for outer, inner in pairs:
        assert (await issue.retire({"a": op(nests(inner), port=outer)}))["a"].unwrap() == 1


@on_every_loop
async def test_l9_two_ports_that_adopt_one_limiter_are_one_bound():
    limiter = anyio.CapacityLimiter(2)
    outer = op(nests(issue.Port.adopt(limiter)), port=issue.Port.adopt(limiter))
    assert isinstance((await issue.retire({"a": outer})).primary.error, issue.PortReentry)


@on_every_loop
async def test_l9_an_undo_is_in_its_ops_slot_but_a_commit_is_not():
    port = issue.Port(2)

    class Nesting(Book):
        commit = compensate = staticmethod(nests(port))

    book = Nesting({"prepare b#1": raises(Boom())})
    assert (await issue.retire({"a": op(book.asks(), port=port)})).status == "succeeded"
    outcome = await issue.retire({"b": op(book.asks(0, 1), port=port, retry=issue.Retry(2))})
    assert [type(failure.error) for failure in outcome.failures] == [Boom, issue.PortReentry]


@on_every_loop
async def test_l9_a_task_that_outlives_its_op_may_use_the_port():
    port, settled, got = issue.Port(1), anyio.Event(), []

    async def later():
        await settled.wait()
        got.append(await nests(port)(None))

    async with anyio.create_task_group() as group:
        spawns = op(lambda ctx: group.start_soon(later) and None, port=port)
        await issue.retire({"b": op(lambda *_: settled.set() or until(lambda: got), spawns)})
    assert got == [1]


@on("asyncio", "trio")
async def test_l9_a_resumed_run_needs_only_the_ports_that_it_will_use():
    port = issue.Port(1)
    suspension = (await issue.retire({"b": op(nothing, op(pauses, port=port))})).suspension
    outcome = await issue.retire({"a": op(lambda ctx: issue.resume(suspension), port=port)})
    assert outcome["a"].unwrap().status == "succeeded"


@pytest.mark.parametrize("abandon", [issue.abandon, issue.maybe.abandon])
@on("asyncio", "trio")
async def test_l9_abandoning_needs_no_port(abandon):
    port = issue.Port(1)
    suspension = (await issue.retire({"b": op(nothing, op(pauses), port=port)})).suspension
    outcome = await issue.retire({"a": op(lambda ctx: abandon(suspension), port=port)})
    assert outcome["a"].unwrap().status == "abandoned"


@on_virtual_clocks
async def test_all_is_aligned_with_its_items_and_does_not_fail_fast():
    async def work(ctx, item):
        await anyio.sleep(item)
        return ctx.index, every_tenth_fails(ctx, item)

    settlements = await issue.all(iter([9, 3, 1, 9]), work, port=issue.Port(2))
    assert [one.label for one in settlements] == ["work[0]", "work[1]", "work[2]", "work[3]"]
    got = [getattr(one, "value", "faulted") for one in settlements]
    assert got == [(0, 9), "faulted", (2, 1), (3, 9)]
    assert await issue.all([], work, port=issue.OPEN) == []


@on_virtual_clocks
async def test_all_leaves_no_orphan_when_aborted_or_cancelled():
    port, stop, running = issue.Port(2), issue.Signal(), set()

    async def work(ctx, item):
        running.add(item)
        try:
            await anyio.sleep(item)
            stop.abort()
        finally:
            running.remove(item)

    settlements = await issue.all([1, 5, 2], work, port=port, signal=stop)
    assert ([one.status for one in settlements], now()) == (["retired", "retired", "squashed"], 5)
    with anyio.move_on_after(1):
        await issue.all([7, 8, 9], work, port=port)
    assert (running, load(port), now()) == (set(), (0, 0), 6)


@on_every_loop
async def test_all_refuses_effects_and_pauses():
    asks = [Book().asks(), pauses, lambda ctx: ctx.prepare(Book(), None)]
    for settlement in await issue.all(asks, lambda ctx, ask: ask(ctx), port=issue.OPEN):
        assert "use retire with fan_out" in str(settlement.error)


@on_every_loop
async def test_all_runs_nothing_if_its_items_cannot_be_listed():
    ran = []
    with pytest.raises(ValueError, match="invalid literal"):
        await issue.all(map(int, "12x"), lambda ctx, item: ran.append(item), port=issue.OPEN)
    assert ran == []
