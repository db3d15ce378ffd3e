"""B1 to B5: `after`, `when`, `fallback`, `always`, and batches."""

import anyio
import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on, on_a_clock, on_every_loop, on_virtual_clocks
from tests.runtime.props import (
    Book,
    Boom,
    forever,
    gives,
    load,
    meanwhile,
    nothing,
    op,
    raises,
    statuses,
    takes,
)


def echo(ctx, *values, **named):
    return [*values, *named.values()]


@on_virtual_clocks
async def test_i1_after_gives_order_and_no_value():
    b = op(echo, op(gives(1)), deps={"x": op(gives(2))}, after=[op(takes(3, gives(3)))])
    assert ((await issue.retire({"b": b})).value(b), now()) == ([1, 2], 3)


@on_every_loop
async def test_b2_an_op_whose_when_is_false_retires_with_none_and_takes_no_slot():
    port = issue.Port(1)
    port.hold(3600)
    skipped = op(raises(Boom()), op(gives(0)), when=bool, port=port)
    odd = issue.fan_out(echo, op(gives([1, 2, 3])), when=lambda n: n % 2, port=issue.OPEN)
    outcome = await issue.retire({"skipped": skipped, "next": op(echo, skipped), "odd": odd})
    assert (outcome.value("next"), outcome.value(odd)) == ([None], [[1], None, [3]])
    assert outcome.trace.ops["skipped"].skipped


@on_every_loop
async def test_b2_a_when_that_raises_or_is_async_faults_its_op():
    async def later():
        return False

    outcome = await issue.retire(
        {"a": op(nothing, when=lambda: 1 / 0), "b": op(nothing, when=later)}
    )
    assert [type(one.error) for one in outcome.failures] == [ZeroDivisionError, TypeError]


@on_every_loop
async def test_b3_a_fallback_stands_in_for_an_op_that_faults_for_good():
    book, prompt = Book(), op(gives("hi"))

    async def first(ctx, prompt):
        await ctx.prepare(book, None)
        raise Boom

    third = op(lambda ctx, prompt: prompt.upper(), prompt)
    second = op(raises(Boom()), fallback=third)
    answer = op(first, prompt, retry=issue.Retry(2), fallback=second)
    outcome = await issue.retire({"shown": op(echo, answer)})
    assert (outcome.value("shown"), book.keys("compensate")) == (["HI"], ["first#0", "first#1"])


@on_every_loop
async def test_b3_a_fallback_that_is_not_needed_never_runs():
    spare = op(raises(Boom()))
    outcome = await issue.retire({"a": op(gives(1), fallback=spare), "spare": spare})
    assert (outcome.value("a"), outcome.trace.ops["spare"].skipped) == (1, True)


@on_every_loop
async def test_b3_if_the_fallback_faults_too_both_errors_are_kept():
    own, spare = Boom(), KeyError()
    a = op(raises(own), fallback=op(raises(spare)))
    outcome = await issue.retire({"a": a, "b": op(nothing, a)})
    assert [failure.error for failure in outcome.failures] == [own, spare]
    assert statuses(outcome) == {"a": "faulted", "b": "squashed"}


@on("asyncio")
async def test_b3_a_fallback_serves_one_op_and_is_nobodys_dep():
    for other in (lambda spare: op(nothing, spare), lambda spare: op(nothing, fallback=spare)):
        spare = op(nothing, label="spare")
        with pytest.raises(ValueError, match="'spare' is a fallback"):
            await issue.retire({"a": op(nothing, fallback=spare), "b": other(spare)})


@pytest.mark.parametrize(
    "settings", [{"on_fault": "halt"}, {"on_fault": "cancel"}, {"deadline": 2}]
)
@on_virtual_clocks
async def test_b1_an_always_op_gets_settlements_even_after_a_stop(settings):
    async def report(ctx, *settled):
        await anyio.sleep(5)
        return [one.status for one in settled]

    bad = op(takes(1, raises(Boom())))
    last = op(report, op(gives(1)), bad, op(nothing, bad), always=True)
    outcome = await issue.retire({"last": last}, **settings)
    assert (outcome[last].value, outcome.status) == (["retired", "faulted", "squashed"], "failed")


@on_virtual_clocks
async def test_b1_a_cancelled_caller_waits_for_an_always_op():
    log = []
    with anyio.move_on_after(1):
        await issue.retire(
            {"z": op(takes(2, lambda *_: log.append(now())), op(forever), always=True)}
        )
    assert log == [3]


class Embedder:
    def __init__(self, **settings):
        self.calls, self.port = [], issue.Port(1)
        self.batch = issue.Batch(self.embed, **{"size": 3, "max_wait": 2, **settings})

    async def embed(self, ctx, items):
        self.calls.append((items, now()))
        await anyio.sleep(1)
        return [Boom(item) if item == "bad" else item * 2 for item in items]

    def graph(self, *items, **options):
        return {
            str(item): op(self.batch, op(gives(item)), port=self.port, **options) for item in items
        }


@on_a_clock
async def test_b4_a_batch_goes_when_full_or_when_its_oldest_has_waited():
    embedder = Embedder()
    async with meanwhile(issue.retire(embedder.graph(1, 2))) as first:
        await anyio.sleep(0.5)
        second = await issue.retire(embedder.graph("bad", 4))
    assert embedder.calls == [([1, 2, "bad"], 0.5), ([4], 2.5)]
    assert (first.result.value("2"), statuses(second)) == (4, {"bad": "faulted", "4": "retired"})


@on_virtual_clocks
async def test_b5_cancelling_one_run_of_a_batch_leaves_the_others_their_results():
    embedder = Embedder(size=2)
    async with meanwhile(issue.retire(embedder.graph(1), deadline=0.5)) as hasty:
        await anyio.sleep(0.1)
        assert (await issue.retire(embedder.graph(2))).value("2") == 4
    assert (hasty.result.trace.wall_ns, load(embedder.port)) == (500_000_000, (0, 0))
    assert type(hasty.result["1"].error) is issue.DeadlineExceeded


@on_virtual_clocks
async def test_b5_the_work_is_cancelled_with_its_last_op_or_by_its_timeout():
    embedder = Embedder(size=2)
    with anyio.move_on_after(0.25):
        await issue.retire(embedder.graph(1, 2))
    outcome = await issue.retire(embedder.graph(1, 2, timeout=0.5))
    assert (now(), {type(one.error) for one in outcome.values()}) == (0.75, {TimeoutError})


@on_every_loop
async def test_b5_a_batch_that_returns_the_wrong_number_says_both():
    batch = issue.Batch(lambda ctx, items: items[1:], size=3, max_wait=60)
    outcome = await issue.retire(
        {"all": issue.fan_out(batch, op(gives([1, 2, 3])), port=issue.OPEN)}
    )
    assert len(outcome.failures) == 3
    assert "given 3 items and returned 2 results" in str(outcome.primary.error)


@on_a_clock
async def test_l9_a_batch_cannot_reenter_its_port_after_its_oldest_op_has_left():
    port = issue.Port(1)

    async def reenter(ctx, items):
        await anyio.sleep(2)
        async with port.slot():
            return items

    batch = issue.Batch(reenter, size=2, max_wait=9)
    async with meanwhile(issue.retire({"a": op(batch, op(nothing), port=port)}, deadline=1)):
        await anyio.sleep(0.5)
        outcome = await issue.retire({"b": op(batch, op(nothing), port=port)})
    assert type(outcome["b"].error) is issue.PortReentry


def test_m8_a_full_batch_of_plain_work_needs_no_loop():
    batch = issue.Batch(lambda ctx, items: [sum(items)] * len(items), size=2, max_wait=60)
    each = issue.fan_out(batch, op(gives([1, 2, 3, 4])), port=issue.Port(1))
    assert issue.maybe.retire({"each": each}).value(each) == [3, 3, 7, 7]


@pytest.mark.parametrize(
    ("deps", "options"), [(0, {}), (2, {}), (1, {"slots": 2}), (1, {"undo": nothing})]
)
def test_b4_what_a_batch_cannot_do_is_refused_at_once(deps, options):
    with pytest.raises((TypeError, ValueError), match="batch"):
        op(Embedder().batch, *[op(nothing) for _ in range(deps)], **options)
