"""P1 to P4."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import issue_runtime as issue
from tests.runtime.harness import UVLOOP, on_every_loop, run_on
from tests.runtime.props import (
    Book,
    Boom,
    SlowBook,
    load,
    nothing,
    op,
    pauses,
    statuses,
)


def approval(book, port=issue.OPEN):
    ask = op(book.asks(then=pauses), port=port)
    return {"ask": ask, "act": op(book.asks(), ask, port=port)}


def test_p1_a_pause_on_the_last_op_counts_and_one_in_a_failed_attempt_does_not():
    def first_only(ctx):
        if ctx.attempt == 1:
            ctx.pause()
            raise Boom

    assert issue.maybe.retire({"last": op(pauses)}).status == "suspended"
    retried = issue.maybe.retire({"a": op(first_only, retry=issue.Retry(2))})
    assert issue.testing.run(retried).status == "succeeded"


@on_every_loop
async def test_p3_two_pauses_in_one_drain_fail_a_run_that_halts_on_faults():
    a, b = op(pauses), op(pauses)
    outcome = await issue.retire({"a": a, "b": b, "c": op(nothing, a)}, on_fault="halt")
    assert statuses(outcome) == {"a": "retired", "b": "retired", "c": "squashed"}
    assert (outcome.primary.label, type(outcome.primary.error)) == ("b", issue.PauseConflict)
    assert outcome["c"].cause.__cause__ is outcome.primary.error


@on_every_loop
async def test_p4_resuming_repeats_no_work_and_leaves_the_first_outcome_as_it_was():
    book, port = SlowBook(), issue.Port(1)
    first = await issue.retire(approval(book, port))
    assert (first.status, load(port), book.calls) == ("suspended", (0, 0), ["prepare ask#0"])
    assert repr(first.suspension) == "<Suspension at 'ask': 'approval'>"
    with pytest.raises(issue.IssueError, match="resume or abandon"):
        first.raise_unless_succeeded()
    second = await issue.resume(first.suspension)
    assert book.calls == ["prepare ask#0", "prepare act#0", "commit ask#0", "commit act#0"]
    assert (second.status, second.trace.issued) == ("succeeded", ("ask", "act"))
    assert (list(first), len(first), first.trace.ops["act"].status) == (["ask"], 1, "pending")


@on_every_loop
async def test_p4_abandoning_squashes_the_rest_and_compensates():
    book = SlowBook()
    outcome = await issue.abandon((await issue.retire(approval(book))).suspension)
    assert (outcome.status, book.calls) == ("abandoned", ["prepare ask#0", "compensate ask#0"])
    assert isinstance(outcome["act"].cause, issue.Abandoned)
    with pytest.raises(issue.Abandoned):
        outcome.raise_unless_succeeded()


@on_every_loop
async def test_p4_a_suspension_is_single_use_and_cannot_be_copied():
    suspension = (await issue.retire(approval(Book()))).suspension
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="single-use"):
            duplicate(suspension)
    await issue.resume(suspension)
    for use in (issue.resume, issue.abandon):
        with pytest.raises(issue.SuspensionSpent):
            await use(suspension)


def test_p4_of_many_threads_one_gets_the_suspension():
    book = Book()
    suspension = issue.maybe.retire(approval(book)).suspension
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(issue.maybe.resume, suspension) for _ in range(4)]
    assert sum(isinstance(one.exception(), issue.SuspensionSpent) for one in tries) == 3
    assert book.keys("commit") == ["ask#0", "act#0"]


@pytest.mark.parametrize(("fresh", "status"), [(None, "aborted"), (issue.Signal(), "succeeded")])
def test_p4_resuming_keeps_the_signal_unless_given_a_new_one(fresh, status):
    old, book = issue.Signal(), Book()
    suspension = issue.maybe.retire(approval(book), signal=old).suspension
    old.abort()
    assert issue.maybe.resume(suspension, signal=fresh).status == status
    book.assert_closed()


def test_p4_the_runs_own_signal_aborted_during_the_suspension_is_heard():
    ask = op(lambda ctx: ctx.pause(ctx.signal))
    suspension = issue.maybe.retire({"act": op(nothing, ask)}).suspension
    suspension.reason.abort()
    assert issue.maybe.resume(suspension).status == "aborted"


@pytest.mark.parametrize("second", ["asyncio", UVLOOP, "trio", "virtual", "virtual-trio"])
@pytest.mark.parametrize("first", ["asyncio", "trio", "virtual"])
def test_p4_a_run_may_be_resumed_on_another_loop_and_clock(first, second):
    book, port = SlowBook(), issue.Port(1)
    paused = run_on(first, lambda: issue.retire(approval(book, port)))
    outcome = run_on(second, lambda: issue.resume(paused.suspension))
    assert (outcome.status, outcome.trace.started_ns) == ("succeeded", paused.trace.started_ns)
    assert 0 < outcome["act"].timing.held < 60


def test_p4_a_dropped_suspension_warns_and_logs_only_if_entries_are_prepared(caplog):
    issue.maybe.retire({"a": op(pauses)})
    assert not caplog.messages
    with pytest.warns(ResourceWarning, match="resume or abandon"):
        issue.maybe.retire(approval(Book()))
    assert "'ask#0' was left undone" in caplog.text
