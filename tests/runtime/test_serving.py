"""K1 to K8, B6, `port.slot`, the scoreboard and `observe`, as a service would use them."""

import asyncio
import gc
import tracemalloc

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on, on_every_loop, on_virtual_clocks, turns
from tests.runtime.props import (
    Book,
    Boom,
    Layer,
    board,
    gives,
    load,
    meanwhile,
    nothing,
    op,
    pauses,
    raises,
    statuses,
    takes,
)


async def in_order(*calls):
    """Start these one after another at one instant, and give their results."""
    results = {}

    async def keep(number, call):
        results[number] = await call

    async with anyio.create_task_group() as group:
        for number, call in enumerate(calls):
            group.start_soon(keep, number, call)
            await turns(3)
    return [results[number] for number in range(len(calls))]


def ops(labels, port, starts=None, seconds=1, **options):
    return {
        label: op(takes(seconds, starts=starts), port=port, **options) for label in labels.split()
    }


@on_virtual_clocks
async def test_k2_a_key_at_its_limit_delays_no_other():
    port, starts = issue.Port(3, per_key=2), []
    await in_order(
        issue.retire(ops("a1 a2 a3", port, starts), key=3),
        issue.retire(ops("b1", port, starts), key=7),
    )
    assert starts == [("a1", 0), ("a2", 0), ("b1", 0), ("a3", 1)]
    assert type((await issue.retire(ops("x", port, slots=3)))["x"].error) is issue.ClaimTooLarge


@on_virtual_clocks
async def test_k3_a_flood_sheds_only_itself_and_a_wide_run_never():
    port = issue.Port(1, max_pending=2)
    wide, flood, quiet = await in_order(
        issue.retire(ops("a b c d e", port), key="busy"),
        issue.retire(ops("f", port, retry=issue.Retry(3)), key="busy"),
        issue.retire(ops("g", port), key="quiet"),
    )
    assert (wide.status, quiet.status, flood.trace.wall_ns) == ("succeeded", "succeeded", 0)
    with pytest.raises(issue.QueueFull, match="'f' was shed"):
        flood.value("f")


@on_virtual_clocks
async def test_k4_an_op_that_waited_too_long_never_starts():
    port, starts = issue.Port(1), []
    graph = ops("hog", port, starts, 5) | ops("late", port, starts, max_wait=2)
    outcome = await issue.retire(graph | ops("patient", port, starts, max_wait=6))
    assert (type(outcome["late"].error), outcome["late"].timing.queue) == (issue.WaitTooLong, 2)
    assert starts == [("hog", 0), ("patient", 5)]


@on_virtual_clocks
async def test_k5_a_deadline_cancels_undoes_and_returns():
    book, left, hooks = Book(), [], []

    async def stuck(ctx, value):
        left.append(ctx.remaining)
        await anyio.sleep_forever()

    b = op(stuck, op(takes(1, book.asks())), middleware=[Layer("m", hooks)])
    outcome = await issue.retire({"b": b, "c": op(nothing, b)}, deadline=3)
    assert (outcome.status, now(), left, hooks) == ("aborted", 3, [2], ["before m", "cancel m"])
    assert outcome["b"].error is outcome["c"].cause
    assert (len(book.keys("compensate")), outcome.trace.expired) == (1, True)
    with pytest.raises(issue.DeadlineExceeded):
        outcome.value("c")
    assert (await issue.retire({"a": op(lambda ctx: ctx.remaining)})).value("a") is None


def test_k5_a_deadline_stops_a_run_that_has_no_loop():
    def slow(ctx):
        while ctx.remaining:
            pass

    last = op(nothing, op(nothing, op(slow)))
    outcome = issue.maybe.retire({"last": last}, deadline=0.001)
    assert (outcome.status, outcome[last].status) == ("aborted", "squashed")


@on_virtual_clocks
async def test_k5_time_counts_during_a_suspension():
    paused = await issue.retire({"b": op(nothing, op(pauses))}, deadline=3)
    await anyio.sleep(4)
    assert type((await issue.resume(paused.suspension))["b"].cause) is issue.DeadlineExceeded


@on_virtual_clocks
async def test_k8_an_op_that_insists_does_not_hold_up_the_nested_run_that_it_waits_for():
    p, q, starts = issue.Port(1), issue.Port(1), []

    async def nests(ctx):
        await anyio.sleep(4)
        await issue.retire(ops("inner", p, starts))

    graph = ops("q0", q) | ops("p0", p, seconds=2) | ops("both", [q, p], starts)
    assert (await issue.retire(graph | {"outer": op(nests, port=q)})).status == "succeeded"
    assert starts == [("inner", 5), ("both", 6)]


def test_k8_a_port_that_something_else_leases_out_cannot_be_one_of_several():
    async def main():
        with pytest.raises(ValueError, match="adopted or shared"):
            op(nothing, port=[issue.Port(1), issue.Port.adopt(anyio.CapacityLimiter(1))])

    asyncio.run(main())
    with pytest.raises(ValueError, match="listed twice"):
        op(nothing, port=[issue.Port(2)] * 2)


@on_virtual_clocks
async def test_b6_a_nested_run_names_its_op_and_takes_its_key_and_deadline():
    async def agent(ctx):
        await anyio.sleep(1)
        return await issue.retire({"turn": op(lambda ctx: ctx.remaining)})

    outer = await issue.retire({"agent": op(agent)}, key="ann", deadline=5)
    inner = outer.value("agent")
    assert (inner.value("turn"), inner.trace.key) == (4, "ann")
    assert (inner.trace.inside.run, inner.trace.inside.label) == (outer.trace.id, "agent")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("ring", [2, 3])
@on_virtual_clocks
async def test_l9_nested_runs_that_wait_in_a_circle_get_an_error(size, ring):
    ports = [issue.Port(size, name=f"p{number}") for number in range(ring)]

    def holder(number):
        async def work(ctx):
            await anyio.sleep(1)
            inner = {"inner": op(nothing, port=ports[(number + 1) % ring])}
            (await issue.retire(inner)).raise_unless_succeeded()

        return op(work, port=ports[number % ring])

    outcome = await issue.retire({str(number): holder(number) for number in range(size * ring)})
    assert [type(failure.error) for failure in outcome.failures] == [issue.Deadlock]
    assert [load(port) for port in ports] == [(0, 0)] * ring


@on_virtual_clocks
async def test_l9_ports_taken_in_both_orders_are_no_error_while_a_slot_can_come_free():
    a, b = issue.Port(2), issue.Port(1)

    def holder(own, wanted):
        async def work(ctx):
            await anyio.sleep(1)
            async with wanted.slot():
                pass

        return op(work, port=own)

    graph = {"x": holder(a, b), "y": holder(b, a), "slow": op(takes(5), port=a)}
    assert ((await issue.retire(graph)).status, now()) == ("succeeded", 5)


@on_virtual_clocks
async def test_a_slot_is_held_for_the_length_of_its_block():
    port, log = issue.Port(1, rates=[issue.Rate(10, 60, "tokens")]), []

    async def stream(name):
        async with port.slot(key=name, spend={"tokens": 8}) as ctx:
            log.append((name, now()))
            await anyio.sleep(2)
            ctx.spent(tokens=2)

    await in_order(stream("a"), stream("b"))
    assert (log, load(port)) == ([("a", 0), ("b", 2)], (0, 0))


@on_virtual_clocks
async def test_a_slot_raises_what_would_fault_its_op_and_what_its_block_raises():
    port = issue.Port(1)
    async with meanwhile(issue.retire(ops("hog", port, seconds=5))):
        await anyio.sleep(1)
        with pytest.raises(issue.WaitTooLong):
            async with port.slot(max_wait=1):
                pytest.fail("it never starts")
    with pytest.raises(Boom):
        async with port.slot():
            raise Boom
    with pytest.raises(issue.PortReentry):
        async with port.slot(), port.slot():
            pass
    assert load(port) == (0, 0)


@pytest.mark.parametrize("adopted", [False, True])
@on_every_loop
async def test_m6_a_slot_that_is_cancelled_at_any_turn_is_not_kept(adopted):
    port = issue.Port.adopt(anyio.CapacityLimiter(1)) if adopted else issue.Port(1)
    entered = set()

    async def use(turn):
        async with port.slot():
            entered.add(turn)
            await turns(3)

    for turn in range(25):
        async with meanwhile(use(None)):
            await turns(1)
            async with meanwhile(use(turn)) as second:
                await turns(turn)
                second.scope.cancel()
        await turns(5)
        assert load(port) == (0, 0)
    assert 1 < len(entered) < 26


@on_virtual_clocks
async def test_the_scoreboard_says_why_the_next_op_waits():
    rate = issue.Rate(2, 100)
    cases = {
        "slots": issue.Port(2),
        "rate": issue.Port(None, rates=[rate]),
        "key": issue.Port(5, per_key=2),
        "hold": issue.Port(5),
    }
    cases["hold"].hold(50)
    for why, port in cases.items():
        async with meanwhile(issue.retire(ops("a b c", port, seconds=5))):
            await anyio.sleep(2)
            assert (board(port).waiting_for, board(port).oldest_wait) == (why, 2)
            assert board(port).headroom == ({rate: 0} if why == "rate" else {})
        assert (board(port).waiting_for, board(port).oldest_wait) == (None, 0)
        if why == "slots":
            cases["hold"].hold(500)
    assert board(cases["rate"]).headroom == {rate: 2}


@on_virtual_clocks
async def test_m3_an_observer_of_a_port_hears_of_its_ops_in_every_run():
    port, heard, everything = issue.Port(1, name="llm"), [], []
    with issue.observe(heard.append, port=port), issue.observe(everything.append):
        await issue.retire(ops("a b", port) | {"other": op(nothing)}, key="ann")
    await issue.retire(ops("unheard", port))
    told = [(type(one).__name__, getattr(one, "label", ""), one.time) for one in heard]
    assert told == [
        ("OpIssued", "a", 0),
        ("OpQueued", "b", 0),
        ("OpSettled", "a", 1),
        ("OpIssued", "b", 1),
        ("OpSettled", "b", 2),
        ("RunEnded", "", 2),
    ]
    assert ({one.key for one in heard}, heard[0].port, heard[3].waited) == ({"ann"}, "llm", 1)
    assert len(everything) == len(heard) + 2


@on("asyncio")
async def test_k1_nothing_is_kept_for_a_key_that_has_no_ops():
    port = issue.Port(1, per_key=1, max_pending=4)

    async def serve(keys):
        for key in keys:
            await asyncio.gather(
                *[issue.all([0, 1], nothing, port=port, key=k) for k in (key, -key)]
            )
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = await serve(range(50)), await serve(range(50, 1050))
    finally:
        tracemalloc.stop()
    # The 2,000 keys alone would take 100 kB. The loop's own tables may grow a little.
    assert after - before < 40_000


@on_every_loop
async def test_value_gives_the_value_or_raises_the_root_error():
    error = Boom()
    last = op(nothing, op(nothing, op(raises(error))))
    outcome = await issue.retire({"last": last, "fine": op(gives(1))})
    assert statuses(outcome) == {"last": "squashed", "fine": "retired"}
    for key in last, "fine":
        with pytest.raises(Boom) as raised:
            outcome.value(key)
        assert raised.value is error


def test_a_rate_finds_its_headroom_though_its_span_is_no_whole_number_of_nanoseconds():
    rate = issue.Rate(5, 1 / 3)
    assert issue.scoreboard({"api": issue.Port(1, rates=[rate])})["api"].headroom[rate] == 5


async def test_a_slots_block_is_entered_once_and_others_are_not_affected():
    port = issue.Port(2)
    async with (block := port.slot()):
        with pytest.raises(issue.OpReused):
            await block.__aenter__()
    async with port.slot() as ctx:
        assert (ctx.label, load(port)) == ("slot", (1, 0))
