"""`on_executor` on a real Dask cluster on loopback. One test, as a cluster is slow to start."""

import asyncio
import os
import threading

import pytest
from distributed import Client, KilledWorker

import issue_runtime as issue
from issue_runtime.blocking import calls
from tests.runtime import blocking_work as work
from tests.runtime.props import given, load


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.setattr(calls, "DASK_POLL", 0.02)
    with Client(cluster) as client:
        yield client


def test_work_on_a_cluster_ends_or_faults_as_it_would_here(client, tmp_path):
    executor = client.get_executor()  # Without pure=False, which we must not need.
    port = issue.Port(2)

    async def settle(function, *values, **options):
        remote = issue.on_executor(executor, function)
        outcome = await issue.retire(
            {"op": issue.op(remote, *map(given, values), port=port, **options)}
        )
        return outcome["op"]

    async def values_arrive_untouched():
        settled = await settle(work.describe, (sum, [1, 2]), deps={"key": given("k")})
        pid, *rest = settled.value
        assert (pid != os.getpid(), rest) == (True, [(sum, [1, 2]), "k"])

    async def equal_calls_are_not_merged():
        await asyncio.gather(*[settle(work.tally, str(tmp_path / "tally")) for _ in range(6)])
        assert (tmp_path / "tally").read_text() == "x" * 6

    async def a_timeout_waits_for_the_real_end():
        gate = tmp_path / "gate"
        late = asyncio.create_task(settle(work.wait_for_file, gate, timeout=0.01))
        while not (tmp_path / "gate.began").exists():
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.2)
        in_use, _ = load(port)
        gate.touch()
        assert (in_use, type((await late).error)) == (1, TimeoutError)

    async def failures_fault_the_op():
        assert isinstance((await settle(work.divide, 0)).error, ZeroDivisionError)
        assert "serialize" in str((await settle(work.describe, threading.Lock())).error)
        assert isinstance((await settle(work.die)).error, KilledWorker)
        assert (await settle(work.divide, 4)).value == 0.25

    async def with_no_worker_left_a_timeout_or_a_cancel_ends_the_op():
        client.cluster.scale(0)
        while client.nthreads():
            await asyncio.sleep(0.01)
        assert isinstance((await settle(work.divide, 4, timeout=0.01)).error, TimeoutError)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(settle(work.divide, 4), 0.05)

    async def a_closed_client_is_named():
        waiting = asyncio.create_task(settle(work.divide, 4))
        await asyncio.sleep(0.05)
        client.close()
        error = (await waiting).error
        assert (type(error), "client was closed" in str(error)) == (issue.WorkerDied, True)
        assert "closed" in str((await settle(work.divide, 4)).error)

    asyncio.run(values_arrive_untouched())
    asyncio.run(equal_calls_are_not_merged())
    asyncio.run(a_timeout_waits_for_the_real_end())
    asyncio.run(failures_fault_the_op())
    asyncio.run(with_no_worker_left_a_timeout_or_a_cancel_ends_the_op())
    asyncio.run(a_closed_client_is_named())
    assert load(port) == (0, 0)
