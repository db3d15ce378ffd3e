"""`explore` with all that users put in their graphs."""

import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise

import anyio
import pytest

import issue_runtime as issue
from issue_runtime import testing
from issue_runtime.testing import InjectedFault, explore
from tests.explore.graphs import Ledger, apart, every_case, graph_of, orders, passes, sleeper


def test_build_and_check_may_be_plain_or_async():
    def build():
        return {"a": issue.op(lambda ctx: ctx.opts, port=issue.OPEN)}

    async def async_build():
        await asyncio.sleep(60)
        return build()

    async def async_check(outcome):
        await asyncio.sleep(60)
        statuses.add(outcome.status)

    statuses = set()
    assert explore(async_build, async_check) == explore(build, passes)
    assert statuses == {"succeeded", "failed", "aborted"}


def test_state_is_fresh_for_each_case_and_is_the_opts_unless_those_are_given():
    def build(state):
        return {"a": issue.op(lambda ctx: ctx.opts, port=issue.OPEN)}

    seen, settings = [], object()

    def check(outcome, state):
        seen.append((outcome["a"].unwrap(), state))

    explore(build, check, state=object, injections=0)
    assert all(opts is state for opts, state in seen)
    assert len({state for _, state in seen}) == len(seen) == 2
    seen.clear()
    explore(build, check, state=object, opts=settings, injections=0)
    assert {opts for opts, _ in seen} == {settings}


def test_on_fault_reaches_the_run():
    def squashed(on_fault):
        cases = every_case(lambda: graph_of(apart("ab"), port=issue.Port(1)), on_fault=on_fault)
        return {outcome["b"].status for outcome, _ in cases if outcome.trace.primary == "a"}

    assert squashed("halt") == {"squashed"}
    assert squashed("squash") == {"retired"}


def test_hand_made_ops_are_explored_untouched_and_key_the_outcome():
    @dataclass
    class Mine:
        label: str
        deps: dict
        port = issue.OPEN
        claimed = False
        retry = issue.Retry(2)

        @property
        def work(self):
            return lambda ctx, **named: (self.label, named)

    def build(ops):
        ops.append(
            Mine("last", {"work": Mine("first", {}), "other": issue.op(zero, port=issue.OPEN)})
        )
        return {"end": ops[0]}

    def zero(ctx):
        return 0

    def check(outcome, ops):
        if outcome.status == "succeeded":
            assert outcome[ops[0]].value == ("last", {"work": ("first", {}), "other": 0})
            retried.update(label for label, op in outcome.trace.ops.items() if op.attempts[1:])
        assert list(outcome.trace.ops) == ["first", "zero", "last"]

    retried = set()
    assert explore(build, check, state=list).exhaustive
    assert retried == {"first", "last"}


@pytest.mark.parametrize(
    ("fault", "status"), [(InjectedFault, "failed"), (ConnectionError, "succeeded")]
)
def test_a_retry_meets_the_fault_that_it_is_for(fault, status):
    retry = issue.Retry(3, backoff=5, jitter=0.5, on=ConnectionError)
    cases = every_case(lambda: graph_of(apart("a"), retry=retry), fault=fault)
    assert sorted(outcome.status for outcome, _ in cases).count(status) == 2 + (
        status == "succeeded"
    )


def test_a_retry_ends_before_or_after_its_rival():
    async def flaky(ctx):
        await asyncio.sleep(1)
        if ctx.label == "a" and ctx.attempt == 1:
            ctx.opts.append("!")
            raise OSError
        ctx.opts.append(ctx.label)

    retry = issue.Retry(2, backoff=5)
    assert set(orders(lambda: graph_of(apart("ab"), flaky, retry=retry))) == {"!ab", "!ba", "b!a"}


async def impatient(ctx):
    async with asyncio.timeout(30):
        await sleeper(ctx)


@pytest.mark.parametrize("options", [{"timeout": 30}, {"work": impatient}])
def test_a_timeout_is_injected_like_a_fault(options):
    def timed_out(injections):
        cases = every_case(lambda: graph_of(apart("ab"), **options), injections=injections)
        return {
            (failure.label, outcome[failure.label].timing.run)
            for outcome, _ in cases
            for failure in outcome.failures
            if isinstance(failure.error, TimeoutError)
        }

    assert timed_out(0) == set()
    assert timed_out(1) == {("a", 30), ("b", 30)}


def test_work_that_is_too_slow_always_times_out():
    cases = every_case(lambda: graph_of(apart("a"), timeout=0.5), injections=0)
    assert [type(outcome["a"].error) for outcome, _ in cases] == [TimeoutError]


def test_no_sleep_ends_early_and_rates_hold():
    async def timed(ctx):
        clock = asyncio.get_running_loop().time
        ctx.opts.append(began := clock())
        await asyncio.sleep(25 if ctx.label == "a" else 1)
        assert clock() - began >= (25 if ctx.label == "a" else 1)

    def build():
        return graph_of(apart("abc"), timed, issue.Port(None, rates=[issue.Rate(1, per=10)]))

    cases = every_case(build, injections=0)
    assert len({outcome.trace.settled for outcome, _ in cases}) == 6
    for outcome, starts in cases:
        assert outcome.status == "succeeded"
        assert [later - earlier for earlier, later in pairwise(starts)] == [10, 10]


def test_middleware_runs_and_its_requests_meet_faults():
    class Audit:
        def before(self, ctx):
            ctx.request(Ledger(), None)

        async def error(self, ctx, error):
            await asyncio.sleep(1)
            ctx.opts.append(str(error))

    cases = every_case(lambda: graph_of(apart("a"), middleware=[Audit()]))
    assert {note for _, notes in cases for note in notes if note.startswith("injected")} == {
        "injected in the prepare of a#0",
        "injected after the prepare of a#0",
        "injected as a begins",
        "injected as a returns",
    }


def test_serial_steps_are_undone_in_every_case():
    def build(made):
        async def make(ctx, *previous):
            await asyncio.sleep(1)
            made.append(len(made))

        steps = [issue.Step(make, lambda ctx, value: made.pop())] * 3
        return {"steps": issue.serial(steps, port=issue.OPEN)}

    def check(outcome, made):
        assert len(made) == (3 if outcome.status == "succeeded" else 0)

    assert explore(build, check, state=list).cases > 8


def test_a_pause_is_resumed_abandoned_and_aborted():
    async def work(ctx, *values):
        await sleeper(ctx)
        ctx.request(Ledger(), None)
        ctx.pause()

    cases = every_case(lambda: graph_of({"a": "", "b": "a"}, work))
    ends = {
        (outcome.status, len(outcome.trace.pauses), notes[-1]) for outcome, notes in cases if notes
    }
    assert ends >= {
        ("succeeded", 2, "commit b#0"),
        ("abandoned", 1, "compensate a#0"),
        ("abandoned", 2, "compensate a#0"),
        ("aborted", 1, "compensate a#0"),
    }
    assert "suspended" not in {outcome.status for outcome, _ in cases}


def test_two_approvals_are_answered_in_every_order_and_never_collide():
    async def ask(ctx):
        await asyncio.sleep(1)
        ctx.pause()

    def build():
        asks = [issue.op(ask, port=issue.OPEN, label=label) for label in "ab"]
        return {"act": issue.op(lambda ctx: dict(ctx.answers), port=issue.OPEN, after=asks)}

    cases = every_case(build, answers={"a": 1, "b": 2}, injections=0)
    assert [outcome.value("act") for outcome, _ in cases] == [{"a": 1, "b": 2}] * len(cases)
    assert len(cases) > 1
    with pytest.raises(ValueError, match="no op has that label"):
        every_case(build, answers={"c": 3})


def test_a_batch_that_is_halved_and_claims_that_are_computed_keep_their_limits():
    async def store(ctx, items):
        await asyncio.sleep(1)
        if 0 in items:
            raise ConnectionError
        ctx.opts.extend(items)
        return items

    def build():
        rate = issue.Rate(1, 1, "tokens", burst=3)
        port, batch = issue.Port(2, rates=[rate]), issue.Batch(store, size=2, max_wait=0)
        items = issue.op(lambda ctx: [0, 1], port=port, slots=lambda: 2)
        options = {"spend": {"tokens": 1}, "retry": issue.Retry(3), "tolerant": True}
        return {"store": issue.fan_out(batch, items, port=port, **options)}

    cases = every_case(build, injections=0, allow=ConnectionError)
    assert {tuple(stored) for _, stored in cases} == {(1,)}


def test_a_nested_run_interleaves_too():
    async def outer(ctx):
        await issue.retire(graph_of(apart("ab"), timeout=30), ctx.opts)

    assert orders(lambda: graph_of(apart("x"), outer)) == ["ab", "ba"]


def test_threads_do_not_race():
    async def work(ctx):
        await asyncio.to_thread(time.sleep, 0.01 if ctx.label == "a" else 0)
        ctx.opts.append(ctx.label)

    assert orders(lambda: graph_of(apart("ab"), work, timeout=30)) == ["ab", "ba"]


@pytest.mark.parametrize("nap", [0, 0.5])
def test_work_that_polls_for_another_op_ends(nap):
    async def work(ctx):
        while ctx.label == "a" and not ctx.opts:
            await asyncio.sleep(nap)
        await sleeper(ctx)

    found = explore(lambda notes: graph_of(apart("ab"), work), passes, state=list, injections=0)
    assert found.cases < 20
    assert found.exhaustive == (nap == 0)  # It could poll any number of times.


def test_a_task_of_the_fakes_own_hides_no_order():
    async def tick():
        await asyncio.sleep(2)

    async def work(ctx):
        await asyncio.sleep(1 if ctx.label == "a" else 10)
        ctx.opts.append(ctx.label)

    def build():
        tasks.append(asyncio.create_task(tick()))
        return graph_of(apart("ab"), work)

    tasks = []
    assert set(orders(build)) == {"ab", "ba"}


def test_an_adopted_limiter_bounds_the_orders():
    def build():
        return graph_of(apart("abc"), port=issue.Port.adopt(anyio.CapacityLimiter(2)))

    assert orders(build) == ["abc", "acb", "bac", "bca"]


def test_a_buffer_inside_an_op_flushes_by_age_or_on_draining():
    async def work(ctx):
        async with issue.buffer(
            lambda _, items: ctx.opts.append(f"[{''.join(items)}]"), label="log", max_wait=5
        ) as log:
            log.push("x")
            await asyncio.sleep(1)
            log.push("y")

    assert orders(lambda: graph_of(apart("a"), work)) == ["[x][y]", "[xy]"]


def test_tasks_that_the_work_leaves_behind_are_cancelled():
    tasks = []

    def work(ctx):
        tasks.append(asyncio.create_task(testing.sleep(3600)))

    explore(lambda: graph_of(apart("a"), work), passes)
    assert tasks
    assert all(task.done() for task in tasks)


def test_what_is_no_participant_is_refused_as_in_any_run():
    cases = every_case(
        lambda: graph_of(apart("a"), lambda ctx: ctx.request(7, 7)), injections=0, allow=TypeError
    )
    assert all("7 is no participant" in str(outcome["a"].error) for outcome, _ in cases)


def test_blocking_calls_never_race_however_they_are_wrapped():
    def build(ran):
        first, second = (issue.in_thread(lambda name=name: ran.append(name)) for name in "ab")
        return {
            "a": issue.op(lambda ctx: first(ctx), port=issue.OPEN),
            "b": issue.serial([issue.Step(second)], port=issue.OPEN),
        }

    orders = []
    found = issue.testing.explore(
        build, lambda _, ran: orders.append(ran), state=list, injections=0
    )
    assert (found.exhaustive, sorted(orders)) == (True, [["a", "b"], ["b", "a"]])
