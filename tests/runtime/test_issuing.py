"""I3, I5 and I6 on each kind of loop: work begins in the order in which it issues."""

import anyio

import issue_runtime as issue
from tests.runtime.harness import (
    count_tasks,
    on_every_loop,
    turns,
    until,
)
from tests.runtime.props import (
    Boom,
    gives,
    load,
    meanwhile,
    nothing,
    op,
    raises,
    statuses,
    waits_for,
)


@on_every_loop
async def test_i3_a_port_serves_in_order_and_is_full_but_never_over():
    port, began, running, loads = issue.Port(3), [], set(), []

    async def work(ctx, item):
        began.append(item)
        running.add(item)
        loads.append(len(running))
        await turns(10 + item % 4)
        running.remove(item)

    await issue.all(range(40), work, port=port)
    assert (began, max(loads), load(port)) == (list(range(40)), 3, (0, 0))


@on_every_loop
async def test_i5_nothing_runs_between_a_settlement_and_the_issues_it_causes():
    first, second, gate, seen = issue.Port(1), issue.Port(2), anyio.Event(), set()

    def look(*_):
        if not gate.is_set():
            seen.add((load(first), load(second)))

    a = op(lambda ctx: turns(5), port=first)
    graph = {name: op(waits_for(gate), a, port=second) for name in "bc"}
    async with meanwhile(issue.retire(graph, observers=[look])):
        await until(lambda: any(load(first)))
        for _ in range(30):
            look()
            await turns(1)
        gate.set()
    assert seen == {((1, 0), (0, 0)), ((0, 0), (2, 0))}


@on_every_loop
async def test_i5_ops_issued_by_one_input_begin_in_the_order_they_joined():
    began, ports = [], [issue.Port(None), issue.Port(50), issue.OPEN]

    async def work(ctx, *values):
        began.append(int(ctx.label))
        await turns(1)

    root = op(nothing)
    await issue.retire({str(n): op(work, root, port=ports[n % 3]) for n in range(60)})
    assert began == list(range(60))


@on_every_loop
async def test_i5_an_input_from_a_computed_spend_waits_for_the_one_in_hand():
    stop = issue.Signal()

    def spend():
        stop.abort()
        return {}

    a = op(lambda ctx: ctx.signal.aborted, spend=spend)
    outcome = await issue.retire({"a": a, "b": op(nothing, a)}, signal=stop)
    assert (outcome[a].value, outcome["b"].status) == (True, "squashed")


@on_every_loop
async def test_i5_a_run_cannot_start_in_the_midst_of_an_input():
    outcome = await issue.retire({"a": op(nothing, spend=lambda: issue.maybe.retire({}))})
    assert "cannot start while an option is computed" in str(outcome["a"].error)


@on_every_loop
async def test_i6_an_issued_op_runs_though_the_one_before_it_fails_at_once():
    graph = {"a": op(raises(Boom())), "b": op(gives(1))}
    outcome = await issue.retire(graph, on_fault="halt")
    assert statuses(outcome) == {"a": "faulted", "b": "retired"}


@on_every_loop
async def test_an_op_that_only_waits_has_no_task():
    port, before = issue.Port(2), count_tasks()

    async def count(ctx, *values):
        await turns(2)
        return count_tasks() - before

    roots = [op(count, port=port) for _ in range(50)]
    outcome = await issue.retire({str(n): op(count, *roots, port=port) for n in range(50)})
    assert max(one.value for one in outcome.values()) <= 4
