"""I4, `scoreboard` and `Port.adopt`: ports that runs, loops and other code share."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple
from math import inf

import anyio
import pytest
import trio

import issue_runtime as issue
from tests.runtime.harness import (
    LOOPS,
    THREE_LOOPS,
    now,
    on_every_loop,
    on_virtual_clocks,
    run_on,
    turns,
    until,
)
from tests.runtime.props import Book, Boom, load, meanwhile, nothing, op, pauses, takes, waits_for


@contextmanager
def busy_in_a_thread(port, loop="asyncio"):
    """A run on another loop has an op in a slot of the port, and one more behind it."""
    running, stop = threading.Event(), issue.Signal()

    async def hold(ctx):
        running.set()
        await stop.wait()

    graph = {"holds": op(hold, port=port), "next": op(lambda ctx: stop.abort(), port=port)}
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(LOOPS[loop], lambda: issue.retire(graph))
        running.wait()
        try:
            yield outcome
        finally:
            stop.abort()


def test_i4_a_port_outlives_loops():
    port = issue.Port(1)
    for loop in [*THREE_LOOPS, "virtual", "virtual-trio", "asyncio"]:
        settlements = run_on(loop, lambda: issue.all(range(2), takes(0), port=port))
        assert [one.status for one in settlements] == ["retired"] * 2
        assert issue.maybe.retire({"a": op(nothing, port=port)}).status == "succeeded"


@pytest.mark.parametrize("there", ["asyncio", "trio"])
@pytest.mark.parametrize("here", ["asyncio", "trio"])
def test_i4_a_busy_port_refuses_another_loop_with_nothing_claimed(here, there):
    port, free = issue.Port(1, name="llm"), issue.Port(1)
    graph = {"a": op(nothing, port=free), "b": op(nothing, port=port)}
    with busy_in_a_thread(port, there):
        with pytest.raises(issue.IssueError, match=r"'llm' is busy on another .* make a Port"):
            run_on(here, lambda: issue.retire(graph))
        assert load(port) == (1, 1)
    assert run_on(here, lambda: issue.retire(graph)).status == "succeeded"


def test_i4_a_refused_resume_does_not_spend_the_suspension():
    port = issue.Port(1)
    suspension = issue.maybe.retire({"b": op(nothing, op(pauses), port=port)}).suspension
    with busy_in_a_thread(port), pytest.raises(issue.IssueError, match="busy"):
        issue.maybe.resume(suspension)
    assert issue.maybe.resume(suspension).status == "succeeded"


def test_i4_open_serves_any_number_of_loops_at_once():
    together = threading.Barrier(3, timeout=60)

    def meet(ctx):
        together.wait()
        seen = load(issue.OPEN)
        together.wait()
        return seen

    def run(loop):
        return LOOPS[loop](lambda: issue.retire({"a": op(meet)}))["a"].unwrap()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, THREE_LOOPS)) == [(3, 0)] * 3


def test_i4_threads_that_race_for_a_port_never_exceed_it():
    port, running, loads = issue.Port(2), [], set()

    async def work(ctx, item):
        running.append(threading.get_ident())
        await turns(1)
        loads.add((len(running), len(set(running))))
        running.pop()

    async def keep_trying():
        served = 0
        while served < 20:
            try:
                served += len(await issue.all(range(4), work, port=port)) // 4
            except issue.IssueError:
                await anyio.sleep(0.001)
            port.resize(2)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda loop: LOOPS[loop](keep_trying), THREE_LOOPS))
    assert (max(loads), {threads for _, threads in loads}, load(port)) == ((2, 1), {1}, (0, 0))


@pytest.mark.parametrize("there", ["asyncio", "trio"])
def test_i4_a_busy_port_may_be_resized_from_another_thread(there):
    port = issue.Port(1)
    with busy_in_a_thread(port, there) as outcome:
        port.resize(2)
        assert outcome.result(60).trace.settled == ("next", "holds")


def test_i4_a_hold_and_a_rate_keep_their_time_on_the_next_loop():
    held, rated = issue.Port(1), issue.Port(1, rates=[issue.Rate(1, per=1000)])

    def wait_at(port):
        return issue.testing.run(issue.retire({"a": op(nothing, port=port)}))["a"].timing.queue

    held.hold(1000)
    assert wait_at(rated) == 0
    assert [wait_at(held), wait_at(rated)] == pytest.approx([970, 970], abs=30)


@on_every_loop
async def test_an_open_port_shows_its_load():
    gate, unbounded, bounded = anyio.Event(), issue.Port(None), issue.Port(2, name="llm")
    ports = {"open": issue.OPEN, "unbounded": unbounded, "bounded": bounded}
    graph = {f"{k}{n}": op(waits_for(gate), port=ports[k]) for k in ports for n in range(3)}

    def board():
        return [astuple(one) for one in issue.scoreboard(ports).values()]

    async with meanwhile(issue.retire(graph)):
        await until(lambda: any(load(bounded)))
        assert board() == [(3, 0, None), (3, 0, None), (2, 1, 2)]
        gate.set()
    assert board() == [(0, 0, None), (0, 0, None), (0, 0, 2)]
    assert (bounded.name, repr(bounded)) == ("llm", "Port(2, name='llm')")


@on_virtual_clocks
async def test_l4_an_adopted_limiter_is_shared_with_other_code_in_its_own_order():
    limiter, starts = anyio.CapacityLimiter(1), []
    port = issue.Port.adopt(limiter)

    async def outsider(at):
        await anyio.sleep(at)
        async with limiter:
            starts.append(("outsider", now()))
            await anyio.sleep(10)

    work = takes(10, starts=starts)
    graph = {name: op(work, op(takes(at)), port=port) for name, at in [("a", 1), ("b", 3)]}
    async with (
        meanwhile(outsider(0)),
        meanwhile(outsider(2)),
        meanwhile(issue.retire(graph)) as run,
    ):
        await anyio.sleep(5)
        assert astuple(issue.scoreboard({"p": port})["p"]) == (1, 3, 1)
    assert starts == [("outsider", 0), ("a", 10), ("outsider", 20), ("b", 30)]
    assert (run.result["b"].timing.queue, limiter.borrowed_tokens) == (27, 0)


@on_every_loop
async def test_l4_each_attempt_borrows_a_token_of_its_own_and_gives_it_back():
    limiter, borrowed = anyio.CapacityLimiter(2), []

    async def flaky(ctx):
        await turns(6)
        borrowed.append(limiter.borrowed_tokens)
        raise Boom

    port, retry = issue.Port.adopt(limiter), issue.Retry(3)
    await issue.retire({name: op(flaky, port=port, retry=retry) for name in "abc"})
    assert (len(borrowed), max(borrowed), limiter.borrowed_tokens) == (9, 2, 0)


@on_every_loop
async def test_l4_an_abort_at_any_turn_leaves_nothing_with_an_adopted_limiter():
    limiter = anyio.CapacityLimiter(1)
    port = issue.Port.adopt(limiter)

    async def work(ctx, item):
        await turns(1)

    for turn in range(25):
        stop = issue.Signal()
        async with meanwhile(issue.all(range(4), work, port=port, signal=stop)):
            await turns(turn)
            stop.abort()
        assert load(port) == (0, 0)


@on_virtual_clocks
async def test_l4_an_adopted_limiter_is_resized_by_its_owner():
    limiter = anyio.CapacityLimiter(1)
    port = issue.Port.adopt(limiter)
    async with meanwhile(issue.all(range(3), takes(10), port=port)):
        await anyio.sleep(1)
        limiter.total_tokens = inf
    assert (now(), issue.scoreboard({"p": port})["p"].max) == (11, None)


def test_l4_an_adopted_limiter_refuses_resizing_holds_and_wider_claims():
    port = issue.Port.adopt(anyio.CapacityLimiter(4))
    for change in (port.resize, port.hold):
        with pytest.raises(issue.IssueError, match="total_tokens"):
            change(2)
    with pytest.raises(ValueError, match="single slots"):
        op(nothing, port=port, slots=2)


@pytest.mark.parametrize("other", [asyncio.Semaphore(), trio.CapacityLimiter(1), 4])
def test_l4_only_anyios_limiter_can_be_adopted(other):
    with pytest.raises(TypeError, match=r"anyio\.CapacityLimiter"):
        issue.Port.adopt(other)


def test_l4_a_limiter_of_another_kind_of_loop_fails_only_the_run_that_needs_it():
    async def borrowed_on_trio():
        limiter = anyio.CapacityLimiter(1)
        limiter.acquire_on_behalf_of_nowait("outsider")
        return limiter

    port, book = issue.Port.adopt(trio.run(borrowed_on_trio)), Book()

    async def main():
        async with meanwhile(issue.retire({"a": op(takes(1))})) as bystander:
            with pytest.raises(RuntimeError):
                await issue.retire({"b": op(nothing, op(takes(0, book.asks())), port=port)})
        assert bystander.result.status == "succeeded"

    run_on("virtual", main)
    assert book.keys("compensate") == ["work#0"]
