"""Planted leaks that `explore` must find, each beside a mended graph that it must pass."""

import asyncio

import pytest

import issue_runtime as issue
from issue_runtime import OPEN, Retry, Undo
from issue_runtime.testing import InjectedFault, explore
from tests.explore.graphs import Ledger, apart, every_case, graph_of, passes, sleeper


def nothing_leaks(outcome, things):
    assert outcome.status == "succeeded" or not things, "a leak"


def failure(build, check=nothing_leaks, **options):
    with pytest.raises(AssertionError) as caught:
        explore(build, check, state=set, **options)
    return str(caught.value)


def is_sound(build, **options):
    found = explore(build, nothing_leaks, state=set, **options)
    return found.exhaustive and "succeeded" in found.statuses


class Machines:
    """It makes the machine on committing, and removes it by name whether it knows of it or not."""

    def prepare(self, ctx, name):
        return name

    def commit(self, ctx, name):
        ctx.opts.add(name)

    async def compensate(self, ctx, name, receipt):
        await asyncio.sleep(1)
        ctx.opts.discard(name)


def asking(participant):
    return lambda things: graph_of(
        {"a": "", "b": "a"}, lambda ctx, *_: ctx.request(participant, ctx.label)
    )


def test_a_sound_participant_survives_all_that_is_injected():
    assert is_sound(asking(Machines()))
    assert is_sound(asking(Machines()), undo=Undo(parallel=True, retry=Retry(2), timeout=5))
    assert is_sound(asking(Machines()), undo=Undo(retry=Retry(2, on=OSError), timeout=5))


def test_a_prepare_that_acts_and_then_fails_is_found():
    class Eager(Machines):
        def prepare(self, ctx, name):
            ctx.opts.add(name)
            return name

    assert failure(asking(Eager())).endswith("replay={'fault after the prepare of a#0': 1})")
    assert is_sound(asking(Eager()), skip="fault after the prepare *")


def test_a_commit_that_acts_and_leaves_no_receipt_is_found():
    class Trusting(Machines):
        def compensate(self, ctx, name, receipt):
            if receipt is not None:
                ctx.opts.remove(name)

    assert "'fault after the commit of" in failure(asking(Trusting()))


def test_an_undo_that_is_retried_by_a_test_meets_the_faults_that_it_accepts():
    def cases(test):
        undo = Undo(retry=Retry(2, on=test))
        return explore(asking(Machines()), nothing_leaks, state=set, undo=undo).cases

    assert cases(lambda error: isinstance(error, InjectedFault)) == cases(InjectedFault)
    assert cases(lambda error: False) == cases(OSError) < cases(InjectedFault)


def test_a_compensation_that_cannot_be_repeated_is_found():
    class Strict(Machines):
        def compensate(self, ctx, name, receipt):
            if name in undone:
                raise LookupError(name)
            undone.add(name)
            ctx.opts.discard(name)

    def build(things):
        undone.clear()
        return asking(Strict())(things)

    undone, check = set(), nothing_leaks
    assert is_sound(build)
    line = failure(build, undo=Undo(retry=Retry(2, on=(InjectedFault, OSError)))).splitlines()[-1]
    assert "undo=Undo(retry=Retry(attempts=2, on=(InjectedFault, OSError)))" in line
    with pytest.raises(AssertionError, match=r"raised LookupError.*not injected"):
        eval(line.replace("nothing_leaks", "check"), globals(), locals())


def test_a_failed_compensation_reaches_the_check_with_one_injection():
    def left(**options):
        cases = every_case(
            lambda: graph_of(apart("a"), lambda ctx: ctx.request(Ledger(), None)), **options
        )
        return {entry.key for outcome, _ in cases for entry in outcome.left_behind}

    assert left() == {"a#0"}
    assert left(injections=0) == left(skip="* the compensation of *") == set()


@pytest.mark.parametrize(("caught", "leaks"), [(Exception, True), (BaseException, False)])
def test_cleaning_up_that_misses_a_cancellation_is_found(caught, leaks):
    async def borrow(ctx):
        ctx.opts.add("lock")
        try:
            await asyncio.sleep(1)
        except caught:
            ctx.opts.remove("lock")
            raise
        ctx.opts.remove("lock")

    def build(things):
        return graph_of(apart("a"), borrow)

    if leaks:
        assert failure(build).endswith("replay={'cancel at move 1': 1})")
    else:
        assert is_sound(build)


def test_a_cancel_comes_before_each_wait_ends():
    cases = every_case(lambda: graph_of(apart("ab")), skip=["abort *", "fault *"])
    assert sorted("".join(notes) for _, notes in cases) == ["", "a", "ab", "b", "ba"]


def test_work_in_a_thread_is_undone_though_it_returns_after_a_cancel():
    def make(ctx):
        ctx.opts.add(ctx.label)

    def build(things):
        work = issue.in_thread(make, context=True)
        return graph_of(apart("ab"), work, undo=lambda ctx, _: things.remove(ctx.label[0]))

    assert "returns': 1" in failure(build)  # An `undo` knows only of work that has returned.
    assert is_sound(build, skip="fault as * returns")


def typo(ctx, *values):
    raise NameError("typo")


def rescued(things):
    return {"a": issue.op(typo, port=OPEN, fallback=issue.op(lambda ctx: 1, port=OPEN))}


@pytest.mark.parametrize("build", [lambda things: graph_of(apart("a"), typo), rescued])
def test_an_error_that_was_not_injected_fails_unless_allowed(build):
    assert failure(build).startswith("'a' raised NameError('typo'), which was not injected")
    assert explore(build, passes, state=set, allow=(OSError, NameError)).exhaustive
    with pytest.raises(TypeError, match="allow is an exception class"):
        explore(build, passes, state=set, allow=NameError())


def test_a_real_error_of_the_injected_kind_is_told_from_an_injected_one():
    assert "not injected" in failure(lambda _: graph_of(apart("a"), typo), fault=NameError)


def test_an_error_raised_from_an_injected_one_is_expected_and_a_slip_in_its_handler_is_not():
    async def work(ctx):
        try:
            await ctx.prepare(Machines(), "x")
        except InjectedFault as error:
            if ctx.label == "a":
                raise ExceptionGroup("all", [error]) from None
            raise RuntimeError from (error if ctx.label == "b" else None)

    assert is_sound(lambda _: graph_of(apart("ab"), work))
    assert "'c' raised RuntimeError" in failure(lambda _: graph_of(apart("c"), work))


def test_a_batch_faults_whole_and_by_result_and_may_go_before_it_is_full():
    async def many(ctx, items):
        await asyncio.sleep(1)
        ctx.opts.append("".join(sorted(items)))
        return items

    async def name(ctx):
        await asyncio.sleep(1)
        return ctx.label

    def build():
        batch, port = issue.Batch(many, size=2, max_wait=5), issue.Port(1)
        sources = {k: issue.op(name, port=OPEN, label=k) for k in "ab"}
        return {f"{k}!": issue.op(batch, sources[k], port=port, timeout=9) for k in sources}

    cases = every_case(build)
    assert {tuple(notes) for o, notes in cases if o.status == "succeeded"} == {
        ("ab",),
        ("a", "b"),
        ("b", "a"),
    }
    errors = {tuple(str(each.error) for each in outcome.failures) for outcome, _ in cases}
    assert {("injected in result 1 of many",), ("injected as many begins",) * 2} <= errors
    assert not any(outcome.failures for outcome, _ in every_case(build, injections=0))


def test_branches_are_taken_as_faults_decide():
    def report(ctx, settled):
        ctx.opts.append(settled.status)

    def build():
        main = issue.op(sleeper, port=OPEN, label="main", fallback=issue.op(sleeper, port=OPEN))
        return {
            "never": issue.op(sleeper, main, port=OPEN, when=lambda _: False),
            "report": issue.op(report, main, port=OPEN, always=True),
        }

    ends = {(outcome.status, *notes) for outcome, notes in every_case(build)}
    assert {("succeeded", "main", "retired"), ("succeeded", "sleeper", "retired")} <= ends
    assert ("aborted", "squashed") in ends
    assert not any("never" in end for end in ends)


@pytest.mark.parametrize("options", [{"deadline": 30}, {"max_wait": 30}])
def test_a_deadline_or_a_wait_limit_is_injected_like_a_timeout(options):
    def statuses(injections):
        of_op = {} if "deadline" in options else options
        cases = every_case(
            lambda: graph_of(apart("ab"), port=issue.Port(1), **of_op),
            deadline=options.get("deadline"),
            injections=injections,
            skip=["abort *", "cancel *", "fault *"],
        )
        return {outcome.status for outcome, _ in cases}

    assert statuses(0) == {"succeeded"}
    assert statuses(1) == {"succeeded", "aborted" if "deadline" in options else "failed"}


def test_under_cancel_a_fault_cuts_the_other_work_short():
    cases = every_case(lambda: graph_of(apart("ab")), on_fault="cancel")
    assert {len(notes) for outcome, notes in cases if outcome.status == "failed"} == {0, 1, 2}
    assert all(
        "b" not in notes[1:] for o, notes in cases if o.trace.primary == "a" and notes[:1] == ["a"]
    )


def test_under_suspend_a_fault_is_both_resumed_and_abandoned():
    cases = every_case(
        lambda: graph_of(apart("a")), on_fault="suspend", skip=["abort *", "cancel *"]
    )
    assert sorted((outcome.status, len(notes)) for outcome, notes in cases) == [
        ("abandoned", 0),
        ("abandoned", 1),
        ("succeeded", 1),
        ("succeeded", 1),
        ("succeeded", 2),
    ]


def test_under_suspend_an_op_that_never_succeeds_is_given_up():
    def build(things):
        return graph_of(apart("a"), typo)

    assert "not injected" in failure(build, on_fault="suspend")
    found = explore(build, passes, state=set, on_fault="suspend", allow=NameError, injections=0)
    assert set(found.statuses) == {"abandoned"}
