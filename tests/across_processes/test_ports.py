"""Shared ports on a real server. Two ports of one name are as two processes to it."""

import asyncio
import signal
import socket
import time
import traceback
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from pytest import approx

import issue_runtime as issue
from issue_runtime import Rate
from issue_runtime.redis import RedisLimits, SharedLimitsError
from tests.across_processes.local_redis import PASSWORD
from tests.runtime.props import board

LEASE = 1.0


def twins(server, name, slots, url=None, **options):
    limits = RedisLimits(url or server.url, lease=LEASE)
    return [issue.Port(slots, name=name, shared=limits, **options) for _ in range(2)]


async def call(port, work=lambda ctx: None, key=None, **options):
    return (await issue.retire({"call": issue.op(work, port=port, **options)}, key=key))["call"]


async def waits_for(port, reason):
    with anyio.fail_after(30):
        while board(port).waiting_for != reason:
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
        assert board(other).pending == 1
    assert (await waiting).status == "retired"


KINDS = {"window": Rate(100, 10**6, "tokens"), "bucket": Rate(1, 10**6, "tokens", burst=100)}


@pytest.mark.parametrize("rate", KINDS.values(), ids=KINDS)
async def test_a_correction_makes_room_for_the_other(server, name, rate):
    one, other = twins(server, name, None, rates=[rate])
    async with one.slot(spend={"tokens": 90}) as ctx:
        waiting = asyncio.create_task(call(other, spend={"tokens": 50}))
        await waits_for(other, "rate")
        assert board(other).headroom == {rate: approx(10, abs=0.01)}
        ctx.spent(tokens=20)
        await waiting
    assert board(other).headroom == {rate: approx(30, abs=0.01)}


@pytest.mark.parametrize("rate", KINDS.values(), ids=KINDS)
async def test_headroom_that_one_sets_binds_the_other(server, name, rate):
    one, other = twins(server, name, None, rates=[rate])
    one.set_headroom(20, "tokens")
    one.set_headroom(90, "tokens")
    await call(one)  # So the server has heard.
    assert (await call(other, spend={"tokens": 15})).status == "retired"
    assert board(other).headroom == {rate: approx(5, abs=0.01)}


@pytest.mark.parametrize("rate", KINDS.values(), ids=KINDS)
async def test_headroom_of_one_unit_lifts_no_rate_of_another(server, name, rate):
    one, other = twins(server, name, None, rates=[rate, requests := Rate(50, 10**6)])
    await call(one, spend={"tokens": 90})
    waiting = asyncio.create_task(call(other, spend={"tokens": 50}))
    await waits_for(other, "rate")
    other.set_headroom(20)
    await asyncio.wait([waiting], timeout=LEASE / 2)
    assert board(other).headroom == {rate: approx(10, abs=0.01), requests: 20}
    assert waiting.cancel()
    await asyncio.wait([waiting])


async def test_a_key_that_is_full_elsewhere_waits_and_delays_no_other(server, name):
    one, other = twins(server, name + "\ud800", 4, per_key=1)
    async with one.slot(key="ann\ud800"):
        waiting = asyncio.create_task(call(other, key="ann\ud800"))
        await waits_for(other, "key")
        for key in ("bob", "cy"):
            assert (await call(other, key=key, max_wait=30)).status == "retired"
        assert not waiting.done()
    assert (await asyncio.wait_for(waiting, 30)).status == "retired"


async def test_two_with_backlogs_of_one_key_keep_within_it_and_take_turns(server, name):
    running, seen = [], []

    async def work(ctx, who):
        running.append(who)
        seen.append(running.copy())
        await asyncio.sleep(0.005)
        running.remove(who)

    ports = enumerate(twins(server, name, 8, per_key=2))
    await asyncio.gather(*(issue.all([n] * 30, work, port=port, key="k") for n, port in ports))
    assert (len(seen), max(map(len, seen))) == (60, 2)
    assert 8 <= sum(each[-1] for each in seen[:30]) <= 22


async def test_a_key_whose_op_has_gone_gives_up_its_place(server, name):
    one, other = twins(server, name, 4, per_key=1)
    async with one.slot(key="ann"):
        waiting = asyncio.create_task(call(other, key="ann"))
        await waits_for(other, "key")
        waiting.cancel()
        await asyncio.wait([waiting])
    assert (await call(one, key="ann", max_wait=30)).status == "retired"


async def test_connections_do_not_grow_with_the_ports(own_server):
    def port(number):
        return issue.Port(1, name=str(number), shared=RedisLimits(own_server.url, lease=LEASE))

    gate, ports = asyncio.Event(), [port(n // 2) for n in range(300)]
    calls = asyncio.gather(*(call(each, lambda ctx: gate.wait()) for each in ports))
    while sum(board(each).waiting_for == "slots" for each in ports) < 150 and not calls.done():
        await asyncio.sleep(0.05)
    connections = len(own_server.client.client_list()) - 1
    gate.set()
    assert {settled.status for settled in await calls} == {"retired"}
    assert connections <= 2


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


@pytest.mark.parametrize(
    ("loss", "denied"),
    [
        ("all", "+@all"),
        ("since a snapshot", "+@all"),
        ("flushed", "+@all"),
        ("frozen", "+@all"),
        ("since a snapshot", "-@dangerous"),
    ],
)
async def test_work_goes_on_after_an_outage_and_within_the_limits(own_server, name, loss, denied):
    rates = [Rate(100, 10**6, "tokens"), Rate(100, 10**6, "tokens", burst=100)]
    one, other = twins(own_server, name, 1, own_server.url_of_user(denied), rates=rates)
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
    assert list(board(other).headroom.values()) == approx([10, 10], abs=0.01)


@asynccontextmanager
async def address_of(primaries):
    """A URL whose new connections go to the last of these, as a managed server's name does."""
    tasks = []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        tasks.append(asyncio.current_task())
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", primaries[-1].port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        finally:
            writer.close()

    async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
        yield f"redis://:{PASSWORD}@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        proxy.close()
        for server in primaries:
            server.client.client_kill_filter(_type="normal")
        await asyncio.wait(tasks)


async def test_work_goes_on_after_a_failover(own_server, replica, name):
    async with address_of(primaries := [own_server]) as url:
        one, other = twins(own_server, name, 1, url)
        async with one.slot():
            waiting = asyncio.create_task(call(other))
            await waits_for(other, "slots")
            replica.client.replicaof("NO", "ONE")
            primaries.append(replica)
            own_server.follow(replica)
            await waits_for(other, "server")
            await waits_for(other, "slots")
            assert not waiting.done()
        assert (await asyncio.wait_for(waiting, 30)).status == "retired"


async def test_a_user_who_may_not_run_the_script_is_refused(server, caplog):
    assert "can't run this command" in await refusal(server.url_of_user("-time"), caplog)


async def refusal(url, caplog):
    port = issue.Port(1, name="p", shared=RedisLimits(url, lease=0.2))
    errors = [settled.error for settled in await asyncio.gather(call(port), call(port))]
    assert [type(error) for error in errors] == [SharedLimitsError] * 2
    assert "sesame" not in "".join(traceback.format_exception(errors[0])) + caplog.text + repr(port)
    return str(errors[0])


async def test_a_wrong_password_is_named_and_not_shown(server, caplog):
    message = await refusal(server.url.replace(PASSWORD, "shut-sesame"), caplog)
    assert f"127.0.0.1:{server.port}: invalid username-password" in message


async def test_an_address_where_no_server_listens_is_named(caplog):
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
