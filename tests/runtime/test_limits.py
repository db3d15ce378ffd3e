"""L1 to L7: claims, rates, priorities, resizing, timeouts and retries."""

import asyncio
import time

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on_asyncio_loops, on_every_loop, on_virtual_clocks
from tests.runtime.props import (
    Book,
    Boom,
    SlowBook,
    gives,
    meanwhile,
    nothing,
    op,
    raises,
    takes,
)


def fails_first(times, error=None):
    def work(ctx, *values):
        if ctx.attempt <= times:
            raise Boom(ctx.attempt) if error is None else error
        return ctx.attempt

    return work


def times(starts):
    return [at for _, at in starts]


@pytest.mark.parametrize(
    ("claim", "message"),
    [({"slots": 4}, "claims 4 slots.* only 3"), ({"spend": {"tokens": 11}}, "11 tokens.* only 10")],
)
def test_l1_a_claim_that_can_never_fit_faults_at_once_and_the_next_op_runs(claim, message):
    port = issue.Port(3, rates=[issue.Rate(10, per=1, unit="tokens")])
    outcome = issue.maybe.retire(
        {"a": op(nothing, port=port, **claim), "b": op(nothing, port=port)}
    )
    assert (outcome.trace.issued, outcome.primary.error) == (("b",), outcome["a"].error)
    with pytest.raises(issue.ClaimTooLarge, match=message):
        outcome["a"].unwrap()


@on_every_loop
async def test_l1_a_queued_claim_faults_when_the_port_shrinks_below_it():
    port = issue.Port(2)
    graph = {"a": op(lambda ctx: port.resize(1), port=port), "b": op(nothing, port=port, slots=2)}
    assert isinstance((await issue.retire(graph))["b"].error, issue.ClaimTooLarge)


@on_virtual_clocks
async def test_l2_a_spend_is_computed_from_the_deps_and_corrected_by_the_work():
    port, starts = issue.Port(None, rates=[issue.Rate(100, 60, "tokens")]), []
    size = op(gives(80))
    work = takes(1, lambda ctx, *_: ctx.spent(tokens=20 if ctx.label == "a" else 80), starts)
    graph = {n: op(work, size, port=port, spend=lambda size: {"tokens": size}) for n in "abc"}
    await issue.retire(graph)
    assert times(starts) == [0, 1, 61]


@pytest.mark.parametrize(
    ("spend", "kind"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: 5, TypeError), (lambda: {"t": -1}, ValueError)],
)
def test_l2_a_computed_spend_that_goes_wrong_faults_its_op(spend, kind):
    outcome = issue.maybe.retire({"a": op(nothing, spend=spend), "b": op(nothing)})
    assert (type(outcome["a"].error), outcome.trace.issued) == (kind, ("b",))


@on_every_loop
async def test_l2_a_rate_holds_on_the_real_clock():
    """Under uvloop timers fire early, and a span of 2.4 ms is rounded down."""
    limit, per_ns = 2, 2_400_000
    port, began = issue.Port(None, rates=[issue.Rate(limit, per_ns / 1e9)]), time.monotonic_ns()
    graph = {str(n): op(lambda ctx: time.monotonic_ns() - began, port=port) for n in range(40)}
    outcome = await issue.retire(graph)
    issued = [one.issued_ns for one in outcome.trace.ops.values()]
    assert min(later - at for at, later in zip(issued, issued[limit:], strict=False)) >= per_ns
    assert all(outcome[str(n)].value >= n // limit * per_ns for n in range(40))


@on_virtual_clocks
async def test_l2_a_rates_timer_passes_to_the_next_run_when_the_first_is_cancelled():
    port, starts = issue.Port(None, rates=[issue.Rate(1, 10)]), []

    async def second():
        await anyio.sleep(1)
        await issue.all(range(1), takes(0, starts=starts), port=port)

    async with meanwhile(second()):
        with anyio.move_on_after(2):
            await issue.all(range(2), takes(0, starts=starts), port=port)
        assert now() == 2
    assert times(starts) == [0, 10]


@on_virtual_clocks
async def test_l4_a_hold_from_the_work_delays_the_retry_and_the_queue():
    port, starts = issue.Port(1), []

    def told_to_wait(ctx):
        if ctx.attempt == 1:
            port.hold(30)
            port.hold(5)
            raise Boom

    a = op(takes(1, told_to_wait, starts), port=port, retry=issue.Retry(2))
    await issue.retire({"a": a, "b": op(takes(1, starts=starts), port=port)})
    assert starts == [("a", 0), ("b", 31), ("a", 32)]


@on_virtual_clocks
async def test_l5_a_timeout_covers_the_work_and_neither_the_wait_nor_the_prepares():
    port, book = issue.Port(1), SlowBook(seconds=9)
    graph = {"hog": op(takes(9), port=port), "a": op(takes(1, book.asks()), port=port, timeout=2)}
    assert (await issue.retire(graph)).status == "succeeded"


@on_virtual_clocks
async def test_l5_the_slot_is_freed_only_when_the_work_has_really_ended():
    port, starts = issue.Port(1), []

    async def slow_to_stop(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(3)

    graph = {
        "a": op(slow_to_stop, port=port, timeout=5),
        "b": op(takes(1, starts=starts), port=port),
    }
    outcome = await issue.retire(graph)
    assert (starts, outcome["b"].status) == ([("b", 8)], "retired")
    with pytest.raises(TimeoutError, match="'a' timed out after 5 s"):
        outcome["a"].unwrap()


@on_asyncio_loops
async def test_l5_work_that_swallows_its_timeout_has_still_timed_out():
    async def deaf(ctx):
        try:
            await anyio.sleep_forever()
        except asyncio.CancelledError:
            return "too late"

    outcome = await issue.retire({"a": op(deaf, timeout=0.001)})
    assert isinstance(outcome["a"].error, TimeoutError)


@on_virtual_clocks
async def test_l6_backoffs_grow_to_their_cap_and_the_last_error_settles_the_op():
    starts, retry = [], issue.Retry(5, backoff=1, factor=3, max_backoff=5)
    outcome = await issue.retire({"a": op(takes(0, fails_first(9), starts), retry=retry)})
    assert (times(starts), outcome["a"].error.args) == ([0, 1, 4, 9, 14], (5,))
    assert len(outcome.failures) == 1


@on_virtual_clocks
async def test_l6_only_the_named_errors_are_retried_with_jitter_within_its_bounds():
    retry = issue.Retry(3, backoff=0.002, factor=1, jitter=0.5, on=(KeyError, Boom))
    graph = {"a": op(fails_first(2), retry=retry), "b": op(fails_first(1, OSError()), retry=retry)}
    outcome = await issue.retire(graph)
    assert (outcome["a"].value, outcome["b"].status) == (3, "faulted")
    assert 0.002 <= outcome["a"].timing.backoff < 0.004


@on_virtual_clocks
async def test_l6_an_abort_between_attempts_faults_the_op_without_failing_the_run():
    a = op(fails_first(1), retry=issue.Retry(2, backoff=100))
    outcome = await issue.retire({"a": a, "b": op(takes(1, lambda ctx: ctx.signal.abort()))})
    assert (outcome.status, type(outcome[a].error), now()) == ("aborted", Boom, 1)


@on_every_loop
async def test_l7_prepares_on_the_spot_go_one_by_one_in_the_order_asked():
    book, got = SlowBook(), {}

    async def work(ctx):
        async def prepare(payload):
            got[payload] = await ctx.prepare(book, payload)

        ctx.request(book, "first")
        async with meanwhile(prepare("x")), meanwhile(prepare("y")):
            pass
        assert len(book.calls) == 3
        ctx.request(book, "last")

    book.script = {f"prepare a#{n}": lambda ctx: got.update(last=book.begun[-1]) for n in range(4)}
    (await issue.retire({"a": op(work)})).raise_unless_succeeded()
    assert got == {"x": ("prepared", "x"), "y": ("prepared", "y"), "last": "prepare a#3"}
    assert book.keys("prepare") == book.keys("commit") == ["a#0", "a#1", "a#2", "a#3"]


@on_every_loop
async def test_l7_there_is_no_retry_if_that_compensation_fails():
    book = Book({"prepare a#1": raises(Boom("work")), "compensate a#0": raises(Boom("undo"))})
    outcome = await issue.retire({"a": op(book.asks(0, 1), retry=issue.Retry(3))})
    assert [str(failure.error) for failure in outcome.failures] == ["work", "undo"]
    assert book.calls == ["prepare a#0", "prepare a#1", "compensate a#0"]


@on_virtual_clocks
async def test_l7_a_timeout_does_not_cut_a_prepare_short():
    book = SlowBook(seconds=5)
    outcome = await issue.retire({"a": op(lambda ctx: ctx.prepare(book, None), timeout=1)})
    assert (type(outcome["a"].error), outcome["a"].timing.run) == (TimeoutError, 5)
    assert book.calls == ["prepare a#0", "compensate a#0"]


@on_every_loop
async def test_l7_a_failed_prepare_is_raised_and_fails_the_attempt_even_if_caught():
    class NoErrors(Exception):
        def __len__(self):
            return 0

    error, caught = NoErrors(), []

    async def work(ctx):
        try:
            await ctx.prepare(Book({"prepare a#0": raises(error)}), None)
        except Exception as raised:
            caught.append(raised)

    outcome = await issue.retire({"a": op(work)})
    assert caught == [outcome["a"].error] == [error]


@on_every_loop
async def test_l7_a_prepare_after_an_abort_raises_its_reason():
    book = Book()

    async def work(ctx):
        ctx.signal.abort()
        await ctx.prepare(book, None)

    outcome = await issue.retire({"a": op(work)})
    assert (outcome.status, type(outcome["a"].error), book.calls) == ("aborted", issue.Aborted, [])


def test_l5_work_that_blocks_the_loop_past_its_timeout_has_timed_out():
    def blocks(ctx):
        asyncio.get_running_loop().now_ns += 2_000_000_000

    graph = {"late": op(blocks, timeout=1.9), "just": op(blocks, timeout=4)}
    outcome = issue.testing.run(issue.retire(graph))
    assert isinstance(outcome["late"].error, TimeoutError)
    assert outcome["just"].status == "retired"


@pytest.mark.parametrize(("beside", "attempts"), [(ConnectionResetError, 3), (KeyError, 1)])
@on_virtual_clocks
async def test_l6_a_group_is_retried_if_every_leaf_matches(beside, attempts):
    error = ExceptionGroup("", [ConnectionError(), ExceptionGroup("", [beside()])])
    graph = {"a": op(raises(error), retry=issue.Retry(3, on=ConnectionError))}
    assert len((await issue.retire(graph)).trace.ops["a"].attempts) == attempts
