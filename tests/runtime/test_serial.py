import asyncio
import threading

import anyio
import pytest

import issue_runtime as issue
from issue_runtime import OPEN, Step, maybe


class Log(list):
    def step(self, name, fails=False, undo_fails=False, then=lambda ctx: None):
        def do(ctx, *previous):
            self.append((name, *previous))
            then(ctx)
            if fails:
                raise OSError(name)
            return name.upper()

        def undo(ctx, value):
            self.append(f"undo {value}")
            if undo_fails:
                raise KeyError(name)

        return Step(do, undo)


def run(steps, *deps, **options):
    return maybe.retire({"s": issue.serial(steps, *deps, port=OPEN, **options)})


def test_each_step_gets_the_value_before_it_and_no_loop_is_needed():
    log = Log()
    deps = [issue.op(lambda ctx, n=n: n, port=OPEN) for n in (1, 2)]
    outcome = run([log.step("a"), log.step("b")], *deps)
    assert log == [("a", 1, 2), ("b", "A")]
    assert (outcome["s"].value, outcome.trace.committed) == ("B", ("s#0",))


def test_a_failed_step_undoes_the_finished_ones_in_reverse():
    log = Log()
    no_undo = Step(lambda ctx, value: value)
    outcome = run([log.step("a"), no_undo, log.step("b"), log.step("c", fails=True), log.step("d")])
    assert log[3:] == ["undo B", "undo A"]
    assert (repr(outcome.primary.error), outcome.trace.compensated) == ("OSError('c')", ("s#0",))


def test_a_later_fault_undoes_all_steps():
    log = Log()
    steps = issue.serial([log.step("a"), log.step("b")], port=OPEN)
    outcome = maybe.retire({"later": issue.op(lambda ctx, value: 1 / 0, steps, port=OPEN)})
    assert (log[2:], outcome.trace.compensated) == (["undo B", "undo A"], ("serial#0",))


@pytest.mark.parametrize(("both", "kind"), [(False, KeyError), (True, ExceptionGroup)])
def test_undoing_goes_on_past_a_failure(both, kind):
    log = Log()
    steps = [log.step("a", undo_fails=both), log.step("b", undo_fails=True), log.step("c", True)]
    outcome = run(steps)
    assert log[3:] == ["undo B", "undo A"]
    assert [type(failure.error) for failure in outcome.failures] == [OSError, kind]


def test_undoing_goes_on_past_an_undo_that_awaits_a_cancelled_task():
    log = Log()

    async def stop(ctx, task):
        task.cancel()
        await task

    start = Step(lambda ctx, _: [asyncio.create_task(asyncio.sleep(9))], lambda c, v: stop(c, *v))
    steps = issue.serial([log.step("a"), start, log.step("c", fails=True)], port=OPEN)
    outcome = issue.testing.run(issue.retire({"s": steps}))
    assert log[-1] == "undo A"
    assert [type(one.error) for one in outcome.failures] == [OSError, asyncio.CancelledError]


def test_undoing_goes_on_past_ctrl_c_which_is_then_raised():
    log = Log()

    def interrupted(ctx, value):
        raise KeyboardInterrupt

    middle = Step(lambda ctx, value: value, interrupted)
    with pytest.raises(KeyboardInterrupt):
        run([log.step("a", undo_fails=True), middle, log.step("c", fails=True)])
    assert log[-1] == "undo A"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_blocking_step_that_outlasts_a_cancellation_is_undone(backend):
    log, began, gate = Log(), threading.Event(), threading.Event()

    def make():
        began.set()
        gate.wait(60)
        return "bucket"

    async def cancel(ctx):
        await anyio.to_thread.run_sync(began.wait, 60)
        ctx.opts.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            gate.set()

    async def main():
        blocking = Step(issue.in_thread(make), lambda ctx, value: log.append(f"undo {value}"))
        steps = issue.serial([blocking, log.step("b")], port=OPEN)
        with anyio.CancelScope() as scope:
            await issue.retire({"s": steps, "cancel": issue.op(cancel, port=OPEN)}, scope)

    anyio.run(main, backend=backend)
    assert log == ["undo bucket"]


def test_an_abort_stops_it_between_steps():
    log = Log()
    outcome = run([log.step("a", then=lambda ctx: ctx.signal.abort()), log.step("b")])
    assert (log, outcome.status) == ([("a",), "undo A"], "aborted")


def test_a_timeout_undoes_the_attempt_before_the_retry():
    log = Log()

    async def slow_at_first(ctx, previous):
        await asyncio.sleep(10 / ctx.attempt**4)
        return previous

    steps = [log.step("a"), Step(slow_at_first), log.step("b")]
    op = issue.serial(steps, port=OPEN, timeout=5, retry=issue.Retry(2))
    assert issue.testing.run(issue.retire({"s": op})).status == "succeeded"
    assert log == [("a",), "undo A", ("a",), ("b", "A")]


def test_there_may_be_any_number_of_steps():
    assert run([])["s"].value is None
    count = [Step(lambda ctx: 0)] + [Step(lambda ctx, n: n + 1)] * 5000
    assert run(count)["s"].value == 5000


def test_misuse_says_what_to_do():
    with pytest.raises(TypeError, match=r"write Step\(do, undo\)"):
        run([print])
    with pytest.raises(TypeError, match="without calling it"):
        Step(print, undo=3)
