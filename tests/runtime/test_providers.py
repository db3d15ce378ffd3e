"""The options that follow a provider's limits and errors, through the public names."""

import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on_a_clock
from tests.runtime.props import Boom, gives, nothing, op, raises, takes


@on_a_clock
async def test_l10_a_bucket_starts_full_and_refills_evenly():
    rate = issue.Rate(30, per=60, burst=3)
    port = issue.Port(None, rates=[rate])
    assert issue.scoreboard({"p": port})["p"].headroom == {rate: 3}
    times = await issue.all(range(5), lambda ctx, _: now(), port=port)
    assert [one.value for one in times] == [0, 0, 0, 2, 4]


@on_a_clock
async def test_l11_headroom_is_lowered_and_never_raised():
    rate = issue.Rate(600, per=60, unit="tokens", burst=600)
    port = issue.Port(None, rates=[rate])
    port.set_headroom(50, "tokens")
    port.set_headroom(500, unit="tokens")
    async with port.slot(spend={"tokens": 100}):
        assert now() == 5
    with pytest.raises(ValueError, match="no rate on issues"):
        port.set_headroom(1)


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(Boom(429), 3), (Boom(400), 1), (ExceptionGroup("", [Boom(429)]), 3), (Boom(), 1)],
)
@on_a_clock
async def test_l6_a_retry_may_test_the_error(error, attempts, caplog):
    retry = issue.Retry(3, on=lambda error: error.args[0] == 429)
    outcome = await issue.retire({"a": op(raises(error), retry=retry)})
    assert (outcome["a"].error, len(outcome.trace.ops["a"].attempts)) == (error, attempts)
    assert ("test raised" in caplog.text) == (not error.args)


@on_a_clock
async def test_l1_a_claim_may_be_computed():
    starts, port = [], issue.Port(4)
    sizes = op(gives([3, 2, 2, 0, 5]))
    work = takes(1, starts=starts)
    each = issue.fan_out(work, sizes, port=port, slots=lambda size: size, tolerant=True)
    settled = (await issue.retire({"each": each})).value(each)
    assert [time for _, time in starts] == [0, 1, 1]
    assert [type(one.error) for one in settled[3:]] == [ValueError, issue.ClaimTooLarge]


async def batch_sizes(items, work=nothing, max_spend=None, **options):
    sizes = []

    def store(ctx, items):
        sizes.append(len(items))
        work(ctx, *items)
        return items

    batch = issue.Batch(store, size=16, max_wait=1, max_spend=max_spend)
    each = issue.fan_out(batch, op(gives(items)), port=issue.Port(1), tolerant=True, **options)
    return sizes, (await issue.retire({"each": each})).value(each)


@on_a_clock
async def test_b7_a_group_closes_before_it_passes_its_cap():
    cap, spend = {"tokens": 10}, lambda tokens: {"tokens": tokens}
    sizes, _ = await batch_sizes([4, 4, 4, 6, 11, 1], max_spend=cap, spend=spend)
    assert sizes == [2, 2, 1, 1]


@on_a_clock
async def test_b8_one_bad_item_does_not_sink_its_batch():
    def divide(ctx, *items):
        return [1 / item for item in items]

    sizes, settled = await batch_sizes(range(16), divide, retry=issue.Retry(6))
    assert (sizes[:3], [one.status for one in settled].count("retired")) == ([16, 16, 8], 15)


@on_a_clock
async def test_p3_pauses_suspend_a_run_together_and_are_answered_by_label():
    def asks(seconds, reason):
        return op(takes(seconds, lambda ctx: ctx.pause(reason)))

    legal, money = asks(2, "sign?"), asks(1, "pay?")
    again = op(lambda ctx, *_: ctx.pause(), legal, money)
    last = op(lambda ctx, _: dict(ctx.answers), again)
    graph = {"legal": legal, "money": money, "again": again, "last": last}
    suspension = (await issue.retire(graph)).suspension
    assert suspension.pauses == (("legal", "sign?"), ("money", "pay?"))
    with pytest.raises(ValueError, match="no op 'monee' has paused"):
        await issue.resume(suspension, answers={"monee": True})
    suspension = (await issue.resume(suspension, answers={"money": False})).suspension
    outcome = await issue.resume(suspension, answers={"again": 1})
    assert outcome.value(last) == {"money": False, "again": 1}
