"""S1 to S10."""

import asyncio
import pickle
import threading
import traceback

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on, on_every_loop, on_virtual_clocks, turns, until
from tests.runtime.props import (
    Book,
    Boom,
    forever,
    gives,
    load,
    meanwhile,
    nothing,
    op,
    parts,
    raises,
    takes,
)


class Falsy(Exception):
    def __bool__(self):
        return False


class Odd(BaseException):
    pass


@pytest.mark.parametrize(
    "kind", [Boom, Falsy, Odd, StopIteration, StopAsyncIteration, GeneratorExit, TimeoutError]
)
@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
@on("asyncio", "trio")
async def test_s1_an_op_faults_with_the_very_exception_it_raised(kind, options):
    error, port = kind(), issue.Port(1)
    graph = {"a": op(raises(error), port=port, **options), "b": op(gives(1), port=port)}
    outcome = await issue.retire(graph)
    assert outcome["a"].error is outcome.primary.error is error
    assert outcome["b"].unwrap() == 1


def test_s1_settlements_match_and_unwrap():
    error = Boom()
    bad = op(raises(error))
    outcome = issue.maybe.retire({"good": op(gives(1)), "bad": bad, "next": op(nothing, bad)})
    match list(outcome.values()):
        case [issue.Retired(value=1), issue.Faulted(error=Boom()), issue.Squashed(cause=cause)]:
            assert str(cause) == "depends on 'bad', which faulted"
        case other:
            pytest.fail(repr(other))
    for name, expected in [("bad", error), ("next", cause)]:
        with pytest.raises(type(expected)) as raised:
            outcome[name].unwrap()
        assert raised.value is expected
    assert repr(outcome) == "<Outcome failed at 'bad': Boom()>"


@on_every_loop
async def test_s2_a_fault_squashes_its_dependents_and_only_them_across_ports():
    left, right, error, ran = issue.Port(1), issue.Port(1), Boom(), []

    def work(ctx, *values):
        ran.append(ctx.label)

    graph = {"bad": op(raises(error), port=left), "fine": op(work, port=left)}
    graph["near"] = op(work, graph["bad"], port=right)
    graph["far"] = op(work, graph["fine"], graph["near"], port=left)
    graph["beside"] = op(work, graph["fine"], port=right)
    outcome = await issue.retire(graph)
    assert ran == ["fine", "beside"]
    assert outcome.trace.settled[:3] == ("bad", "near", "far")
    for name in ("near", "far"):
        cause = outcome[name].cause
        assert (type(cause), cause.label, cause.__cause__) == (issue.UpstreamFault, "bad", error)


@on_virtual_clocks
async def test_s4_a_halt_squashes_the_unissued_and_lets_the_issued_finish():
    port, error = issue.Port(1), Boom()
    graph = {"running": op(takes(5), port=port), "queued": op(nothing, port=port)}
    graph["bad"] = op(takes(1, raises(error)))
    graph["behind"] = op(nothing, graph["bad"])
    outcome = await issue.retire(graph, on_fault="halt")
    assert outcome.trace.settled == ("bad", "behind", "queued", "running")
    cause = outcome["queued"].cause
    assert (type(cause), cause.label, cause.__cause__) == (issue.Halted, "bad", error)
    assert (type(outcome["behind"].cause), now()) == (issue.UpstreamFault, 5)


@on_every_loop
async def test_s5_an_abort_squashes_waiting_and_queued_ops_and_tells_running_ones():
    port, stop, gate, reason = issue.Port(1), issue.Signal(), anyio.Event(), Boom()

    async def stubborn(ctx):
        await gate.wait()
        return ctx.signal.reason

    running = op(stubborn, port=port)
    graph = {"running": running, "queued": op(nothing, port=port), "waiting": op(nothing, running)}
    async with meanwhile(issue.retire(graph, signal=stop)) as run:
        await until(lambda: load(port) == (1, 1))
        stop.abort(reason)
        assert load(port) == (1, 0)
        await turns(10)
        assert (load(port), run.result) == ((1, 0), None)
        gate.set()
    outcome = run.result
    assert outcome[running].value is outcome["queued"].cause is outcome["waiting"].cause is reason
    assert (outcome.status, outcome.primary, load(port)) == ("aborted", None, (0, 0))
    with pytest.raises(Boom):
        outcome.raise_unless_succeeded()


@on_every_loop
async def test_s5_a_signal_aborted_beforehand_issues_nothing():
    stop, book = issue.Signal(), Book()
    stop.abort("too late")
    stop.abort("the first reason stands")
    outcome = await issue.retire({"a": op(book.asks())}, signal=stop)
    cause = outcome["a"].cause
    assert (type(cause), cause.reason, str(cause)) == (issue.Aborted, "too late", "too late")
    assert (outcome.status, outcome.trace.issued, book.calls) == ("aborted", (), [])
    assert repr(stop) == "<Signal aborted: Aborted('too late')>"
    await stop.wait()


@on_every_loop
async def test_s5_a_run_never_aborts_the_callers_signal():
    stop = issue.Signal()
    quits = op(lambda ctx: ctx.signal.abort())
    assert (await issue.retire({"b": op(nothing, quits)}, signal=stop)).status == "aborted"
    await issue.retire({"bad": op(raises(Boom()))}, signal=stop, on_fault="halt")
    with anyio.move_on_after(0):
        await issue.retire({"stuck": op(forever)}, signal=stop)
    stop.raise_if_aborted()
    assert (stop.aborted, stop.reason, repr(stop)) == (False, None, "<Signal>")


@on_every_loop
async def test_s5_an_abort_from_another_thread_wakes_a_sleeping_loop():
    stop = issue.Signal()
    thread = threading.Timer(0.005, stop.abort)

    async def listen(ctx):
        thread.start()
        await ctx.signal.wait()

    outcome = await issue.retire({"b": op(nothing, op(listen))}, signal=stop)
    thread.join()
    assert (outcome.status, str(outcome["b"].cause)) == ("aborted", "aborted")


@on_every_loop
async def test_s5_an_abort_after_the_end_changes_nothing():
    stop = issue.Signal()
    outcome = await issue.retire({"a": op(lambda ctx: ctx.signal)}, signal=stop)
    stop.abort()
    assert not outcome["a"].value.aborted
    outcome["a"].value.abort()
    outcome.raise_unless_succeeded()


def test_s5_raising_the_reason_again_and_again_does_not_lengthen_its_traceback():
    stop, depths = issue.Signal(), set()
    stop.abort()
    for _ in range(3):
        with pytest.raises(issue.Aborted) as raised:
            stop.raise_if_aborted()
        depths.add(len(traceback.extract_tb(raised.tb)))
    assert len(depths) == 1


@pytest.mark.parametrize("reason", [None, Boom(), KeyboardInterrupt(), asyncio.CancelledError()])
@on("asyncio", "trio")
async def test_s7_raising_the_aborts_reason_faults_the_op_but_does_not_fail_the_run(reason):
    stop = issue.Signal()

    def obey(ctx):
        stop.abort(reason)
        ctx.signal.raise_if_aborted()

    outcome = await issue.retire({"a": op(obey, retry=issue.Retry(3))}, signal=stop)
    assert (outcome.status, outcome.failures, outcome["a"].error) == ("aborted", (), stop.reason)


@on_every_loop
async def test_s7_the_reason_is_no_failure_though_the_aborting_thread_has_not_told_the_run_yet():
    stop, raised, port = issue.Signal(), threading.Event(), issue.Port(1)
    thread = threading.Thread(target=stop.abort)

    def hold_up_the_thread(frame, event, arg):
        if event == "call" and stop.aborted:
            raised.wait()

    async def obey(ctx):
        threading.setprofile(hold_up_the_thread)
        thread.start()
        while not stop.aborted:
            await anyio.sleep(0.001)
        stop.raise_if_aborted()

    try:
        outcome = await issue.retire({"a": op(obey, port=port)}, signal=stop)
    finally:
        threading.setprofile(None)
        raised.set()
    thread.join()
    assert outcome.status == "aborted"


@on_virtual_clocks
async def test_s8_every_failure_is_kept_and_the_lowest_ordinal_is_primary():
    late, early, undo = Boom("late"), Boom("early"), Boom("undo")
    book = Book({"compensate a#0": raises(undo)})
    graph = {"a": op(book.asks()), "b": op(takes(2, raises(late))), "c": op(raises(early))}
    outcome = await issue.retire(graph)
    failures = [(one.label, one.error) for one in outcome.failures]
    assert failures == [("b", late), ("c", early), ("a", undo)]
    with pytest.raises(Boom, match="late"):
        outcome.raise_unless_succeeded()


@on_virtual_clocks
async def test_s9_the_timing_parts_add_up():
    port = issue.Port(1)

    def flaky(ctx, value):
        if ctx.attempt == 1:
            raise Boom

    dep = op(takes(1))
    graph = {
        "hog": op(takes(7), port=port),
        "filler": op(takes(2), dep),
        "all": op(takes(4, flaky), dep, port=port, retry=issue.Retry(2, backoff=5)),
    }
    outcome = await issue.retire(graph, window=2)
    expected = {"blocked": 1, "held": 2, "queue": 4, "run": 8, "backoff": 5}
    assert parts(outcome["all"].timing) == expected
    assert sum(expected.values()) == now()


@on_every_loop
async def test_s9_the_timing_parts_add_up_on_the_real_clock_too():
    port, root = issue.Port(2), op(takes(0.002))
    graph = {str(n): op(takes(0.001), root, port=port) for n in range(6)}
    outcome = await issue.retire(graph, window=4)
    assert outcome.trace.clock == "real"
    for name, one in outcome.items():
        settled = outcome.trace.ops[name].settled_ns / 1e9
        assert sum(parts(one.timing).values()) == pytest.approx(settled, abs=1e-5)
        assert min(parts(one.timing).values()) > 0


@on_virtual_clocks
async def test_s10_the_critical_path_takes_the_longer_side_of_a_diamond():
    top = op(takes(1), label="top")
    legs = [op(takes(5), top, label="long"), op(takes(3), top, label="short")]
    outcome = await issue.retire({"end": op(takes(1), *legs)})
    path = [(step.label, step.timing.run) for step in issue.critical_path(outcome)]
    assert path == [("top", 1), ("long", 5), ("end", 1)]
    summary = issue.summarize(outcome)
    assert (summary.wall, summary.work, summary.by_run[0].label) == (7, 10, "long")


@pytest.mark.parametrize("error", [issue.UpstreamFault("a"), issue.Halted("a"), issue.Aborted("a")])
def test_a_carried_error_survives_a_pickle(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
