"""No item, error or limit is lost in silence, and errors say whose they are."""

import itertools
import logging
import threading
from collections.abc import Set
from contextvars import ContextVar
from dataclasses import dataclass

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import on, on_a_clock, on_virtual_clocks, turns, until
from tests.runtime.props import (
    Boom,
    SlowBook,
    forever,
    gives,
    meanwhile,
    nothing,
    op,
    raises,
    takes,
)

tenant, region = ContextVar("tenant", default=None), ContextVar("region", default=None)


def logged_errors(caplog):
    return [record.exc_info[1] for record in caplog.records if record.exc_info]


# Batches


async def share_a_batch(work, *all_opts):
    batch, port = issue.Batch(work, size=len(all_opts), max_wait=9), issue.Port(1)

    async def request(name, opts):
        tenant.set(name)
        region.set("".join(["e", "u"]))
        return await issue.retire({"a": op(batch, op(gives(name)), port=port)}, opts)

    async with meanwhile(request("ann", all_opts[0])) as ann:
        bob = await request("bob", all_opts[1])
    return ann.result, bob


@on_virtual_clocks
async def test_a_batch_has_only_what_all_its_runs_share():
    def work(ctx, items):
        return [(item, ctx.opts, tenant.get(), region.get()) for item in items]

    ann, bob = await share_a_batch(work, {"model": 1}, {"model": 1})
    assert ann.value("a") == ("ann", {"model": 1}, None, "eu")
    assert bob.value("a") == ("bob", {"model": 1}, None, "eu")


@on_a_clock
async def test_a_batch_cannot_read_opts_that_differ_but_need_not():
    for outcome in await share_a_batch(lambda ctx, items: [ctx.opts] * 2, "key 1", "key 2"):
        with pytest.raises(issue.IssueError, match="opts differ"):
            outcome.value("a")
    outcomes = await share_a_batch(lambda ctx, items: items, "key 1", "key 2")
    assert [outcome.value("a") for outcome in outcomes] == ["ann", "bob"]


@pytest.mark.parametrize("kind", [set, frozenset, dict.fromkeys, "".join])
@on_a_clock
async def test_a_batch_that_returns_results_in_no_order_is_refused(kind):
    for outcome in await share_a_batch(lambda ctx, items: kind("xy"), None, None):
        assert type(outcome["a"].error) is TypeError


@on_a_clock
async def test_a_batch_may_use_its_list_up_but_not_reorder_it():
    def sorts(ctx, items):
        items.sort()
        return [-item for item in items]

    def uses_up(ctx, items):
        return [-items.pop(0) for _ in range(len(items))]

    async def through(work):
        return await issue.all([3, 1, 2], issue.Batch(work, size=3, max_wait=0), port=issue.Port(1))

    assert ["reordered" in str(one.error) for one in await through(sorts)] == [True] * 3
    assert [one.value for one in await through(uses_up)] == [-3, -1, -2]


# Generators and text


def numbers(ctx, error=None):
    yield from (1, 2, 3)
    if error is not None:
        raise error


def each(source, *deps, **options):
    return issue.fan_out(lambda ctx, n, *_: n, source, *deps, port=issue.OPEN, **options)


@pytest.mark.parametrize("source", [numbers, lambda ctx: map(int, "123")])
@on_a_clock
async def test_every_reader_of_a_fan_outs_generator_gets_every_item(source):
    made = op(source)
    early = op(lambda ctx, items: list(items), made)
    graph = {"early": early, "first": each(made, early), "second": each(made, op(takes(5)))}
    graph["late"] = op(lambda ctx, items, _: list(items), made, graph["second"])
    outcome = await issue.retire(graph)
    assert [outcome.value(name) for name in graph] == [[1, 2, 3]] * 4


def lists(ctx, items):
    return list(items)


@on("virtual", "asyncio")
async def test_every_dependent_of_a_generator_gets_every_item():
    def fails_once(ctx, items):
        return list(items) if ctx.attempt == 2 else next(items) / 0

    shared, named, sent = op(numbers), op(numbers), op(numbers)
    graph = {
        "first": op(lists, shared),
        "second": op(issue.in_thread(list), shared),
        "retried": op(fails_once, op(numbers), retry=issue.Retry(2)),
        "tested": op(lists, op(numbers), when=any),
        "named": named,
        "of named": op(lists, named),
        "children": issue.fan_out(
            lambda ctx, n, items: [*items][n], op(gives(range(3))), sent, port=issue.OPEN
        ),
    }
    outcome = await issue.retire(graph)
    assert {name: list(outcome.value(name)) for name in graph} == {
        name: [1, 2, 3] for name in graph
    }


@on_virtual_clocks
async def test_readers_of_an_async_generator_get_every_item_or_an_error():
    async def words():
        for word in "abc":
            await anyio.sleep(1)
            yield word

    async def source(ctx):
        return words()

    async def joins(ctx, items):
        return "".join([word async for word in items])

    whole, cut = op(source), op(source)
    hasty = op(joins, cut, timeout=1.5, fallback=op(nothing))
    graph = {"a": op(joins, whole), "b": op(joins, whole), "c": op(joins, cut, after=[hasty])}
    outcome = await issue.retire(graph)
    assert (outcome["a"].value, outcome["b"].value) == ("abc", "abc")
    assert "another reader was interrupted" in str(outcome["c"].error)


@on_a_clock
async def test_a_shared_generator_is_read_only_as_far_as_needed_and_a_lone_one_is_left_alone():
    endless, lone = op(lambda ctx: (n for n in itertools.count())), numbers(None)
    source = op(gives(lone))
    graph = {name: op(lambda ctx, items: next(items), endless) for name in "ab"}
    graph |= {"c": op(lambda ctx, items: items is lone, source), "d": op(nothing, after=[source])}
    outcome = await issue.retire(graph)
    assert [outcome.value(name) for name in "abc"] == [0, 0, True]


@on_a_clock
async def test_a_generator_that_raises_or_is_used_up_is_not_taken_for_a_shorter_one():
    made = op(lambda ctx: numbers(ctx, Boom()))
    outcome = await issue.retire({"a": each(made), "b": each(made), "c": op(lists, made)})
    assert [type(failure.error) for failure in outcome.failures] == [Boom] * 3
    once = gives(numbers(None))
    first, second = [await issue.retire({"a": each(op(once))}) for _ in range(2)]
    assert (first.value("a"), "used up" in str(second.primary.error)) == ([1, 2, 3], True)


@on_a_clock
async def test_an_iterator_that_two_ops_return_is_not_taken_for_an_empty_one():
    rows = gives(itertools.repeat("1", 2))
    first = each(op(rows))
    outcome = await issue.retire({"first": first, "second": each(op(rows, after=[first]))})
    assert outcome["first"].value == ["1", "1"]
    assert (outcome.primary.label, "used up" in str(outcome.primary.error)) == ("second", True)


@on_a_clock
async def test_all_fills_a_batch():
    sizes = issue.Batch(lambda ctx, items: [(it, len(items)) for it in items], size=2, max_wait=1)
    settled = await issue.all([0, None, 2], sizes, port=issue.Port(1))
    assert [one.value for one in settled] == [(0, 2), (None, 2), (2, 1)]


@on("asyncio", "trio")
async def test_blocking_work_that_raises_after_a_cancellation_is_logged(caplog):
    error, began, cancelled = Boom(), threading.Event(), threading.Event()

    def create():
        began.set()
        cancelled.wait()
        raise error

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(issue.retire, {"a": op(issue.in_thread(create))})
        await until(began.is_set)
        tasks.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            await turns(20)
        cancelled.set()
    assert logged_errors(caplog) == [error]


@on_a_clock
async def test_a_failed_flush_does_not_mask_an_error_that_takes_no_note():
    @dataclass(frozen=True)
    class FrozenError(Exception):
        pass

    with pytest.raises(FrozenError):
        async with issue.buffer(raises(Boom()), label="rows") as rows:
            rows.push(1)
            raise FrozenError


@pytest.mark.parametrize("text", ["abc", b"abc", bytearray(3)])
@on_a_clock
async def test_text_is_not_taken_for_items(text):
    with pytest.raises(TypeError, match="per character"):
        (await issue.retire({"a": each(op(gives(text)))})).value("a")
    with pytest.raises(TypeError, match="per character"):
        await issue.all(text, nothing, port=issue.OPEN)
    with pytest.raises(TypeError, match="per character"):
        issue.stream(text, dict, window=1)


# Units


@on_a_clock
async def test_a_misspelled_unit_is_refused():
    port = issue.Port(1, rates=[issue.Rate(1000, 60, "tokens")])
    with pytest.raises(ValueError, match=r"spends 'token'.*omits 'tokens'"):
        op(nothing, port=[issue.Port(1), port], spend={"token": 900})
    with pytest.raises(ValueError, match="'token'"):
        port.slot(spend={"token": 900})
    graph = {
        "computed": op(nothing, port=port, spend=lambda: {"token": 900}),
        "corrected": op(lambda ctx: ctx.spent(token=1), port=port, spend={"tokens": 9}),
        "fine": op(lambda ctx: ctx.spent(cents=1), port=port, spend={"tokens": 9, "cents": 2}),
    }
    failures = (await issue.retire(graph)).failures
    assert [failure.label for failure in failures] == ["computed", "corrected"]


# Errors with nowhere to go


def half_made(error):
    book = SlowBook({"prepare a#0": raises(error)}, seconds=5)
    return lambda ctx: ctx.prepare(book, None) if ctx.attempt == 1 else None


@pytest.mark.parametrize(("options", "settings"), [({"timeout": 1}, {}), ({}, {"deadline": 1})])
@on_virtual_clocks
async def test_a_prepare_that_raises_late_is_in_the_outcome(options, settings, caplog):
    error = Boom()
    outcome = await issue.retire({"a": op(half_made(error), **options)}, **settings)
    assert (outcome.failures[-1].error, caplog.messages) == (error, [])


@on_virtual_clocks
async def test_a_prepare_that_raises_late_is_logged_if_no_failure_can_report_it(caplog):
    retried, cancelled = Boom(), Boom()
    outcome = await issue.retire({"a": op(half_made(retried), timeout=1, retry=issue.Retry(2))})
    with anyio.move_on_after(1):
        await issue.retire({"a": op(half_made(cancelled))})
    assert (outcome.status, logged_errors(caplog)) == ("succeeded", [retried, cancelled])


@on_a_clock
async def test_a_failure_in_a_cancelled_run_is_logged(caplog):
    error = Boom()
    with anyio.move_on_after(1):
        await issue.retire({"a": op(raises(error)), "b": op(forever)})
    assert logged_errors(caplog) == [error]


@on_a_clock
async def test_an_observers_error_is_logged_where_there_is_no_outcome(caplog):
    port, error = issue.Port(1), Boom()

    def broken(event):
        if isinstance(event, issue.RunEnded):
            raise error

    with issue.observe(broken, port=port):
        await issue.all([1], nothing, port=port)
        async with port.slot():
            pass
    await turns(5)
    assert logged_errors(caplog) == [error, error]


@on_virtual_clocks
async def test_a_sources_error_is_raised_after_a_break_and_logged_behind_another(caplog):
    async def read_one(error, then):
        source = numbers(None, error)
        async with issue.stream(source, lambda n: {"a": op(nothing)}, window=9) as results:
            await anyio.sleep(1)
            await anext(results)
            then(None)

    with pytest.raises(Boom):
        await read_one(Boom(), nothing)
    with pytest.raises(KeyError):
        await read_one(masked := Boom(), raises(KeyError()))
    assert logged_errors(caplog) == [masked]


# Whose error it is


@on_a_clock
async def test_an_error_raised_from_an_outcome_names_its_op_and_attempt_once():
    bad = op(lambda ctx: 1 / 0, label="bad", retry=issue.Retry(3))
    for take in (
        lambda outcome: outcome.value("after"),
        lambda outcome: outcome.value("bad"),
        lambda outcome: outcome["bad"].unwrap(),
        issue.Outcome.raise_unless_succeeded,
    ):
        bad.claimed = False
        outcome = await issue.retire({"bad": bad, "after": op(nothing, bad)})
        for _ in range(2):
            with pytest.raises(ZeroDivisionError) as raised:
                take(outcome)
        assert raised.value.__notes__ == ["raised by op 'bad' in attempt 3"]


@on_a_clock
async def test_notes_do_not_pile_up_on_a_shared_error_or_break_a_frozen_one():
    @dataclass(frozen=True)
    class Frozen(Exception):
        pass

    for error in Boom(), Frozen():
        for settled in await issue.all(range(50), raises(error), port=issue.OPEN):
            with pytest.raises(type(error)):
                settled.unwrap()
        assert len(getattr(error, "__notes__", ())) < 10


@pytest.mark.parametrize("on_fault", ["squash", "halt"])
@on_a_clock
async def test_the_value_of_a_fan_out_raises_the_failure_that_the_outcome_blames(on_fault):
    async def fail(ctx, seconds):
        await anyio.sleep(seconds)
        raise Boom(seconds)

    failing = issue.fan_out(fail, op(gives([3, 1, 2])), port=issue.OPEN)
    outcome = await issue.retire({"each": failing, "sum": op(nothing, failing)}, on_fault=on_fault)
    for name in outcome:
        with pytest.raises(Boom) as raised:
            outcome.value(name)
        assert raised.value is outcome.primary.error


@on_a_clock
async def test_a_deadlines_error_names_what_was_running_and_waiting():
    port = issue.Port(1)
    slow = op(forever, op(nothing, label="done"), port=port, label="slow")
    flaky = op(raises(Boom()), retry=issue.Retry(2, backoff=9))
    graph = {"next": op(nothing, slow), "flaky": flaky, "bad": op(raises(Boom()))}
    graph["queued"] = op(nothing, op(takes(1)), port=port)
    outcome = await issue.retire(graph, deadline=5)
    assert str(outcome["next"].cause) == (
        "the run passed its deadline of 5 s; still running: 'slow'; "
        "still waiting: 'flaky', 'queued', 'next'"
    )


@on_a_clock
async def test_retries_and_faults_are_logged_at_debug(caplog):
    caplog.set_level(logging.DEBUG, "issue_runtime")
    too_large = op(nothing, port=issue.Port(1), slots=2)
    await issue.retire({"a": op(raises(Boom()), retry=issue.Retry(2)), "b": too_large})
    assert {record.levelname for record in caplog.records} == {"DEBUG"}
    assert caplog.messages[0].startswith("op 'b' faults with ClaimTooLarge")
    assert caplog.messages[1:] == [
        "op 'a' raised Boom() in attempt 1, and is retried",
        "op 'a' raised Boom() in attempt 2, and faults",
    ]


@on_a_clock
async def test_the_errors_that_maybe_all_cannot_raise_are_logged(caplog):
    async def fail(error):
        raise error

    with pytest.raises(Boom):
        await issue.maybe.all(fail(Boom()), fail(second := KeyError()))
    assert logged_errors(caplog) == [second]


@on_a_clock
async def test_a_reason_that_many_runs_raise_keeps_a_short_traceback():
    signal, lengths = issue.Signal(), set()
    signal.abort()
    for _ in range(3):
        with pytest.raises(issue.Aborted) as raised:
            (await issue.retire({"a": op(nothing)}, signal=signal)).value("a")
        lengths.add(len(raised.traceback))
    assert len(lengths) == 1


@on_virtual_clocks
async def test_code_that_outlives_a_slots_block_is_still_part_of_its_op():
    outer, inner, left = issue.Port(1), issue.Port(1), []

    async def words():
        async with inner.slot():
            yield "word"

    async def go_on():
        left.append((await issue.retire({"a": op(lambda ctx: ctx.remaining)})).value("a"))
        with pytest.raises(issue.PortReentry):
            await issue.retire({"a": op(nothing, port=outer)})

    async def work(ctx):
        async with anyio.create_task_group() as tasks, inner.slot():
            tasks.start_soon(after, go_on)
        await anext(reply := words())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reply.aclose)
        await go_on()

    async def after(call):
        await anyio.sleep(1)
        await call()

    (await issue.retire({"a": op(work, port=outer)}, deadline=5)).value("a")
    assert left == [4, 4]


@on_a_clock
async def test_a_batch_may_return_a_dicts_view_but_no_other_kind_of_set():
    async def through(collect):
        batch = issue.Batch(lambda ctx, items: collect(items), size=2, max_wait=0)
        return await issue.all([2, 1], batch, port=issue.Port(1))

    assert [one.value for one in await through(lambda it: dict.fromkeys(it).keys())] == [2, 1]
    unordered = type("Bag", (), {"__init__": lambda *_: None, "__iter__": lambda _: iter("ab")})
    assert [type(one.error) for one in await through(Set.register(unordered))] == [TypeError] * 2
