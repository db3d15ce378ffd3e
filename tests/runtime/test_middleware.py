"""M1 and M2."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from types import SimpleNamespace

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on_a_clock, on_every_loop, on_virtual_clocks, turns
from tests.runtime.props import (
    Book,
    Boom,
    Layer,
    SlowBook,
    forever,
    gives,
    nothing,
    op,
    raises,
    takes,
)


def layers(log, **inner):
    return [Layer("outer", log), Layer("inner", log, **inner)]


def around(kind):
    return ["before outer", "before inner", f"{kind} inner", f"{kind} outer"]


def aborts(ctx):
    ctx.signal.abort(Boom("stop"))


def obeys(ctx):
    aborts(ctx)
    ctx.signal.raise_if_aborted()


def fails_after_abort(ctx):
    aborts(ctx)
    raise KeyError


@pytest.mark.parametrize(
    ("work", "kind", "news"),
    [
        (gives(1), "after", int),
        (aborts, "cancel", Boom),
        (obeys, "cancel", Boom),
        (Book({"prepare a#0": aborts}).asks(), "cancel", Boom),
        (raises(KeyError()), "error", KeyError),
        (fails_after_abort, "error", KeyError),
        (Book({"prepare a#0": raises(KeyError())}).asks(), "error", KeyError),
        (raises(asyncio.CancelledError()), "error", asyncio.CancelledError),
        (forever, "error", TimeoutError),
    ],
)
@on_virtual_clocks
async def test_m1_layers_unwind_in_reverse_by_one_kind_of_hook(work, kind, news):
    middleware = layers(log := [])
    await issue.retire({"a": op(work, middleware=middleware, timeout=1)})
    assert (log, type(middleware[0].told[kind][0])) == (around(kind), news)


@on_virtual_clocks
async def test_m1_cancelling_the_run_calls_cancel_hooks_and_waits_for_them():
    middleware = layers(log := [], cancel=takes(5))
    with anyio.move_on_after(1):
        await issue.retire({"a": op(forever, middleware=middleware)})
    assert (log, now()) == (around("cancel"), 6)


@on_every_loop
async def test_m1_middleware_wraps_each_attempt_and_needs_only_some_hooks():
    seen = []
    middleware = [
        SimpleNamespace(before=lambda ctx: seen.append((ctx.label, ctx.attempt))),
        SimpleNamespace(error=lambda ctx, error: seen.append("error")),
    ]
    a = op(raises(Boom()), middleware=iter(middleware), retry=issue.Retry(2))
    await issue.retire({"a": a, "squashed": op(nothing, a, middleware=middleware)})
    assert seen == [("a", 1), "error", ("a", 2), "error"]


@on_every_loop
async def test_m1_hooks_and_work_share_one_context():
    span, seen = ContextVar("span"), []

    async def before(ctx):
        await turns(1)
        seen.append(span.set("open"))

    layer = SimpleNamespace(before=before, after=lambda ctx, value: span.reset(seen[0]))
    outcome = await issue.retire({"a": op(lambda ctx: span.get(), middleware=[layer])})
    assert outcome["a"].unwrap() == "open"


@on_virtual_clocks
async def test_m1_a_before_hook_that_hangs_is_timed_out_and_the_work_never_begins():
    middleware = layers(log := [], before=forever)
    outcome = await issue.retire({"a": op(log.append, middleware=middleware, timeout=1)})
    assert log == ["before outer", "before inner", "error outer"]
    assert isinstance(outcome["a"].error, TimeoutError)


@on_a_clock
async def test_m1_work_is_cancelled_though_a_before_hook_swallowed_the_cancellation():
    async def deaf(ctx):
        with suppress(asyncio.CancelledError):
            await anyio.sleep_forever()

    with anyio.move_on_after(1):
        await issue.retire({"a": op(takes(100), middleware=layers([], before=deaf))})
    assert now() == 1


def test_m2_a_hook_cannot_change_a_value_or_swallow_an_error():
    meddler, error = [Layer("m", [], after=gives(2), error=gives(True))], Boom()
    graph = {"a": op(gives(1), middleware=meddler), "b": op(raises(error), middleware=meddler)}
    outcome = issue.maybe.retire(graph)
    assert (outcome["a"].value, outcome["b"].error) == (1, error)


@on_every_loop
async def test_m2_a_hooks_requests_are_prepared_as_it_returns():
    book = SlowBook()
    layer = Layer("m", book.calls, before=book.asks(), after=book.asks())
    await issue.retire({"a": op(book.asks(), middleware=[layer])})
    assert book.calls[:5] == ["before m", "prepare a#0", "prepare a#1", "after m", "prepare a#2"]
    assert book.keys("commit") == ["a#0", "a#1", "a#2"]


def test_m2_a_failed_before_unwinds_only_the_layers_entered():
    middleware = layers(log := [], before=raises(error := Boom()))
    outcome = issue.maybe.retire({"a": op(log.append, middleware=middleware)})
    assert (log, outcome["a"].error) == (["before outer", "before inner", "error outer"], error)


def test_m2_after_a_failed_after_the_others_still_run_and_then_the_error_hooks():
    log, first, second = [], Boom(1), Boom(2)
    middleware = [
        Layer("outer", log, after=raises(second)),
        Layer("inner", log, after=raises(first)),
    ]
    outcome = issue.maybe.retire({"a": op(nothing, middleware=middleware)})
    assert log == [*around("after"), "error inner", "error outer"]
    assert [failure.error for failure in outcome.failures] == [first, second]


@pytest.mark.parametrize(("work", "kind"), [(raises(KeyError()), "error"), (aborts, "cancel")])
def test_m2_an_unwinding_hook_that_raises_adds_a_failure_behind_the_ops_own(work, kind):
    middleware = layers(log := [], **{kind: raises(error := OSError())})
    outcome = issue.maybe.retire({"a": op(work, middleware=middleware)})
    assert (log, outcome.status, outcome.failures[-1].error) == (around(kind), "failed", error)
    assert len(outcome.failures) == (2 if kind == "error" else 1)


def test_m2_an_error_hook_cannot_ask_for_an_effect():
    book = Book()
    outcome = issue.maybe.retire(
        {"a": op(raises(Boom()), middleware=layers([], error=book.asks()))}
    )
    assert "call it in a before or after hook" in str(outcome.failures[1].error)
    assert book.calls == []
