"""I7, and timings that follow a loop's clock when that is virtual."""

import asyncio
import selectors

import pytest

import issue_runtime as issue
from tests.runtime.props import Boom, op, parts, raises, takes


def test_i7_a_zero_duration_waits_its_turn():
    async def sleeps(ctx, *values):
        await issue.testing.sleep(1 if ctx.label in "ab" else 0)

    a = op(sleeps)
    graph = {"a": a, "zero": op(sleeps, a), "b": op(sleeps)}
    assert issue.testing.run(issue.retire(graph)).trace.settled == ("a", "b", "zero")


def test_i7_an_attempts_timeout_comes_before_its_end():
    a = op(lambda ctx: issue.testing.sleep(5), timeout=5)
    assert isinstance(issue.testing.run(issue.retire({"a": a}))["a"].error, TimeoutError)


@pytest.mark.parametrize("retire", [issue.retire, issue.maybe.retire])
def test_i7_a_year_passes_at_once_and_a_seed_fixes_the_jitter(retire):
    def backoff(seed):
        a = op(takes(0, raises(Boom())), retry=issue.Retry(2, backoff=365 * 86_400, jitter=0.5))
        outcome = issue.testing.run(retire({"a": a}), seed=seed)
        return outcome["a"].timing.backoff

    assert backoff(1) == backoff(1) != backoff(2)


def test_a_loop_of_rloop_keeps_real_time():
    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return super().time()

        time.__module__ = "rloop.loop"

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(issue.retire({"a": op(takes(0))})).trace.clock == "real"


def test_timings_follow_any_virtual_clock():
    class Skipping(selectors.DefaultSelector):
        time = 0.0

        def select(self, timeout):
            self.time += timeout or 0
            return super().select(0)

    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return selector.time

    selector, port = Skipping(), issue.Port(1, rates=[issue.Rate(1, 3600)])
    with asyncio.Runner(loop_factory=lambda: Loop(selector)) as runner:
        _, second = runner.run(issue.all(range(2), takes(0.1), port=port))
    assert parts(second.timing) == {"queue": 3600, "run": 0.1}
