"""Misuse raises at the call, with a message that says what to do."""

import json
from fractions import Fraction
from math import inf, nan

import pytest

import issue_runtime as issue
from tests.runtime.harness import on, on_every_loop
from tests.runtime.props import Book, Boom, Layer, nothing, op, pauses, raises


def retire(**settings):
    return issue.maybe.retire({"a": op(nothing)}, **settings)


MISUSES = {
    "None for an unbounded port) must be 1 or more": lambda: issue.Port(0),
    "whole number, not 2.5": lambda: issue.Port(2.5),
    "whole number, not True": lambda: issue.Port(True),
    "name is text": lambda: issue.Port(1, name=1),
    "rates is a list such as": lambda: issue.Port(1, rates=issue.Rate(1, 1)),
    "[Rate(500, per=60)], not [(1, 1)]": lambda: issue.Port(1, rates=[(1, 1)]),
    "slots must be 1 or more": lambda: issue.Port(1).resize(0),
    "a hold, in seconds, must be 0 or more": lambda: issue.Port(1).hold(-1),
    "must be a number, not '30'": lambda: issue.Port(1).hold("30"),
    "OPEN cannot be resized; give these ops a Port(None)": lambda: issue.OPEN.resize(1),
    "OPEN cannot be held": lambda: issue.OPEN.hold(1),
    "limit must be above 0": lambda: issue.Rate(0, 1),
    "allow 1 in a longer span": lambda: issue.Rate(0.5, 1),
    "per, in seconds, must be above 0": lambda: issue.Rate(1, nan),
    "unit is a name": lambda: issue.Rate(1, 1, 3),
    "attempts, which counts the first": lambda: issue.Retry(0),
    "jitter is a fraction": lambda: issue.Retry(2, jitter=2),
    "exception class, a tuple of them or a function": lambda: issue.Retry(2, on=[KeyError]),
    "pass it without calling it": lambda: op(None),
    "port must be a Port, or OPEN": lambda: op(nothing, port=None),
    "a label is text": lambda: op(nothing, label=1),
    "given as Retry(attempts": lambda: op(nothing, retry=3),
    "timeout, in seconds, must be above 0": lambda: op(nothing, timeout=0),
    "at most 1e+18, not inf": lambda: op(nothing, timeout=inf),
    "priority must be a whole number": lambda: op(nothing, priority="high"),
    "a spend maps unit names": lambda: op(nothing, spend=900),
    "middleware is a list": lambda: op(nothing, middleware=Layer("m", [])),
    "has none of before, after, error, cancel": lambda: op(nothing, middleware=[nothing]),
    "deps= maps parameter names": lambda: op(nothing, deps=[op(nothing)]),
    "keys of deps are parameter names": lambda: op(nothing, deps={1: op(nothing)}),
    "a graph maps names to ops": lambda: issue.maybe.retire([op(nothing)]),
    "on_fault is 'squash' or 'halt'": lambda: retire(on_fault="ignore"),
    "None for no window) must be 1 or more": lambda: retire(window=0),
    "signal must be a Signal": lambda: retire(signal=True),
    "observers is a list": lambda: retire(observers=print),
    "an observer must be a function": lambda: retire(observers=[None]),
    "the .suspension of a suspended outcome": lambda: issue.maybe.resume(retire()),
}


@pytest.mark.parametrize("advice", MISUSES)
def test_misuse_raises_at_the_call(advice):
    with pytest.raises((TypeError, ValueError, issue.IssueError)) as raised:
        MISUSES[advice]()
    assert advice in str(raised.value)


@pytest.mark.parametrize("settings", [{"on_fault": "no"}, {"signal": 1}, {"observers": [1]}])
@on("asyncio")
async def test_a_refused_run_claims_nothing(settings):
    graph = {"a": op(nothing)}
    with pytest.raises((TypeError, ValueError)):
        await issue.retire(graph, **settings)
    assert not graph["a"].claimed


@pytest.mark.parametrize("ends", [nothing, raises(Boom())])
@on_every_loop
async def test_a_context_used_after_its_op_has_settled_raises(ends):
    kept, book = [], Book()
    await issue.retire({"a": op(lambda ctx: ends(kept.append(ctx)))})
    (ctx,) = kept
    for use in (book.asks(), pauses, lambda ctx: ctx.spent(tokens=1)):
        with pytest.raises(issue.IssueError, match="too late for 'a'; call it before the work ret"):
            use(ctx)
    with pytest.raises(issue.IssueError, match=r"ctx\.prepare came too late"):
        await ctx.prepare(book, None)
    assert (book.calls, ctx.label, ctx.attempt) == ([], "a", 1)


def test_a_participant_that_lacks_a_method_is_refused_at_the_request():
    book = Book()
    book.compensate = None
    assert "give it compensate" in str(issue.maybe.retire({"a": op(book.asks())})["a"].error)


def test_numbers_of_other_libraries_are_numbers():
    numpy = pytest.importorskip("numpy")
    port = issue.Port(numpy.int64(2), rates=[issue.Rate(Fraction(5, 2), numpy.float32(1), "gb")])
    a = op(nothing, port=port, slots=numpy.int8(2), spend={"gb": numpy.float64(2.5)})
    trace = issue.maybe.retire({"a": a}).trace
    assert json.loads(json.dumps(trace.to_dict()))["ops"]["a"]["spend"] == {"gb": 2.5}


@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
async def test_work_that_is_an_async_generator_warns(options):
    async def chunks(ctx):
        yield "a"

    with pytest.warns(RuntimeWarning, match=r"'a' is an async generator.*port\.slot"):
        await issue.retire({"a": op(chunks, **options)})
