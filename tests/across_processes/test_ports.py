"""Shared ports on a real server. Two ports of one name are as two processes to it."""

import asyncio
import signal
import socket
import time
import traceback

import anyio
import pytest

import issue_runtime as issue
from issue_runtime import Rate
from issue_runtime.redis import RedisLimits, SharedLimitsError
from tests.across_processes.local_redis import PASSWORD

LEASE = 1.0


def twins(server, name, slots, **options):
    limits = RedisLimits(server.url, lease=LEASE)
    return [issue.Port(slots, name=name, shared=limits, **options) for _ in range(2)]


async def call(port, work=lambda ctx: None, **options):
    return (await issue.retire({"call": issue.op(work, port=port, **options)}))["call"]


def load(port):
    return issue.scoreboard({"p": port})["p"]


async def waits_for(port, reason):
    with anyio.fail_after(30):
        while load(port).waiting_for != reason:
            await anyio.sleep(0.005)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_slot_passes_from_one_to_the_other(server, name, backend):
    one, other = twins(server, name, 1)
    order = []

    async def main():
        async with anyio.create_task_group() as group, one.slot():
            group.start_soon(call, other, lambda ctx: order.append("other"))
            await waits_for(other, "slots")
            order.append("one")

    anyio.run(main, backend=backend)
    assert order == ["one", "other"]


async def test_a_live_holder_keeps_its_slot_though_it_blocks_its_loop(server, name):
    one, other = twins(server, name, 1)
    async with one.slot():
        waiting = asyncio.get_running_loop().run_in_executor(None, asyncio.run, call(other))
        await waits_for(other, "slots")
        time.sleep(2 * LEASE)
        assert load(other).pending == 1
    assert (await waiting).status == "retired"


async def test_a_correction_makes_room_for_the_other(server, name):
    rate = Rate(100, 3600, "tokens")
    one, other = twins(server, name, None, rates=[rate])
    async with one.slot(spend={"tokens": 90}) as ctx:
        waiting = asyncio.create_task(call(other, spend={"tokens": 50}))
        await waits_for(other, "rate")
        assert load(other).headroom == {rate: 10}
        ctx.spent(tokens=20)
        await waiting
    assert load(other).headroom == {rate: 30}


async def test_a_hold_stops_the_other(server, name):
    one, other = twins(server, name, None)
    await call(one)
    one.hold(3600)
    while (await call(other, max_wait=0.05)).status == "retired":  # Until the server has heard.
        pass
    waiting = asyncio.create_task(call(other))
    await waits_for(other, "hold")
    waiting.cancel()
    await asyncio.wait([waiting])


async def test_a_resize_reaches_the_op_that_waits(server, name):
    one, other = twins(server, name, 1)
    async with one.slot():
        waiting = asyncio.create_task(call(other))
        await waits_for(other, "slots")
        other.resize(2)
        await asyncio.wait_for(waiting, 30)


async def test_a_cancel_at_any_moment_leaves_no_slot_taken(server, name):
    one, other = twins(server, name, 1)
    await call(one)
    for step in range(100):
        task = asyncio.create_task(call(one, lambda ctx: asyncio.sleep(60)))
        for _ in range(step % 5):
            await asyncio.sleep(0)
            time.sleep(step / 200_000)
        task.cancel()
        await asyncio.wait([task])
        assert (await call(other, max_wait=30)).status == "retired"


@pytest.mark.parametrize("loss", ["all", "since a snapshot", "flushed", "frozen"])
async def test_work_goes_on_by_itself_after_an_outage_and_within_the_limits(own_server, name, loss):
    one, other = twins(own_server, name, 1, rates=[Rate(100, 3600, "tokens")])
    if loss == "since a snapshot":
        await call(other)
        own_server.client.save()
    async with one.slot(spend={"tokens": 90}):
        waiting = asyncio.create_task(call(other))
        await waits_for(other, "slots")
        if loss == "flushed":
            own_server.client.flushall()
        elif loss == "frozen":
            own_server.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(1.5 * LEASE)
        else:
            own_server.kill()
        await waits_for(other, "server")
        if loss == "frozen":
            own_server.process.send_signal(signal.SIGCONT)
        elif loss != "flushed":
            own_server.start()
        await waits_for(other, "slots")
        assert not waiting.done()
    assert (await waiting).status == "retired"
    assert list(load(other).headroom.values()) == [10]


async def refusal(url, caplog):
    port = issue.Port(1, name="p", shared=RedisLimits(url, lease=0.2))
    errors = [settled.error for settled in await asyncio.gather(call(port), call(port))]
    assert [type(error) for error in errors] == [SharedLimitsError] * 2
    assert "sesame" not in "".join(traceback.format_exception(errors[0])) + caplog.text + repr(port)
    return str(errors[0])


async def test_a_wrong_password_is_named_and_not_shown(server, caplog):
    message = await refusal(server.url.replace(PASSWORD, "shut-sesame"), caplog)
    assert f"127.0.0.1:{server.port}: invalid username-password" in message


async def test_so_is_an_address_where_no_server_listens(caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"Redis server at {place}" in await refusal(f"redis://:{PASSWORD}@{place}", caplog)


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:sesame",
        "http://:sesame@127.0.0.1",
        "redis://:sesame/x@127.0.0.1",
        "redis://user:1#sesame@127.0.0.1",
        "redis://127.0.0.1:sesame",
    ],
)
def test_a_malformed_url_is_refused_at_once_and_not_quoted(url):
    with pytest.raises(ValueError, match="a Redis URL is") as raised:
        RedisLimits(url)
    assert "sesame" not in "".join(traceback.format_exception(raised.value))
